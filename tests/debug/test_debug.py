"""Compare, trace, capture and replay, read back with the safetensors package and Python's JSON parser."""

import ctypes
import json
import os
import random
import struct
import subprocess
import zlib

import opdock_ctypes as opdock
import pytest
import torch
from opdock_ctypes import BUILD, ROOT, check, lib
from safetensors import safe_open
from safetensors.torch import save_file

COMPARE, CAPTURE = 3, 5
DIGITS = [BUILD / "digits", BUILD / "libopdock.so", BUILD / "libopdock_sim.so", ROOT / "examples/digits/digits.csv"]


def build_adapter(path, *defines):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", ROOT / "include"]
    subprocess.run(["cc", *flags, *defines, ROOT / "tests/debug/wrong_kernel.c", "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("debug")


@pytest.fixture(scope="module")
def wrong(folder):
    return build_adapter(folder / "wrong.so", "-DWRONG=1")


@pytest.fixture(scope="module")
def capture(folder, wrong):
    """Five faulty calls on views that share memory. Gives the first one's file."""
    opdock.load_adapter(wrong)
    check(lib.opdock_debug_folder_set(os.fsencode(folder / "captures")))
    check(lib.opdock_debug_set(CAPTURE, b"test::*"))
    sim = opdock.Device("sim")
    for _ in range(5):
        storage = torch.arange(8.0)
        total = storage[::2]
        made = sim.call(
            "test::accumulate", parts=[storage[1::2], total], scale=1, offsets=[10, 0], label='a "b"\n', total=total
        )
        assert total.tolist() == [22, 30, 238, 46], "the device's update, applied once"
        assert made["before"].tolist() == [0, 2, 4, 6]
    check(lib.opdock_debug_set(CAPTURE, b""))
    route = sim.route("test::accumulate")
    assert (route.compared_calls, route.mismatched_calls) == (5, 5)
    files = sorted((folder / "captures").iterdir())
    assert len(files) == 3
    return files[0]


def replay(file, adapter, *options):
    environment = {**os.environ, "OPDOCK_ADAPTER_PATH": str(adapter)}
    return subprocess.run([BUILD / "opdock", "replay", file, *options], env=environment, capture_output=True, text=True)


def read(file):
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in list(opened.keys())}, opened.metadata()


def test_a_capture_is_plain_safetensors(capture):
    tensors, metadata = read(capture)
    assert tensors["input.total"].tolist() == tensors["input.parts.1"].tolist() == [0, 2, 4, 6]
    assert tensors["expected.total"].tolist() == [22, 30, 38, 46]
    assert tensors["actual.total"].tolist() == [22, 30, 238, 46]
    assert json.loads(metadata["opdock.call"])["arguments"][3] == {"string": 'a "b"\n'}


@pytest.mark.parametrize("stored", [False, True], ids=["fresh", "version 1"])
def test_replay_shows_the_fault_until_it_is_mended(capture, wrong, folder, stored):
    file = ROOT / "tests/compatibility/1.0/capture.safetensors" if stored else capture
    again = replay(file, wrong)
    assert again.returncode == 1
    assert "'total' differs in 1 of 4 values; the worst is 238.0 at [2], where the host has 38.0" in again.stdout
    assert replay(file, wrong, "--device", "cpu").returncode == 0
    mended = replay(file, build_adapter(folder / "mended.so"), "--json")
    assert mended.returncode == 0
    report = json.loads(mended.stdout)
    assert (report["operator"], report["device"]["name"], report["route"]) == ("test::accumulate", "sim:0", "native")
    assert "load the adapter that defines it" in replay(file, "").stderr


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_stored_capture_of_a_program_replays(device):
    done = replay(ROOT / "tests/compatibility/1.1/capture.safetensors", "", "--device", device, "--json")
    report = json.loads(done.stdout)
    assert (report["operator"], report["route"], report["passed"]) == ("map", "native", True)


def test_the_tolerance_decides_what_differs(capture, wrong, monkeypatch):
    """The worst element is off by 200, where the host has 38 and a root mean square of 35.2."""
    try:
        for tolerance, status in [(2.8, b"OPDOCK_OK"), (2.7, b"OPDOCK_MISMATCH")]:
            check(lib.opdock_debug_tolerance_set(ctypes.c_double(tolerance)))
            assert lib.opdock_status_name(lib.opdock_debug_replay(os.fsencode(capture), None, None)) == status
    finally:
        check(lib.opdock_debug_tolerance_set(ctypes.c_double(0)))
    monkeypatch.setenv("OPDOCK_COMPARE_TOLERANCE", "2.8")
    assert replay(capture, wrong).returncode == 0
    for text, cause in [("tight", "is not a number"), ("-1", "not negative"), ("nan", "finite")]:
        monkeypatch.setenv("OPDOCK_COMPARE_TOLERANCE", text)
        complaint = replay(capture, wrong).stderr
        assert "OPDOCK_COMPARE_TOLERANCE" in complaint and cause in complaint


def test_a_file_that_is_no_whole_capture_is_named(capture, wrong, folder):
    tensors, metadata = read(capture)
    file = folder / "damaged.safetensors"

    def complaint():
        result = replay(file, wrong)
        assert result.returncode == 2 and str(file) in result.stderr
        return result.stderr

    assert "no such file" in complaint()
    file.write_bytes(capture.read_bytes()[:-1])
    assert "not a whole safetensors file" in complaint()
    save_file(tensors, file)
    assert "not a capture" in complaint()
    save_file(tensors, file, {**metadata, "opdock.capture_version": "2"})
    assert 'format version "2"' in complaint()
    save_file({**tensors, "input.total": torch.ones(4)}, file, metadata)
    assert "checksum" in complaint()


def test_no_changed_byte_goes_unnoticed(capture, folder):
    original, file = capture.read_bytes(), folder / "flipped.safetensors"
    cpu, generator = opdock.Device("cpu").handle, random.Random(0)
    for position in range(len(original)):
        damaged = bytearray(original)
        damaged[position] ^= 1 << generator.randrange(8)
        file.write_bytes(damaged)
        with pytest.raises(opdock.OpdockError, match=r"INVALID_ARGUMENT|VERSION_MISMATCH"):
            check(lib.opdock_debug_replay(os.fsencode(file), cpu, None))


def checksum(call, tensors):
    """As the manual defines it. Every tensor of these captures is f32."""
    parts = [call.encode()]
    for name, tensor in sorted(tensors.items()):
        parts += [
            name.encode(),
            bytes([2, 32]),
            struct.pack(f"<{tensor.dim()}Q", *tensor.shape),
            tensor.numpy().tobytes(),
        ]
    return f"{zlib.crc32(b''.join(parts)):08x}"


def test_a_wrong_description_with_a_right_checksum_is_refused(capture, folder):
    tensors, metadata = read(capture)
    assert checksum(metadata["opdock.call"], tensors) == metadata["opdock.crc32"]
    file, cpu, generator = folder / "crafted.safetensors", opdock.Device("cpu").handle, random.Random(0)
    odd_values = [0, 1, -1, 3, 255, 2**40, 2**62, -(2**63), "absent", "NaN", [], [1] * 17, {"i64": 1}, {"string": "x"}]

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []:
            yield node, key
            yield from places(node[key])

    statuses = set()
    for _ in range(600):
        call = json.loads(metadata["opdock.call"])
        node, key = generator.choice(list(places(call)))
        node[key] = generator.choice(odd_values)
        text = json.dumps(call)
        save_file(tensors, file, {**metadata, "opdock.call": text, "opdock.crc32": checksum(text, tensors)})
        statuses.add(lib.opdock_status_name(lib.opdock_debug_replay(os.fsencode(file), cpu, None)).decode())
    assert statuses == {"OPDOCK_OK", "OPDOCK_MISMATCH", "OPDOCK_INVALID_ARGUMENT", "OPDOCK_UNSUPPORTED"}


def test_compare_logs_the_worst_element_and_trusts_rounding(capture, capfd):
    sim = opdock.Device("sim")
    check(lib.opdock_debug_set(COMPARE, b"*"))
    try:
        data = torch.randn(64, 5, 30, generator=torch.Generator().manual_seed(0))
        for values in (data + 1e4, data - data.mean((0, 2), keepdim=True), data * torch.nan):
            sim.call("batch_norm_stats", input=values, eps=1e-5, mean=torch.empty(5), invstd=torch.empty(5))
        sim.call("test::accumulate", parts=[torch.ones(3)], scale=1, offsets=[0], total=torch.zeros(3))
    finally:
        check(lib.opdock_debug_set(COMPARE, b""))
    route = sim.route("batch_norm_stats")
    assert (route.compared_calls, route.mismatched_calls) == (3, 0)
    assert "test::accumulate on sim:0 differs from the host: 'total' differs in 1 of 3" in capfd.readouterr().err


def test_a_job_traced_on_all_ranks_and_compared_on_one(tmp_path):
    environment = {**os.environ, "OPDOCK_TRACE": "*,-digits::*", "OPDOCK_DEBUG_FOLDER": str(tmp_path)}
    # So that the trace has a call that falls back.
    environment["OPDOCK_SIM_PRIMITIVES"] = "0"
    script = 'if [ $RANK = 1 ]; then export OPDOCK_COMPARE="*"; fi; exec "$@"'
    command = [BUILD / "opdock", "run", "-n", "2", "--", "sh", "-c", script, "sh", *DIGITS, "sim"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")

    collectives = []
    for rank in range(2):
        (file,) = tmp_path.glob(f"opdock-trace.rank{rank}.*.json")
        events = json.loads(file.read_text())
        assert events[0]["args"] == {"name": f"rank {rank}"}
        assert [event["ts"] for event in events[1:]] == sorted(event["ts"] for event in events[1:])
        stack, calls = [], []
        for event in events[1:]:
            if event["ph"] == "B":
                stack.append(event)
            else:
                begun = stack.pop()
                calls.append((begun["name"], begun["args"]["device"], event["args"]["route"], len(stack)))
        assert not stack and not any(call[0].startswith("digits::") for call in calls)
        assert ("batch_norm_stats", "sim:0", "native", 2) in calls
        assert ("batch_norm_backward_reduce", "sim:0", "fallback", 1) in calls
        collectives.append([call[0] for call in calls if call[0].startswith("all_")])
    assert collectives[0] == collectives[1] != []


def test_fallback_can_be_forbidden_by_variable():
    environment = {**os.environ, "OPDOCK_FORCE_FALLBACK": "batch_norm_elemt", "OPDOCK_FORBID_FALLBACK": "*_elemt"}
    result = subprocess.run([*DIGITS, "sim"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "batch_norm_elemt: fallback is forced, and fallback to the host is forbidden" in result.stderr
