"""A process has one device for good, so this folder needs a pytest run of its own for each adapter.

pytest tests/pytorch/device
pytest tests/pytorch/device --adapter=bare
pytest tests/pytorch/device --adapter=sim-without-primitives -m 'sim_only and without_primitives'
pytest tests/pytorch/device --adapter=opencl -m with_primitives
pytest tests/pytorch/device/takeover

Many of the other tests need two devices. `--adapter=fixed` is for the folder `compile`, since tests here use f64.
"""

import os

import bare_adapter
import opdock
import pytest

MARKERS = {
    "sim_only": "needs sim's kernels, or would show nothing new on another adapter",
    "with_primitives": "needs an adapter that has the five",
    "without_primitives": "is about what runs on the host if the adapter lacks them",
}
# The markers whose tests each adapter runs.
SUITS = {
    "sim": {"sim_only", "with_primitives"},
    "sim-without-primitives": {"sim_only", "without_primitives"},
    "bare": {"without_primitives"},
    "fixed": {"with_primitives"},
    "opencl": {"with_primitives"},
}


def pytest_addoption(parser):
    parser.addoption("--adapter", choices=list(SUITS), default="sim", help="the adapter that becomes the device")


def pytest_collection_modifyitems(config, items):
    unsuited = MARKERS.keys() - SUITS[config.getoption("adapter")]
    items[:] = [item for item in items if not any(map(item.get_closest_marker, unsuited))]


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("adapter") == "sim-without-primitives":
        os.environ["OPDOCK_SIM_PRIMITIVES"] = "0"


@pytest.fixture(scope="session")
def adapter(request, tmp_path_factory):
    """What to give `register_device`."""
    name = request.config.getoption("adapter")
    if name == "bare":
        return bare_adapter.compile_into(tmp_path_factory.mktemp("adapter"))
    if name == "fixed":
        return os.path.join(os.environ["OPDOCK_BUILD"], "libopdock_fixed.so")
    return name.removesuffix("-without-primitives")


@pytest.fixture(scope="session")
def device(adapter):
    return opdock.register_device(adapter)


@pytest.fixture
def new_fallbacks():
    """A function that gives how often each operator has run on the host since it was last called."""

    def since_last_call():
        calls = {fallback.operator: fallback.calls for fallback in opdock.device.fallbacks()}
        opdock.device.reset_fallbacks()
        return calls

    since_last_call()
    return since_last_call
