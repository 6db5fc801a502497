"""`map` over layouts, counters and outputs that are also inputs."""

import random

import pytest
import torch
from opdock_ctypes import OpdockError
from opdock_programs import Program, trace, widened
from primitives_support import ELEMENTS, Output, also_on_opencl, assert_same, each, sample, scrambled
from primitives_support import device as device

SHAPES = [(), (1,), (1300,), (3, 513), (67, 45), (700, 3), (2, 1, 3, 2, 3), (5, 33, 18), (2,) * 9, (4, 0, 3)]


def run(device, function, inputs, outputs):
    device.call("map", program=trace(function, inputs, outputs), inputs=inputs, outputs=outputs)


@also_on_opencl
@each("shape", SHAPES)
def test_layouts_and_broadcasting(device, shape):
    for seed in range(4):
        generator = random.Random(seed)
        narrower = [generator.choice([1, size]) for size in shape][generator.randint(0, len(shape)) :]
        a, b, c = sample(shape), sample(narrower, torch.bfloat16), sample(narrower)
        outputs = [Output(torch.zeros(shape, dtype=dtype), generator) for dtype in (torch.float32, torch.float16)]
        inputs = [scrambled(a, generator), scrambled(b, generator), c.expand(shape)]
        run(device, lambda a, b, c: (a * b + c, a - b), inputs, [output.argument for output in outputs])
        assert_same(outputs[0].read(), a * b + c, seed)
        assert_same(outputs[1].read(), (a - b).half(), seed)


@each("dtype", ELEMENTS)
def test_transposing_copy(device, dtype):
    values, output = sample((2, 70, 83), dtype), torch.empty(2, 83, 70, dtype=dtype)
    run(device, lambda a: a, [values.mT], [output])
    assert_same(output, values.mT)
    program = Program()
    program.store(dtype, program.constant(widened(dtype), 1))
    device.call("map", program=program, inputs=[], outputs=[output[:, 1:, ::2]])
    values.mT[:, 1:, ::2] = 1
    assert_same(output, values.mT)


@each("shape", [(200_003,), (401, 333)])
def test_work_for_several_threads(device, shape):
    a, b, output = sample(shape), sample(shape[::-1]).t(), torch.empty(shape)
    run(device, lambda a, b: a + b, [a, b], [output])
    assert_same(output, a + b)


def test_all_loads_come_before_any_store(device):
    a, b = torch.randn(1100), torch.randn(1100)
    old_a, old_b = a.clone(), b.clone()
    run(device, lambda a, b: (b, a), [a, b], [a, b])
    assert_same((a, b), (old_b, old_a))
    run(device, lambda a, b: (a + b, a - b), [a, b], [a, b])
    assert_same((a, b), (old_b + old_a, old_b - old_a))


def test_one_value_may_go_to_several_outputs(device):
    values = sample((600,))
    outputs = [torch.empty(600, dtype=dtype) for dtype in (torch.float16, torch.float32, torch.float32, torch.float32)]
    run(device, lambda a: (square := a * a, square, square, square + a), [values], outputs)
    assert_same([output.float() for output in outputs], [values**2] * 3 + [values**2 + values])


def test_an_output_that_partly_overlaps_an_input_is_refused(device):
    values = torch.arange(8.0)
    with pytest.raises(OpdockError, match=r"OPDOCK_INVALID_ARGUMENT.*overlap"):
        run(device, lambda a: a, [values[1:]], [values[:-1]])
    assert_same(values, torch.arange(8.0))


@also_on_opencl
def test_counters_follow_the_callers_dimensions_and_wrap(device):
    program = Program()
    for _ in range(2):
        program.store(torch.int64, program.counter())
    generator, shape = random.Random(1), (3, 40, 21)
    outputs = [Output(torch.zeros(shape, dtype=torch.int64), generator) for _ in range(2)]
    counters = [2**40, 840, 21, 1, 2**63 - 5, 0, 2**62, -3]
    device.call("map", program=program, inputs=[], counters=counters, outputs=[it.argument for it in outputs])
    assert_same(outputs[0].read(), 2**40 + torch.arange(2520).view(shape))
    assert_same(outputs[1].read(), (2**63 - 5 + 2**62 * torch.arange(40)[:, None] - 3 * torch.arange(21)).expand(shape))


@each("seed", range(5))
def test_random_programs_keep_each_value_until_its_last_use(device, seed):
    generator, program = random.Random(seed), Program()
    inputs = [torch.randint(-(2**62), 2**62, (3, 300)) for _ in range(3)]
    values = [(program.load(torch.int64), tensor) for tensor in inputs]
    values += [(program.scalar(torch.int64), torch.tensor(77)), (program.constant(torch.int64, 5), torch.tensor(5))]
    rules = {"add": torch.add, "multiply": torch.mul, "xor": torch.bitwise_xor, "subtract": torch.sub}
    for _ in range(120):
        opcode = generator.choice(list(rules))
        (a, a_values), (b, b_values) = generator.choice(values[-6:]), generator.choice(values)
        values.append((a.apply(opcode, b), rules[opcode](a_values, b_values)))
    stored = [*generator.sample(values, 7), values[-1]]
    for value, _ in stored:
        program.store(torch.int64, value)
    outputs = [torch.empty_like(inputs[0]) for _ in stored]
    device.call("map", program=program, inputs=inputs, integers=[77], outputs=outputs)
    assert_same(outputs, [expected.expand(3, 300) for _, expected in stored])
