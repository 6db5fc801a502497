"""What a PyTorch user gets from opdock on a GPU, over torch's own CUDA kernels on the same GPU."""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import opdock
import torch
from harness import Work, print_table
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "torch_device"))
import workloads

ROUNDS, CALLS = 5, 3
TABLES, WIDTH, BAG, RATE = 16, 128, 20, 0.01

# Given a device, a size, and whether to use opdock's modules, it makes the work to time.
Case = Callable[[torch.device, int, bool], Work]


def batch_norm(layout: torch.memory_format, device: torch.device, size: int, is_ours: bool) -> Work:
    layer = (opdock.nn.SyncBatchNorm if is_ours else nn.BatchNorm2d)(256, device=device)
    x = torch.randn(max(size // 128, 2), 256, 56, 56, device=device).contiguous(memory_format=layout).requires_grad_()
    gradient = torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)


def embedding_step(device: torch.device, size: int, is_ours: bool) -> Work:
    rows, bags = 48 * size, size // 2
    indices = torch.randint(rows, (TABLES, bags * BAG), device=device)
    offsets = torch.arange(0, indices.numel() + 1, BAG, device=device)
    gradient = torch.randn(bags, TABLES * WIDTH, device=device)
    if is_ours:
        ours = opdock.nn.TableBatchedEmbeddingBags([(rows, WIDTH)] * TABLES, lr=RATE, device=device)
        return lambda: ours(indices.view(-1), offsets).backward(gradient)
    tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, device=device) for _ in range(TABLES))
    optimizer = torch.optim.SGD(tables.parameters(), RATE)

    def step() -> None:
        optimizer.zero_grad()
        pooled = [table(own, offsets[:bags]) for table, own in zip(tables, indices, strict=True)]
        torch.cat(pooled, dim=1).backward(gradient)
        optimizer.step()

    return step


def on_matrices(function: Callable[[torch.Tensor, torch.Tensor], object]) -> Case:
    return lambda device, size, _: partial(function, *torch.rand(2, size, size, device=device))


def training(model: str) -> Case:
    return lambda device, _size, _is_ours: workloads.torch_step(model, device)


ON_CUDA: dict[str, Case] = {
    "Batch norm, contiguous": partial(batch_norm, torch.contiguous_format),
    "Batch norm, channels-last": partial(batch_norm, torch.channels_last),
    "An embedding step with SGD": embedding_step,
}
ON_THE_PRIMITIVES: dict[str, Case] = {
    "a + b": on_matrices(lambda a, b: a + b),
    "a + b.t()": on_matrices(lambda a, b: a + b.t()),
    "Sums of rows": on_matrices(lambda a, _: a.sum(1)),
    "Sums of columns": on_matrices(lambda a, _: a.sum(0)),
    "a @ b": on_matrices(torch.mm),
    workloads.GPT: training(workloads.GPT),
    workloads.RESNET: training(workloads.RESNET),
}


def seconds_of(work: Work, device: torch.device) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / CALLS

    one_round()
    return statistics.median(one_round() for _ in range(ROUNDS))


def seconds_on_the_primitives(adapter: str, names: list[str], size: int) -> list[float]:
    """Needs a process of its own, since the device that it registers replaces CUDA as torch's accelerator."""
    device = opdock.register_device(adapter)
    with opdock.device.forbid_fallback():
        return [seconds_of(ON_THE_PRIMITIVES[name](device, size, True), device) for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the cases to run")
    parser.add_argument("--device", type=torch.device, default="cuda", help="the device of torch's own kernels")
    parser.add_argument("--adapter", default="opencl", help="the adapter whose five primitives are timed")
    parser.add_argument("--size", type=int, default=4096, help="the side of a matrix; batches and tables grow with it")
    options = parser.parse_args()
    device, size = options.device, options.size
    # opdock multiplies f32 in f32.
    torch.backends.cudnn.allow_tf32 = False

    def row(name: str, route: str, ours: float, case: Case) -> list[str]:
        theirs = seconds_of(case(device, size, False), device)
        return [name, route, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}"]

    rows = []
    for name, case in ON_CUDA.items():
        if re.search(options.filter, name):
            rows.append(row(name, device.type, seconds_of(case(device, size, True), device), case))
    names = [name for name in ON_THE_PRIMITIVES if re.search(options.filter, name)]
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = process.submit(seconds_on_the_primitives, options.adapter, names, size).result()
        for name, ours in zip(names, times, strict=True):
            rows.append(row(name, options.adapter, ours, ON_THE_PRIMITIVES[name]))
    finally:
        print_table(["Work", "opdock's adapter", "opdock, ms", "torch, ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()
