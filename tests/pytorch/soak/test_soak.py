"""A sample of the soak, and the proof that it can fail. `make test-soak` runs it for long."""

import contextlib

import pytest
import torch
from lane import Finding
from saboteur import FAULTS
from soak import Soak

pytestmark = pytest.mark.filterwarnings("ignore:.*falls back to the host")


@pytest.fixture
def soak(saboteur):
    made = Soak(saboteur)
    yield made
    made.close()
    # Each wait raises one of the failures that a finding has left.
    for index in range(torch.opdock.device_count()):
        for _ in made.lanes:
            with contextlib.suppress(RuntimeError, IndexError):
                torch.opdock.synchronize(index)


def test_a_sample_of_programs(soak):
    soak.run(range(40))
    print(soak.report())
    counts = soak.counts()
    assert all(counts[f"injected {fault}"] for fault in [*FAULTS, "index"])
    assert all(counts[f"raised {fault}"] for fault in ["pinned", "launch", "copy", "event", "queued", "index"])


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        # Garbage that is used as an index raises an error, which may come first.
        ("wrong result", "wrong result|names no injected cause|failure of another stream"),
        ("missing wait", "wrong result|names no injected cause|failure of another stream"),
        ("lost failure", "queued work failed|wrong result"),
    ],
)
def test_a_planted_bug_is_found(saboteur, soak, bug, finding):
    with saboteur.planted(bug), pytest.raises(Finding, match=finding):
        soak.run_programs(range(1000))


@pytest.mark.parametrize(
    ("bug", "finding"),
    [("memory leak", "device bytes"), ("pinned leak", "pinned bytes"), ("event leak", "events"), ("host leak", "host")],
)
def test_a_planted_leak_is_found(saboteur, soak, bug, finding):
    soak.grace = 0.1
    with saboteur.planted(bug), pytest.raises(Finding, match=f"leak.*{finding}"):
        soak.run([0])


def test_a_hang_is_found(saboteur, soak):
    soak.patience = 0.2
    with saboteur.planted("hang"), pytest.raises(Finding, match=r"hang in the programs \[7\]"):
        soak.run_programs([7])
