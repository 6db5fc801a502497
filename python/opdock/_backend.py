"""The `opdock` backend of torch.distributed."""

import atexit
import ctypes
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions

from . import _C

NAME = "opdock"

atexit.register(_C.close_communicators)


def _has_cuda_driver() -> bool:
    """Unlike `torch.cuda.is_available`, it does not start the driver, after which a forked child could not."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


# Torch puts buffers of its own, as in `ShardedTensor.gather`, on the first type after the CPU.
_device_types = ["cpu", "cuda"] if _has_cuda_driver() else ["cpu"]


def serve(device_type: str) -> None:
    """Adds the registered device, by its name in torch, to those of the backend."""
    _device_types.insert(1, device_type)
    register()


def register() -> None:
    """Makes the backend known."""
    dist.Backend.register_backend(NAME, _make_backend, extended_api=True, devices=list(_device_types))


def _make_backend(group: _DistributedBackendOptions, _pg_options: object) -> Backend:
    # Torch lists no ranks for the default group.
    global_ranks = group.global_ranks_in_group or list(range(group.group_size))
    # It has passed through a float.
    timeout = timedelta(milliseconds=round(group.timeout.total_seconds() * 1000))
    serves_devices = _device_types != ["cpu"]
    return _C.make_backend(group.store, group.group_rank, group.group_size, timeout, serves_devices, global_ranks)
