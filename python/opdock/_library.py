"""Opens the copy of libopdock that is inside this package."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from . import _C

FOLDER = Path(__file__).resolve().parent / "lib"

_unchecked: dict[torch.device, _C.RecordedEvent] = {}

_C.open_library(str(FOLDER / "libopdock.so.1"))


@functools.cache
def operator(name: str) -> _C.Operator:
    """An opdock operator, called with keywords. It is found at first use, since that loads every adapter."""
    return _C.Operator(name)


@contextlib.contextmanager
def checked_later(beside: torch.Tensor) -> Iterator[None]:
    """Surrounds a call whose kernel may find bad data. On an asynchronous device, the next such call raises for it."""
    if beside.is_cpu or (beside.is_cuda and torch.cuda.is_current_stream_capturing()):
        yield
        return
    if (earlier := _unchecked.pop(beside.device, None)) is not None:
        earlier.wait()
    yield
    _unchecked[beside.device] = _C.RecordedEvent(beside)
