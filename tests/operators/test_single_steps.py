"""Programs on `fixed`, whose kernels take only single steps of the basic instructions, and fail on anything else."""

import random

import pytest
import torch
from opdock_ctypes import OpdockError
from opdock_programs import REDUCTIONS, Program, trace, widened
from primitives_support import ELEMENTS, assert_same, edges, measured_scratch, open_device, scrambled

MIB = 1 << 20
WITHOUT_F64 = [dtype for dtype in ELEMENTS if dtype != torch.float64]

# What has one right answer, so that two devices agree to the bit. The least of 0 and -0 is not among that.
EXACT = {
    torch.float32: (["negate", "abs", "floor", "ceil", "trunc", "rint"], ["add", "subtract", "multiply"]),
    torch.int32: (["negate", "abs", "not"], ["add", "multiply", "divide", "minimum", "maximum", "xor", "shift_left"]),
    torch.int64: (["negate", "abs", "not"], ["subtract", "remainder", "minimum", "maximum", "and", "shift_right"]),
    torch.bool: (["not"], ["and", "or", "xor"]),
}


@pytest.fixture
def fixed():
    """The device. The test fails if the host did any of its work."""
    torch.manual_seed(0)
    device = open_device("fixed")

    def fallbacks():
        return [device.route(name).fallback_calls for name in ("map", "map_reduce", "gather")]

    before = fallbacks()
    yield device
    assert fallbacks() == before


def random_step(values, generator):
    first = generator.choice(values)
    alike = [value for value in values if value.dtype == first.dtype]
    unary, binary = EXACT[first.dtype]
    kind = generator.choice(["unary", "binary", "binary", "constant", "cast", "compare", "select", "philox"])
    if kind == "unary":
        return first.apply(generator.choice(unary))
    if kind == "cast":
        return first.cast(generator.choice(WITHOUT_F64))
    if kind == "compare" and first.dtype != torch.bool:
        return first.apply(generator.choice(["less", "less_equal", "equal"]), generator.choice(alike))
    if kind == "select":
        return generator.choice(values).cast(torch.bool).select(first, generator.choice(alike))
    if kind == "philox" and first.dtype == torch.int64:
        return first.philox(*generator.choices(alike, k=2))
    return first.apply(generator.choice(binary), 1 if kind == "constant" else generator.choice(alike))


def random_call(seed):
    """The arguments of a `map`, in which some outputs are inputs. The same seed gives the same call."""
    generator = random.Random(seed)
    shape = [generator.randint(1, 5) for _ in range(generator.randint(0, 3))]
    program, inputs, outputs = Program(), [], []
    for dtype in generator.choices(WITHOUT_F64, k=generator.randint(1, 4)):
        own_shape = shape if generator.random() < 0.7 else [generator.choice([1, size]) for size in shape]
        picks = [generator.randrange(len(edges(dtype))) for _ in range(torch.Size(own_shape).numel())]
        inputs.append(scrambled(edges(dtype)[picks].reshape(own_shape), generator))
    values = [program.load(tensor.dtype) for tensor in inputs]
    values += [program.scalar(torch.float32), program.scalar(torch.int32), program.counter()]
    for _ in range(generator.choice([0, 1, 5, 25])):
        values.append(random_step(values, generator))

    free = [tensor for tensor in inputs if list(tensor.shape) == shape]
    for _ in range(generator.randint(1, 4)):
        fresh = scrambled(torch.zeros(shape, dtype=generator.choice(WITHOUT_F64)), generator)
        outputs.append(free.pop() if free and generator.random() < 0.6 else fresh)
        value, dtype = generator.choice(values[-3:] + values), outputs[-1].dtype
        program.store(dtype, value if value.dtype == widened(dtype) else value.cast(widened(dtype)))
    numbers = {"reals": [0.1], "integers": [-7], "counters": [generator.randint(-2, 2) for _ in range(1 + len(shape))]}
    return {"program": program, "inputs": inputs, "outputs": outputs, **numbers}


def test_random_programs_agree_with_the_cpu_in_place_and_in_any_layout(fixed):
    for seed in range(300):
        split, whole = random_call(seed), random_call(seed)
        fixed.call("map", **split)
        open_device("cpu").call("map", **whole)
        for actual, expected in zip(split["outputs"], whole["outputs"], strict=True):
            assert_same(actual.tensor, expected.tensor, f"seed {seed}")


def test_two_tensors_can_be_swapped_in_place(fixed):
    a, b = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
    fixed.call("map", program=trace(lambda a, b: (b, a), [a, b], [a, b]), inputs=[a, b], outputs=[a, b])
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_scalars_and_what_follows_from_them_take_one_element_each(fixed):
    x, y = torch.randn(10000), torch.empty(10000)
    program = Program()
    program.store(torch.float32, program.load(torch.float32) * (program.scalar(torch.float32) + 1.0).sqrt())
    with measured_scratch(fixed) as totals:
        fixed.call("map", program=program, inputs=[x], reals=[3.0], outputs=[y])
    assert torch.equal(y, x * 2) and 0 < max(totals) <= 16


def test_a_large_map_is_cut_into_pieces_with_bounded_scratch(fixed):
    x, bias = torch.randint(-99, 99, (3, 410, 333)), torch.randint(-99, 99, (410, 1))
    expected = 40 * x + 780 + bias + 7 + torch.arange(x.numel()).view(x.shape)
    program = Program()
    value, addend = program.load(torch.int64), program.load(torch.int64)
    # All forty are live at once, which would take 125 MiB.
    terms = [value + term for term in range(40)]
    program.store(torch.int64, sum(terms, addend) + program.counter())
    with measured_scratch(fixed) as totals:
        fixed.call("map", program=program, inputs=[x, bias], counters=[7, 410 * 333, 333, 1], outputs=[x])
    assert torch.equal(x, expected) and max(totals) < 17 * MIB


@pytest.mark.parametrize("shape", [(5, 75001), (2, 3, 200001)], ids=["several rows a piece", "several pieces a row"])
def test_a_large_reduction_is_cut_into_pieces_with_bounded_scratch(fixed, shape):
    x = torch.randint(-99, 99, shape)
    dims = list(range(1, x.dim()))
    outputs = [torch.empty_like(x.sum(dims, keepdim=True)) for _ in range(8)]
    program = Program()
    value = program.load(torch.int64) + program.counter()
    for _ in outputs:
        program.store(torch.int64, value)
    numbers = {"counters": [0, *x.stride()], "reduction": REDUCTIONS["sum"], "dimensions": 2 ** x.dim() - 2}
    with measured_scratch(fixed) as totals:
        fixed.call("map_reduce", program=program, inputs=[x], outputs=outputs, **numbers)
    expected = (x + torch.arange(x.numel()).view(shape)).sum(dims, keepdim=True)
    assert all(torch.equal(output, expected) for output in outputs) and max(totals) < 33 * MIB


def test_the_first_position_is_found_across_the_pieces_of_a_row(fixed):
    # A piece has 2 Mi values of i64. The first row has a tie between its two pieces.
    x = torch.zeros(2, 2 * MIB + 1000, dtype=torch.int8)
    x[0, [17, 2 * MIB + 5]] = 9
    x[1, 3], x[1, [2 * MIB + 6, 2 * MIB + 7]] = 8, 9
    most, positions = torch.empty(2, 1, dtype=torch.int64), torch.empty(2, 1, dtype=torch.int64)
    program = trace(lambda x: x.cast(torch.int64), [x], [most])
    results = {"outputs": [most], "positions": positions}
    fixed.call("map_reduce", program=program, inputs=[x], reduction=REDUCTIONS["max"], dimensions=2, **results)
    assert (most.tolist(), positions.tolist()) == ([[9], [9]], [[17], [2 * MIB + 6]])


def test_a_declined_step_sends_the_whole_call_to_the_host_before_anything_is_written():
    device = open_device("fixed")
    x, y = torch.tensor([1.0, 2.0]), torch.empty(2)
    program = trace(lambda x: (x + 1.0, (x.cast(torch.float64) * 3.0).cast(torch.float32)), [x], [x, y])
    before = device.route("map").fallback_calls
    device.call("map", program=program, inputs=[x], outputs=[x, y])
    assert (x.tolist(), y.tolist(), device.route("map").fallback_calls) == ([2, 3], [3, 6], before + 1)


def test_a_split_program_that_runs_out_of_memory_names_the_variable(fixed):
    x = torch.ones(10)
    with measured_scratch(fixed, most=0), pytest.raises(OpdockError, match="OPDOCK_SCRATCH_BYTES"):
        fixed.call("map", program=trace(lambda x: x * x + x, [x], [x]), inputs=[x], outputs=[x])
