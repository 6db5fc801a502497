"""The device's memory, profilers and exchange with other libraries, on an adapter behind `metered.c`.

pytest tests/pytorch/runtime
pytest tests/pytorch/runtime --adapter=sim-reduced
pytest tests/pytorch/runtime --adapter=opencl
"""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import opdock
import pytest
import torch

HERE = Path(__file__).parent
UNLIMITED = 2**64 - 1


class ByMemoryKind(ctypes.Structure):
    _fields_ = [("device", ctypes.c_uint64), ("pinned", ctypes.c_uint64)]


class Meter(ctypes.Structure):
    _fields_ = [*((name, ByMemoryKind) for name in ("allocations", "bytes", "limit")), ("peer_copies", ctypes.c_uint64)]


def pytest_addoption(parser):
    parser.addoption("--adapter", choices=["sim", "sim-reduced", "opencl"], default="sim", help="the device's adapter")


def pytest_configure(config):
    config.addinivalue_line("markers", "sim_only: needs two devices, or work that runs as late as it may")
    config.addinivalue_line("markers", "zoo: not part of `make test`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("adapter") == "opencl":
        items[:] = [item for item in items if not item.get_closest_marker("sim_only")]


@pytest.fixture(scope="session")
def adapter(request):
    return request.config.getoption("adapter")


@pytest.fixture(scope="session")
def metered_library(adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("metered")
    # A copy, since the library loads `sim` itself too.
    original = Path(os.environ["OPDOCK_BUILD"], f"libopdock_{adapter.removesuffix('-reduced')}.so")
    os.environ["METERED_ADAPTER"] = str(shutil.copy(original, folder / "inner.so"))
    if adapter.endswith("-reduced"):
        os.environ["METERED_REDUCED"] = "1"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread", "-I", HERE.parents[2] / "include"]
    subprocess.run(["cc", *flags, HERE / "metered.c", "-ldl", "-o", folder / "metered.so"], check=True)
    return str(folder / "metered.so")


@pytest.fixture(scope="session")
def device(metered_library):
    return opdock.register_device(metered_library)


@pytest.fixture
def meter(device, metered_library):
    """The adapter's own figures, for a test that starts with nothing cached."""
    # A failed test's tensors live on in these.
    sys.last_exc = sys.last_value = sys.last_traceback = None
    if torch.opdock.memory_allocated():
        gc.collect()
    torch.opdock.empty_cache()
    torch.accelerator.empty_host_cache()
    assert torch.opdock.memory_reserved() == 0, "an earlier test has left a tensor"
    torch.opdock.reset_peak_memory_stats()
    torch.opdock.reset_accumulated_memory_stats()
    meter = Meter.in_dll(ctypes.CDLL(metered_library), "meter")
    meter.allocations, meter.peer_copies = ByMemoryKind(), 0
    yield meter
    meter.limit = ByMemoryKind(UNLIMITED, UNLIMITED)
