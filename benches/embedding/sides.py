"""The same work by opdock, by FBGEMM and by a bare loop. Each side gives one run for each batch.

All three run on torch's threads.
"""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from embedding_reference import ADAGRAD, SGD
from fbgemm_tables import make_tables
from opdock_ctypes import BUILD, Call, Device, Tensor

from .workloads import Batch

LEARNING_RATE, EPS = 0.01, 1e-8
BARE = ctypes.CDLL(str(BUILD / "bench_embedding_bare.so"))
BARE.visit_rows.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_bool]

Run = Callable[[], object]


@dataclass
class Work:
    # `[tables, rows, width]` and `[tables, rows]`.
    tables: torch.Tensor
    states: torch.Tensor
    batches: list[Batch]
    # Without one, only the forward pass runs.
    optimizer: int | None


def opdock(work: Work) -> list[Run]:
    device = Device("cpu", torch.get_num_threads())
    device.context.parallel_for = ctypes.cast(BARE.parallel_for, ctypes.c_void_p)
    states = list(work.states) if work.optimizer == ADAGRAD else None
    update = dict(optimizer=work.optimizer, states=states, learning_rate=LEARNING_RATE, eps=EPS)

    def prepare(batch: Batch) -> Run:
        sizes = [size for sizes in batch.sizes for size in sizes] if batch.sizes else None
        shared = dict(weights=list(work.tables), batch_sizes=sizes, indices=batch.indices, offsets=batch.offsets)
        forward = Call(device, "embedding_bags_forward", shared | dict(output=torch.empty_like(batch.gradient)))
        backward = Call(device, "embedding_bags_backward_apply", shared | update | dict(grad_output=batch.gradient))
        output_slot = ctypes.cast(forward.args[-1], ctypes.POINTER(Tensor)).contents

        def run() -> None:
            output = torch.empty_like(batch.gradient)
            output_slot.data = output.data_ptr()
            forward.dispatch()
            if work.optimizer is not None:
                backward.dispatch()

        return run

    return [prepare(batch) for batch in work.batches]


def fbgemm(work: Work) -> list[Run]:
    buffers = {"weights": work.tables.flatten()}
    if work.optimizer == ADAGRAD:
        buffers["momentum1"] = work.states.flatten()
    module = make_tables(
        [table.shape for table in work.tables],
        work.tables.dtype,
        optimizer=work.optimizer or SGD,
        learning_rate=LEARNING_RATE,
        eps=EPS,
        preallocated_host_buffers=buffers,
    )
    assert module.weights_host.data_ptr() == work.tables.data_ptr()

    def run(batch: Batch) -> None:
        with torch.set_grad_enabled(work.optimizer is not None):
            output = module(batch.indices, batch.offsets, batch_size_per_feature_per_rank=batch.sizes)
        if work.optimizer is not None:
            output.backward(batch.gradient)

    return [functools.partial(run, batch) for batch in work.batches]


def bare_loop(work: Work) -> list[Run]:
    """Reads each distinct row and writes the output. A step then reads the gradient, and writes each of those rows.

    It is given their addresses, and reads neither indices nor states.
    """
    width = work.tables.shape[2]
    row_bytes, gradient = width * work.tables.element_size(), work.batches[0].gradient
    bag_starts = torch.arange(0, gradient.nbytes, 4 * width)
    output = torch.zeros_like(gradient)
    output_rows, gradient_rows = bag_starts + output.data_ptr(), bag_starts + gradient.data_ptr()

    def visit(addresses: torch.Tensor, size: int, write: bool) -> None:
        BARE.visit_rows(addresses.data_ptr(), len(addresses), size, write)

    def run(rows: torch.Tensor, _kept: torch.Tensor) -> None:
        visit(rows, row_bytes, write=False)
        visit(output_rows, 4 * width, write=True)
        if work.optimizer is not None:
            visit(gradient_rows, 4 * width, write=False)
            visit(rows, row_bytes, write=True)

    addresses = [batch.distinct_rows * row_bytes + work.tables.data_ptr() for batch in work.batches]
    return [functools.partial(run, rows, output) for rows in addresses]
