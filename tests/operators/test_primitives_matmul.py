"""`matmul` against PyTorch in f64."""

import math
import random

import pytest
import torch
from opdock_programs import widened
from primitives_support import FLOATS, INTEGERS, Output, also_on_opencl, assert_same, each, sample, scrambled
from primitives_support import device as device

# Rows, depth and columns: vectors, ragged edges of tiles, more than one block of each, and a depth that is split.
SIZES = [(1, 1, 1), (1, 1100, 1), (1, 77, 530), (530, 77, 1), (3, 130, 70), (70, 130, 2), (40, 1, 50), (67, 35, 131)]
SIZES += [(33, 1100, 17), (530, 9, 20), (20, 9, 530), (64, 64, 64), (5, 40_000, 9)]


def expected_product(a, b, c=None, alpha=1.0, beta=0.0, dtype=None):
    addend = beta * c.double() if beta else 0
    return (alpha * (a.double() @ b.double()) + addend).to(dtype or a.dtype)


def by_columns(matrix):
    return matrix.mT.contiguous().mT


@also_on_opencl
@each("sizes", SIZES)
def test_every_transpose(device, sizes):
    rows, depth, columns = sizes
    a, b = sample((rows, depth)), sample((depth, columns))
    for case in range(8):
        tensors = [a, b, torch.full((rows, columns), math.nan)]
        tensors = [by_columns(tensor) if case >> bit & 1 else tensor for bit, tensor in enumerate(tensors)]
        device.call("matmul", a=tensors[0], b=tensors[1], alpha=1.0, output=tensors[2])
        assert_same(tensors[2], expected_product(a, b), case)


@also_on_opencl
def test_any_strides_with_an_addend(device):
    check_any_strides(device, torch.float32)


@each("dtype", FLOATS[1:])
def test_other_floats(device, dtype):
    check_any_strides(device, dtype)


def check_any_strides(device, dtype):
    for seed, (rows, depth, columns) in enumerate(SIZES):
        generator = random.Random(seed)
        output_dtype = generator.choice([dtype, widened(dtype)])
        a, b = sample((2, rows, depth), dtype), sample((2, depth, columns), dtype)
        c = sample(generator.choice([(columns,), (rows, 1), (2, rows, columns), ()]), output_dtype)
        output = Output(torch.zeros(2, rows, columns, dtype=output_dtype), generator)
        inputs = {name: scrambled(tensor, generator) for name, tensor in dict(a=a, b=b, c=c).items()}
        device.call("matmul", **inputs, alpha=-0.5, beta=2.0, output=output.argument)
        assert_same(output.read(), expected_product(a, b, c, -0.5, 2.0, output_dtype), seed)


@also_on_opencl
@pytest.mark.parametrize(
    "a_batch, b_batch",
    [((5,), ()), ((), (5,)), ((3, 1), (1, 4)), ((2, 1, 3, 1, 2), (1, 3, 1, 2, 2)), ((300,), (300,)), ((0, 2), (2,))],
    ids=str,
)
def test_batches_are_broadcast(device, a_batch, b_batch):
    generator = random.Random(0)
    a, b = sample((*a_batch, 9, 6)), sample((*b_batch, 6, 18))
    expected = expected_product(a, b)
    output = Output(torch.zeros_like(expected), generator)
    device.call("matmul", a=a, b=scrambled(b, generator), alpha=1.0, output=output.argument)
    assert_same(output.read(), expected)


@also_on_opencl
def test_operands_may_repeat_their_elements(device):
    a, b, output = sample((40, 1)).expand(40, 30), sample((100,)).unfold(0, 40, 2)[:30], torch.empty(40, 40)
    device.call("matmul", a=a, b=b, alpha=1.0, output=output)
    assert_same(output, expected_product(a, b))


@also_on_opencl
@each("dtype", [torch.float32, torch.bfloat16])
@each("sizes", [(1, 50, 40), (37, 600, 41), (5, 0, 7)])
def test_the_addend_may_be_the_output_and_is_not_read_if_beta_is_zero(device, sizes, dtype):
    rows, depth, columns = sizes
    a, b, c = sample((rows, depth), dtype), sample((depth, columns), dtype), sample((rows, columns), dtype)
    expected = expected_product(a, b, c, 2.0, -1.0)
    device.call("matmul", a=a, b=b, c=c, alpha=2.0, beta=-1.0, output=c)
    assert_same(c, expected)
    device.call("matmul", a=a, b=b, c=c.fill_(math.nan), alpha=1.0, beta=0.0, output=c)
    assert_same(c, expected_product(a, b))


@also_on_opencl
def test_an_infinity_stays_in_its_row_and_column(device):
    a, b, output = torch.ones(19, 21), torch.ones(21, 35), torch.empty(19, 35)
    a[-1, -1], b[-1, -1] = math.inf, math.nan
    device.call("matmul", a=a, b=b, alpha=1.0, output=output)
    assert_same(output, expected_product(a, b))


@each("dtype", [torch.float32, torch.float64])
def test_rounding_errors_are_small_and_repeat(device, dtype):
    a, b = torch.randn(130, 300, dtype=dtype), torch.randn(300, 140, dtype=dtype)
    outputs = torch.empty(2, 130, 140, dtype=dtype)
    for output in outputs:
        device.call("matmul", a=a, b=b, alpha=0.1, output=output)
    assert_same(outputs[0], outputs[1])
    torch.testing.assert_close(outputs[0], expected_product(a, b, alpha=0.1), rtol=0, atol=200 * torch.finfo(dtype).eps)


@each("dtype", [*INTEGERS, torch.bool])
def test_integers_are_exact_and_wrap(device, dtype):
    a, b, c = sample((2, 9, 5), dtype), sample((5, 11), dtype), sample((11,), dtype)
    if dtype == torch.int64:
        a += 2**53
    output = torch.empty(2, 9, 11, dtype=dtype)
    device.call("matmul", a=a, b=b, c=c, alpha=7.0, beta=2.0, output=output)
    assert_same(output, (7 * a.long() @ b.long() + 2 * c.long()).to(dtype))
