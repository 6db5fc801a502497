"""Random operators under activation checkpointing, which the backward pass must repeat with the same numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims import rng_prims
from torch.fx import Graph
from torch.utils import _pytree

from .. import _torch_module


def replay_with_devices_generator(graph: Graph) -> None:
    """Torch's two operators for this know only its own devices."""
    for node in graph.nodes:
        if node.target is rng_prims.run_and_save_rng_state:
            node.target = run_and_save_state
        elif node.target is rng_prims.run_with_rng_state:
            node.target = run_with_state


def _device_among(*arguments: Any) -> torch.device | None:
    for value in _pytree.tree_leaves(arguments):
        device = value.device if isinstance(value, Tensor) else value
        if isinstance(device, torch.device) and device.type == torch._C._get_privateuse1_backend_name():
            return device
    return None


def run_and_save_state(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device = _device_among(kwargs.get("device") or args)
    if device is None:
        return rng_prims.run_and_save_rng_state(operator, *args, **kwargs)
    return _torch_module.get_rng_state(device), operator(*args, **kwargs)


def run_with_state(state: Tensor, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device = _device_among(kwargs.get("device") or args)
    if device is None:
        return rng_prims.run_with_rng_state(state, operator, *args, **kwargs)
    current = _torch_module.get_rng_state(device)
    _torch_module.set_rng_state(state, device)
    try:
        return operator(*args, **kwargs)
    finally:
        _torch_module.set_rng_state(current, device)
