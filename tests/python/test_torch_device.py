"""Adapters as torch devices. A process has one such device for good, so each test here starts its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from launch import SCRIPTS, TIMEOUT_SECONDS, torchrun

FOLDER = Path(__file__).parent / "device"
INCLUDE = Path(__file__).parents[2] / "include"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """What to give `register_device` for each name."""
    bare = tmp_path_factory.mktemp("adapters") / "libopdock_bare.so"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["cc", *flags, "-I", INCLUDE, FOLDER / "bare.c", "-o", bare], check=True)
    return {"cpu": "cpu", "sim": "sim", "bare": str(bare)}


def python(*arguments, **variables):
    """Gives what the program printed."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([sys.executable, *arguments], env=environment, timeout=TIMEOUT_SECONDS, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("sim", "tensors runtime training sim_kernels lightning"),
        ("bare", "tensors runtime training"),
        ("bare", "takeover"),
    ],
)
def test_checks(adapters, name, checks):
    files = [FOLDER / f"check_{check}.py" for check in checks.split()]
    python("-m", "pytest", "-p", "no:cacheprovider", *files, OPDOCK_TEST_ADAPTER=adapters[name])


def test_torchs_operator_samples():
    print(python(FOLDER / "op_samples.py", "sim", "--samples=20", "--least=0.98"))


@pytest.mark.parametrize("name", ["sim", "bare"])
def test_resnet_matches_one_process(adapters, name):
    assert torchrun("resnet.py", "--device", adapters[name]).count("matches one process") == 4


@pytest.mark.parametrize("name", ["sim", "bare"])
def test_recommender_matches_one_process(adapters, name):
    assert torchrun("recommender.py", "--device", adapters[name]).count("matches one process") == 2


@pytest.mark.parametrize("name", ["cpu", "sim", "bare"])
def test_lightning_matches_one_process(adapters, name):
    assert python(SCRIPTS / "lightning_run.py", "--device", adapters[name]).count("matches one process") == 4
