"""What `get_device_properties` tells of a device."""

import dataclasses

import torch

from .. import _C
from . import _catalog

# By their OPDOCK_FEATURE_* values, with the names that `opdock info` has.
_FEATURES = {1: "flat_addresses", 2: "pinned_memory", 4: "asynchronous", 8: "streams", 16: "events"}


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    # In bytes; None if the adapter reports no memory figures.
    total_memory: int | None
    adapter: str
    # The device's name in the library and the tool, such as `sim:0`.
    adapter_device: str
    description: str
    features: frozenset[str]


def of_device(index: int, name: str) -> DeviceProperties:
    device = _catalog.registered[index]
    bits = _C.device.features(device.name)
    features = frozenset(feature for bit, feature in _FEATURES.items() if bits & bit)
    return DeviceProperties(name, _total_memory(index), device.adapter, device.name, device.description, features)


def _total_memory(index: int) -> int | None:
    try:
        return torch.accelerator.get_memory_info(index)[1]
    except NotImplementedError:
        return None
