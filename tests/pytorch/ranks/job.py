"""What the scripts in this folder share."""

import argparse
import os
import re
import time
from contextlib import contextmanager
from datetime import timedelta

import opdock
import torch
import torch.distributed as dist


def start():
    """Joins the job, and gives the device that `--device` names: `cpu`, `cuda`, or an adapter's name or path."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    name = parser.parse_known_args()[0].device
    if name == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # Results are compared with the CPU's f32.
        torch.backends.cudnn.allow_tf32 = False
    else:
        device = torch.device("cpu") if name == "cpu" else opdock.register_device(name)
    dist.init_process_group("opdock", timeout=timedelta(minutes=5))
    return device


def run(checks, *arguments):
    """Runs each `check_*` function of a namespace. Starting ranks takes seconds, so one job makes many checks."""
    for name, check in list(checks.items()):
        if name.startswith("check_"):
            started = time.monotonic()
            check(*arguments)
            dist.barrier()
            if dist.get_rank() == 0:
                print(f"passed {name} in {time.monotonic() - started:.2f} s", flush=True)


def equal(actual, expected):
    actual, expected = actual.cpu(), torch.as_tensor(expected, dtype=actual.dtype)
    assert torch.equal(actual, expected), (actual, expected)


@contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error), re.DOTALL), error
    else:
        raise AssertionError(f"expected {kind} matching {pattern!r}")


def assert_same_training(actual, expected, initial, tolerance):
    """Compares two state dicts, each tensor relative to how far training moved it."""
    assert actual.keys() == expected.keys()
    worst = 0.0
    for name, reference in expected.items():
        moved = (reference - initial[name]).double().norm()
        assert moved > 0, f"training did not change {name}"
        difference = ((actual[name].cpu() - reference).double().norm() / moved).item()
        assert difference <= tolerance, f"{name} differs from one process by {difference:.1e} of its change"
        worst = max(worst, difference)
    return worst
