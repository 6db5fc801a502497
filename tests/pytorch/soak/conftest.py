"""A process has one device for good, so this folder needs a pytest run of its own.

GLIBC_TUNABLES=glibc.malloc.tcache_count=0 pytest tests/pytorch/soak
"""

import pytest
from saboteur import Saboteur


@pytest.fixture(scope="session")
def saboteur():
    return Saboteur("sim")


@pytest.fixture
def device(saboteur):
    return saboteur.device
