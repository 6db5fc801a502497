"""`torch.opdock`: for the opdock device what `torch.cuda` is for CUDA. The names and arguments are torch's."""

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch

from .. import _C
from . import _catalog, _dlpack, _properties

__all__ = [
    *("is_available", "is_initialized", "device_count", "current_device", "set_device", "device", "get_device_name"),
    *("Stream", "Event", "current_stream", "default_stream", "set_stream", "stream", "synchronize"),
    *("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "memory_stats"),
    *("reset_accumulated_memory_stats", "reset_peak_memory_stats", "mem_get_info", "empty_cache"),
    *("manual_seed", "manual_seed_all", "seed", "initial_seed", "get_rng_state", "set_rng_state"),
    *("seed_all", "get_rng_state_all", "set_rng_state_all", "get_device_properties", "from_dlpack"),
    *("get_amp_supported_dtype", "is_bf16_supported"),
]

_Device: TypeAlias = torch.device | str | int | None

# These are for the current accelerator, which this device becomes.
Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
max_memory_allocated = torch.accelerator.max_memory_allocated
max_memory_reserved = torch.accelerator.max_memory_reserved
memory_allocated = torch.accelerator.memory_allocated
memory_reserved = torch.accelerator.memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_accumulated_memory_stats = torch.accelerator.reset_accumulated_memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats

from_dlpack = _dlpack.from_dlpack

# Torch's checkpointing saves the state of a device's generator only if it finds this.
_initialized = True
_is_in_bad_fork = _C.device.in_forked_child


def _lazy_init() -> None:
    """Without this, torch 2.11 never counts the device as started, and `synchronize` returns at once."""


def _index(device: _Device) -> int:
    if device is None:
        return current_device()
    parsed = torch.device(_catalog.device_type(), device) if isinstance(device, int) else torch.device(device)
    if parsed.type != _catalog.device_type():
        raise ValueError(f"expected an {_catalog.device_type()} device, got {parsed}")
    index = current_device() if parsed.index is None else parsed.index
    if index >= device_count():
        raise ValueError(f"there is no device {parsed}; the adapter has {device_count()}")
    return index


def _generator(device: _Device = None) -> torch.Generator:
    return _C.device.default_generator(_index(device))


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return len(_catalog.registered)


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def device(device: _Device) -> AbstractContextManager[Any]:
    return torch.accelerator.device_index(_index(device))


def get_device_name(device: _Device = None) -> str:
    found = _catalog.registered[_index(device)]
    return f"{found.name} ({found.description})" if found.description else found.name


def get_device_properties(device: _Device = None) -> _properties.DeviceProperties:
    index = _index(device)
    return _properties.of_device(index, get_device_name(index))


def default_stream(device: _Device = None) -> torch.Stream:
    return Stream(stream_id=0, device_index=_index(device), device_type=current_stream().device_type)


def stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else stream


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    return torch.accelerator.get_memory_info(_index(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator(0).seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    states = list(new_states)
    if len(states) > device_count():
        raise ValueError(f"got {len(states)} states, but the adapter has {device_count()} devices")
    # A spare generator refuses a bad state before any device's has changed.
    for state in states:
        torch.Generator().set_state(state)
    for index, state in enumerate(states):
        set_rng_state(state, index)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True
