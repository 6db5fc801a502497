"""Opens the copy of libopdock that is inside this package."""

import functools
from pathlib import Path

import torch  # noqa: F401  (the extension links against its libraries)

from . import _C

FOLDER = Path(__file__).resolve().parent / "lib"

_C.open_library(str(FOLDER / "libopdock.so.1"))


@functools.cache
def operator(name: str) -> _C.Operator:
    """An opdock operator, called with keywords. It is found at first use, since that loads every adapter."""
    return _C.Operator(name)
