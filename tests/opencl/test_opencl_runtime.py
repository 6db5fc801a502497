"""The adapter around its kernels: finding the driver, the cache of programs, memory, forks and errors."""

import os
import re
import struct
import subprocess
import zlib
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("OPDOCK_BUILD", Path(__file__).resolve().parents[2] / "target/release"))


class Client:
    """Runs client.cpp, with a cache of its own."""

    def __init__(self, cache):
        self.cache = cache

    def start(self, scenario, **variables):
        environment = {**os.environ, "OPDOCK_OPENCL_CACHE": str(self.cache), **variables}
        command = [BUILD / "opencl-client", BUILD / "libopdock.so", scenario]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def __call__(self, scenario, code=0, **variables):
        return output_of(self.start(scenario, **variables), code)

    def builds(self, scenario="compute", **variables):
        """How each program was come by."""
        return re.findall(r"opencl: (compiled|loaded) map", self(scenario, **variables))

    def files(self):
        return sorted(self.cache.iterdir())


def output_of(process, code=0):
    output, _ = process.communicate()
    assert process.returncode == code, output
    return output


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path / "cache")


def test_the_driver_is_left_alone_until_it_is_asked_for(client):
    assert "opencl:0" not in client("never_ask")
    assert "opencl:0" in client("ask_for_all")


def test_without_a_driver_there_is_no_device_and_a_reason(client, tmp_path):
    output = client("compute", code=1, OCL_ICD_VENDORS=str(tmp_path))
    assert "OPDOCK_NOT_FOUND" in output and "adapter opencl: no device: OpenCL's loader finds no driver" in output
    assert "opencl:0" not in client("ask_for_all", OCL_ICD_VENDORS=str(tmp_path))


def test_a_loader_that_cannot_be_used_is_named(client, tmp_path):
    loader = tmp_path / "libOpenCL.so.1"
    loader.write_text("not a library")
    assert "loader (libOpenCL.so.1) is not installed" in client("compute", code=1, LD_LIBRARY_PATH=str(tmp_path))
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", loader], check=True)
    assert "libOpenCL.so.1 lacks clGetPlatformIDs" in client("compute", code=1, LD_LIBRARY_PATH=str(tmp_path))


def test_a_bad_variable_is_named(client):
    assert 'OPDOCK_OPENCL_STYLE must be cpu or gpu, got "tpu"' in client("compute", code=1, OPDOCK_OPENCL_STYLE="tpu")


@pytest.mark.parametrize("style", ["cpu", "gpu"])
def test_shapes_and_scalars_share_one_compilation_and_the_next_process_has_none(client, style):
    assert client.builds("vary", OPDOCK_OPENCL_STYLE=style) == ["compiled"]
    assert client.builds("vary", OPDOCK_OPENCL_STYLE=style) == ["loaded"]


def test_ranks_that_compile_at_once_leave_one_good_file(client):
    for process in [client.start("compute") for _ in range(4)]:
        output_of(process)
    assert len(client.files()) == 1
    assert client.builds() == ["loaded"]


def with_another_binary(whole):
    """A file that is intact, but that no driver made."""
    start = whole.index(b"\n") + 1
    (key_length,) = struct.unpack_from("<Q", whole, start)
    binary = b"not a program" * 20
    return whole[: start + 8 + key_length] + struct.pack("<I", zlib.crc32(binary)) + binary


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[:-100], lambda whole: whole[:-100] + bytes(99) + b"!", lambda _: b"", with_another_binary],
    ids=["cut", "overwritten", "empty", "refused_by_the_driver"],
)
def test_a_damaged_file_is_replaced(client, damage):
    client("compute")
    (file,) = client.files()
    file.write_bytes(damage(file.read_bytes()))
    assert client.builds() == ["compiled"]
    assert client.builds() == ["loaded"]


def test_other_options_do_not_use_the_same_file(client):
    client("compute")
    assert client.builds(OPDOCK_OPENCL_OPTIONS="-DUNUSED") == ["compiled"]
    assert len(client.files()) == 2


def test_the_cache_can_be_off_full_or_unwritable(client, tmp_path):
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    client("compute", OPDOCK_OPENCL_CACHE="off", **home)
    assert not (tmp_path / ".cache/opdock").exists()
    client("compute", OPDOCK_OPENCL_CACHE="", **home)
    assert len(list((tmp_path / ".cache/opdock/opencl").iterdir())) == 1

    client("compute", OPDOCK_OPENCL_CACHE_MIB="0")
    assert client.files() == []
    assert "compiled programs are not kept in /dev/null/x" in client("compute", OPDOCK_OPENCL_CACHE="/dev/null/x")


def test_a_compile_error_comes_with_the_drivers_log(client):
    output = client("compute", code=1, OPDOCK_OPENCL_OPTIONS="-DOPDOCK_MULTIPLY_F32=no_such_function")
    assert "OPDOCK_DEVICE_ERROR: map: compiling map: clBuildProgram: CL_BUILD_PROGRAM_FAILURE" in output
    assert "no_such_function" in output.partition("the driver's log:")[2]
    assert not client.cache.exists()


def test_without_f64_only_f64_falls_back(client):
    assert "0 fell back" in client("both_floats")
    output = client("both_floats", OPDOCK_OPENCL_F64="off")
    assert "1 fell back" in output and "the device has no f64" in output


def test_a_child_gets_an_error_only_if_its_parent_had_started_the_driver(client):
    assert "OpenCL does not work in a process forked from" in client("forks")


def test_a_process_may_end_with_work_queued(client, tmp_path):
    client("exit_while_busy", POCL_CACHE_DIR=str(tmp_path))


def test_freed_memory_is_reused_in_stream_order_and_too_much_is_refused(client):
    assert re.search(r"OPDOCK_OUT_OF_MEMORY: .*the driver's largest buffer has \d+", client("reuse_memory", code=1))
