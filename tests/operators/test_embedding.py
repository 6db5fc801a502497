"""The shared embedding cases on the CPU adapter, as composites and by fallback, and the sharded example."""

import ctypes
import re
import subprocess

import pytest
import torch
from composite_routes import SLOW_KINDS, device_fixture
from embedding_cases import *  # noqa: F403
from embedding_reference import ADAGRAD, SGD, STOCHASTIC, assert_close, assert_same, clones, make_case, spread
from embedding_scale_cases import *  # noqa: F403
from huge_pages import assert_asks_for_huge_pages
from opdock_ctypes import BUILD, Device, P, check, fetch, lib, u64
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


@pytest.mark.parametrize("optimizer, dtype", [(SGD, torch.float32), (SGD, torch.bfloat16), (ADAGRAD, torch.float32)])
@on("cpu")
def test_the_last_vector_of_any_width_is_updated_once_and_stays_in_its_row(device, optimizer, dtype):
    # Every number of vectors in a tile, with and without a tail, on each instruction set.
    widths = [*range(1, 20), *range(20, 170, 7), 48, 80, 96, 112, 144, 257]
    case = make_case([(40, width) for width in widths], batch=12, bag=8, dtype=dtype)
    # Rows that are used once, a few times and often.
    case.indices = (case.indices.double() ** 4 // 40**3).long()
    padded = [torch.nn.functional.pad(table, (1, 1), value=77) for table in case.weights]
    case.weights = [table[:, 1:-1] for table in padded]
    states = [torch.ones(40) for _ in widths] if optimizer == ADAGRAD else None
    reference = case.reference()
    expected, _ = reference.stepped(case.weights, states, eps=0.1)
    assert_close(case.forward(device), reference.output)
    case.step(device, case.gradient(), optimizer=optimizer, states=states, eps=0.1)
    assert_close(case.weights, expected)
    assert all((table[:, [0, -1]] == 77).all() for table in padded)


@pytest.mark.parametrize("optimizer", [SGD, ADAGRAD])
@on("cpu")
def test_gradients_read_in_place_give_the_bits_of_copied_ones(device, optimizer):
    case = make_case([(20_000, 20)], batch=9000, bag=2)
    case.indices = (case.indices.double() ** 4 // 20_000**3).long()
    weights, options = case.weights, dict(optimizer=optimizer, eps=0.1)

    def run(gradient, threads):
        case.weights, states = clones(weights), [torch.ones(20_000)] if optimizer == ADAGRAD else None
        case.step(Device(device.name, threads), gradient, states=states, **options)
        return case.weights + (states or []) + case.backward(Device(device.name, threads), gradient)[1]

    copied = run(spread(case.gradient()), threads=1)
    assert_same(run(case.gradient(), threads=1), copied)
    assert_same(run(spread(case.gradient(), 0), threads=2), copied)


def test_large_host_allocations_ask_for_huge_pages():
    context, size = ctypes.byref(Device().context), 1 << 27
    base = fetch(lib.opdock_memory_allocate, P(), context, u64(size), u64(0), 0)
    assert_asks_for_huge_pages(base.value + size // 2)
    check(lib.opdock_memory_free(context, base, 0))


@pytest.mark.parametrize("name, ranks", [("cpu", 2), ("sim", 2), ("cpu", 3)])
def test_sharded_tables_equal_one_process(name, ranks):
    example = [BUILD / "sharded_embeddings", BUILD / "libopdock.so", name]
    output = subprocess.check_output([BUILD / "opdock", "run", "-n", str(ranks), "--", *example], text=True)
    compared = re.findall(r": 0 of (\d+) weights differ", output)
    assert len(compared) == ranks and sum(map(int, compared)) == 12400
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
