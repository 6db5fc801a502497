"""What the tests of the five primitives share: devices, values and layouts."""

import contextlib
import ctypes as c
import functools
import math
import os
import tempfile

import bare_adapter
import opdock_ctypes
import pytest
import torch
from opdock_ctypes import Device, Flipped, P, i32, lib, u64

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
ELEMENTS = [*FLOATS, *INTEGERS, torch.bool]
OUT_OF_MEMORY = 5

# `bare` has three functions and no kernel, so it falls back.
KINDS = os.environ.get("OPDOCK_TEST_KINDS", "cpu sim fixed bare").split()


@functools.cache
def open_device(kind):
    if kind == "bare":
        with tempfile.TemporaryDirectory() as folder:
            opdock_ctypes.load_adapter(bare_adapter.compile_into(folder))
    opdock_ctypes.device(kind)
    return Device(kind, threads=3)


@pytest.fixture(params=KINDS)
def device(request):
    torch.manual_seed(0)
    return open_device(request.param)


def on(*kinds):
    """Runs a test on these kinds of device, in place of `KINDS`."""
    return pytest.mark.parametrize("device", kinds, indirect=True)


# A driver takes a while to compile each program, so OpenCL runs only the tests that need few.
also_on_opencl = on(*dict.fromkeys([*KINDS, "opencl"]))


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda value: str(value).removeprefix("torch."))


def sample(shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in any order. Bools are random."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(0 if dtype == torch.uint8 else -4, 5, shape).to(dtype)


def edges(dtype):
    """The values on which implementations tend to differ."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [least, least + 1, -129, -7, -2, -1, 0, 1, 2, 3, 7, 31, 32, 64, 300, 2**24 + 1, 2**53 + 1, most]
        return torch.tensor([value for value in values if least <= value <= most], dtype=dtype)
    sizes = [0.0, 1e-20, 1e-4, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.25, 80.0, 300.7, 7e4, 2.0**31, 1e19, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def scrambled(values, generator):
    """The same values, in memory with a random order of dimensions, gaps and negative strides."""
    dims = range(values.dim())
    order = generator.sample(dims, len(dims))
    steps = [generator.choice([1, 1, 1, 2]) for _ in dims]
    flips = [dim for dim in dims if generator.random() < 0.2]
    memory = torch.ones([values.shape[dim] * steps[dim] + generator.randrange(2) for dim in order], dtype=values.dtype)
    view = memory.permute([order.index(dim) for dim in dims])
    view = view[tuple(slice(0, size * step, step) for size, step in zip(values.shape, steps, strict=True))]
    view.copy_(values.flip(flips))
    return Flipped(view, *flips)


class Output:
    """A scrambled output, which checks that the gaps between its elements stay as they were."""

    def __init__(self, initial, generator):
        self.argument = scrambled(initial, generator)

    def read(self):
        return read_output(self.argument)


def read_output(flipped):
    """Its values. The gaps between its elements must still hold 1."""
    view = flipped.tensor
    values = view.flip(flipped.dims).clone()
    memory = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage())
    view.fill_(1)
    assert (memory == 1).all(), "an element between the output's was written"
    return values


@contextlib.contextmanager
def measured_scratch(device, most=math.inf):
    """Gives a list of the scratch memory in use, in bytes, after each allocation. There is no more than `most`."""
    sizes, totals = {}, []
    plain = type(device.context)(device.context.struct_size, device.handle)

    @c.CFUNCTYPE(i32, P, u64, u64, c.POINTER(P))
    def allocate(_user, size, alignment, out):
        if sum(sizes.values()) + size > most:
            return lib.opdock_fail(OUT_OF_MEMORY, b"no scratch is left")
        status = lib.opdock_memory_allocate(c.byref(plain), u64(size), u64(alignment), 0, out)
        sizes[out[0]] = size
        totals.append(sum(sizes.values()))
        return status

    @c.CFUNCTYPE(i32, P, P)
    def free(_user, base):
        del sizes[base]
        return lib.opdock_memory_free(c.byref(plain), P(base), 0)

    device.context.scratch_allocate, device.context.scratch_free = c.cast(allocate, P), c.cast(free, P)
    try:
        yield totals
    finally:
        device.context.scratch_allocate = device.context.scratch_free = None
    assert not sizes, "scratch memory was not freed"


def assert_same(actual, expected, case=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{case}\n{text}")
