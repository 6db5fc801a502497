"""The tables and batches that the embedding benchmark times."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from embedding_workload import zipf_indices
from opdock_ctypes import Device, P, fetch, lib, u64

# Runs take turns among this many batches, so that none finds the rows of a large table in the cache.
BATCHES = 3


@dataclass(frozen=True)
class Shape:
    tables: int
    rows: int
    width: int
    samples: int
    # Each bag's length is drawn from these.
    bag: range


SHAPES = {
    "width 64": Shape(16, 200_000, 64, 2048, range(20, 21)),
    "width 128": Shape(16, 200_000, 128, 2048, range(20, 21)),
    "width 36": Shape(8, 400_000, 36, 1024, range(41)),
    "width 100": Shape(8, 400_000, 100, 1024, range(41)),
    "small tables": Shape(256, 1000, 16, 128, range(9)),
    "bags of one": Shape(26, 400_000, 32, 4096, range(1, 2)),
}


@dataclass(frozen=True)
class Batch:
    indices: torch.Tensor
    offsets: torch.Tensor
    # For each table and rank, if the batch is variable.
    sizes: list[list[int]] | None
    gradient: torch.Tensor
    # Each row that is looked up, once, counted through all tables. They run table by table, in random order.
    distinct_rows: torch.Tensor


def grow_heap() -> None:
    """Touches the pages that outputs and temporaries will get, whose faults would otherwise fall on some runs."""
    _blocks = [bytearray(16 << 20) for _ in range(32)]


@functools.cache
def memory(pages: str) -> torch.Tensor:
    """Room for any shape's tables and states. It is kept, since the first touch of each page takes the most time."""
    count = max(shape.tables * shape.rows * (shape.width + 1) for shape in SHAPES.values())
    if pages == "torch":
        return torch.empty(count)
    base = fetch(lib.opdock_memory_allocate, P(), ctypes.byref(Device("cpu").context), u64(4 * count), u64(0), 0)
    return torch.frombuffer((ctypes.c_float * count).from_address(base.value), dtype=torch.float32)


@functools.lru_cache(maxsize=2)
def tables_and_states(shape: Shape, dtype: torch.dtype, pages: str) -> tuple[torch.Tensor, torch.Tensor]:
    rows = shape.tables * shape.rows
    states, tables = memory(pages)[:rows], memory(pages)[rows:].view(dtype)[: rows * shape.width]
    return tables.zero_().view(shape.tables, shape.rows, shape.width), states.zero_().view(shape.tables, shape.rows)


@functools.lru_cache(maxsize=4)
def batches(shape: Shape, distribution: str, variable: bool) -> list[Batch]:
    torch.manual_seed(0)
    if variable:
        sizes = [[shape.samples * (t % 16 + 1) // 32, shape.samples * (t % 4) // 64] for t in range(shape.tables)]
        bags = torch.tensor(sizes).sum(1)
        gradient = torch.randn(int(bags.sum()) * shape.width)
    else:
        sizes, bags = None, torch.full([shape.tables], shape.samples)
        gradient = torch.randn(shape.samples, shape.tables * shape.width)
    first_row_of_bag = (torch.arange(shape.tables) * shape.rows).repeat_interleave(bags)

    def batch() -> Batch:
        lengths = torch.randint(shape.bag.start, shape.bag.stop, first_row_of_bag.shape)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        count = int(offsets[-1])
        indices = zipf_indices(shape.rows, count) if distribution == "zipf" else torch.randint(shape.rows, [count])
        is_used = torch.zeros(shape.tables * shape.rows, dtype=torch.bool)
        is_used[indices + first_row_of_bag.repeat_interleave(lengths)] = True
        rows = is_used.nonzero()[:, 0]
        by_table = rows.split(is_used.view(shape.tables, -1).sum(1).tolist())
        return Batch(indices, offsets, sizes, gradient, torch.cat([it[torch.randperm(len(it))] for it in by_table]))

    return [batch() for _ in range(BATCHES)]
