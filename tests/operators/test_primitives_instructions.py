"""Every instruction on every type, against PyTorch in f64 and Python's integers."""

import math
import operator

import pytest
import torch
from opdock_programs import Program, trace, widened
from primitives_support import ELEMENTS, also_on_opencl, assert_same, each, edges
from primitives_support import device as device

EXACT = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "less": torch.lt,
    "less_equal": torch.le,
    "equal": torch.eq,
    "negate": torch.neg,
    "abs": torch.abs,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
    "rint": torch.round,
    "remainder": torch.fmod,
}
FUNCTIONS = [
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "pow",
    "sin",
    "cos",
    "tan",
    "tanh",
    "atan2",
    "erf",
    "erfc",
    "lgamma",
]
ROUNDED = {"divide": torch.div} | {name: getattr(torch, name) for name in FUNCTIONS}
UNARY = {"negate", "abs", "floor", "ceil", "trunc", "rint", "not", *FUNCTIONS} - {"pow", "atan2"}


def run(device, function, inputs, dtype):
    output = torch.empty(torch.broadcast_shapes(*(it.shape for it in inputs)), dtype=dtype)
    device.call("map", program=trace(function, inputs, [output]), inputs=inputs, outputs=[output])
    return output


def operands(opcode, values):
    """For a binary instruction, every pair."""
    return [values] if opcode in UNARY else [values[:, None], values]


def apply(device, opcode, inputs, dtype):
    return run(device, lambda a, *others: a.apply(opcode, *others), inputs, dtype)


@each("dtype", [torch.float32, torch.float64])
@each("opcode", [*EXACT, *ROUNDED])
def test_floats(device, opcode, dtype):
    inputs = operands(opcode, torch.cat([edges(dtype), 3 * torch.randn(20, dtype=dtype)]))
    expected = (EXACT | ROUNDED)[opcode](*(it.double() for it in inputs))
    expected = expected if expected.dtype == torch.bool else expected.to(dtype)
    actual = apply(device, opcode, inputs, expected.dtype)
    info = torch.finfo(dtype)
    # lgamma has roots at which no library keeps its relative error small.
    absolute = 64 * info.eps if opcode == "lgamma" else info.tiny
    relative = 0 if opcode in EXACT else 32 * info.eps
    torch.testing.assert_close(actual, expected, rtol=relative, atol=absolute, equal_nan=True)
    if opcode not in ("minimum", "maximum", "lgamma"):
        assert_same(actual[expected == 0].signbit(), expected[expected == 0].signbit(), "the sign of zero")


def truncated_quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_rules(bits):
    return {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": truncated_quotient,
        "remainder": lambda a, b: a - b * truncated_quotient(a, b) if b else 0,
        "minimum": min,
        "maximum": max,
        "less": operator.lt,
        "less_equal": operator.le,
        "equal": operator.eq,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "shift_left": lambda a, b: a << b % bits,
        "shift_right": lambda a, b: a >> b % bits,
        "negate": operator.neg,
        "abs": abs,
        "not": operator.invert,
    }


def wrapped(value, dtype):
    info = torch.iinfo(dtype)
    return (value - info.min) % 2**info.bits + info.min


@each("dtype", [torch.int32, torch.int64])
@each("opcode", list(integer_rules(0)))
def test_integers(device, opcode, dtype):
    inputs = operands(opcode, edges(dtype))
    rule = integer_rules(torch.iinfo(dtype).bits)[opcode]
    expected = list(map(rule, *(it.flatten().tolist() for it in torch.broadcast_tensors(*inputs))))
    actual = apply(device, opcode, inputs, torch.bool if isinstance(expected[0], bool) else dtype)
    assert actual.flatten().tolist() == [wrapped(value, dtype) for value in expected]


def test_a_bool_is_true_unless_its_byte_is_zero(device):
    raw = torch.tensor([0, 1, 2, 128, 255], dtype=torch.uint8)
    rules = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "equal": operator.eq, "not": operator.inv}
    for opcode, rule in rules.items():
        actual = apply(device, opcode, operands(opcode, raw.view(torch.bool)), torch.bool)
        assert_same(actual.view(torch.uint8), rule(*operands(opcode, raw != 0)).byte(), opcode)


def cast(values, dtype):
    if dtype == torch.bool or dtype.is_floating_point or not values.is_floating_point():
        return values.to(widened(dtype)).to(dtype)
    info = torch.iinfo(widened(dtype))
    saturated = [0 if math.isnan(value) else int(min(max(value, info.min), info.max)) for value in values.tolist()]
    return torch.tensor(saturated).to(dtype)


@each("source", ELEMENTS)
def test_casts(device, source):
    values = edges(source)
    for dtype in ELEMENTS:
        expected, convert = cast(values, dtype), operator.methodcaller("cast", dtype)
        assert_same(run(device, convert, [values], dtype), expected, dtype)
        # Without a narrow store, the cast itself must round or wrap.
        assert_same(run(device, convert, [values], widened(dtype)), expected.to(widened(dtype)), dtype)


@each("dtype", [torch.float16, torch.bfloat16])
def test_every_half_loads_and_ties_round_to_even(device, dtype):
    halves = torch.arange(-(2**15), 2**15, 1 if device.name == "cpu" else 7).short()
    wide = halves.view(dtype).float()
    assert_same(run(device, lambda a: a, [halves.view(dtype)], torch.float32), wide)
    ties = wide / 2 + (halves + 1).view(dtype).float() / 2
    values = torch.stack([ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(2 * ties)])
    assert_same(run(device, lambda a: a, [values], dtype), values.to(dtype))


@pytest.mark.parametrize("real, integer", [(torch.float32, torch.int32), (torch.float64, torch.int64)], ids=str)
def test_bitcast(device, real, integer):
    values = edges(real)[:-1]
    assert_same(run(device, lambda a: a.bitcast(integer), [values], integer), values.view(integer))
    assert_same(run(device, lambda a: a.bitcast(real), [values.view(integer)], real), values)


@each("dtype", [torch.float32, torch.float64, torch.int32, torch.int64, torch.bool])
def test_select_ignores_the_other_value(device, dtype):
    inputs = [edges(torch.bool)[:, None, None], edges(dtype)[:, None], edges(dtype)]
    assert_same(run(device, lambda a, b, c: a.select(b, c), inputs, dtype), torch.where(*inputs))


def test_scalars_and_constants_are_exact(device):
    program = Program()
    dtypes = [torch.int64, torch.int32, torch.bool, torch.float32, torch.float64]
    for dtype in dtypes:
        program.store(dtype, program.scalar(dtype))
    program.store(torch.int64, program.constant(torch.int64, -(2**63)))
    program.store(torch.float64, program.constant(torch.float64, 0.1))
    outputs = [torch.empty(3, dtype=dtype) for dtype in [*dtypes, torch.int64, torch.float64]]
    arguments = dict(integers=[2**53 + 1, 2**32 - 5, 256], reals=[0.1, 0.1])
    device.call("map", program=program, inputs=[], outputs=outputs, **arguments)
    expected = [2**53 + 1, -5, True, torch.tensor(0.1).item(), 0.1, -(2**63), 0.1]
    assert [output.tolist() for output in outputs] == [[value] * 3 for value in expected]


# Random123's known answers for philox4x32 with 10 rounds: the counter, the key, and the first two words of the result.
PHILOX_VECTORS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E]),
    ([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0], [0xD16CFE09, 0x94FDCCEB]),
]


@also_on_opencl
def test_philox_gives_the_published_answers(device):
    # Repeated, so that both a vector loop and its remainder see them.
    counters, keys, results = (
        torch.tensor(words * 25).int().view(torch.int64) for words in zip(*PHILOX_VECTORS, strict=True)
    )
    inputs = [keys[:, 0], counters[:, 0], counters[:, 1]]
    assert_same(apply(device, "philox", inputs, torch.int64), results[:, 0])
