"""`map_reduce` against PyTorch."""

import math
import random

import pytest
import torch
from opdock_ctypes import Device, OpdockError
from opdock_programs import REDUCTIONS, Program, trace, widened
from primitives_support import ELEMENTS, Output, also_on_opencl, assert_same, each, on, sample, scrambled
from primitives_support import device as device

# Each is a shape and the dimensions to reduce.
CASES = [
    ((), ()),
    ((5, 7), ()),
    ((1,), (0,)),
    ((9001,), (0,)),
    ((7, 1100), (1,)),
    ((1100, 7), (0,)),
    ((1100, 3), (1,)),
    ((19, 600), (0,)),
    ((45, 33), (1,)),
    ((9, 5, 37), (0, 2)),
    ((9, 37, 5), (1,)),
    ((3, 4, 2, 5, 3), (0, 2, 3)),
    ((0, 5), (1,)),
]
SPLIT_CASES = [((150_001,), (0,)), ((2, 70_001), (1,)), ((30_011, 5), (0,)), ((140, 520), (0,)), ((99, 2, 700), (0, 2))]


def kept_shape(shape, dims):
    return [1 if dim in dims else size for dim, size in enumerate(shape)]


def run(device, reduction, dims, inputs, outputs, function=lambda a: a, **arguments):
    arguments.setdefault("program", trace(function, inputs, outputs))
    arguments |= dict(reduction=REDUCTIONS[reduction], dimensions=sum(1 << dim for dim in dims))
    device.call("map_reduce", inputs=inputs, outputs=outputs, **arguments)


def reduced(device, reduction, values, dims, dtype=None):
    output = torch.empty(kept_shape(values.shape, dims), dtype=dtype or values.dtype)
    run(device, reduction, dims, [values], [output])
    return output


def as_rows(values, dims):
    """With the reduced dimensions flattened into one more, at the end."""
    count = math.prod(values.shape[dim] for dim in dims)
    moved = values.movedim(dims, tuple(range(-len(dims), 0)))
    return moved.reshape(*kept_shape(values.shape, dims), count)


@also_on_opencl
@pytest.mark.parametrize("shape, dims", CASES + SPLIT_CASES, ids=str)
def test_sums_over_layouts(device, shape, dims):
    for seed in range(3 if (shape, dims) in CASES else 1):
        generator = random.Random(seed)
        values, weights = sample(shape), sample([generator.choice([1, size]) for size in shape])
        outputs = [Output(torch.zeros(kept_shape(shape, dims)), generator) for _ in range(2)]
        inputs = [scrambled(values, generator) if seed else values, weights]
        run(device, "sum", dims, inputs, [it.argument for it in outputs], lambda a, b: (a, a * b))
        expected = [as_rows(terms, dims).sum(-1) for terms in (values, values * weights)]
        assert_same([output.read() for output in outputs], expected, seed)


@pytest.mark.parametrize("shape, dims", CASES + SPLIT_CASES, ids=str)
def test_positions_are_of_the_first_extreme_or_nan(device, shape, dims):
    for seed, reduction in enumerate(["min", "max"]):
        generator = random.Random(seed)
        count = max(1, math.prod(shape[dim] for dim in dims))
        # A few ties and NaNs in each reduction, anywhere in it.
        values = (torch.rand(shape) * count / 4).floor() * (-1) ** seed
        values[torch.rand(shape) < 0.7 / count] = math.nan
        values[torch.rand(shape) < 0.3 / count] = -0.0
        output = Output(torch.zeros(kept_shape(shape, dims)), generator)
        positions = Output(torch.zeros(kept_shape(shape, dims), dtype=torch.int64), generator)
        run(device, reduction, dims, [scrambled(values, generator)], [output.argument], positions=positions.argument)
        expected = getattr(as_rows(values, dims), reduction)(-1)
        assert_same((output.read(), positions.read()), tuple(expected), reduction)


@each("dtype", ELEMENTS)
@each("reduction", ["sum", "product", "min", "max"])
def test_every_reduction_and_dtype(device, reduction, dtype):
    values = sample((40, 37), dtype)
    if dtype == torch.bool:
        values = (torch.rand(40, 37) < 0.02) ^ (reduction in ("product", "min"))
    elif reduction == "product":
        # Powers of two for floats, and odd numbers for integers, which then wrap.
        values = 2.0 ** (values.sign()) if dtype.is_floating_point else values | 1
    exact = values.double() if dtype.is_floating_point else values.long()
    rule = {"sum": torch.sum, "product": torch.prod, "min": torch.amin, "max": torch.amax}[reduction]
    for dim in (0, 1):
        assert_same(reduced(device, reduction, values, (dim,)), rule(exact, dim, keepdim=True).to(dtype), dim)


@each("reduction", ["min", "max"])
def test_one_nan_anywhere_makes_an_extreme_nan(device, reduction):
    values = torch.randn(70, 70).fill_diagonal_(math.nan)
    assert all(reduced(device, reduction, values, (dim,)).isnan().all() for dim in (0, 1))


def test_infinities_are_ordinary_values(device):
    values = torch.full((2, 40), -math.inf)
    output, positions = torch.empty(2, 1), torch.empty(2, 1, dtype=torch.int64)
    run(device, "max", (1,), [values], [output], positions=positions)
    assert output.tolist() == [[-math.inf]] * 2 and positions.tolist() == [[0]] * 2
    assert reduced(device, "sum", values, (0, 1)).item() == -math.inf


def test_reducing_nothing(device):
    nothing = torch.empty(3, 0)
    assert_same(reduced(device, "sum", nothing, (1,)), torch.zeros(3, 1))
    assert_same(reduced(device, "product", nothing, (1,)), torch.ones(3, 1))
    with pytest.raises(OpdockError, match="no minimum or maximum of nothing"):
        reduced(device, "max", nothing, (1,))


@each("dtype", [torch.float16, torch.bfloat16, torch.uint8])
def test_the_accumulator_is_wide(device, dtype):
    assert reduced(device, "sum", torch.ones(5001, dtype=dtype), (0,), widened(dtype)).item() == 5001


@pytest.mark.parametrize("shape, dims", [((1_000_000,), (0,)), ((250_000, 4), (0,))], ids=str)
def test_a_long_sum_does_not_drift(device, shape, dims):
    # A running sum of these is off by 0.1% or more.
    values = torch.full(shape, 0.1)
    expected = values.double().sum(dims, keepdim=True).float()
    torch.testing.assert_close(reduced(device, "sum", values, dims), expected, rtol=2e-5, atol=0)


@on("cpu")
@pytest.mark.parametrize("shape, dims", SPLIT_CASES, ids=str)
def test_bits_do_not_depend_on_the_number_of_threads(device, shape, dims):
    values = torch.randn(shape)
    assert_same(reduced(Device("cpu", threads=1), "sum", values, dims), reduced(device, "sum", values, dims))


def test_counters_and_scalars_reach_the_program(device):
    program = Program()
    program.store(torch.int64, program.load(torch.int64) * program.counter() + program.scalar(torch.int64))
    values, output = sample((30, 6, 50), torch.int64).permute(2, 1, 0), torch.empty(1, 6, 1, dtype=torch.int64)
    run(device, "sum", (0, 2), [values], [output], program=program, counters=[7, 180, 30, 1], integers=[2**40])
    assert_same(output, (values * (7 + torch.arange(9000).view(50, 6, 30)) + 2**40).sum((0, 2), keepdim=True))
