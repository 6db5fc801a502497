"""The GPU script, from its kit, with argument checkers in the place of Python and compute-sanitizer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

KIT = Path(os.environ["OPDOCK_BUILD"]) / "gpu-kit.tar"
pytestmark = pytest.mark.skipif("STAND_IN" not in os.environ, reason="on a GPU the script itself runs")

PYTHON = """#!/bin/sh
for argument; do
    case $argument in */*) test -e "${argument#--ignore=}" || exit 3 ;; esac
done
"""
SANITIZER = """#!/bin/sh
test "$2" != "$FAILING_TOOL" || exit 99
shift 6
exec "$@"
"""
# The tool's own tests run all its cases on the stand-in, and `make test-opencl` runs those that are listed here.
TOOL = """#!/bin/sh
test "$2" != opencl || exec "$0.whole" "$@" --list
exec "$0.whole" "$@" --case batch_norm_stats/f32/2d
"""


@pytest.fixture
def on_gpu(tmp_path):
    subprocess.run(["tar", "--extract", "--file", KIT], cwd=tmp_path, check=True)
    tool = tmp_path / "target/release/opdock"
    tool.rename(f"{tool}.whole")
    for name, script in ("python3", PYTHON), ("compute-sanitizer", SANITIZER), (tool, TOOL):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OPDOCK_BUILD": "", "PYTHON": ""}

    def run(*steps, **variables):
        command = [tmp_path / "tests/cuda/on_gpu", *steps]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    return run


def test_the_kit_is_whole_and_within_its_limits(on_gpu):
    result = on_gpu()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cuda:0 Stand-in GPU" in result.stdout
    limits = dict(re.findall(r"^(.*): passed in \d+ s of (\d+)$", result.stdout, re.MULTILINE))
    assert len(limits) == 18
    # The two checks run together, as do the nine sets of tests and the sanitizer's four tools.
    overlap = int(limits["opdock check"]) + 8 * int(limits["kernels"]) + 3 * int(limits["memcheck"])
    # The first look at the GPU may take 28 s, and each of the six parts 2 s more to kill.
    assert 28 + 6 * 2 + sum(map(int, limits.values())) - overlap < 10 * 60
    assert KIT.stat().st_size < 64 << 20


def test_the_kit_has_what_its_tests_import(on_gpu, tmp_path):
    command = [sys.executable, "-m", "pytest", "--collect-only", "tests/opencl/test_opencl_kernels.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"OPDOCK_BUILD": "target/release"}, check=True)


def test_one_failure_fails_the_script_but_stops_nothing(on_gpu):
    result = on_gpu("sanitize", "bench", FAILING_TOOL="racecheck")
    assert result.returncode == 1
    assert "racecheck: FAILED with status 99" in result.stdout
    assert "batch-norm benchmark: passed" in result.stdout


def test_it_stops_at_once_with_no_gpu(on_gpu):
    result = on_gpu(STAND_IN_DEVICES="0")
    assert result.returncode == 1
    assert "no device: the driver finds no GPU" in result.stdout
