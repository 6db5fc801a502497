"""Times the PyTorch binding beside torch's own pieces, on two ranks of one thread each.

The two sides take turns in one job. A figure is the median over rounds of the slower rank's time.
"""

import argparse
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import opdock  # noqa: F401  (registers the backend)
import torch
import torch.distributed as dist

ROUNDS, ROUND_SECONDS = 5, 0.03

Run = Callable[[], object]
# A case's name, and what makes our run and the peer's.
Cases = Iterator[tuple[str, Callable[[], tuple[Run, Run]]]]


def seconds_per_call(run: Run, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls


def compare(runs: Sequence[Run]) -> list[float]:
    for run in runs:
        run()
    calls = [max(1, int(ROUND_SECONDS / seconds_per_call(run, 1))) for run in runs]
    rounds = [[seconds_per_call(run, count) for run, count in zip(runs, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(side) for side in zip(*rounds, strict=True)]


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def table(title: str, peer: str, target: float | None, cases: Cases, pattern: str) -> None:
    chosen = [(name, make) for name, make in cases if re.search(pattern, f"{title} {name}")]
    if not chosen:
        return
    show(f"\n| {title} | opdock, µs | {peer}, µs | Ratio |\n| --- | ---: | ---: | ---: |")
    ratios = []
    for name, make in chosen:
        ours, theirs = compare(make())
        ratios.append(theirs / ours)
        show(f"| {name} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {ratios[-1]:.2f} |")
    summary = f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}."
    if target is not None:
        summary += f" Target: at least {target:g} in every case, {'met' if min(ratios) >= target else 'MISSED'}."
    show(summary)


def keep_freed_memory() -> None:
    """Otherwise malloc's history decides which side pays for page faults on its outputs, and those dwarf the work."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the tables or cases to run")
    return parser


@contextmanager
def job() -> Iterator[dist.ProcessGroup]:
    """Makes opdock's group the default, and gives a gloo group of the same ranks."""
    torch.set_num_threads(1)
    keep_freed_memory()
    dist.init_process_group("opdock")
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    yield gloo
    dist.destroy_process_group()
