"""Opens the copy of libopdock that is inside this package."""

from pathlib import Path

import torch  # noqa: F401  (the extension links against its libraries)

from . import _C

FOLDER = Path(__file__).resolve().parent / "lib"

_C.open_library(str(FOLDER / "libopdock.so.1"))
