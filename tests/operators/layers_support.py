"""What the tests of the layers share: seeded data in any layout, and the comparison with PyTorch in f64."""

import ctypes as c
import math
import os
import random

import pytest
import torch
from opdock_ctypes import Flipped, check, lib
from primitives_support import FLOATS, open_device, read_output, scrambled

FORBID_FALLBACK = 2
CEIL, COUNT_PADDING, ADAPTIVE = 1, 2, 4
CAUSAL, CAUSAL_FROM_END = 1, 2

# `fixed` has no f64, and aborts on a tensor that leaves its allocation. `bare` has no kernels, so it falls back.
DEVICES = {"host": "cpu", "sim": "sim", "fixed": "fixed", "bare": "bare", "opencl": "opencl"}
# Multiplies the number of random cases, as `make test-layers` does.
EFFORT = float(os.environ.get("OPDOCK_TEST_EFFORT", "1"))
SHARES = {"cpu": 1, "sim": 0.5, "fixed": 0.25, "bare": 0.1, "opencl": 0.1}


@pytest.fixture(params=["host", "sim", "fixed", "bare"])
def device(request):
    torch.manual_seed(0)
    opened = open_device(DEVICES[request.param])
    check(lib.opdock_debug_set(FORBID_FALLBACK, b"" if request.param == "bare" else b"*"))
    yield opened
    check(lib.opdock_debug_set(FORBID_FALLBACK, b""))


def on(*names):
    return pytest.mark.parametrize("device", names, indirect=True)


def widened(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def cases(device, count):
    """Seeded cases, of which a slower device gets fewer. Each kind of device gets others."""
    dtypes = {"fixed": [dtype for dtype in FLOATS if dtype != torch.float64], "opencl": [torch.float32]}
    for number in range(math.ceil(count * EFFORT * SHARES[device.name])):
        seed = f"{device.name} {number}"
        yield Case(device, random.Random(seed).choice([torch.float32, *dtypes.get(device.name, FLOATS)]), seed)


class Case:
    def __init__(self, device, dtype=torch.float32, seed="", layout=None):
        self.device, self.dtype, self.seed = device, dtype, seed
        self.random = random.Random(f"case {seed}")
        self.layout = layout or self.random.choice(["contiguous", "channels_last", "scrambled", "mixed"])

    def values(self, *shape, dtype=None):
        """In f64, which holds the dtype's values exactly, ready for autograd."""
        return torch.randn(shape).to(dtype or self.dtype).double().requires_grad_()

    def maybe(self, value):
        return value if self.random.random() < 0.7 else None

    def integers(self, count, least, most):
        return [self.random.randint(least, most) for _ in range(count)]

    def lay_out(self, values):
        layouts = ["contiguous", "channels_last", "scrambled"]
        layout = self.random.choice(layouts) if self.layout == "mixed" else self.layout
        if layout == "scrambled":
            return scrambled(values, self.random)
        if layout == "channels_last" and values.dim() > 2:
            return Flipped(values.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1))
        return Flipped(values.clone(memory_format=torch.contiguous_format))

    def check(self, operator, expected, dtypes=(), slack=1, **arguments):
        """Calls the operator, and compares the outputs that `expected` has values for.

        Floats in f64 are given the case's dtype, unless `dtypes` names another.
        """

        def convert(name, values):
            dtype = dict(dtypes).get(name, self.dtype) if values.dtype == torch.float64 else values.dtype
            return values.detach().to(dtype)

        inputs = {name: convert(name, it) if torch.is_tensor(it) else it for name, it in arguments.items()}
        outputs = {}
        for name, values in expected.items():
            if values is not None:
                poison = math.nan if values.is_floating_point() else -7
                outputs[name] = self.lay_out(torch.full_like(convert(name, values), poison))
        laid_out = {name: self.lay_out(it) if torch.is_tensor(it) else it for name, it in inputs.items()}
        self.device.call(operator, **laid_out, **outputs)
        shapes = {name: list(it.shape) if torch.is_tensor(it) else it for name, it in inputs.items()}
        for name, output in outputs.items():
            context = f"{name} of {operator}, case '{self.seed}', {self.dtype}, {self.layout}: {shapes}"
            assert_close(read_output(output), expected[name].detach(), widened(self.dtype), slack, context)


def assert_close(actual, expected, computed_in, slack, context):
    """Allows one rounding to the output's dtype, and a few in the widened type of the result's largest terms."""
    rtol = atol = 0
    if actual.is_floating_point():
        finite = expected[expected.isfinite()].abs()
        rtol = torch.finfo(actual.dtype).eps / 2
        atol = 16 * slack * torch.finfo(computed_in).eps * max(1, finite.max().item() if finite.numel() else 0)
        actual = actual.double()
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda it: f"{context}\n{it}"
    )


def gradients(output, grad_output, *inputs):
    """One for each input, or `None` for an input that is `None`."""
    found = iter(torch.autograd.grad(output, [it for it in inputs if it is not None], grad_output))
    return [None if it is None else next(found) for it in inputs]


class Meter:
    """Measures the scratch that calls hold on a device."""

    Allocate = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_uint64, c.c_uint64, c.c_void_p)
    Free = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p)

    def __init__(self, device):
        self.device, self.held, self.peak, self.allocations = device, {}, 0, 0
        self.hooks = self.Allocate(self.allocate), self.Free(self.free)

    def __enter__(self):
        context = self.device.context
        context.scratch_allocate, context.scratch_free = (c.cast(hook, c.c_void_p) for hook in self.hooks)
        return self

    def __exit__(self, *_):
        self.device.context.scratch_allocate = self.device.context.scratch_free = None
        assert not self.held, "scratch was not freed"

    def allocate(self, _user, size, alignment, out):
        context = c.byref(self.device.context)
        status = lib.opdock_memory_allocate(context, c.c_uint64(size), c.c_uint64(alignment), 0, c.c_void_p(out))
        self.held[c.c_void_p.from_address(out).value] = size
        self.peak = max(self.peak, sum(self.held.values()))
        self.allocations += 1
        return status

    def free(self, _user, base):
        del self.held[base]
        return lib.opdock_memory_free(c.byref(self.device.context), c.c_void_p(base), 0)
