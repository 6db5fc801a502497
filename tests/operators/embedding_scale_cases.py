"""Embedding calls on tables too large to copy, and what they cost in scratch memory."""

import ctypes as c
from pathlib import Path

import pytest
import torch
from embedding_reference import Case, assert_close, assert_same, make_case
from opdock_ctypes import TO_DEVICE, TO_HOST, Call, Device, P, check, describe, fetch, i32, lib, u64

FALLBACK = 3


class Resident:
    """A device with one table that stays on it. Its pages cost nothing until they are touched."""

    def __init__(self, device, shape, dtype):
        self.device, self.context = device, c.byref(device.context)
        self.table = torch.empty(shape, dtype=dtype, device="meta")
        self.base = fetch(lib.opdock_memory_allocate, P(), self.context, u64(self.table.nbytes), u64(0), 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        check(lib.opdock_memory_free(self.context, self.base, 0))
        self.device.synchronize()

    def copy(self, rows, values, direction):
        for row, value in zip(rows, values, strict=True):
            ends = [(self.base, u64(row * value.nbytes)), (P(value.data_ptr()), u64(0))]
            to, source = ends if direction == TO_DEVICE else ends[::-1]
            check(lib.opdock_memory_copy(self.context, *to, *source, u64(value.nbytes), direction))
        self.device.synchronize()
        return values

    def call(self, name, /, **values):
        table, base = self.table, self.base

        class ResidentCall(Call):
            def pack_tensor(self, tensor, on_host):
                if tensor is table:
                    return self.keep(describe(tensor, base, self.device.location))
                return super().pack_tensor(tensor, on_host)

        call = ResidentCall(self.device, name, values)
        call.dispatch()
        call.copy_back()
        return call.new_tensors


def resident_peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("shape", [(2**25 + 9, 64), (2**31 + 9, 1)])
def test_a_table_of_more_than_two_billion_elements_is_never_copied(device, shape):
    rows = torch.tensor([0, 7, shape[0] // 2, shape[0] - 9, shape[0] - 2, shape[0] - 1])
    small = make_case([(len(rows), shape[1])], batch=150, dtype=torch.float16)
    reference, gradient = small.reference(), small.gradient()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    peak = resident_peak()
    with Resident(device, shape, torch.float16) as resident:
        resident.copy(rows.tolist(), small.weights[0], TO_DEVICE)
        case = Case([resident.table], [0], rows[small.indices], small.offsets)
        assert_close(case.forward(resident), reference.output)
        assert_same(case.backward(resident, gradient)[0][0], rows)
        case.step(resident, gradient)
        updated = resident.copy(rows.tolist(), torch.empty_like(small.weights[0]), TO_HOST)
    assert_close([updated], reference.stepped(small.weights)[0])
    # A copy would take 4 GB. Behind the stand-in CUDA driver, the sanitizer takes an eighth of that.
    assert resident_peak() - peak < (2**30 if device.name.startswith("cuda") else 2**26)


def test_scratch_follows_the_lookups_and_not_the_rows(device):
    # The fallback's scratch is the CPU kernel's.
    name = "cpu" if device.route("embedding_bags_backward_apply").route == FALLBACK else device.name

    def scratch_bytes(rows, batch):
        device, blocks = Device(name, threads=2), []
        plain = c.byref(Device(name).context)

        @c.CFUNCTYPE(i32, P, u64, u64, c.POINTER(P))
        def allocate(_user, size, alignment, out):
            blocks.append(size)
            return lib.opdock_memory_allocate(plain, u64(size), u64(alignment), 0, out)

        free = c.CFUNCTYPE(i32, P, P)(lambda _user, base: lib.opdock_memory_free(plain, P(base), 0))
        device.context.scratch_allocate, device.context.scratch_free = c.cast(allocate, P), c.cast(free, P)
        case = make_case([(100, 4)], batch=batch)
        case.weights = [torch.zeros(rows, 4)]
        case.step(device, case.gradient())
        return sum(blocks)

    assert 0 < scratch_bytes(100, 100) == scratch_bytes(1_000_000, 100)
    assert scratch_bytes(100, 100) < scratch_bytes(100, 1000) < 12 * scratch_bytes(100, 100)
