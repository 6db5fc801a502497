"""Makes an adapter's devices torch's."""

import copyreg
import os
import warnings
from typing import Any

import torch

from .. import _C, _aten, _backend
from . import (
    _absent,
    _accelerate_guard,
    _autocast,
    _catalog,
    _compile,
    _decompositions,
    _dispatch,
    _dlpack,
    _fallbacks,
    _grad_scaler,
    _lowerings,
    _names,
    _printing,
    _takeover,
    _torch_module,
    _triton,
    _vendor_operators,
)

# Among the functions with which `torch.load` places a storage: after torch's own.
_LOAD_PRIORITY = 93


def register_device(adapter: str | os.PathLike[str], name: str | None = None) -> torch.device:
    """Makes an adapter's devices `opdock:0`, `opdock:1` and so on, and returns the first.

    `adapter` is the name of a loaded adapter or of its kind of device, or the path of an adapter. Torch has room for
    one such device type, so a process registers one adapter, for good; repeating the call is harmless.

    With `name="acme"` the devices are `acme:0` and so on, and their module is `torch.acme`.
    """
    devices = _catalog.find_devices(adapter)
    if not _catalog.registered:
        _install(devices, _catalog.DEFAULT_TYPE if name is None else name)
    elif devices != _catalog.registered:
        raise RuntimeError(
            f"cannot register {devices[0].kind!r}: {_catalog.registered[0].kind!r} is already the "
            f"{_catalog.device_type()} device, and torch has room for only one. If `import torch` has loaded it, "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
        )
    elif name not in (None, _catalog.device_type()):
        raise RuntimeError(f"cannot name the device {name!r}: it is already named {_catalog.device_type()!r}")
    return torch.device(_catalog.device_type(), 0)


def _install(devices: list[_catalog.Device], name: str) -> None:
    # What can be refused comes first, since nothing that torch is told can be taken back.
    if (other := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(
            f"cannot register {devices[0].kind!r}: another package has added the device {other!r}, "
            "and torch has room for only one"
        )
    _absent.remove_module(name)
    _names.check(name)
    caches_memory = _caches_memory()
    defined = _catalog.operators(devices[0])
    takeover = _takeover.plan(defined)
    torch.utils.backend_registration.rename_privateuse1_backend(name)

    _C.device.install([device.name for device in devices], caches_memory)
    _catalog.registered.extend(devices)
    torch._register_device_module(name, _torch_module)
    torch.utils.backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    takeover.install()
    _dispatch.register(takeover.operators())
    lowered = _lowerings.register(defined, takeover.operators())
    _fallbacks.apply_variables()
    _decompositions.register([*lowered, *takeover.operators()])
    # A program written for release 1.0 may define these in torch itself, and torch refuses a second definition.
    if name != _catalog.DEFAULT_TYPE or _catalog.adapters()[devices[0].adapter].abi_minor >= 1:
        _vendor_operators.register(defined)
    _autocast.register()
    _grad_scaler.keep_scale_in_f32()
    _printing.format_on_host()
    _compile.register(takeover.operators())
    _triton.keep_apart_from_drivers_llvm()
    _dlpack.register()
    _aten.register("PrivateUse1")
    _backend.serve(name)
    copyreg.pickle(torch.Generator, _reduce_generator)
    torch.serialization.register_package(_LOAD_PRIORITY, lambda _: None, _restore_under_name)
    _accelerate_guard.install()
    _ensure_backward_works()
    for action in _catalog.after_registration:
        action()


def _restore_under_name(storage: Any, location: str) -> Any:
    """Loads what was saved from `opdock:1` onto `acme:1`, so checkpoints outlive a vendor's choice of a name."""
    device_type, colon, index = location.partition(":")
    if device_type != _catalog.DEFAULT_TYPE:
        return None
    return torch.serialization.default_restore_location(storage, _catalog.device_type() + colon + index)


def _caches_memory() -> bool:
    setting = os.environ.get("OPDOCK_MEMORY_CACHE") or "on"
    if setting not in ("on", "1", "off", "0"):
        raise ValueError(f"OPDOCK_MEMORY_CACHE must be 'on' or 'off', got {setting!r}")
    return setting in ("on", "1")


def _reduce_generator(generator: torch.Generator) -> Any:
    """To pickle or copy a generator that is not the CPU's, torch asks for an offset, which the device's lacks."""
    if generator.device.type != _catalog.device_type():
        return generator.__reduce__()
    offset = None
    return torch.Generator, (generator.device,), (generator.initial_seed(), offset, generator.get_state())


def _ensure_backward_works() -> None:
    """Autograd counts devices once, in its first backward pass, and later fails an assertion on any it has not seen."""
    # Inside `import torch` none has run yet. One now would keep every forked child from running its own.
    if getattr(torch.__spec__, "_initializing", False):
        return
    try:
        _C.device.run_empty_backward()
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        torch.autograd.set_multithreading_enabled(False)
        warnings.warn(
            "opdock.register_device was called after a backward pass, so backward on the device works only from "
            "this thread; register the device first",
            stacklevel=4,
        )
