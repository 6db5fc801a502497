"""Times the batch-norm modules beside torch's. Run it under torchrun."""

import copy
import itertools
from functools import partial

import opdock
import torch
import torch.distributed as dist
from comparison import Cases, Run, argument_parser, job, table
from torch import nn

SHAPES = [(32, 256, 56, 56), (32, 1024, 14, 14), (32, 2048, 7, 7), (2, 256, 64, 64), (2, 512, 7, 7)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def batch_norm_cases() -> Cases:
    def make(shape: tuple[int, ...], layout: str, dtype: str) -> tuple[Run, Run]:
        input = torch.empty(shape, dtype=DTYPES[dtype], memory_format=LAYOUTS[layout]).uniform_().requires_grad_()
        gradient = input.detach().clone()

        def both_passes(layer: nn.Module) -> object:
            return torch.autograd.grad(layer(input), [input, *layer.parameters()], gradient)

        return partial(both_passes, opdock.nn.SyncBatchNorm(shape[1])), partial(both_passes, nn.BatchNorm2d(shape[1]))

    for shape, layout, dtype in itertools.product(SHAPES, LAYOUTS, DTYPES):
        yield f"{'x'.join(map(str, shape))} {layout} {dtype}", partial(make, shape, layout, dtype)


def resnet_cases(gloo: dist.ProcessGroup) -> Cases:
    def make(batch: int, side: int) -> tuple[Run, Run]:
        import torchvision  # slow to import

        images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))

        def trainer(model: nn.Module, group: dist.ProcessGroup | None) -> Run:
            parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

            def step() -> None:
                optimizer.zero_grad()
                nn.functional.cross_entropy(parallel(images), labels).backward()
                optimizer.step()

            return step

        plain = torchvision.models.resnet18()
        return trainer(opdock.nn.convert_sync_batchnorm(copy.deepcopy(plain)), None), trainer(plain, gloo)

    for batch, side in [(8, 32), (4, 224)]:
        yield f"batch {batch} of {side}x{side}", partial(make, batch, side)


def main() -> None:
    pattern = argument_parser(__doc__).parse_args().filter
    with job() as gloo:
        table("SyncBatchNorm", "unsynchronised BatchNorm2d", 1, batch_norm_cases(), pattern)
        table("ResNet-18 DDP step", "gloo with plain batch norm", None, resnet_cases(gloo), pattern)


if __name__ == "__main__":
    main()
