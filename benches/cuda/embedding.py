"""Embeddings on a GPU, beside the copy bandwidth and torch's `embedding_bag` with sparse SGD. Arguments filter cases.

Torch gets all the tables as one, so that it too makes a single call.
"""

import itertools

import harness
import torch
from harness import Gpu, Work

# isort: split
# Found once the harness has extended the path.
from embedding_workload import zipf_indices

TABLES, ROWS, BAG, BATCH, LEARNING_RATE = 16, 200_000, 20, 2048, 0.01
WIDTHS = [64, 128]
DTYPES = {"f32": torch.float32, "f16": torch.float16}


class Case:
    def __init__(self, width: int, dtype: torch.dtype, distribution: str) -> None:
        count, device = TABLES * BATCH * BAG, harness.DEVICE
        indices = zipf_indices(ROWS, count) if distribution == "zipf" else torch.randint(ROWS, [count])
        self.indices, self.offsets = indices.to(device), torch.arange(0, count + 1, BAG, device=device)
        self.joined_indices = self.indices + torch.arange(count, device=device) // (BATCH * BAG) * ROWS
        self.joined = torch.randn(TABLES * ROWS, width, dtype=dtype, device=device, requires_grad=True)
        self.gradient = torch.randn(BATCH, TABLES * width, dtype=dtype, device=device) / BATCH
        self.joined_gradient = self.gradient.view(BATCH, TABLES, width).transpose(0, 1).reshape(-1, width)
        self.output = torch.empty_like(self.gradient)

    def forward_bytes(self) -> int:
        return len(self.indices) * self.joined[0].nbytes + self.indices.nbytes + self.output.nbytes

    def ours(self, gpu: Gpu) -> tuple[Work, Work]:
        """The forward pass, and the whole step."""
        bags = {"weights": self.joined.detach().split(ROWS), "indices": self.indices, "offsets": self.offsets}
        forward = gpu.prepare("embedding_bags_forward", **bags, output=self.output)
        update = gpu.prepare(
            "embedding_bags_backward_apply", **bags, grad_output=self.gradient, learning_rate=LEARNING_RATE
        )

        def step() -> None:
            # Torch allocates its result, so this side pays for that too.
            torch.empty_like(self.output)
            forward()
            update()

        return forward, step

    def torch_step(self) -> torch.Tensor:
        output = torch.nn.functional.embedding_bag(
            self.joined_indices, self.joined, self.offsets, mode="sum", sparse=True, include_last_offset=True
        )
        (gradient,) = torch.autograd.grad(output, self.joined, self.joined_gradient)
        self.joined.detach().add_(gradient, alpha=-LEARNING_RATE)
        return output.detach()


def main() -> None:
    gpu = Gpu()
    bandwidth = gpu.copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    print(f"{TABLES} tables of {ROWS} rows, batch {BATCH}, bags of {BAG}. A step is forward, backward and SGD.")
    rows, shares, speedups = [], [], []
    for width, dtype, distribution in itertools.product(WIDTHS, DTYPES, ["uniform", "zipf"]):
        label = f"width {width} {dtype} {distribution}"
        if not harness.is_selected(label):
            continue
        case = Case(width, DTYPES[dtype], distribution)
        forward, step = case.ours(gpu)
        looking_up, ours, theirs = (
            gpu.device_seconds(forward),
            gpu.eager_seconds(step),
            gpu.eager_seconds(case.torch_step),
        )
        share = case.forward_bytes() / looking_up / bandwidth
        # Hot rows come from the cache, which says nothing about bandwidth.
        if distribution == "uniform":
            shares.append(share)
        speedups.append(theirs / ours)
        times = [f"{seconds * 1e6:.0f}" for seconds in (looking_up, ours, theirs)]
        rows.append([label, *times, f"{share:.0%}", f"{theirs / ours:.2f}x"])
    header = ["Case", "Forward, us", "Step, us", "Torch's step, us", "Forward / copy bandwidth", "Step speed-up"]
    harness.print_table(header, rows)
    targets = [
        harness.target_row("Forward's share of copy bandwidth, uniform, geometric mean", shares, 0.7),
        harness.target_row("Step against torch's, geometric mean", speedups, 3),
    ]
    harness.print_table(["Measure", "Result", "Target", "Met"], targets)


if __name__ == "__main__":
    main()
