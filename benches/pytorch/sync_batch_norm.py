"""Times the batch-norm modules beside torch's, forward plus backward. Run it under torchrun."""

import copy
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import opdock
import torch
import torch.distributed as dist
import torchvision
from batch_norm_parts import PARTS, nested_runs
from comparison import Run, argument_parser, compare, job, show
from layers import Shape, model_layers
from torch import Tensor, nn

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# Where ResNet-50's blocks end, at a batch of 16.
BLOCK_SHAPES: list[Shape] = [(16, 2048, 7, 7), (16, 1024, 14, 14), (16, 512, 28, 28), (16, 256, 56, 56)]
LARGE_BYTES = 1_000_000


class Case(NamedTuple):
    shape: Shape
    layout: str
    dtype: str

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.layout} {self.dtype}"

    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * DTYPES[self.dtype].itemsize

    def data(self) -> Tensor:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], memory_format=LAYOUTS[self.layout]).uniform_(-1, 1)


class ThreeOperators(nn.BatchNorm2d):
    """The end of a block as torchvision has it, with the addition and ReLU in place."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output = super().forward(input)
        if residual is not None:
            output += residual
        return output.relu_()


def table_of(title: str, columns: list[str], shapes: list[Shape], pattern: str) -> Iterator[Case]:
    """Prints the table's head, and gives the cases that the pattern picks."""
    cases = itertools.starmap(Case, itertools.product(shapes, LAYOUTS, DTYPES))
    chosen = [case for case in cases if re.search(pattern, f"{title} {case}")]
    if chosen:
        show(f"\n| {title} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for case in chosen:
        # Otherwise the heap grows during the first rounds, and page faults fall on one side or the other.
        torch.ones(min(16 * case.bytes(), 2 << 30), dtype=torch.uint8)
        yield case


def verdict(name: str, figure: float, target: float) -> str:
    return f"{name} {figure:.2f} (target {target:g}, {'met' if figure >= target else 'MISSED'})"


def both_passes(layer: nn.Module, inputs: list[Tensor], gradient: Tensor, of_parameters: bool = True) -> Run:
    wanted = [*inputs, *layer.parameters()] if of_parameters else inputs
    return lambda: torch.autograd.grad(layer(*inputs), wanted, gradient)


def sync_table(shapes: list[Shape], of_parameters: bool, pattern: str) -> None:
    title = f"SyncBatchNorm, {'all gradients' if of_parameters else 'input gradient'}"
    ratios = {}
    for case in table_of(title, ["opdock, µs", "Unsynchronised BatchNorm2d, µs", "Ratio"], shapes, pattern):
        inputs, gradient = [case.data().requires_grad_()], case.data()
        layers = opdock.nn.SyncBatchNorm(case.shape[1]), nn.BatchNorm2d(case.shape[1])
        ours, theirs = compare([both_passes(layer, inputs, gradient, of_parameters) for layer in layers])
        ratios[case] = theirs / ours
        show(f"| {case} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {ratios[case]:.2f} |")
    if ratios:
        show(f"\n{verdict('Geometric mean', statistics.geometric_mean(ratios.values()), 2)}.")
    if large := [ratio for case, ratio in ratios.items() if case.bytes() > LARGE_BYTES]:
        show(f"Over 1 MB: geometric mean {statistics.geometric_mean(large):.2f}, {verdict('least', min(large), 1)}.")


def parts_table(shapes: list[Shape], pattern: str) -> None:
    for case in table_of("Parts of SyncBatchNorm", [f"{part}, µs" for part in PARTS], shapes, pattern):
        input, gradient = case.data().requires_grad_(), case.data()
        layer = opdock.nn.SyncBatchNorm(case.shape[1])
        totals = compare([*nested_runs(layer, input.detach(), gradient), both_passes(layer, [input], gradient)])
        parts = [outer - inner for inner, outer in itertools.pairwise([0.0, *totals])]
        show(f"| {case} | {' | '.join(f'{part * 1e6:,.1f}' for part in parts)} |")


def saved_megabytes(forward: Run) -> float:
    """Of the distinct storages that autograd keeps for the backward pass."""
    sizes = {}

    def keep(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return sum(sizes.values()) / 1e6


def bare_loop(inputs: list[Tensor], gradient: Tensor) -> Run:
    """Writes each of a step's results from what it depends on, in one pass each, with no statistics and no autograd."""
    input, *residual = (tensor.detach() for tensor in inputs)
    if residual:
        return lambda: (input + residual[0], gradient + input, gradient.clone())
    return lambda: (input.clone(), gradient + input)


def fused_table(has_residual: bool, pattern: str) -> None:
    title = "BatchNormReLU, with a residual" if has_residual else "BatchNormReLU, alone"
    columns = ["opdock, µs", "torch, µs", "Ratio", "Ratio of a bare loop", "opdock saves, MB", "torch saves, MB"]
    ratios: dict[str, list[float]] = {}
    for case in table_of(title, columns, BLOCK_SHAPES, pattern):
        inputs, gradient = [case.data().requires_grad_() for _ in range(1 + has_residual)], case.data()
        layers = opdock.nn.BatchNormReLU(case.shape[1]), ThreeOperators(case.shape[1])
        runs = [both_passes(layer, inputs, gradient) for layer in layers]
        ours, theirs, bare = compare([*runs, bare_loop(inputs, gradient)])
        ratios.setdefault(case.layout, []).append(theirs / ours)
        saved = " | ".join(f"{saved_megabytes(partial(layer, *inputs)):.1f}" for layer in layers)
        times = f"{ours * 1e6:,.1f} | {theirs * 1e6:,.1f}"
        show(f"| {case} | {times} | {theirs / ours:.2f} | {theirs / bare:.2f} | {saved} |")
    for layout, of_layout in ratios.items():
        mean = statistics.geometric_mean(of_layout)
        summary = verdict("geometric mean", mean, 3) if has_residual else f"geometric mean {mean:.2f}"
        show(f"\n{layout}: {summary}, least {min(of_layout):.2f}.")


def training_step(model: nn.Module, group: dist.ProcessGroup | None, images: Tensor) -> Run:
    parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    labels = torch.randint(1000, images.shape[:1])

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(images), labels).backward()
        optimizer.step()

    return step


def resnet_table(name: str, batch: int, side: int, layout: str, gloo: dist.ProcessGroup, pattern: str) -> None:
    title = f"DDP step of {name}, {batch} images of {side}x{side}, {layout}"
    if not re.search(pattern, title):
        return
    synchronise, fuse = opdock.nn.convert_sync_batchnorm, opdock.nn.fuse_batchnorm_relu
    variants: dict[str, tuple[Callable[[nn.Module], nn.Module], dist.ProcessGroup | None]] = {
        "gloo, torch's batch norm": (lambda model: model, gloo),
        "opdock, torch's batch norm": (lambda model: model, None),
        "opdock, sync batch norm": (synchronise, None),
        "opdock, sync batch norm, fused": (lambda model: fuse(synchronise(model)), None),
    }
    plain = torchvision.models.get_model(name).to(memory_format=LAYOUTS[layout])
    images = Case((batch, 3, side, side), layout, "f32").data()
    models = [(convert(copy.deepcopy(plain)), group) for convert, group in variants.values()]
    times = compare([training_step(model, group, images) for model, group in models])
    show(f"\n| {title} | ms | Ratio | Saved, MB |\n| --- | ---: | ---: | ---: |")
    for variant, seconds, (model, _) in zip(variants, times, models, strict=True):
        saved = saved_megabytes(partial(model, images))
        show(f"| {variant} | {seconds * 1e3:,.1f} | {times[0] / seconds:.2f} | {saved:.0f} |")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--layers", type=int, default=12, help="how many shapes to draw from real models; 0 for all")
    arguments = parser.parse_args()
    shapes, pattern = model_layers(arguments.layers), arguments.filter
    with job() as gloo:
        for of_parameters in True, False:
            sync_table(shapes, of_parameters, pattern)
        parts_table(shapes, pattern)
        for has_residual in True, False:
            fused_table(has_residual, pattern)
        resnet_table("resnet18", 8, 32, "contiguous", gloo, pattern)
        for layout in LAYOUTS:
            resnet_table("resnet50", 2, 224, layout, gloo, pattern)


if __name__ == "__main__":
    main()
