"""What transformers decides from its own fixed lists of device types."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, modeling_utils, training_args

from .. import _backend
from ..device import _catalog, _torch_module

_their_check_device_map = modeling_utils.check_and_set_device_map
_their_save_rng_state = Trainer._save_rng_state
_their_load_rng_state = Trainer._load_rng_state


def enable() -> None:
    # The Hub's kernels are for other chips, and their loader raises for a device type that it does not know.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    training_args.is_torch_bf16_gpu_available = _torch_module.is_bf16_supported
    # For `--ddp_backend` on a command line.
    TrainingArguments.__dataclass_fields__["ddp_backend"].metadata["choices"].append(_backend.NAME)
    modeling_utils.check_and_set_device_map = _check_device_map
    Trainer._save_rng_state = _save_rng_state
    Trainer._load_rng_state = _load_rng_state


def _check_device_map(device_map: Any) -> Any:
    """Gives `"acme"` the current device's index. Weights are loaded by other threads, whose device is the first."""
    checked = _their_check_device_map(device_map)
    if not isinstance(checked, dict):
        return checked
    current = torch.device(_catalog.device_type(), torch.accelerator.current_device_index())
    return {module: current if str(place) == current.type else place for module, place in checked.items()}


def _rng_file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint) / f"device_rng_state_{trainer.args.process_index}.pth"


def _save_rng_state(trainer: Any, output_dir: str) -> None:
    """With the device's generator, or dropout would differ after resuming."""
    _their_save_rng_state(trainer, output_dir)
    if trainer.args.device.type == _catalog.device_type():
        torch.save(_torch_module.get_rng_state(trainer.args.device), _rng_file(trainer, output_dir))


def _load_rng_state(trainer: Any, checkpoint: str | None) -> None:
    _their_load_rng_state(trainer, checkpoint)
    if checkpoint is None or trainer.args.device.type != _catalog.device_type():
        return
    # A checkpoint from another kind of device has none.
    if (file := _rng_file(trainer, checkpoint)).is_file():
        _torch_module.set_rng_state(torch.load(file, weights_only=True), trainer.args.device)
