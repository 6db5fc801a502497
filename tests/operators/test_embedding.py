"""The shared embedding cases on the CPU adapter, as composites and by fallback, and the sharded example."""

import re
import subprocess

import pytest
import torch
from composite_routes import SLOW_KINDS, device_fixture
from embedding_cases import *  # noqa: F403
from embedding_reference import ADAGRAD, STOCHASTIC, assert_same, make_case
from embedding_scale_cases import *  # noqa: F403
from opdock_ctypes import BUILD, Device
from primitives_support import on

device = device_fixture("cpu", "sim", "sim without primitives", *SLOW_KINDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on("sim without primitives")
def test_fallback_gives_the_bits_of_the_cpu(device, dtype):
    def run(name):
        case = make_case([(500, 37), (90, 64)], [1, 0, 1], [[9, 4], [20, 0], [1, 8]], dtype=dtype, weighted=True)
        states, factor_gradient = [torch.zeros(500), torch.zeros(90)], torch.empty_like(case.factors)
        options = dict(optimizer=ADAGRAD, states=states, eps=0.01, rounding=STOCHASTIC, seed=5, learning_rate=0.01)
        case.step(Device(name), case.gradient(), step=1, grad_per_sample_weights=factor_gradient, **options)
        rows, gradients = case.backward(Device(name), case.gradient())
        Device(name).call(
            "embedding_bags_apply", weights=case.weights, rows=rows, gradients=gradients, step=2, **options
        )
        return [case.forward(Device(name)), factor_gradient, *case.weights, *states]

    before = device.route("embedding_bags_backward_apply").fallback_calls
    assert_same(run(device.name), run("cpu"))
    assert device.route("embedding_bags_backward_apply").fallback_calls == before + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on("sim", "sim without primitives")
def test_unused_rows_keep_their_bits(device, dtype):
    table = torch.arange(-(2**15), 2**15).short().view(-1, 4)
    expected, rows = table.clone(), torch.arange(0, len(table), 7)
    piece = dict(rows=[rows], gradients=[torch.ones(len(rows), 4)], learning_rate=1.0, rounding=STOCHASTIC)
    device.call("embedding_bags_apply", weights=[table.view(dtype)], **piece)
    assert not torch.equal(table, expected)
    assert torch.equal(table.index_fill(0, rows, 0), expected.index_fill(0, rows, 0))


@pytest.mark.parametrize("name, ranks", [("cpu", 2), ("sim", 2), ("cpu", 3)])
def test_sharded_tables_equal_one_process(name, ranks):
    example = [BUILD / "sharded_embeddings", BUILD / "libopdock.so", name]
    output = subprocess.check_output([BUILD / "opdock", "run", "-n", str(ranks), "--", *example], text=True)
    compared = re.findall(r": 0 of (\d+) weights differ", output)
    assert len(compared) == ranks and sum(map(int, compared)) == 12400
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
