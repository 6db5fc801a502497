"""Formats the device's tensors on the host. Torch would do it on the device, in f64, which many chips lack."""

import functools
from typing import Any

import torch
import torch._tensor_str

from . import _catalog


def format_on_host() -> None:
    format_values: Any = torch._tensor_str._tensor_str

    @functools.wraps(format_values)
    def format_copy(tensor: torch.Tensor, indent: int) -> Any:
        return format_values(tensor.cpu() if tensor.device.type == _catalog.device_type() else tensor, indent)

    torch._tensor_str._tensor_str = format_copy
