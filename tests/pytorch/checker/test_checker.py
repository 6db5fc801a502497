"""`python -m opdock check`, and the debug switches on a vendor's kernels for torch's operators."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
NEG, GRADIENT = "aten::neg.out", "aten::tanh_backward.grad_input"

# One process imports torch's samples once, and then checks with each fault in turn.
CHECK_EACH = """
import contextlib, io, json, os, sys
from opdock._check.command import main
results = {}
for name, (fault, arguments) in json.loads(sys.argv[1]).items():
    os.environ["ACME_FAULT"], sys.argv = fault, ["opdock", "check", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        results[name] = main(), out.getvalue(), errors.getvalue()
print(json.dumps(results))
"""
FAULTS = {
    "wrong_gradient": ({f"{GRADIENT}/f32"}, "differs from the host"),
    "ignores_gaps": ({f"{NEG}/f32", f"{NEG}/f64", f"{GRADIENT}/f32"}, "differs from the host"),
    "narrow_f64": ({f"{NEG}/f64"}, "differs from the host"),
    "crashes": ({f"{NEG}/f64"}, "ended with SIGSEGV"),
    "hangs": ({f"{NEG}/f64"}, "no answer in 8 s"),
    "fails": ({f"{NEG}/f64"}, "<the chip> said"),
}


def python(*arguments, **variables):
    return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checker")


@pytest.fixture(scope="module")
def adapter(folder):
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", HERE.parents[2] / "include"]
    subprocess.run(["cc", *flags, HERE / "acme.c", "-o", folder / "libopdock_acme.so"], check=True)
    return str(folder / "libopdock_acme.so")


@pytest.fixture(scope="module")
def runs(adapter, folder):
    usual = [adapter, "--operator", "neg,tanh", "--dtype", "f32,f64,i64"]
    planned = {fault: (fault, [*usual, "--json", "--junit", f"{folder}/{fault}.xml"]) for fault in ["", *FAULTS]}
    planned["hangs"][1].extend(["--timeout", "8"])
    planned |= {
        "text": ("wrong_gradient", [*usual, "--capture", f"{folder}/captures"]),
        "unreached": ("", [adapter, "--operator", "sin", "--dtype", "f32"]),
        "sim": ("", ["sim", "--json", "--operator", "add mm nonzero nn.functional.relu fill", "--dtype", "f32"]),
        "no such adapter": ("", ["simm"]),
        "no such operator": ("", [adapter, "--operator", "tan_h"]),
        "no such kernel": ("", [adapter, "--kernel", "neg"]),
    }
    done = python("-c", CHECK_EACH, json.dumps(planned))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def results_of(output):
    return {case["name"]: case["result"] for case in json.loads(output)["cases"]}


def test_right_kernels_pass_forward_and_backward_in_the_dtypes_that_they_take(runs):
    status, output, _ = runs[""]
    assert status == 0 and json.loads(output)["passed"]
    assert results_of(output) == {
        **{f"{NEG}/f32": "passed", f"{NEG}/f64": "passed", f"{NEG}/i64": "declined"},
        **{f"{GRADIENT}/f32": "passed", f"{GRADIENT}/f64": "declined"},
    }


def test_sims_kernels_pass(runs):
    status, output, _ = runs["sim"]
    kernels = ["aten::add.out", "aten::relu", "aten::fill_.Scalar", "aten::mm.out", "aten::nonzero"]
    assert status == 0 and {results_of(output)[f"{kernel}/f32"] for kernel in kernels} == {"passed"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_kernel_and_dtype(runs, folder, fault):
    expected, cause = FAULTS[fault]
    status, output, _ = runs[fault]
    failed = {case["name"]: case["message"] for case in json.loads(output)["cases"] if case["result"] == "failed"}
    assert (status, failed.keys()) == (1, expected) and all(cause in message for message in failed.values())
    junit = ElementTree.parse(folder / f"{fault}.xml")
    assert {case.get("name") for case in junit.iterfind(".//testcase[failure]")} == expected


def test_a_capture_replays_without_torch(runs, adapter, folder):
    assert f"FAILED {GRADIENT}/f32" in runs["text"][1]
    captures = sorted((folder / "captures").iterdir())
    assert captures and {it.suffix for it in captures} == {".safetensors"}
    replay = [Path(os.environ["OPDOCK_BUILD"]) / "opdock", "replay", captures[0], "--device", adapter]
    for fault, status in ("wrong_gradient", 1), ("", 0):
        assert subprocess.run(replay, env=os.environ | {"ACME_FAULT": fault}).returncode == status


def test_comparing_nothing_is_no_pass(runs):
    assert runs["unreached"][0] == 1 and "no sample reaches it" in runs["unreached"][1]
    for name, cause in ("adapter", "named 'simm'"), ("operator", "'tanh'"), ("kernel", "no kernel that matches"):
        status, _, errors = runs[f"no such {name}"]
        assert status == 2 and cause in errors


def test_the_compare_switch_finds_a_wrong_kernel_in_any_program(adapter):
    program = "x = torch.rand(4).to(opdock.register_device(sys.argv[1])).requires_grad_(); (-x).tanh().sum().backward()"
    done = python(
        "-c", f"import opdock, sys, torch; {program}", adapter, OPDOCK_COMPARE="1", ACME_FAULT="wrong_gradient"
    )
    assert done.returncode == 0 and f"{GRADIENT} on acme:0 differs" in done.stderr and NEG not in done.stderr


def test_the_reference_is_given_every_kind_of_argument_as_torch_gave_it():
    done = python(HERE / "round_trip.py", OPDOCK_COMPARE="aten::*")
    assert done.returncode == 0, done.stderr


def test_a_product_that_cancels_is_not_blamed_for_the_rounding_of_a_large_factor():
    program = """if True:
        import opdock, torch
        device = opdock.register_device("sim")
        torch.manual_seed(0)
        basis = torch.linalg.qr(torch.randn(64, 64)).Q
        # The rows are orthogonal to the columns, so nothing is left of the product but rounding.
        (basis[:2].to(device) @ (1000 * basis[2:5].T).to(device)).cpu()
        # And little more than rounding here.
        (basis[:2].to(device) @ (basis[2:4] + 5e-6 * basis[:2]).T.to(device)).cpu()
    """
    done = python("-c", program, OPDOCK_COMPARE="aten::mm.out")
    assert done.returncode == 0 and "differs" not in done.stderr, done.stderr
