"""Which names torch can give to the device."""

import importlib.util
import keyword
import re
import warnings

import torch


def check(name: str) -> None:
    """Raises `ValueError` for a name that cannot work. Torch finds some faults only once it has the name for good."""
    if not re.fullmatch("[a-z][a-z_]*", name) or keyword.iskeyword(name):
        raise ValueError(
            f"a device cannot be named {name!r}: use lower-case letters and underscores, without digits, "
            "and no keyword of Python"
        )
    if _is_device_type(name):
        raise ValueError(f"a device cannot be named {name!r}: torch has a device type of that name")
    if taken := _attributes_taken(name):
        raise ValueError(f"a device cannot be named {name!r}: {taken[0]} already exists")


def _is_device_type(name: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.device(name)
    except RuntimeError:
        return False
    return True


def _attributes_taken(name: str) -> list[str]:
    """Those that torch adds for the device, as it has `torch.cuda`, `Tensor.cuda` and `Tensor.is_cuda`."""
    owners = [torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence, torch.UntypedStorage]
    owners.append(torch.TypedStorage)
    taken = [f"{owner.__name__}.{it}" for owner in owners for it in (name, f"is_{name}") if hasattr(owner, it)]
    is_in_torch = hasattr(torch, name) or importlib.util.find_spec(f"torch.{name}") is not None
    return [f"torch.{name}", *taken] if is_in_torch else taken
