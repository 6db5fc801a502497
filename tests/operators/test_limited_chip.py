"""A chip of 1 MiB that declines long programs, outputs at an odd element, and matrices that are not row-major."""

import contextlib
import json
import subprocess

import pytest
import torch
from layers_calls import CALLS
from opdock_ctypes import BUILD, ROOT, Device, OpdockError, load_adapter
from opdock_programs import REDUCTIONS, trace
from primitives_support import measured_scratch, sample

TOTAL_BYTES = 1 << 20
SCRATCH_BYTES = TOTAL_BYTES // 16


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    path = tmp_path_factory.mktemp("limited") / "libopdock_limited.so"
    flags = ['-DNAME="limited"', "-DWHOLE_PROGRAMS", "-DLIMITED", f"-DTOTAL_BYTES={TOTAL_BYTES}", "-shared", "-fPIC"]
    sources = [ROOT / "tests/fixed/adapter.c", *ROOT.glob("adapters/reference/*.c")]
    subprocess.run(["cc", *flags, "-I", ROOT / "include", *sources, "-lm", "-o", path], check=True)
    load_adapter(path)
    return path


@pytest.fixture
def device(adapter):
    torch.manual_seed(0)
    return Device("limited")


@contextlib.contextmanager
def falling_back(device, **expected):
    """Fails unless the host runs each primitive that many times, and the others never."""
    before = {name: device.route(name).fallback_calls for name in ("map", "map_reduce", "matmul")}
    yield
    counts = {name: device.route(name).fallback_calls - earlier for name, earlier in before.items()}
    assert counts == dict.fromkeys(before, 0) | expected


def polynomial(x):
    return (x * x + x) * x - x


def check(adapter, *arguments):
    """Gives each case of a run that passes."""
    report = json.loads(subprocess.check_output([BUILD / "opdock", "check", adapter, "--json", *arguments]))
    return {case["name"]: case for case in report["cases"]}


def test_the_check_passes_with_long_programs_and_any_matrices_on_the_chip(adapter):
    native = "map/long_program,map/most_arguments,map_reduce/program,matmul/f32,matmul/bf16,matmul/batches,matmul/bias"
    native += ",*/far_offset,*/long_strides,-*misaligned,-*/flipped"
    cases = check(adapter, "--case", native, "--require-native", "*")
    assert cases["map/long_program"]["result"] == cases["map/far_offset"]["result"] == "native"


def test_the_check_gives_the_reason_that_no_simpler_form_got_past(adapter):
    cases = check(adapter, "--case", "map/f32/*misaligned")
    assert cases["map/f32/misaligned"]["message"] == "map: the device has a kernel, which declined: an odd output"


def test_a_long_program_runs_in_steps_within_a_share_of_the_memory(device):
    x = sample([50_000])
    expected = polynomial(x)
    with falling_back(device), measured_scratch(device) as totals:
        device.call("map", program=trace(polynomial, [x], [x]), inputs=[x], outputs=[x])
    assert torch.equal(x, expected) and max(totals) <= SCRATCH_BYTES


def test_a_step_that_is_declined_after_an_input_is_overwritten_goes_to_the_host_alone(device):
    x, odd = sample([100]), torch.empty(101)[1:]
    expected = polynomial(x), x * x
    program = trace(lambda x: (polynomial(x), x * x), [x], [x, odd])
    with falling_back(device, map=1):
        device.call("map", program=program, inputs=[x], outputs=[x, odd])
    assert torch.equal(x, expected[0]) and torch.equal(odd, expected[1])


def test_so_does_a_reduction_after_another_has_been_written(device):
    x, outputs = sample([4, 9]), [torch.empty(4, 1), torch.empty(5, 1)[1:]]
    program = trace(lambda x: (polynomial(x), x * x), [x], outputs)
    with falling_back(device, map_reduce=1):
        device.call(
            "map_reduce", program=program, inputs=[x], outputs=outputs, reduction=REDUCTIONS["sum"], dimensions=2
        )
    assert [output[:, 0].tolist() for output in outputs] == [polynomial(x).sum(1).tolist(), (x * x).sum(1).tolist()]


def test_without_memory_for_a_simpler_form_the_host_runs_the_call(device):
    x, y, sums = sample([6, 6]), torch.empty(6, 6), torch.empty(6, 1)
    program, product = trace(polynomial, [x], [y]), torch.empty(6, 6)
    with falling_back(device, map=1, map_reduce=1, matmul=1), measured_scratch(device, most=0):
        device.call("map", program=program, inputs=[x], outputs=[y])
        device.call(
            "map_reduce", program=program, inputs=[x], outputs=[sums], reduction=REDUCTIONS["sum"], dimensions=2
        )
        device.call("matmul", a=x.t(), b=x, alpha=1, output=product)
    assert torch.equal(y, polynomial(x)) and torch.equal(sums, y.sum(1, True)) and torch.equal(product, x.t() @ x)
    assert b"out of registers, and a simpler form ran out of memory" in device.route("map").reason


def test_f64_goes_straight_to_the_host(device):
    x, product = sample([6, 6], torch.float64), torch.empty(6, 6, dtype=torch.float64)
    expected = polynomial(x)
    with falling_back(device, map=1, matmul=1), measured_scratch(device) as totals:
        device.call("map", program=trace(polynomial, [x], [x]), inputs=[x], outputs=[x])
        device.call("matmul", a=x.t(), b=x, alpha=1, output=product)
    assert torch.equal(x, expected) and torch.equal(product, x.t() @ x) and not totals


def test_a_matrix_that_the_batch_shares_is_packed_once(device):
    a, b, output = sample([8, 4]).t(), sample([50, 8, 6]), torch.empty(50, 4, 6)
    with falling_back(device), measured_scratch(device) as totals:
        device.call("matmul", a=a, b=b, alpha=1, output=output)
    assert torch.equal(output, a @ b) and totals == [a.nbytes]


def test_a_layer_keeps_to_a_share_of_the_memory_and_names_the_variable_if_that_is_too_much(device):
    operator, arguments = CALLS["attention"](1, 300, torch.float32)
    # The layer, a reduction inside it and that one's map may each take a share.
    with measured_scratch(device, most=3 * SCRATCH_BYTES):
        device.call(operator, **arguments)
    with measured_scratch(device, most=0), pytest.raises(OpdockError, match="OPDOCK_SCRATCH_BYTES"):
        device.call(operator, **arguments)
