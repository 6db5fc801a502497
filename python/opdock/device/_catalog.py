"""What libopdock has loaded, and which of its devices torch uses."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _C


class Adapter(NamedTuple):
    note: str
    abi_minor: int


class Device(NamedTuple):
    name: str
    kind: str
    description: str
    adapter: str


class Argument(NamedTuple):
    name: str
    type: str
    access: str
    optional: bool
    host: bool = False


class Operator(NamedTuple):
    name: str
    schema: str
    arguments: list[Argument]
    runnable: bool
    route_reason: str
    fallback_calls: int
    fallback_seconds: float
    # Runnable, and not by way of the host.
    on_device: bool = False


# By their OPDOCK_TYPE_* and OPDOCK_ACCESS_* values.
_TYPE_NAMES = ["i64", "f64", "tensor", "tensor[]", "i64[]", "f64[]", "scalar", "string", "group", "program"]
_TYPES = dict(enumerate(_TYPE_NAMES, 1))
_ACCESSES = dict(enumerate(["in", "out", "inout", "new"], 1))

# The devices behind opdock:0, opdock:1 and so on; empty until they are registered.
registered: list[Device] = []
# What to call once they are.
after_registration: list[Callable[[], None]] = []

DEFAULT_TYPE = "opdock"


def device_type() -> str:
    """The device's name in torch: the `acme` of `acme:0`. It is the default until a device is registered."""
    return torch._C._get_privateuse1_backend_name() if registered else DEFAULT_TYPE


def when_registered(action: Callable[[], None]) -> None:
    """Calls `action` once the device is registered, which may be now."""
    if registered:
        action()
    else:
        after_registration.append(action)


def adapters() -> dict[str, Adapter]:
    return {name: Adapter(*fields) for name, *fields in _C.device.adapters()}


def find_devices(adapter: str | os.PathLike[str]) -> list[Device]:
    """The devices of one kind, given that kind, their adapter's name, or the path of an adapter to load."""
    name = os.fspath(adapter)
    is_path = not isinstance(adapter, str) or os.sep in name or name.endswith(".so")
    if is_path:
        name = _C.device.load_adapter(os.path.abspath(name))
    devices = [Device(*fields) for fields in _C.device.devices(name)]
    found = [device for device in devices if device.kind == name]
    if is_path or not found:
        found = [device for device in devices if device.adapter == name]
    kinds = sorted({device.kind for device in found})
    if len(kinds) > 1:
        raise ValueError(f"the adapter {name!r} has devices of the kinds {kinds}; register one of those names")
    if not found:
        notes = {other: it.note for other, it in adapters().items()}
        if name in notes:
            reason = notes[name].removeprefix("no device: ") or "it gives no reason"
            raise ValueError(f"the adapter {name!r} offers no device: {reason}")
        known = ", ".join(f"{other} ({note})" if note else other for other, note in notes.items())
        raise ValueError(f"no adapter or kind of device is named {name!r}; the adapters are {known}")
    return found


def operators(device: Device) -> list[Operator]:
    return [
        Operator(name, schema, [_argument(*fields) for fields in arguments], *route)
        for name, schema, arguments, *route in _C.device.operators(device.name)
    ]


def _argument(name: str, value_type: int, access: int, optional: bool, host: bool) -> Argument:
    return Argument(name, _TYPES[value_type], _ACCESSES[access], optional, host)
