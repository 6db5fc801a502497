"""accelerate distributes only over a fixed list of device types. This has it treat the device's ranks as GPUs."""

import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from .. import _backend
from ..device import _catalog

_their_prepare_backend = PartialState._prepare_backend
_their_wait_for_everyone = PartialState.wait_for_everyone


def enable() -> None:
    earlier_device = PartialState._shared_state.get("device")
    if earlier_device is not None and earlier_device.type == _catalog.device_type():
        raise RuntimeError(
            "accelerate has already chosen how to run; call opdock.huggingface.enable before making an Accelerator, "
            "a PartialState or TrainingArguments"
        )
    # Without an index, so that it is right for ranks that this process launches too.
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", _catalog.device_type())
    PartialState._prepare_backend = _prepare_backend
    if _local_rank() is not None:
        torch.accelerator.set_device_index(_index_for_rank())
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > len(_catalog.registered):
            _let_ranks_share_devices()


def _local_rank() -> int | None:
    rank = int(os.environ.get("LOCAL_RANK", -1))
    return None if rank == -1 else rank


def _index_for_rank() -> int:
    return (_local_rank() or 0) % len(_catalog.registered)


def _prepare_backend(state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None) -> Any:
    """Gives the process group's backend and the kind of distribution. `state.device` is the variable's by now."""
    if cpu:
        # accelerate would put the variable before `cpu=True`, and gloo before the backend that was asked for.
        state.device = torch.device("cpu")
        chosen, kind = _their_prepare_backend(state, cpu, sagemaker_dp, backend)
        return (backend if backend == _backend.NAME else chosen), kind
    if _local_rank() is None or state.device is None or state.device.type != _catalog.device_type():
        return _their_prepare_backend(state, cpu, sagemaker_dp, backend)
    if state.device.index is None:
        state.device = torch.device(state.device.type, _index_for_rank())
    torch.accelerator.set_device_index(state.device)
    return backend or _backend.NAME, DistributedType.MULTI_GPU


def _let_ranks_share_devices() -> None:
    """accelerate gives DDP and barriers the local rank as the index of a device."""
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    PartialState.wait_for_everyone = _wait_for_everyone


def _wait_for_everyone(state: Any) -> None:
    if state.use_distributed and state.device.type == _catalog.device_type():
        dist.barrier(device_ids=[state.device.index])
    else:
        _their_wait_for_everyone(state)
