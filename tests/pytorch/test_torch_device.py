"""Adapters as torch devices. A process has one such device for good, so each test here starts its own.

The tests that share one device are in the folder `device`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import bare_adapter
import pytest
from launch import SCRIPTS, TIMEOUT_SECONDS, torchrun
from torch_release import needs_fbgemm

FOLDER = Path(__file__).parent / "device"
RELEASES = Path(__file__).parents[1] / "compatibility"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """What to give `register_device` for each name."""
    return {"cpu": "cpu", "sim": "sim", "bare": bare_adapter.compile_into(tmp_path_factory.mktemp("adapters"))}


def python(*arguments, **variables):
    """Gives what the program printed."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([sys.executable, *arguments], env=environment, timeout=TIMEOUT_SECONDS, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("name", ["program.py", pytest.param("program_with_torchrec.py", marks=needs_fbgemm)])
def test_each_releases_program_still_works(name):
    programs = sorted(RELEASES.glob(f"*/{name}"))
    assert programs
    for program in programs:
        python(program)


@pytest.mark.parametrize(
    "rest",
    [
        "opdock.register_device(path); torch.library.define('frozen::repeat', '(Tensor x) -> Tensor')",
        "opdock.register_device(path, name='frozen'); assert torch.ops.frozen.repeat(2.5, 2).tolist() == [2.5, 2.5]",
    ],
    ids=["left to the program", "offered with a name"],
)
def test_the_own_operators_of_an_adapter_of_release_1_0(tmp_path, rest):
    adapter = tmp_path / "frozen.so"
    subprocess.run(["cc", "-shared", "-fPIC", RELEASES / "1.0/adapter.c", "-o", adapter], check=True)
    python("-c", f"import opdock, sys, torch; path = sys.argv[1]; {rest}", adapter)


def test_an_adapter_without_a_device_gives_its_reason(tmp_path):
    program = """if True:
        import opdock, pytest
        with pytest.raises(ValueError, match="'opencl' offers no device: OpenCL's loader"):
            opdock.register_device("opencl")
    """
    python("-c", program, OCL_ICD_VENDORS=str(tmp_path))


def test_the_variable_forbids_torchs_operators_too():
    program = """if True:
        import opdock, pytest, torch
        data = torch.ones(2).to(opdock.register_device("sim"))
        assert data.sum() == 2
        with pytest.raises(NotImplementedError, match="aten::sin.out.*forbidden"):
            data.sin()
    """
    python("-c", program, OPDOCK_FORBID_FALLBACK="aten::sin*", OPDOCK_SIM_PRIMITIVES="0")


def test_forcing_fallback_applies_to_every_way_of_reaching_a_kernel():
    program = """if True:
        import opdock, torch
        data = torch.tensor([[-1.0], [3.0]]).to(opdock.register_device("sim"))
        assert torch.batch_norm(data, None, None, None, None, True, 0.1, 0, False).tolist() == [[-1], [1]]
        assert (data + data.relu() + data.relu_()).tolist() == [[-1], [9]]
        for fallback in opdock.device.fallbacks():
            assert "OPDOCK_FORCE_FALLBACK" in fallback.reason, fallback
        print(sorted(fallback.operator for fallback in opdock.device.fallbacks()))
    """
    output = python("-c", program, OPDOCK_FORCE_FALLBACK="aten::add*,aten::relu_,aten::native_batch_norm,aten::typo")
    assert "['aten::add.out', 'aten::native_batch_norm', 'aten::relu_']" in output
    assert re.findall('no operator matches "(.*)"', output) == ["aten::typo"]


def test_switches_that_cannot_act_on_a_torch_operator_say_so(tmp_path):
    program = """if True:
        import opdock, torch
        torch.ones(2).to(opdock.register_device("sim")).relu().sin().cos()
    """
    switches = {"OPDOCK_COMPARE": "1", "OPDOCK_CAPTURE": "aten::cos*", "OPDOCK_TRACE": "aten::*"}
    output = python("-c", program, OPDOCK_DEBUG_FOLDER=str(tmp_path), OPDOCK_SIM_PRIMITIVES="0", **switches)
    assert re.findall(r"opdock: (\w+) matches (\S+), but has no effect", output) == [
        ("OPDOCK_COMPARE", "aten::sin.out"),
        ("OPDOCK_TRACE", "aten::sin.out"),
        ("OPDOCK_CAPTURE", "aten::cos.out"),
    ]
    [trace] = tmp_path.glob("opdock-trace*")
    assert "aten::relu" in trace.read_text()


@pytest.mark.parametrize(
    ("arguments", "primitives"),
    [
        (["--fallbacks", "--samples=10"], "1"),
        (["--fallbacks", "--samples=4", "--checks=all", "--share=0.15"], "1"),
        (["--samples=5"], "0"),
    ],
    ids=["f32", "other checks", "on the host"],
)
def test_torchs_operator_samples(arguments, primitives):
    print(python(FOLDER / "op_samples.py", "sim", *arguments, OPDOCK_SIM_PRIMITIVES=primitives))


@pytest.mark.parametrize("name", ["sim", "bare"])
def test_resnet_matches_one_process(adapters, name):
    assert torchrun("resnet.py", "--device", adapters[name]).count("matches one process") == 4


@pytest.mark.parametrize("name", ["sim", "bare"])
def test_recommender_matches_one_process(adapters, name):
    assert torchrun("recommender.py", "--device", adapters[name]).count("matches one process") == 2


@pytest.mark.parametrize(("name", "device_type"), [("cpu", "opdock"), ("sim", "acme"), ("bare", "opdock")])
def test_lightning_matches_one_process(adapters, name, device_type):
    output = python(SCRIPTS / "lightning_run.py", "--device", adapters[name], "--name", device_type)
    assert output.count("matches one process") == 4


def test_the_speed_table_of_the_gpu_script_runs():
    script = Path(__file__).parents[2] / "benches/cuda/speed_table.py"
    table = python(script, "--device=cpu", "--adapter=sim", "--size=8", "^(?!GPT|ResNet)")
    assert (table.count("| cpu |"), table.count("| sim |")) == (3, 5)
