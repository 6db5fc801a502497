"""Seeded graphs of elementwise operators, with mixed dtypes, broadcasting, views, reductions and writes.

Compiled, each must give the very bits of eager mode on the device. `OPDOCK_TEST_GRAPHS` says how many there are.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import fresh_dynamo, launches, moved  # noqa: F401

pytestmark = pytest.mark.with_primitives

GRAPHS = int(os.environ.get("OPDOCK_TEST_GRAPHS", "4"))
STEPS = 30
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
SHAPES = [(3, 4, 5), (3, 4, 5), (4, 5), (3, 1, 5), (4, 1), (5,), ()]
NUMBERS = [2, -3, 0.5, -1.25, True]

# Each takes three tensors, a number and a dtype. These have one right answer, on any device.
EXACT = [
    lambda a, b, c, number, dtype: a + b,
    lambda a, b, c, number, dtype: a - b,
    lambda a, b, c, number, dtype: a * b,
    lambda a, b, c, number, dtype: a * number,
    lambda a, b, c, number, dtype: number - a,
    lambda a, b, c, number, dtype: a * torch.tensor(number),
    lambda a, b, c, number, dtype: a / (b.abs() + 1),
    lambda a, b, c, number, dtype: -a,
    lambda a, b, c, number, dtype: a.floor(),
    lambda a, b, c, number, dtype: a.maximum(b),
    lambda a, b, c, number, dtype: a.clamp(min=number),
    lambda a, b, c, number, dtype: a < b,
    lambda a, b, c, number, dtype: a != number,
    lambda a, b, c, number, dtype: a ^ b,
    lambda a, b, c, number, dtype: a.logical_and(b),
    lambda a, b, c, number, dtype: torch.where(a > 0, b, c),
    lambda a, b, c, number, dtype: torch.where(a > 0, b, number),
    lambda a, b, c, number, dtype: a.masked_fill(b > c, number),
    lambda a, b, c, number, dtype: torch.full_like(a, 3, dtype=dtype),
    lambda a, b, c, number, dtype: a.clamp(-100, 100).to(dtype),
    lambda a, b, c, number, dtype: a.clone(),
    lambda a, b, c, number, dtype: a.clone().mul_(b),
    lambda a, b, c, number, dtype: a.flip(-1),
    lambda a, b, c, number, dtype: a[..., :1],
    lambda a, b, c, number, dtype: a.amax(-1, keepdim=True),
    lambda a, b, c, number, dtype: (a > b).sum(-1, keepdim=True),
]
ROUNDED = [
    lambda a, b, c, number, dtype: a.sigmoid(),
    lambda a, b, c, number, dtype: a.tanh(),
    lambda a, b, c, number, dtype: a.abs().sqrt(),
    lambda a, b, c, number, dtype: a**2,
    lambda a, b, c, number, dtype: a % number,
    lambda a, b, c, number, dtype: torch.add(a, b, alpha=number),
    lambda a, b, c, number, dtype: torch.addcmul(a, b, c, value=2),
    lambda a, b, c, number, dtype: torch.lerp(a, b, 0.25),
    lambda a, b, c, number, dtype: F.gelu(a),
    lambda a, b, c, number, dtype: a.nan_to_num(1),
]


def random_input(choose, dtypes):
    shape, dtype = choose(SHAPES), choose(dtypes)
    values = torch.randint(0 if dtype == torch.uint8 else -12, 13, shape)
    tensor = (values / 4 if dtype.is_floating_point else values).to(dtype)
    return tensor.mT.contiguous().mT if len(shape) > 1 and choose([False, True]) else tensor


def random_graph(seed, operators, dtypes):
    """A function and its inputs. Steps that the CPU refuses are left out."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    inputs = [random_input(choose, dtypes) for _ in range(5)]
    values, steps = list(inputs), []
    while len(steps) < STEPS:
        # Mostly the latest values, so that chains are long.
        sources = [choose(range(len(values))[-choose([1, 3, len(values)]) :]) for _ in range(3)]
        step = (choose(operators), sources, choose(NUMBERS), choose(dtypes))
        try:
            result = step[0](*(values[it] for it in sources), *step[2:])
        except (RuntimeError, IndexError, TypeError):
            continue
        if result.isfinite().all() and result.double().abs().max() < 1e4:
            values.append(result)
            steps.append(step)
    returned = [len(values) - 1, *(choose(range(len(inputs), len(values))) for _ in range(5))]
    written = choose([index for index, value in enumerate(values) if value.shape == inputs[0].shape])

    def function(*inputs):
        values = list(inputs)
        for operator, sources, number, dtype in steps:
            values.append(operator(*[values[it] for it in sources], number, dtype))
        inputs[0].copy_(values[written].float().clamp(0, 100))
        return [values[index] for index in returned]

    return function, inputs


def results(function, inputs, device):
    inputs = moved(inputs, device)
    return moved([function(*inputs), inputs], "cpu")


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(device, adapter, seed):
    is_exact = seed % 2 == 0
    # Without f64, a chain with such a step runs on the host, whose functions round in their own way.
    dtypes = [it for it in DTYPES if it != torch.float64 or not str(adapter).endswith("libopdock_fixed.so")]
    function, inputs = random_graph(seed, EXACT if is_exact else EXACT + ROUNDED, dtypes)
    compiled = torch.compile(function, fullgraph=True, dynamic=seed % 6 == 5)
    actual = results(compiled, inputs, device)
    torch.testing.assert_close(actual, results(function, inputs, device), rtol=0, atol=0)
    if is_exact:
        torch.testing.assert_close(actual, results(function, inputs, "cpu"))
    fused, eager = (launches(it, *moved(inputs, device)) for it in (compiled, function))
    assert sum(fused.values()) < sum(eager.values())
