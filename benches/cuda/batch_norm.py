"""Batch norm on a GPU, beside torch's CUDA operators and the copy bandwidth. Arguments filter the cases."""

import itertools

import harness
import torch
from harness import Gpu, Work

# The channels and side of each batch-norm input in ResNet-50.
SHAPES = [
    (64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28),
    (256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7),
]  # fmt: skip
LARGE_BATCH, SMALL_BATCH = 32, 2
# At the usual batch, no bf16 tensor is large enough to say anything about bandwidth.
BANDWIDTH_SHAPES = [(128, 256, 56), (512, 2048, 7)]
LARGE_BYTES = 100e6
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# How many times each operator moves a tensor of the input's size.
PASSES = {"stats": 1, "elemt": 2, "backward_reduce": 2, "backward_elemt": 3}
EPS, MOMENTUM = 1e-5, 0.1


class Case:
    def __init__(self, shape: tuple[int, ...], layout: torch.memory_format, dtype: torch.dtype) -> None:
        self.x, self.dy = (
            torch.randn(shape, dtype=dtype, device=harness.DEVICE).contiguous(memory_format=layout) for _ in range(2)
        )
        names = "weight bias mean invstd running_mean running_var sum_dy sum_dy_xmu grad_weight grad_bias"
        self.tensors = {name: torch.rand(shape[1], device=harness.DEVICE) + 0.5 for name in names.split()}
        self.elements = self.x.numel() // shape[1]
        count = torch.tensor([self.elements], device=harness.DEVICE)
        self.tensors |= {"input": self.x, "grad_output": self.dy, "count": count, "counts": count}
        self.tensors |= {"output": torch.empty_like(self.x), "grad_input": torch.empty_like(self.x)}
        self.tensors |= {"means": self.tensors["mean"][None].clone(), "invstds": self.tensors["invstd"][None].clone()}

    def take(self, names: str) -> dict[str, torch.Tensor]:
        return {name: self.tensors[name] for name in names.split()}

    def operators(self, gpu: Gpu) -> dict[str, tuple[Work, Work]]:
        """Ours and torch's, by name."""
        x, dy = self.x, self.dy
        weight, bias, mean, invstd, sum_dy, sum_dy_xmu = self.take("weight bias mean invstd sum_dy sum_dy_xmu").values()
        means, invstds, running_mean, running_var = self.take("means invstds running_mean running_var").values()
        float_counts, int_counts = self.tensors["counts"].float(), self.tensors["counts"].int()

        def ours(operator: str, names: str, **numbers: float) -> Work:
            return gpu.prepare(f"batch_norm_{operator}", **self.take(f"mean invstd {names}"), **numbers)

        return {
            "stats": (ours("stats", "input", eps=EPS), lambda: torch.batch_norm_stats(x, EPS)),
            "gather_stats_with_counts": (
                ours(
                    "gather_stats_with_counts",
                    "means invstds counts running_mean running_var",
                    momentum=MOMENTUM,
                    eps=EPS,
                ),
                lambda: torch.batch_norm_gather_stats_with_counts(
                    x, means, invstds, running_mean, running_var, MOMENTUM, EPS, float_counts
                ),
            ),
            "elemt": (
                ours("elemt", "input weight bias output"),
                lambda: torch.batch_norm_elemt(x, weight, bias, mean, invstd, EPS),
            ),
            "backward_reduce": (
                ours("backward_reduce", "grad_output input sum_dy sum_dy_xmu grad_weight grad_bias"),
                lambda: torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, True, True, True),
            ),
            "backward_elemt": (
                ours("backward_elemt", "grad_output input weight sum_dy sum_dy_xmu counts grad_input"),
                lambda: torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, int_counts),
            ),
        }

    def our_layer(self, gpu: Gpu) -> Work:
        names = "input weight bias running_mean running_var output mean invstd count"
        forward = gpu.prepare("sync_batch_norm_forward", **self.take(names), momentum=MOMENTUM, eps=EPS)
        names = "grad_output input weight mean invstd count grad_input grad_weight grad_bias"
        backward = gpu.prepare("sync_batch_norm_backward", **self.take(names))
        results = self.take("output mean invstd count grad_input grad_weight grad_bias").values()

        def step() -> None:
            # Torch's operators allocate their results, so this side pays for that too.
            for result in results:
                torch.empty_like(result)
            forward()
            backward()

        return step

    def torch_layer(self) -> dict[str, torch.Tensor]:
        """The steps of `torch.nn.SyncBatchNorm` on one rank, less its collectives and its wait for the counts."""
        x, dy, channels = self.x, self.dy, self.x.shape[1]
        weight, bias, running_mean, running_var = self.take("weight bias running_mean running_var").values()
        mean, invstd = torch.batch_norm_stats(x, EPS)
        record = torch.cat([mean, invstd, torch.full((1,), self.elements, dtype=mean.dtype, device=x.device)])
        means, invstds, counts = record[None].split(channels, dim=1)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, means, invstds, running_mean, running_var, MOMENTUM, EPS, counts.view(-1)
        )
        y = torch.batch_norm_elemt(x, weight, bias, mean, invstd, EPS)
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, True, True, True)
        sum_dy, sum_dy_xmu = torch.cat(sums).split(channels)
        dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts.view(-1).int())
        return {"output": y, "grad_input": dx, "grad_weight": grad_weight, "grad_bias": grad_bias}


def comparison(ours: float, theirs: float) -> str:
    return f"{ours * 1e6:.1f} / {theirs * 1e6:.1f} = {theirs / ours:.2f}x"


def main() -> None:
    gpu = Gpu()
    bandwidth = gpu.copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    print("Cells hold our microseconds / torch's = the speed-up, and for large tensors the share of copy bandwidth.")
    resnet = [(batch, *shape) for batch in (LARGE_BATCH, SMALL_BATCH) for shape in SHAPES]
    operator_rows, layer_rows, operators = [], [], []
    speedups, shares, eager_speedups, graph_speedups = [], [], [], []
    for (batch, channels, side), layout, dtype in itertools.product(resnet + BANDWIDTH_SHAPES, LAYOUTS, DTYPES):
        label = f"{batch}x{channels}x{side}x{side} {layout} {dtype}"
        if not harness.is_selected(label):
            continue
        case = Case((batch, channels, side, side), LAYOUTS[layout], DTYPES[dtype])
        cells = {}
        for name, pair in case.operators(gpu).items():
            ours, theirs = map(gpu.device_seconds, pair)
            cells[name] = comparison(ours, theirs)
            if (batch, channels, side) in resnet:
                speedups.append(theirs / ours)
            if name in PASSES and case.x.nbytes > LARGE_BYTES:
                shares.append(PASSES[name] * case.x.nbytes / ours / bandwidth)
                cells[name] += f", {shares[-1]:.0%}"
        operators = list(cells)
        operator_rows.append([label, *cells.values()])
        if batch == SMALL_BATCH:
            layers = case.our_layer(gpu), case.torch_layer
            eager, graph = (list(map(timer, layers)) for timer in (gpu.eager_seconds, gpu.device_seconds))
            eager_speedups.append(eager[1] / eager[0])
            graph_speedups.append(graph[1] / graph[0])
            layer_rows.append([label, comparison(*eager), comparison(*graph)])
        torch.cuda.empty_cache()
    harness.print_table(["Operators, time on the GPU", *operators], operator_rows)
    harness.print_table(["Whole layer, forward and backward", "Called from Python", "In a graph"], layer_rows)
    targets = [
        harness.target_row("Operators against torch's, geometric mean", speedups, 1.3),
        harness.target_row("Share of copy bandwidth over 100 MB, worst case", shares, 0.85, worst=True),
        harness.target_row("Whole layer against torch's, called from Python", eager_speedups, 2),
        harness.target_row("Whole layer against torch's, in a graph", graph_speedups, 2),
    ]
    harness.print_table(["Measure", "Result", "Target", "Met"], targets)


if __name__ == "__main__":
    main()
