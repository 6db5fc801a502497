"""The examples in the manual's pages on memory and profiling."""

import manual
import opdock
import pytest


@pytest.mark.sim_only
@pytest.mark.parametrize("page", ["pytorch-memory.md", "pytorch-profiler.md"])
def test_the_examples_run(device, meter, page, monkeypatch, tmp_path, capsys):
    # This process has its device already.
    monkeypatch.setattr(opdock, "register_device", lambda _: device)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(manual.blocks(page)), {})
    assert meter.allocations.device > 0
    assert ("metered::matmul" in capsys.readouterr().out) == (page == "pytorch-profiler.md")
