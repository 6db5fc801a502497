"""The adapter around its kernels: finding the driver, memory, forks and errors."""

import re
import subprocess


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
