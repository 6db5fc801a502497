"""The cache of compiled programs may be thrown away, and is never misread. adapters/opencl/src/cache.rs has more."""

import struct
import zlib

import pytest


@pytest.mark.parametrize("style", ["cpu", "gpu"])
def test_shapes_and_scalars_share_one_compilation_and_the_next_process_has_none(client, style):
    assert client.builds("vary", OPDOCK_OPENCL_STYLE=style) == ["compiled"]
    assert client.builds("vary", OPDOCK_OPENCL_STYLE=style) == ["loaded"]


def test_ranks_that_compile_at_once_leave_one_good_file(client):
    for process in [client.start("compute") for _ in range(4)]:
        client.output_of(process)
    assert len(client.files()) == 1
    assert client.builds() == ["loaded"]


def key_and_binary(whole):
    start = whole.index(b"\n") + 1
    end = start + 8 + struct.unpack_from("<Q", whole, start)[0]
    return whole[:end], whole[end + 4 :]


def with_binary(whole, binary):
    """A file that is intact."""
    return key_and_binary(whole)[0] + struct.pack("<I", zlib.crc32(binary)) + binary


DAMAGE = {
    "cut": lambda whole: whole[:-100],
    "overwritten": lambda whole: whole[:-100] + bytes(99) + b"!",
    "empty": lambda _: b"",
    "refused_by_the_driver": lambda whole: with_binary(whole, b"not a program" * 20),
    "format_of_another_release": lambda whole: whole.replace(b"program 1\n", b"program 2\n", 1),
    "source_of_another_release": lambda whole: whole.replace(b"FP_CONTRACT OFF", b"FP_CONTRACT  ON", 1),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_replaced(client, damage):
    client("compute")
    (file,) = client.files()
    file.write_bytes(damage(file.read_bytes()))
    assert client.builds() == ["compiled"]
    assert client.builds() == ["loaded"]


def test_a_binary_that_loads_but_lacks_the_kernel_is_replaced(gpu):
    gpu("each_kernel")
    of_map, of_gather = (
        next(file for file in gpu.files() if mark in file.read_bytes()) for mark in (b"KERNEL(map)", b"KERNEL gather")
    )
    of_map.write_bytes(with_binary(of_map.read_bytes(), key_and_binary(of_gather.read_bytes())[1]))
    assert gpu.builds("each_kernel").count("compiled") == 1
    assert "compiled" not in gpu.builds("each_kernel")


def test_a_folder_in_the_place_of_a_file_is_left_alone(client):
    client("compute")
    (file,) = client.files()
    file.unlink()
    file.mkdir()
    assert client.builds() == ["compiled"]
    assert client.files() == [file] and file.is_dir()


def test_no_other_driver_device_or_options_use_the_same_file(gpu):
    texts = [
        "PLATFORM_NAME",
        "PLATFORM_VERSION",
        "DRIVER_VERSION",
        "DEVICE_NAME",
        "DEVICE_VERSION",
        "DEVICE_EXTENSIONS",
    ]
    changes = {f"CL_{name}": "#" for name in texts}
    changes |= {"CL_DEVICE_VENDOR_ID": 1, "CL_DEVICE_ADDRESS_BITS": 32, "CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT": 1}
    changes |= {"OPDOCK_OPENCL_OPTIONS": "-DUNUSED", "AMD_OCL_BUILD_OPTIONS_APPEND": "-O0"}
    assert gpu.builds() == ["compiled"]
    for name, value in changes.items():
        assert gpu.builds(**{name: value}) == ["compiled"], name
    assert gpu.builds() == ["loaded"]


def test_options_that_the_driver_takes_from_the_environment_do_not_reach_later_processes(gpu):
    assert "41 / 41 = 82\n" in gpu("divide", POCL_EXTRA_BUILD_FLAGS="-DOPDOCK_DIVIDE_F32(a,b)=(a+b)")
    assert "41 / 41 = 1\n" in gpu("divide")


def test_the_folder_may_be_removed_while_it_is_in_use(client):
    assert client.builds("remove_cache") == ["compiled", "compiled"]
    assert client.builds("both_floats") == ["compiled", "loaded"]


def test_the_cache_can_be_off_full_or_unwritable(client, tmp_path):
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
    client("compute", OPDOCK_OPENCL_CACHE="off", **home)
    assert not (tmp_path / ".cache/opdock").exists()
    client("compute", OPDOCK_OPENCL_CACHE="", **home)
    assert len(list((tmp_path / ".cache/opdock/opencl").iterdir())) == 1

    client("compute", OPDOCK_OPENCL_CACHE_MIB="0")
    assert client.files() == []
    assert "compiled programs are not kept in /dev/null/x" in client("compute", OPDOCK_OPENCL_CACHE="/dev/null/x")
