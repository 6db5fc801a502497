"""Two ranks under DDP, with our sync batch norm and embeddings, and no operator on the host."""

import pytest
from launch import torchrun

NO_FALLBACK = {"OPDOCK_FORBID_FALLBACK": "*"}


@pytest.mark.parametrize(
    "size", [pytest.param(["--small"], id="small"), pytest.param([], marks=pytest.mark.large, id="18")]
)
def test_resnet(adapter, size):
    output = torchrun("resnet.py", "--device", adapter, "--no-f64", *size, env=NO_FALLBACK)
    assert output.count("matches one process") == 2


def test_recommender(adapter):
    assert torchrun("recommender.py", "--device", adapter, env=NO_FALLBACK).count("matches one process") == 2
