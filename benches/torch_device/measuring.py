"""What the benchmarks in this folder share: timing contenders in turn, and printing Markdown tables."""

import re
import statistics
import time
from collections.abc import Callable, Iterator

import torch

# Long enough for the threads of the last contender to stop spinning.
PAUSE_SECONDS = 0.05

Run = Callable[[], object]
# A case's name, and what measures it and gives its cells.
Cases = Iterator[tuple[str, Callable[[], list[str]]]]


def wait() -> None:
    torch.accelerator.synchronize()


def in_turn(*runs: Run) -> None:
    for run in runs:
        run()


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def medians(runs: list[Run], rounds: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, seconds in zip(runs, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            seconds.append(seconds_of(run))
    return [statistics.median(seconds) for seconds in samples]


def print_heading(title: str, columns: list[str]) -> None:
    print_row(title, columns)
    print_row("---", ["---:"] * len(columns))


def print_row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def table(title: str, columns: list[str], cases: Cases, pattern: str) -> None:
    """Measures and prints the cases that match `pattern`, if there are any."""
    chosen = [(name, measure) for name, measure in cases if re.search(pattern, f"{title}: {name}")]
    if chosen:
        print()
        print_heading(title, columns)
    for name, measure in chosen:
        print_row(name, measure())
