"""opdock for PyTorch."""

from . import _library  # noqa: F401
