"""`gather` and `scatter` against NumPy, whose `ufunc.at` applies elements one at a time."""

import functools
import math
import random

import numpy
import pytest
import torch
from opdock_ctypes import OpdockError
from opdock_programs import INDEX_FLAGS, REDUCTIONS
from primitives_support import ELEMENTS, Output, also_on_opencl, assert_same, each, sample, scrambled
from primitives_support import device as device

FROM_END, SKIP, ANY_ORDER = (INDEX_FLAGS[name] for name in ("from_end", "skip", "any_order"))
RULES = {"sum": numpy.add, "product": numpy.multiply, "min": numpy.minimum, "max": numpy.maximum}

# Each is the table's shape, the values' shape, and each index's.
CASES = {
    "one": ((5,), (), [()]),
    "elements": ((50, 1), (1300,), [(1300,)]),
    "rows": ((20, 1, 37), (90, 37), [(90, 1)]),
    "repeated_rows": ((7, 1, 3), (600, 3), [(600, 1)]),
    "one_row": ((4, 600), (600,), [()]),
    "columns": ((20, 6, 1), (6, 90), [(90,)]),
    "along_rows": ((11, 23, 1), (23, 40), [(23, 40)]),
    "along_columns": ((11, 1, 40), (23, 40), [(23, 40)]),
    "one_for_each_row": ((11, 23), (23,), [(23,)]),
    "three_indices": ((3, 4, 5, 1, 1, 6), (7, 8, 6), [(7, 1, 1), (8, 1), (7, 8, 1)]),
    "one_place": ((3, 1, 1), (9, 70), [()]),
    "batches": ((9, 3, 1, 1, 4), (3, 5, 6, 4), [(3, 5, 6, 1)]),
    "empty": ((5, 1, 3), (0, 3), [(0, 1)]),
    "many_elements": ((3001, 1), (70_001,), [(70_001,)]),
    "many_rows": ((300, 1, 70), (1500, 70), [(1500, 1)]),
    "many_along_rows": ((50, 301, 1), (301, 333), [(301, 333)]),
    "many_along_columns": ((50, 1, 333), (301, 333), [(301, 333)]),
}


def make_indices(table_shape, index_shapes):
    dtypes = [torch.int64, torch.int32, torch.int64]
    return [
        torch.randint(-size, size, shape, dtype=it)
        for size, shape, it in zip(table_shape, index_shapes, dtypes, strict=False)
    ]


def places(table_shape, shape, indices):
    """Each element's place in the flattened table."""
    numbers = torch.arange(math.prod(table_shape)).view(table_shape).expand(*table_shape[: len(indices)], *shape)
    positions = torch.meshgrid(*map(torch.arange, shape), indexing="ij") if shape else ()
    return numbers[(*(index.long().expand(shape) for index in indices), *positions)]


def scattered(table, values, indices, reduction):
    result = table.flatten().clone()
    where = places(table.shape, values.shape, indices).flatten()
    if not reduction:
        last = torch.full(result.shape, -1).scatter_reduce(0, where, torch.arange(len(where)), "amax")
        result[last >= 0] = values.flatten()[last[last >= 0]]
    elif table.dtype == torch.bfloat16:
        for place, value in zip(where, values.flatten(), strict=False):
            result[place] = float(RULES[reduction](result[place].item(), value.item()))
    else:
        with numpy.errstate(all="ignore"):
            RULES[reduction].at(result.numpy(), where.numpy(), values.flatten().numpy())
    return result.view(table.shape)


def layouts(name):
    """Pairs of a random generator and a function that lays a tensor out: contiguously first."""
    yield random.Random(0), lambda tensor: tensor
    for seed in range(0 if name.startswith("many") else 2):
        generator = random.Random(seed)
        yield generator, functools.partial(scrambled, generator=generator)


@also_on_opencl
@each("name", CASES)
def test_gather(device, name):
    table_shape, shape, index_shapes = CASES[name]
    for generator, lay_out in layouts(name):
        table, indices = torch.randn(table_shape), make_indices(table_shape, index_shapes)
        output = Output(torch.zeros(shape), generator)
        arguments = dict(input=lay_out(table), indices=list(map(lay_out, indices)), output=output.argument)
        device.call("gather", flags=FROM_END, **arguments)
        assert_same(output.read(), table.flatten()[places(table_shape, shape, indices)])


@also_on_opencl
@each("reduction", [None, "sum"])
@each("name", CASES)
def test_scatter_gives_the_bits_of_one_element_at_a_time(device, name, reduction):
    table_shape, shape, index_shapes = CASES[name]
    for generator, lay_out in layouts(name):
        table, values = torch.randn(table_shape), torch.randn(shape)
        indices, output = make_indices(table_shape, index_shapes), Output(table, generator)
        arguments = dict(input=lay_out(values), indices=list(map(lay_out, indices)), output=output.argument)
        device.call("scatter", reduction=REDUCTIONS.get(reduction), flags=FROM_END, **arguments)
        assert_same(output.read(), scattered(table, values, indices, reduction))


@also_on_opencl
@each("reduction", [None, "sum"])
@each("name", ["rows", "many_elements", "along_rows"])
def test_scatter_in_any_order_loses_nothing(device, name, reduction):
    table_shape, shape, index_shapes = CASES[name]
    table, indices = sample(table_shape), make_indices(table_shape, index_shapes)
    # Writes to one place agree, so it does not matter which wins.
    values = sample(shape) if reduction else places(table_shape, shape, indices).float()
    expected = scattered(table, values, indices, reduction)
    arguments = dict(input=values, indices=indices, reduction=REDUCTIONS.get(reduction), output=table)
    device.call("scatter", flags=FROM_END | ANY_ORDER, **arguments)
    assert_same(table, expected)


@each("dtype", ELEMENTS)
def test_every_dtype_and_reduction(device, dtype):
    def draw(shape):
        return (3 * torch.randn(shape)).to(dtype) if dtype.is_floating_point else sample(shape, dtype)

    table, index, values = draw((6, 1, 5)), torch.randint(6, (20, 1)), draw((20, 5))
    if dtype.is_floating_point:
        table[0, 0, 0] = values[3, 1] = math.nan
    gathered = torch.empty_like(values)
    device.call("gather", input=table, indices=[index], output=gathered)
    assert_same(gathered, table[index[:, 0], 0])
    for reduction in [None, *RULES]:
        output = table.clone()
        device.call("scatter", input=values, indices=[index], reduction=REDUCTIONS.get(reduction), output=output)
        assert_same(output, scattered(table, values, [index], reduction), reduction)


@also_on_opencl
@each("width", [1, 40])
@pytest.mark.parametrize("bad, flags", [(5, 0), (-1, 0), (-6, FROM_END), (2**32 + 1, 0), (-(2**63), FROM_END)])
def test_an_index_out_of_range_touches_nothing_and_is_reported(device, bad, flags, width):
    index = torch.tensor([[4], [bad], [0]])

    def call(name, skip, **arguments):
        if skip:
            return device.call(name, indices=[index], flags=flags | skip, **arguments)
        with pytest.raises(OpdockError, match=r"OPDOCK_OUT_OF_RANGE.*out of range"):
            device.call(name, indices=[index], flags=flags, **arguments)
        device.synchronize()

    for skip in (0, SKIP):
        memory, values = torch.ones(7, 1, width), torch.full((3, width), 9.0)
        call("gather", skip, input=memory[1:6], output=values)
        assert_same(values, torch.tensor([[1.0], [0.0], [1.0]]).expand(3, width))
        call("scatter", skip, input=torch.ones(3, width), reduction=REDUCTIONS["sum"], output=memory[1:6])
        assert_same(memory[:, 0], torch.tensor([1.0, 2, 1, 1, 1, 2, 1])[:, None].expand(7, width))


def test_nothing_is_in_range_of_an_empty_table(device):
    arguments = dict(input=torch.empty(0, 1), indices=[torch.zeros(2, dtype=torch.int64)], output=torch.ones(2))
    with pytest.raises(OpdockError, match="OPDOCK_OUT_OF_RANGE"):
        device.call("gather", **arguments)
    device.call("gather", flags=SKIP, **arguments)
    assert_same(arguments["output"], torch.zeros(2))


def test_indices_are_exact_where_f32_is_not(device):
    table, output = torch.zeros(2**24 + 2, 1, dtype=torch.uint8), torch.empty(2, dtype=torch.uint8)
    table[-1] = 7
    device.call("gather", input=table, indices=[torch.tensor([2**24 + 1, 2**24])], output=output)
    assert output.tolist() == [7, 0]
