"""The device of a table's `ShardedTensor` on a rank that holds none of its shards.

Over any backend but gloo, torch takes that to be CUDA, so `dcp.load` would fail on a machine without it.
"""

import functools
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import custom_sharded_op_impl
from torch.distributed._shard.sharded_tensor.api import _SHARDED_OPS

_GET_DEVICE = torch.Tensor.device.__get__


def _device(types: Any, args: Any, kwargs: Any, process_group: Any) -> torch.device:
    (tensor,) = args
    if not tensor.local_shards() and process_group._get_backend_name() != "gloo":
        kind = tensor.metadata().shards_metadata[0].placement.device().type
        return torch.empty(0, device=kind).device
    return _SHARDED_OPS[_GET_DEVICE](types, args, kwargs, process_group)


@functools.cache
def register() -> None:
    custom_sharded_op_impl(_GET_DEVICE)(_device)
