"""Makes an adapter torch's device behind `saboteur.c`, and tells that what to do."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import bare_adapter
import opdock

HERE = Path(__file__).parent
ADAPTERS = ["sim", "sim-without-primitives", "fixed", "bare", "opencl"]
FAULTS = ["allocation", "pinned", "launch", "decline", "copy", "event", "queued", "pause"]
BUGS = ["wrong result", "lost failure", "missing wait", "memory leak", "pinned leak", "event leak", "host leak", "hang"]


class Plan(ctypes.Structure):
    """Which calls fail, on the threads that follow it."""

    _fields_ = [
        *((name, ctypes.c_int64 * len(FAULTS)) for name in ("spared", "doomed", "injected")),
        ("pause_milliseconds", ctypes.c_int64),
    ]

    def fail(self, fault, after=0, times=1):
        self.spared[FAULTS.index(fault)], self.doomed[FAULTS.index(fault)] = after, times
        return self

    def count(self, fault):
        return self.injected[FAULTS.index(fault)]


class State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("streams", "events", "launches", "planted_bug")]


def fault_behind(error):
    """The injected fault that an exception names, if any."""
    named = re.search(r"injected (\w+) fault", str(error))
    return named and named[1]


def compile_around(adapter, folder):
    if adapter == "bare":
        inner = bare_adapter.compile_into(folder)
    else:
        # A copy, since the library loads `sim` itself too.
        original = Path(os.environ["OPDOCK_BUILD"], f"libopdock_{adapter.split('-')[0]}.so")
        inner = shutil.copy(original, folder / "inner.so")
    os.environ["METERED_ADAPTER"] = str(inner)
    os.environ["OPDOCK_SIM_PRIMITIVES"] = "0" if adapter == "sim-without-primitives" else "1"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread", "-I", HERE.parents[2] / "include"]
    subprocess.run(["cc", *flags, HERE / "saboteur.c", "-ldl", "-o", folder / "saboteur.so"], check=True)
    return str(folder / "saboteur.so")


class Saboteur:
    """A process can have only one."""

    def __init__(self, adapter):
        with tempfile.TemporaryDirectory() as folder:
            path = compile_around(adapter, Path(folder))
            self.device = opdock.register_device(path)
            self._library = ctypes.CDLL(path)
        self.state = State.in_dll(self._library, "saboteur")
        self._plans = {}
        self._meter = (ctypes.c_uint64 * 4).in_dll(self._library, "meter")

    def follow(self, plan):
        """For the calling thread. `None` means no faults."""
        # Autograd's thread never stops following its last one.
        self._plans[id(plan)] = plan
        self._library.saboteur_follow(plan and ctypes.byref(plan))

    @contextmanager
    def following(self, plan):
        self.follow(plan)
        try:
            yield plan
        finally:
            self.follow(None)

    @contextmanager
    def planted(self, bug):
        self.state.planted_bug = 1 + BUGS.index(bug)
        try:
            yield
        finally:
            self.state.planted_bug = 0

    def resources(self):
        """What the adapter has given, and not got back."""
        _, _, device_bytes, pinned_bytes = self._meter
        return {
            "device bytes": device_bytes,
            "pinned bytes": pinned_bytes,
            "events": self.state.events,
            "streams": self.state.streams,
        }
