"""The `opdock` backend of torch.distributed."""

import atexit

import torch
import torch.distributed as dist

from . import _C

NAME = "opdock"

atexit.register(_C.close_communicators)


def register() -> None:
    """Makes the backend known. Call it again after the PrivateUse1 device gets its name."""
    devices = ["cpu", "cuda"]
    if torch._C._get_privateuse1_backend_name() == NAME:
        devices.append(NAME)
    dist.Backend.register_backend(NAME, _C.make_backend, devices=devices)
