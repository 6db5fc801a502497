"""Times the embedding operators on the CPU beside FBGEMM and a bare loop, on the very same tables and indices.

Both libraries check bounds, round to nearest and allocate their output on each call. `make bench-embedding` also
pins the threads, and has malloc keep its pages, so that neither the scheduler nor page faults decide a case.
FBGEMM's wheel is built without OpenMP, so only the cases on one thread compare like with like.
"""

import argparse
import itertools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from embedding_reference import ADAGRAD, SGD

from . import sides, workloads

# Each kind of work has an optimizer, and a target for the mean speed-up and for the least.
WORKS = {
    "forward": (None, 1.6, 1.3),
    "step": (SGD, 3.0, 2.2),
    "Adagrad step": (ADAGRAD, 3.0, 2.2),
    "variable step": (SGD, 8.0, 6.0),
}
DTYPES = {"f32": torch.float32, "f16": torch.float16}
PAGES = ["torch", "opdock"]
DEFAULTS = "each library's own"
# FBGEMM's slowest calls take seconds. A turn that has lasted this long gets no more runs.
LONG_TURN_SECONDS = 0.15


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    dtype: str
    distribution: str
    threads: int

    def __str__(self) -> str:
        return f"{self.work}, {self.shape}, {self.dtype}, {self.distribution}, threads {self.threads}"

    def on(self, pages: str) -> sides.Work:
        shape = workloads.SHAPES[self.shape]
        tables, states = workloads.tables_and_states(shape, DTYPES[self.dtype], pages)
        batches = workloads.batches(shape, self.distribution, self.work == "variable step")
        return sides.Work(tables, states, batches, WORKS[self.work][0])


def cases(pattern: str) -> Iterator[Case]:
    choices = itertools.product(DTYPES, workloads.SHAPES, WORKS, ["uniform", "zipf"], [1, 2])
    every = (Case(work, shape, dtype, distribution, threads) for dtype, shape, work, distribution, threads in choices)
    return (case for case in every if re.search(pattern, str(case)))


def milliseconds(all_runs: list[list[sides.Run]], seconds: float) -> list[float]:
    """Each side's median. The sides take turns for `seconds`, so that a slow spell of the machine falls on all."""
    times: list[list[float]] = [[] for _ in all_runs]
    batches = itertools.cycle(range(workloads.BATCHES))
    deadline = time.perf_counter() + seconds
    for runs in all_runs:
        runs[next(batches)]()
    while not times[0] or time.perf_counter() < deadline:
        for runs, taken in zip(all_runs, times, strict=True):
            turn_start = time.perf_counter()
            for batch in itertools.islice(batches, len(runs)):
                start = time.perf_counter()
                runs[batch]()
                taken.append(time.perf_counter() - start)
                if time.perf_counter() - turn_start > LONG_TURN_SECONDS:
                    break
    return [1e3 * statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names of cases")
    parser.add_argument("--pages", nargs="+", choices=PAGES, default=PAGES, help="whose allocator makes the tables")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to repeat each case, on each allocator")
    options = parser.parse_args()
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    print(f"Transparent huge pages: {setting.read_text().strip() if setting.exists() else 'none'}\n")
    print("| Case | Allocator | opdock, ms | FBGEMM, ms | Bare loop, ms | Speed-up | ns per look-up |")
    print("| --- " * 7 + "|")
    workloads.grow_heap()
    speed_ups, over_bare = defaultdict(list), defaultdict(list)
    for case in cases(options.filter):
        torch.set_num_threads(case.threads)
        kind = f"{case.work}, {case.dtype}, threads {case.threads}"
        ours, theirs = {}, {}
        for pages in options.pages:
            work = case.on(pages)
            runs = [sides.opdock(work), sides.fbgemm(work), sides.bare_loop(work)]
            ours[pages], theirs[pages], bare = milliseconds(runs, options.seconds)
            speed_up, each = theirs[pages] / ours[pages], 1e6 * ours[pages] / len(work.batches[0].indices)
            figures = [f"{figure:.2f}" for figure in [ours[pages], theirs[pages], bare, speed_up, each]]
            print(f"| {case} | {pages} | {' | '.join(figures)} |", flush=True)
            speed_ups[pages, case.work, kind].append(speed_up)
            over_bare[pages, case.work, kind].append(ours[pages] / bare)
        if len(ours) == len(PAGES):
            speed_ups[DEFAULTS, case.work, kind].append(theirs["torch"] / ours["opdock"])

    print("\n| Allocator | Work | Mean speed-up | Target | Least | Target | Time / bare loop's |")
    print("| --- " * 7 + "|")
    for key, ratios in sorted(speed_ups.items()):
        pages, name, kind = key
        _, mean_target, least_target = WORKS[name]
        figures = [f"{it:.2f}" for it in [statistics.geometric_mean(ratios), mean_target, min(ratios), least_target]]
        limit = f"{statistics.geometric_mean(over_bare[key]):.2f}" if key in over_bare else ""
        print(f"| {pages} | {kind} | {' | '.join(figures)} | {limit} |")


if __name__ == "__main__":
    main()
