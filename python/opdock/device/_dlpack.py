"""DLPack for the device. Torch's own code refuses a device with a name, and knows nothing of handles or its streams."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils.dlpack import DLDeviceType

from .. import _C
from . import _catalog

# The only type that torch's importer takes for the device.
_EXTENSION = DLDeviceType.kDLExtDev
_NO_WAIT = -1

_torchs_export = Tensor.__dlpack__
_torchs_device = Tensor.__dlpack_device__


def register() -> None:
    Tensor.__dlpack__ = _export  # type: ignore[method-assign]
    Tensor.__dlpack_device__ = _device  # type: ignore[method-assign]
    # It refuses every function but the two that it saw when torch was imported.
    if read_only := getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", None):
        read_only._DLPACK_ALLOWED |= {_export, _device}


@functools.wraps(_torchs_device)
def _device(self: Tensor) -> Any:
    if has_torch_function_unary(self):
        return handle_torch_function(_device, (self,), self)
    if self.device.type != _catalog.device_type():
        return _torchs_device(self)
    return _EXTENSION, self.device.index


@functools.wraps(_torchs_export)
def _export(self: Tensor, **options: Any) -> Any:
    if has_torch_function_unary(self):
        return handle_torch_function(_export, (self,), self, **options)
    target = options.get("dl_device")
    if self.device.type != _catalog.device_type() or (target and target[0] == DLDeviceType.kDLCPU):
        return _torchs_export(self, **options)

    target = options.pop("dl_device", None) or _device(self)
    stream = _native_stream(options.pop("stream", _NO_WAIT))
    exported = _on_target(self, target, options.pop("copy", None))
    capsule = _torchs_export(exported, **options)
    _C.device.point_at_adapters_memory(capsule, exported)
    _C.device.set_capsule_device_type(capsule, target[0])
    if stream != _NO_WAIT:
        _C.device.hand_over_to_stream(exported.device, stream)
    return capsule


def _native_stream(stream: object) -> int:
    if stream is None:
        return 0
    if type(stream) is not int:
        raise TypeError(f"stream must be an int or None, got {type(stream).__name__}")
    # 1 and 2 stand for CUDA's default streams.
    if stream < _NO_WAIT or stream in (1, 2):
        raise ValueError(f"stream must be a native handle, 0 or None for the default stream, or -1; got {stream}")
    return stream


def _on_target(tensor: Tensor, target: tuple[int, int], copy: bool | None) -> Tensor:
    device = _torch_device(target)
    if device is None:
        raise BufferError(f"cannot export a tensor on {tensor.device} to the DLPack device {target}")
    needs_copy = device != tensor.device or tensor.is_neg()
    if needs_copy and copy is False:
        raise BufferError(f"exporting this tensor to {device} needs a copy, and copy is False")
    return tensor.to(device, copy=True) if needs_copy or copy else tensor


def _torch_device(location: tuple[int, int]) -> torch.device | None:
    """The device that DLPack names as an extension's, or by its adapter's own type, such as OpenCL."""
    location_type, index = location
    if not 0 <= index < len(_catalog.registered):
        return None
    device = torch.device(_catalog.device_type(), index)
    return device if location_type in (_EXTENSION, _C.device.location_type(device)) else None


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the device memory of `source`, which has `__dlpack__`, ready for the current stream.

    Unlike `torch.from_dlpack`, it takes memory that is labelled with the adapter's own type, such as OpenCL.
    """
    location = source.__dlpack_device__()
    device = _torch_device(location)
    if device is None:
        raise BufferError(f"the DLPack device {location} is no {_catalog.device_type()} device")
    stream = torch.accelerator.current_stream(device).native_handle or None  # type: ignore[attr-defined]
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # The producer is older than DLPack 1.0.
        capsule = source.__dlpack__(stream=stream)
    _C.device.set_capsule_device_type(capsule, _EXTENSION)
    return torch.utils.dlpack.from_dlpack(capsule)
