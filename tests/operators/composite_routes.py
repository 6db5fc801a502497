"""Holds a test to one route, and measures what a composite asks of the primitives."""

import json
import math
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from layers_support import Meter
from opdock_ctypes import Call, Device, OpdockError, check, lib
from primitives_support import open_device

FORCE_FALLBACK, FORBID_FALLBACK, TRACE = 1, 2, 4
PRIMITIVES = "map,map_reduce,matmul,gather,scatter"
# A driver takes a while to compile each program, so only `make test-table-composites` runs every case on it.
SLOW_KINDS = os.environ.get("OPDOCK_TEST_SLOW_KINDS", "").split()


@contextmanager
def switched(switch, patterns):
    check(lib.opdock_debug_set(switch, patterns.encode()))
    try:
        yield
    finally:
        check(lib.opdock_debug_set(switch, b"none"))


@contextmanager
def routed(kind):
    """The device, which must do all the work itself unless it is `bare` or `sim without primitives`."""
    forbidden = "none" if kind in ("bare", "sim without primitives") else "all"
    with (
        switched(FORCE_FALLBACK, PRIMITIVES if kind == "sim without primitives" else "none"),
        switched(FORBID_FALLBACK, forbidden),
        mock.patch.dict(os.environ, OPDOCK_FORBID_FALLBACK=forbidden),  # For ranks.
    ):
        yield open_device(kind.split()[0])


def device_fixture(*kinds):
    @pytest.fixture(params=kinds)
    def device(request):
        torch.manual_seed(0)
        with routed(request.param) as device:
            yield device

    return device


def elements_visited(launch):
    details = launch["args"]
    name = {"map": "outputs", "map_reduce": "inputs", "gather": "output", "scatter": "input"}[launch["name"]]
    return max(math.prod(json.loads(shape)) for shape in re.findall(r"\[.*?\]", details[name]))


def cost(run):
    """What `run(device)` takes on `sim`: launches, positions that they visit, distinct programs and scratch bytes."""
    device = Device(open_device("sim").name)
    with tempfile.TemporaryDirectory() as folder:
        check(lib.opdock_debug_folder_set(os.fsencode(folder)))
        with switched(TRACE, PRIMITIVES), Meter(device) as meter:
            run(device)
        (trace,) = Path(folder).iterdir()
        launches = [event for event in json.loads(trace.read_text()) if event["ph"] == "B"]
    return SimpleNamespace(
        launches=len(launches),
        work=sum(map(elements_visited, launches)),
        programs={launch["args"]["program"] for launch in launches if "program" in launch["args"]},
        scratch=meter.peak,
    )


class WaitSpy(Device):
    """A `sim` whose calls note whether they waited: a wait would report the bad index that is queued before each."""

    def __init__(self):
        super().__init__(open_device("sim").name)
        self.waited = {}

    def call(self, name, /, **values):
        call = Call(self, name, values)
        bad = Call(self, "gather", dict(input=torch.ones(1), indices=[torch.tensor(1)], output=torch.ones(())))
        bad.dispatch()
        try:
            call.dispatch()
        except OpdockError:
            self.waited[name] = True
        else:
            self.waited[name] = False
            with pytest.raises(OpdockError, match="holds 1, which is out of range"):
                self.synchronize()
        bad.copy_back()
        call.copy_back()
        return call.new_tensors
