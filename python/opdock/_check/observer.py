"""Runs samples on the device, and notes what the library says of each kernel. It needs a process of its own."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from .. import _C
from ..device import _catalog, _registration
from . import samples


class Settings(NamedTuple):
    adapter: str
    # Of the kernels to check.
    patterns: list[str]
    folder: Path
    captures: bool
    seed: int


@dataclasses.dataclass
class Finding:
    """What became of one kernel's calls."""

    compared: int = 0
    declined: int = 0
    failure: str | None = None
    # Why the CPU could not repeat a call.
    obstacle: str | None = None

    def add(self, other: "Finding") -> None:
        self.compared += other.compared
        self.declined += other.declined
        self.failure = self.failure or other.failure
        self.obstacle = self.obstacle or other.obstacle


class Observer:
    def __init__(self, settings: Settings) -> None:
        self.seed = settings.seed
        _C.device.keep_log()
        self.adapter_device = _catalog.find_devices(settings.adapter)[0]
        self.kernels = [name for name in _native_kernels(self.adapter_device) if _matches(name, settings.patterns)]
        patterns = ",".join(self.kernels)
        _C.device.set_debug_folder(str(settings.folder))
        (_C.device.capture if settings.captures else _C.device.compare)(patterns)
        # If the process dies, its trace shows in which kernel.
        _C.device.trace(patterns)
        self.device = _registration.register_device(settings.adapter)
        warnings.simplefilter("ignore")

    def run(self, job: samples.Job) -> dict[str, Finding]:
        """Gives a finding for each kernel that the job reached."""
        torch.manual_seed(self.seed)
        before = self._counts()
        errors: list[str] = []

        def run_all() -> None:
            for call in samples.calls(job, self.device):
                self._attempt(call, errors)

        self._attempt(run_all, errors)
        log = _C.device.take_log()
        findings = {}
        for kernel, counts in self._counts().items():
            compared, _, declined = (now - earlier for now, earlier in zip(counts, before[kernel], strict=True))
            failure = _first_with(f"{kernel} on {self.adapter_device.name} differs", log)
            failure = failure or _first_with(f"opdock: {kernel}: ", errors)
            obstacle = _first_with(f"{kernel} on {self.adapter_device.name} is not compared", log)
            if compared or declined or failure or obstacle:
                findings[kernel] = Finding(compared, declined, failure and f"{failure} (in {job.operator})", obstacle)
        return findings

    def _counts(self) -> dict[str, tuple[int, int, int]]:
        return {kernel: _C.device.kernel_counts(kernel, self.adapter_device.name)[1:] for kernel in self.kernels}

    def _attempt(self, call: Callable[[], object], errors: list[str]) -> None:
        """An error is a kernel's only if it names one: torch refuses many samples in place, or on this device."""
        try:
            call()
            torch.accelerator.synchronize()
        except Exception as error:
            if not isinstance(error, NotImplementedError | ValueError):
                errors.append(str(error).partition("\n")[0])


def _native_kernels(device: _catalog.Device) -> list[str]:
    """Those that a torch operator can reach: its own operators' and opdock's, but for collectives."""
    return [
        operator.name
        for operator in _catalog.operators(device)
        if _C.device.kernel_counts(operator.name, device.name)[0]
        and (operator.name.startswith("aten::") or "::" not in operator.name)
        and all(argument.type != "group" for argument in operator.arguments)
    ]


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _first_with(start: str, messages: list[str]) -> str | None:
    return next((message for message in messages if message.startswith(start)), None)
