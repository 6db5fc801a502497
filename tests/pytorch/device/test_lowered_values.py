"""Lowered operators on the values and arguments that young backends get wrong, against the CPU."""

import math
import re

import opdock
import pytest
import torch
from torch import special
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.with_primitives

INF, NAN = math.inf, math.nan
SIZES = [0, 1e-30, 1e-7, 0.1, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 7.3, 8, 12.6, 25.2, 80, 1000, 1e30, INF]
EDGES = torch.tensor([*SIZES, *(-float(size) for size in SIZES), NAN], dtype=torch.double)


def on_device(device, function, *arguments):
    moved = tree_map_only(torch.Tensor, lambda it: it.to(device), arguments)
    with opdock.device.forbid_fallback():
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*moved))


def by_name(names, *modules):
    found = [next(getattr(it, name) for it in modules if hasattr(it, name)) for name in names.split()]
    return pytest.mark.parametrize("function", found, ids=names.split())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 2e-5), (torch.double, 1e-11)])
@by_name(
    "acos acosh angle asin asinh atan atanh cosh digamma entr erfcx erfinv exp2 frac i0e i1e log10 log2 log_ndtr logit "
    "logsigmoid ndtri rsqrt scaled_modified_bessel_k0 scaled_modified_bessel_k1 sigmoid sign sinh softplus "
    "softshrink hardshrink",
    torch,
    special,
    functional,
)
def test_functions_are_accurate_from_zero_to_infinity(device, function, dtype, tolerance):
    x = EDGES.to(dtype)
    expected = function(x.double()).to(dtype)
    assert_close(on_device(device, function, x), expected, rtol=tolerance, atol=1e-37, equal_nan=True)


@by_name(
    "atan2 copysign floor_divide fmax fmin fmod heaviside hypot logaddexp maximum minimum nextafter remainder xlogy",
    torch,
)
def test_every_pair_of_edges(device, function):
    x = EDGES[EDGES.abs() != 1e-30].float()
    assert_close(on_device(device, function, x[:, None], x), function(x[:, None], x), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
@by_name("bitwise_left_shift bitwise_right_shift floor_divide fmod gcd mul pow remainder", torch)
def test_integers_wrap_and_round_as_on_the_cpu(device, function, dtype):
    x = torch.tensor([-(2**62) - 3, -127, -7, -2, -1, 1, 2, 3, 8, 63, 64, 2**24 + 1, 2**53 + 1]).to(dtype)
    assert torch.equal(on_device(device, function, x[:, None], x), function(x[:, None], x))


def half(*values):
    return torch.tensor(values, dtype=torch.half)


def overlapping(x):
    x[:, 0] += x[:, 1]
    x[:, :2].mul_(x[:, 2:])
    return x


TIES = torch.tensor([[1.0, 3, 3, 1], [NAN, 2, NAN, 5], [0, -0.0, 0, 0]])
GRID = torch.arange(12.0).view(3, 4)
EXACT = {
    "a factor past f16": (lambda x: (x * 131072, x / 1e5), half(0.25, 1e-3)),
    "a compared number is rounded": (lambda x: (x == 0.1, x > 0.1), half(0.1, 0.2)),
    "a compared integer wraps": (lambda x: (x == -1, x + 300), torch.tensor([255, 3], dtype=torch.uint8)),
    "promotion": (lambda x, y: (x + y, x * 2.5, x / 2, x + torch.tensor(1.0).double()), GRID.int(), torch.tensor(2)),
    "promotion rounds the input": (torch.sub, torch.tensor([2049]), half(2048)),
    "bool arithmetic": (lambda x: (x + x, x * x, ~x, x.sum(), x.max(), x.prod()), torch.tensor([True, False, True])),
    "out of a wider type": (lambda x: torch.mul(x, x, out=x.new_empty(0).double()), half(0.1, 300)),
    "first of equals": (lambda x: (x.argmax(1), x.argmin(), x.t().argmax(), *x.max(1), *x.min(0)), TIES),
    "NaN spreads": (lambda x: (x.amax(1), x.clamp(1, 2), x.relu(), x.clamp(max=NAN), x.nansum(1)), TIES),
    "reducing nothing": (lambda x: (x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(0), x.norm(), x.amax(1)), GRID[:0]),
    "a wide accumulator": (lambda x: (x.sum(), x.mean(), x @ x), torch.ones(4096, dtype=torch.bfloat16)),
    "the mean of ones": (torch.mean, torch.ones(41)),
    "variance far from zero": (lambda x: torch.var_mean(x + 1e7), torch.tensor([0.0, 1, 2])),
    "i64 past 2^53": (lambda x: (x.sum(), x @ x, x.max(), x + (2**60 + 1)), torch.tensor([2**53 + 1, 2])),
    "beta 0 over NaN": (
        lambda x: (x[:, :3].addmm(x[2:].t()[:3], x[2:, :3], beta=0), x.addr(x[:, 1], x[0], beta=0)),
        TIES,
    ),
    "whole logarithms": (lambda x: (x.exp2(), x.exp2().log2(), *x.exp2().frexp()), torch.arange(-140.0, 128)),
    "ends of lerp": (lambda x: (x.lerp(x.flip(0), 0), x.lerp(x.flip(0), 1)), torch.tensor([0.1, 1e8])),
    "negative floats to u8": (lambda x: (x.byte(), x.bool(), x.long()), torch.tensor([-1.5, -0.0, 0.5, 200])),
    "columns of one matrix": (overlapping, GRID),
    "filling an expanded tensor": (lambda x: x[0].expand(2, 4).fill_(2), GRID),
    "ranges": (
        lambda x: (
            torch.arange(2**24 - 2, 2**24 + 6, device=x.device),
            torch.arange(1e-3, 1, 0.3, device=x.device),
            torch.linspace(-3.3, 0, 7, device=x.device)[::6],
        ),
        GRID,
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_results(device, name):
    function, *arguments = EXACT[name]
    actual = on_device(device, function, *arguments)
    assert_close(actual, function(*(it.clone() for it in arguments)), rtol=0, atol=0, equal_nan=True)


@by_name("neg abs ceil trunc round sinh asinh atanh erfinv sqrt", torch)
def test_zero_keeps_its_sign(device, function):
    x = torch.tensor([0.0, -0.0])
    assert torch.equal(on_device(device, function, x).signbit(), function(x).signbit())


def test_results_have_the_cpus_strides(device):
    def strides(x):
        results = [x * 2, x + x[0], x.half(), x > 0, x.masked_fill(x > 0, 1), x.sum(1), functional.gelu(x)]
        return [result.stride() for result in results]

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert on_device(device, strides, x) == strides(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x[:, :2],
        lambda x: x[0].mul_(x),
        lambda x: x.view(-1)[1:].mul_(x.view(-1)[:-1]),
        lambda x: x[0].expand(2, 4).mul_(2),
        lambda x: x.long().mul_(0.5),
        lambda x: x.long() // 0,
        lambda x: x.long() ** -1,
        lambda x: x.bool() - x.bool(),
        lambda x: x.long().sub(1, alpha=0.5),
        lambda x: x & x,
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.half().fill_(1e9),
        lambda x: x[:0].amax(0),
        lambda x: x.sum((0, 0)),
        lambda x: x.long().mean(),
        lambda x: x @ x,
        lambda x: x @ x.t().half(),
        lambda x: x.uniform_(1, 0),
        lambda x: x.byte().random_(0, 300),
        lambda x: torch.arange(1, 0, device=x.device),
    ],
)
def test_an_invalid_call_raises_as_on_the_cpu(device, function):
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        function(GRID.clone())
    with pytest.raises(on_cpu.type, match=re.escape(str(on_cpu.value)[:40])):
        on_device(device, function, GRID)


@pytest.mark.parametrize("function", [torch.complex, torch.polar])
@pytest.mark.parametrize("first", [torch.float32, torch.int32])
def test_an_integer_is_no_part_of_a_complex_number(device, function, first):
    with pytest.raises(RuntimeError, match="Expected both inputs"):
        function(torch.ones(2, dtype=first, device=device), torch.ones(2, dtype=torch.int32, device=device))


def test_a_long_segment_of_bf16_is_summed_in_f32(device):
    def total(data, lengths):
        return torch.segment_reduce(data, "sum", lengths=lengths)

    result = on_device(device, total, torch.ones(512, dtype=torch.bfloat16), torch.tensor([512]))
    assert (result.dtype, result.tolist()) == (torch.bfloat16, [512])
