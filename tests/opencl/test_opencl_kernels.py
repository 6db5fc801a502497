"""The kernels against torch, at the sizes where a launch changes its shape. Each test needs few programs.

`make test-opencl` runs this file in both styles.
"""

import math
import os
import random

import opdock_ctypes
import pytest
import torch
from opdock_ctypes import Flipped
from opdock_programs import REDUCTIONS, Program, trace


@pytest.fixture
def device():
    torch.manual_seed(0)
    device = opdock_ctypes.device("opencl")
    yield device
    assert device.route("map").fallback_calls == device.route("map_reduce").fallback_calls == 0


def mapped(device, function, inputs, outputs):
    device.call("map", program=trace(function, inputs, outputs), inputs=inputs, outputs=outputs)
    return outputs


def scrambled(shape, generator):
    """Whole numbers, in a random order of dimensions, with gaps in some."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 1, 2]) for _ in shape]
    storage = torch.randint(-9, 10, [shape[dim] * steps[dim] for dim in order]).float()
    view = storage.permute([order.index(dim) for dim in range(len(shape))])
    return view[tuple(slice(None, None, step) for step in steps)]


def random_shape(generator, most_elements):
    shape = [generator.choice([1, 2, 3, 7, 15, 16, 17, 40, 300, 1025, 5000]) for _ in range(generator.randint(1, 5))]
    return shape if math.prod(shape) <= most_elements else random_shape(generator, most_elements)


def test_map_over_random_layouts(device):
    generator = random.Random(0)
    for _ in range(150):
        shape = random_shape(generator, 100_000)
        a, output = scrambled(shape, generator), scrambled(shape, generator)
        b = scrambled([generator.choice([1, size]) for size in shape], generator).half()
        mapped(device, lambda a, b: a * 32 + b, [a, b], [output])
        assert torch.equal(output, a * 32 + b), (shape, a.stride(), b.stride(), output.stride())


def test_every_length_of_a_row_is_written_and_no_more(device):
    for length in range(1, 34):
        values, padded = torch.randint(1, 99, (2, 40), dtype=torch.int8), torch.zeros(2, 40, dtype=torch.int64)
        mapped(device, lambda a: a.cast(torch.int64), [values[:, 1 : 1 + length]], [padded[:, 1 : 1 + length]])
        assert torch.equal(padded, values * ((torch.arange(40) - 1) % 40 < length))


def test_transposed_inputs_of_several_sizes_beside_a_flipped_one(device):
    for rows, columns in [(700, 531), (9, 2100), (2100, 9)]:
        a = torch.randint(0, 99, (2, columns, rows), dtype=torch.uint8).mT
        b, c = torch.randint(0, 1 << 40, (2, columns, rows)).mT, torch.randint(0, 99, (rows, columns))
        (output,) = mapped(device, lambda a, b, c: a.cast(torch.int64) + b * c, [a, b, Flipped(c, 1)], [b.contiguous()])
        assert torch.equal(output, a + b * c.flip(1))


def test_more_dimensions_than_fit_in_the_arguments(device):
    values = torch.rand([2] * 12)
    (output,) = mapped(device, lambda a: a, [values.permute(*range(11, -1, -1))], [torch.empty([2] * 12)])
    assert torch.equal(output, values.permute(*range(11, -1, -1)))


def reduced(device, reduction, values, dims, with_positions=False):
    output = torch.empty([1 if dim in dims else size for dim, size in enumerate(values.shape)], dtype=values.dtype)
    positions = torch.empty_like(output, dtype=torch.int64) if with_positions else None
    arguments = {"program": trace(lambda a: a, [values], [output]), "inputs": [values], "outputs": [output]}
    bits = sum(1 << dim for dim in dims)
    device.call("map_reduce", **arguments, reduction=REDUCTIONS[reduction], dimensions=bits, positions=positions)
    return output, positions


def test_sums_and_positions_over_random_layouts(device):
    generator = random.Random(1)
    for turn in range(120):
        shape = random_shape(generator, 100_000 if turn % 4 else 1_000_000)
        values = scrambled(shape, generator)
        dims = sorted(generator.sample(range(len(shape)), generator.randint(1, len(shape))))
        case = shape, values.stride(), dims
        assert torch.equal(reduced(device, "sum", values, dims)[0], values.sum(dims, keepdim=True)), case

        # Rare enough that the first lies anywhere.
        values[torch.rand(shape) < 2 / math.prod(shape[dim] for dim in dims)] = generator.choice([10, math.nan])
        rows = values.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        largest, positions = reduced(device, "max", values, dims, with_positions=True)
        assert torch.equal(positions.flatten(), rows.argmax(-1).flatten()), case
        torch.testing.assert_close(largest.flatten(), rows.amax(-1).flatten(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("shape", "dims"), [((1, 1), [0, 1]), ((1, 16), [0])])
def test_a_sum_of_many_millions_does_not_drift(device, shape, dims):
    values = torch.full(shape, 0.1).expand(40_000_000 // shape[1], shape[1])
    torch.testing.assert_close(
        reduced(device, "sum", values, dims)[0].double(), values[:1].double() * len(values), rtol=3e-6, atol=0
    )


def test_a_split_keeps_outputs_of_several_types_apart(device):
    values = torch.randint(0, 3, (200_000, 5), dtype=torch.int32)
    outputs = [torch.empty(1, 5, dtype=dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64)]
    program = Program()
    value = program.load(torch.int32)
    for output in outputs:
        program.store(output.dtype, value.cast(output.dtype))
    device.call(
        "map_reduce", program=program, inputs=[values], outputs=outputs, reduction=REDUCTIONS["sum"], dimensions=1
    )
    for output in outputs:
        assert torch.equal(output, values.sum(0, keepdim=True).to(output.dtype))


def test_a_scatter_that_is_sorted_in_parts_keeps_its_order(device):
    values, index, table = torch.randn(270_000), torch.randint(0, 3, (270_000,)), torch.zeros(3, 1)
    device.call("scatter", input=values, indices=[index], reduction=REDUCTIONS["sum"], output=table)
    assert table.flatten().tolist() == [values[index == place].numpy().cumsum()[-1] for place in range(3)]


def test_the_vector_functions_are_accurate_over_all_of_f32(device):
    # The GPU's style uses the driver's functions, for which OpenCL allows more.
    most_units = 16 if os.environ.get("OPDOCK_OPENCL_STYLE") == "gpu" else 3
    spread = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, math.inf, -math.inf, 1.0, 0.625, 88.7228, 88.7229, -103.9, -104.1])
    values = torch.cat([spread, edges, torch.linspace(-110, 110, 200_001), torch.linspace(0, 4.5, 200_001)])
    names = ["exp", "log", "tanh", "erf"]
    outputs = [torch.empty_like(values) for _ in names]
    mapped(device, lambda x: tuple(x.apply(name) for name in names), [values], outputs)
    for name, output in zip(names, outputs, strict=True):
        exact = getattr(torch, name)(values.double())
        finite = exact.float().isfinite()
        torch.testing.assert_close(output[~finite], exact.float()[~finite], rtol=0, atol=0, equal_nan=True)
        output, exact = output[finite], exact[finite]
        unit = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
        assert ((output - exact).abs() / unit).max() <= most_units, name
        assert torch.equal(output.signbit(), exact.signbit()), name
