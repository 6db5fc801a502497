"""safetensors parses a device's name in Rust, against a fixed list. This reads on the host, and moves each tensor."""

import os
from typing import Any

import accelerate.utils.modeling
import accelerate.utils.offload
import safetensors
import safetensors.torch
import torch

from ..device import _catalog

_their_safe_open = safetensors.safe_open


def enable() -> None:
    # Each has the function under a name of its own.
    modules: list[Any] = [safetensors, safetensors.torch, accelerate.utils.modeling, accelerate.utils.offload]
    for module in modules:
        module.safe_open = _safe_open


def _safe_open(filename: str | os.PathLike[str], framework: str, device: Any = "cpu", **options: Any) -> Any:
    # For torch, a bare index is one of the current accelerator.
    is_ours = isinstance(device, int) or str(device).partition(":")[0] == _catalog.device_type()
    if not is_ours or framework not in ("pt", "torch", "pytorch"):
        return _their_safe_open(filename, framework, device, **options)
    return _File(_their_safe_open(filename, framework, "cpu", **options), torch.device(device))


class _OnDevice:
    """Passes on whatever gives no tensor."""

    def __init__(self, on_host: Any, device: torch.device) -> None:
        self._on_host = on_host
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_host, name)


class _Slice(_OnDevice):
    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._on_host[index].to(self._device)


class _File(_OnDevice):
    def __enter__(self) -> "_File":
        self._on_host.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._on_host.__exit__(*error)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._on_host.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._on_host.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._on_host.get_slice(name), self._device)
