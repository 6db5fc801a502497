"""The `opdock` backend of torch.distributed."""

import atexit

import torch.distributed as dist

from . import _C

NAME = "opdock"

atexit.register(_C.close_communicators)

_device_types = ["cpu", "cuda"]


def serve(device_type: str) -> None:
    """Adds the registered device, by its name in torch, to those of the backend."""
    _device_types.append(device_type)
    register()


def register() -> None:
    """Makes the backend known."""
    dist.Backend.register_backend(NAME, _C.make_backend, devices=list(_device_types))
