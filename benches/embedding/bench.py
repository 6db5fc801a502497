"""Times the embedding operators on the CPU beside FBGEMM, on the very same tables and indices.

Both sides check bounds, round to nearest and allocate their output on each call.
"""

import argparse
import ctypes
import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from embedding_workload import zipf_indices
from fbgemm_tables import make_tables
from opdock_ctypes import Call, Device, Tensor

TABLES, ROWS, BAG, BATCH, LEARNING_RATE = 16, 200_000, 20, 2048, 0.01
VARIABLE_BATCH = [[64 * (feature + 1), 32 * (feature % 4)] for feature in range(TABLES)]
TARGETS = {"forward": 1.0, "step": 2.5, "variable step": 8.0}
DTYPES = {"f32": torch.float32, "f16": torch.float16}
# Runs take turns among this many batches, so that none finds its rows in the cache.
BATCHES = 3
# Slow cases get fewer runs.
MAX_TURNS, SECONDS_FOR_MORE_TURNS, SECONDS_FOR_MORE_RUNS = 8, 1.5, 0.4

Run = Callable[[], object]


@dataclass
class Batch:
    indices: torch.Tensor
    offsets: torch.Tensor
    sizes: list[list[int]] | None
    gradient: torch.Tensor


def make_batch(distribution: str, width: int, size: int | list[list[int]]) -> Batch:
    bags = TABLES * size if isinstance(size, int) else sum(map(sum, size))
    indices = zipf_indices(ROWS, bags * BAG) if distribution == "zipf" else torch.randint(ROWS, [bags * BAG])
    offsets = torch.arange(bags + 1) * BAG
    if isinstance(size, int):
        return Batch(indices, offsets, None, torch.randn(size, TABLES * width))
    return Batch(indices, offsets, size, torch.randn(bags * width))


def run_ours(tables: Any, batch: Batch, threads: int, train: bool) -> Run:
    device = Device("cpu", threads)
    sizes = [size for sizes in batch.sizes for size in sizes] if batch.sizes else None
    shared = dict(
        weights=tables.split_embedding_weights(), batch_sizes=sizes, indices=batch.indices, offsets=batch.offsets
    )
    forward = Call(device, "embedding_bags_forward", shared | dict(output=torch.empty_like(batch.gradient)))
    update = dict(grad_output=batch.gradient, learning_rate=LEARNING_RATE)
    backward = Call(device, "embedding_bags_backward_apply", shared | update)
    output_slot = ctypes.cast(forward.args[-1], ctypes.POINTER(Tensor)).contents

    def run() -> None:
        output = torch.empty_like(batch.gradient)
        output_slot.data = output.data_ptr()
        forward.dispatch()
        if train:
            backward.dispatch()

    return run


def run_fbgemm(tables: Any, batch: Batch, train: bool) -> Run:
    def run() -> None:
        with torch.set_grad_enabled(train):
            output = tables(batch.indices, batch.offsets, batch_size_per_feature_per_rank=batch.sizes)
        if train:
            output.backward(batch.gradient)

    return run


def milliseconds(*sides: list[Run]) -> list[float]:
    """Each side's median. The sides take turns, so that a slow spell of the machine falls on all."""
    times: list[list[float]] = [[] for _ in sides]
    deadline = time.perf_counter() + SECONDS_FOR_MORE_TURNS
    for _ in range(MAX_TURNS):
        for runs, taken in zip(sides, times, strict=True):
            # Untimed, while the other side's threads stop spinning.
            runs[-1]()
            for run in runs:
                start = time.perf_counter()
                run()
                taken.append(time.perf_counter() - start)
                if sum(taken) > SECONDS_FOR_MORE_RUNS:
                    break
        if time.perf_counter() > deadline:
            break
    return [1e3 * statistics.median(taken) for taken in times]


def copy_milliseconds(tables: Any, size: int) -> float:
    """The time to read or write `size` bytes, going by a plain copy within the tables."""
    source, target = tables.split_embedding_weights()[::2], tables.split_embedding_weights()[1::2]
    (taken,) = milliseconds([functools.partial(one.copy_, other) for one, other in zip(target, source, strict=True)])
    return float(taken * size / (2 * source[0].nbytes))


def measure(tables: Any, work: str, distribution: str, threads: int) -> tuple[float, float, str]:
    """Our time, FBGEMM's, and the remaining columns."""
    torch.set_num_threads(threads)
    table, train = tables.split_embedding_weights()[0], work != "forward"
    size = VARIABLE_BATCH if work == "variable step" else BATCH
    batches = [make_batch(distribution, table.shape[1], size) for _ in range(BATCHES)]
    sides = [
        [run_ours(tables, it, threads, train) for it in batches],
        [run_fbgemm(tables, it, train) for it in batches],
    ]
    lookups = len(batches[0].indices)
    if work == "variable step":
        fixed = [make_batch(distribution, table.shape[1], lookups // (TABLES * BAG)) for _ in range(BATCHES)]
        sides.append([run_ours(tables, it, threads, train) for it in fixed])
    ours, theirs, *fixed_time = milliseconds(*sides)
    limit = copy_milliseconds(tables, lookups * table[0].nbytes * (3 if train else 1))
    beside_fixed = f"{ours / fixed_time[0]:.2f}" if fixed_time else ""
    return ours, theirs, f"{ours / limit:.2f} | {1e6 * ours / lookups:.1f} | {beside_fixed}"


def rows(pattern: str) -> Iterator[tuple[tuple[str, str], float, str]]:
    for width, dtype in itertools.product([64, 128], DTYPES):
        tables = None
        for work, distribution, threads in itertools.product(TARGETS, ["uniform", "zipf"], [1, 2]):
            name = f"{work}, width {width}, {dtype}, {distribution}, threads {threads}"
            if re.search(pattern, name):
                tables = tables or make_tables([(ROWS, width)] * TABLES, DTYPES[dtype], learning_rate=LEARNING_RATE)
                ours, theirs, rest = measure(tables, work, distribution, threads)
                line = f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} | {rest} |"
                yield (work, dtype), theirs / ours, line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names of cases")
    pattern = parser.parse_args().filter
    torch.manual_seed(0)
    print(f"{TABLES} tables of {ROWS} rows, bags of {BAG}. A step is forward, backward and SGD.")
    print("The memory limit is a copy's time for the bytes of every row looked up: once forward, three times a step.\n")
    print("| Case | opdock, ms | FBGEMM, ms | Speed-up | Time / memory limit | ns per look-up | Time / fixed batch's |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    ratios: dict[tuple[str, str], list[float]] = {}
    for kind, ratio, line in rows(pattern):
        ratios.setdefault(kind, []).append(ratio)
        print(line, flush=True)
    print("\n| Work | Geometric mean speed-up | Least | Target |\n| --- | --- | --- | --- |")
    for (work, dtype), values in ratios.items():
        print(f"| {work}, {dtype} | {statistics.geometric_mean(values):.2f} | {min(values):.2f} | {TARGETS[work]} |")


if __name__ == "__main__":
    main()
