"""Registers a vendor's device during `import torch`, where an error would stop every program that uses torch."""

import contextlib
import os
import warnings

import torch

from . import _absent, _catalog, _names, _registration

# What each call was given as its adapter, by the device's name.
adapters: dict[str, str] = {}


def autoload(adapter: str | os.PathLike[str], name: str) -> torch.device | None:
    """`opdock.register_device` for a `torch.backends` entry point: it gives None instead of raising.

    Then `torch.NAME.is_available()` is false, and `torch.NAME.why_unavailable()` has the reason. A machine without
    the chip or its driver is no fault, so only other causes warn.
    """
    adapters[name] = os.fspath(adapter)
    try:
        _catalog.find_devices(adapter)
    except (ValueError, RuntimeError) as error:
        _mark_absent(name, error)
        return None
    try:
        return _registration.register_device(adapter, name)
    except (ValueError, RuntimeError) as error:
        warnings.warn(f"the device {name!r} is not available: {error}", stacklevel=2)
        _mark_absent(name, error)
        return None


def _mark_absent(name: str, error: Exception) -> None:
    _absent.remove_module(name)
    # The name may be one that torch needs for something else.
    with contextlib.suppress(ValueError):
        _names.check(name)
        _absent.add_module(name, str(error))
