"""Whole models on an adapter with the five primitives, with no fallback. Each adapter needs a pytest run of its own.

pytest tests/pytorch/models --adapter=opencl
"""

import opdock
import pytest


def pytest_addoption(parser):
    parser.addoption("--adapter", default="sim", help="the name or path of the adapter that becomes the device")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of `make test`")
    config.addinivalue_line("markers", "large: too slow for an interpreter, and may download a model")


@pytest.fixture(scope="session")
def adapter(request):
    return request.config.getoption("adapter")


@pytest.fixture(scope="session")
def registered_device(adapter):
    return opdock.register_device(adapter)


@pytest.fixture
def device(registered_device):
    with opdock.device.forbid_fallback():
        yield registered_device
