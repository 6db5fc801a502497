"""The package as it is installed."""

import runpy

import opdock
import pytest
import torch


def test_another_torch_is_refused_by_name(monkeypatch):
    check = opdock._torch_release.__file__
    release = torch.__version__.partition("+")[0]
    monkeypatch.setattr(torch, "__version__", f"{release}+another")
    runpy.run_path(check)
    monkeypatch.setattr(torch, "__version__", "2.99.0+cpu")
    with pytest.raises(ImportError, match=rf"built for torch {release}, but torch 2\.99\.0\+cpu is installed"):
        runpy.run_path(check)
