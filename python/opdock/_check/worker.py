"""Keeps an observer in a child process, so that a kernel which crashes or hangs fails only its own case."""

import json
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from pathlib import Path

from ..device._catalog import Device
from .observer import Finding, Observer, Settings
from .samples import Job

# A forked child has torch's samples already. The parent never starts the adapter.
_PROCESSES = multiprocessing.get_context("fork")


class CannotCheck(Exception):
    pass


def _serve(settings: Settings, parent: Connection) -> None:
    # What an adapter prints must not mix with the report.
    os.dup2(2, 1)
    try:
        observer = Observer(settings)
    except (ValueError, RuntimeError) as error:
        parent.send(CannotCheck(str(error)))
        return
    parent.send((observer.adapter_device, observer.kernels))
    while True:
        parent.send(observer.run(parent.recv()))


class Worker:
    device: Device
    kernels: list[str]

    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._start()

    def _start(self) -> None:
        self._child, child_end = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(self._settings, child_end), daemon=True)
        self._process.start()
        child_end.close()
        try:
            greeting = self._receive()
        except (EOFError, TimeoutError) as ending:
            greeting = CannotCheck(f"while the adapter was loading, {self._describe(ending)}")
        if isinstance(greeting, CannotCheck):
            self.stop()
            raise greeting
        assert isinstance(greeting, tuple)
        self.device, self.kernels = greeting

    def _receive(self) -> object:
        if not self._child.poll(self._timeout):
            raise TimeoutError
        return self._child.recv()

    def run(self, job: Job) -> dict[str, Finding]:
        self._child.send(job)
        try:
            findings = self._receive()
        except (EOFError, TimeoutError) as ending:
            failure = f"{self._describe(ending)} (in {job.operator})"
            kernel = _last_kernel(self._traces())
            self.stop()
            self._start()
            return {kernel: Finding(failure=failure)}
        assert isinstance(findings, dict)
        return findings

    def _describe(self, ending: Exception) -> str:
        self._process.kill()
        self._process.join()
        if isinstance(ending, TimeoutError):
            return f"there was no answer in {self._timeout:g} s"
        code = self._process.exitcode or 0
        return f"the process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"

    def _traces(self) -> list[Path]:
        return list(self._settings.folder.glob(f"opdock-trace.*.{self._process.pid}.json"))

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        for trace in self._traces():
            trace.unlink()


def _last_kernel(traces: list[Path]) -> str:
    """The kernel that was running when a trace ended, or else `device`."""
    running = ["device"]
    for event in (event for trace in traces for event in json.loads(trace.read_bytes())):
        if event["ph"] == "B":
            running.append(event["name"])
        elif event["ph"] == "E":
            running.pop()
    return running[-1]
