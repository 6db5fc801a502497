"""Stops a job of several ranks that accelerate takes for one process, in which the ranks' weights would drift apart.

accelerate does that on every device type that it does not know. This neither imports nor changes it.
"""

import os
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _catalog


def install() -> None:
    """An optimizer's step is where the ranks would part, so the check is made there."""
    if _launched_ranks() > 1:
        register_optimizer_step_pre_hook(_check)


def _launched_ranks() -> int:
    count = os.environ.get("WORLD_SIZE", "")
    return int(count) if count.isdecimal() and "LOCAL_RANK" in os.environ else 1


def _check(*_: Any) -> None:
    if torch.compiler.is_compiling() or "accelerate.state" not in sys.modules:
        return
    # Empty until an `Accelerator` is made.
    state = sys.modules["accelerate.state"].AcceleratorState._shared_state
    is_alone_on_device = state.get("distributed_type") == "NO" and state["device"].type == _catalog.device_type()
    if is_alone_on_device and (ranks := _launched_ranks()) > 1:
        raise RuntimeError(
            f"accelerate takes this job of {ranks} ranks for one process, and does not synchronise their gradients; "
            "call opdock.huggingface.enable() before making an Accelerator or TrainingArguments"
        )
