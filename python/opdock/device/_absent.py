"""`torch.acme` on a machine without the chip: there to be asked `is_available()`, as `torch.cuda` is without a GPU."""

import sys
import types
from typing import NoReturn

import torch


class _AbsentDevice(types.ModuleType):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"torch.{name}")
        self._reason = reason

    def is_available(self) -> bool:
        return False

    def device_count(self) -> int:
        return 0

    def why_unavailable(self) -> str:
        return self._reason

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(f"{self.__name__} has no {attribute!r}, as the device is not available: {self._reason}")


def add_module(name: str, reason: str) -> None:
    """Leaves torch's one custom device type free, and CUDA as its accelerator."""
    module = _AbsentDevice(name, reason)
    setattr(torch, name, module)
    sys.modules[module.__name__] = module


def remove_module(name: str) -> None:
    """Makes way for a real device of that name, such as a simulator."""
    if isinstance(vars(torch).get(name), _AbsentDevice):
        delattr(torch, name)
        del sys.modules[f"torch.{name}"]
