"""Time and extra memory at a usual size and at ten times that. Run it on two ranks; rank 0 reports."""

import ctypes as c
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from opdock_ctypes import Call, Device, P, fetch, i64, lib

REPEATS = 5


def batch_norm(cpu: Device, group: c.c_void_p, scale: int) -> list[Call]:
    x, y = torch.rand(8 * scale, 256, 56, 56), torch.zeros(8 * scale, 256, 56, 56)
    saved = {"mean": torch.zeros(256), "invstd": torch.zeros(256), "count": torch.zeros(1, dtype=torch.int64)}
    shared = {"group": group, "input": x, **saved}
    return [
        Call(cpu, "sync_batch_norm_forward", {**shared, "eps": 1e-5, "output": y}),
        Call(cpu, "sync_batch_norm_backward", {**shared, "grad_output": y, "grad_input": y}),
    ]


def all_reduce(cpu: Device, group: c.c_void_p, scale: int) -> list[Call]:
    data = torch.zeros(scale << 24).fill_(0)
    return [Call(cpu, "all_reduce", {"group": group, "input": data, "output": data, "reduction": 1})]


def embedding_step(cpu: Device, bags: int, rows: int) -> list[Call]:
    lookups = {
        "weights": [torch.ones(rows, 64) for _ in range(4)],
        "indices": torch.randint(rows, (4 * bags * 20,)),
        "offsets": torch.arange(4 * bags + 1) * 20,
    }
    output = torch.ones(bags, 4 * 64)
    return [
        Call(cpu, "embedding_bags_forward", {**lookups, "output": output}),
        Call(cpu, "embedding_bags_backward_apply", {**lookups, "grad_output": output, "learning_rate": 1e-4}),
    ]


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(calls: list[Call]) -> tuple[float, float]:
    """The best time in milliseconds, and how far resident memory rose above that of the arguments."""
    c.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, times = megabytes("VmRSS"), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        for call in calls:
            call.dispatch()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times), megabytes("VmHWM") - before


def main() -> None:
    cpu, group = Device("cpu", threads=1), fetch(lib.opdock_group_create, P(), None)
    reports = fetch(lib.opdock_group_rank, i64(), group).value == 0
    cases: dict[str, Callable[[int], list[Call]]] = {
        "Sync batch norm, batch 8 and 80": lambda scale: batch_norm(cpu, group, scale),
        "All-reduce, 64 and 640 MB": lambda scale: all_reduce(cpu, group, scale),
        "Embedding step, 2,048 and 20,480 bags": lambda scale: embedding_step(cpu, 2048 * scale, 200_000),
        "Embedding step, 200,000 and 2,000,000 rows": lambda scale: embedding_step(cpu, 2048, 200_000 * scale),
    }
    lines = [
        "\n### Ten times the size\n",
        "| Work | ms | ms, 10x | Ratio | Extra MB | Extra MB, 10x |",
        "| --- " * 6 + "|",
    ]
    for name, prepare in cases.items():
        (usual, usual_memory), (large, large_memory) = measure(prepare(1)), measure(prepare(10))
        lines.append(
            f"| {name} | {usual:.1f} | {large:.1f} | {large / usual:.1f} | {usual_memory:.1f} | {large_memory:.1f} |"
        )
    if reports:
        print("\n".join(lines))
    lib.opdock_group_destroy(group)


if __name__ == "__main__":
    main()
