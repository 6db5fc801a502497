"""opdock for PyTorch Lightning. Importing this registers the names `opdock`, `opdock_ddp` and `opdock_single`.

A device with a name of its own, such as `acme`, also gets `acme`, `acme_ddp` and `acme_single`.
"""

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins import MixedPrecision, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, StrategyRegistry

from . import nn
from .device import _catalog

__all__ = ["OpdockAccelerator", "OpdockDDPStrategy", "OpdockSingleDeviceStrategy", "OpdockSyncBatchNorm"]

_USE_OUR_STRATEGY = "pass strategy='opdock_single' for one opdock device, or strategy='opdock_ddp' for several"


class OpdockSyncBatchNorm(TorchSyncBatchNorm):
    """A plugin that makes batch norm `opdock.nn.SyncBatchNorm` while fitting, on any device, the CPU included."""

    def apply(self, model: torch.nn.Module) -> torch.nn.Module:
        return nn.convert_sync_batchnorm(model)

    def revert(self, model: torch.nn.Module) -> torch.nn.Module:
        return nn.revert_sync_batchnorm(model)


class OpdockAccelerator(Accelerator):
    """The devices of `opdock.register_device`, which must have been called."""

    def __init__(self) -> None:
        if not self.is_available():
            raise RuntimeError("call opdock.register_device before making a Trainer for the opdock accelerator")

    @staticmethod
    def name() -> str:
        return "opdock"

    @staticmethod
    def is_available() -> bool:
        return bool(_catalog.registered)

    @staticmethod
    def auto_device_count() -> int:
        return len(_catalog.registered)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or indices: `[0, 2]` or `"0,2"`."""
        available = list(range(OpdockAccelerator.auto_device_count()))
        if isinstance(devices, str) and "," in devices:
            devices = [int(part) for part in devices.split(",") if part.strip()]
        elif isinstance(devices, str):
            devices = int(devices)
        if devices == -1:
            indices = available
        elif isinstance(devices, int):
            indices = list(range(devices))
        else:
            indices = list(devices)
        has_repeats = len(set(indices)) != len(indices)
        if not indices or has_repeats or not set(indices) <= set(available):
            raise ValueError(f"devices={devices!r} is not a choice among the opdock devices {available}")
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(_catalog.device_type(), index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        # Lightning's default strategy for one device of an accelerator that it does not know is the CPU.
        if device.type != _catalog.device_type():
            raise ValueError(f"the strategy would run on {device}; {_USE_OUR_STRATEGY}")
        torch.accelerator.set_device_index(device)

    def setup(self, trainer: pl.Trainer) -> None:
        if type(trainer.strategy) is DDPStrategy:
            raise ValueError(f"Lightning's DDPStrategy takes every accelerator for CUDA; {_USE_OUR_STRATEGY}")
        # Lightning points mixed precision at CUDA, where it would do nothing.
        precision = trainer.precision_plugin
        if isinstance(precision, MixedPrecision) and precision.device == "cuda":
            precision.device = _catalog.device_type()
            if precision.scaler is not None:
                precision.scaler = torch.amp.GradScaler(precision.device)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return torch.accelerator.memory_stats(device)

    def teardown(self) -> None:
        pass


class OpdockSingleDeviceStrategy(SingleDeviceStrategy):
    """Runs on the first of the Trainer's `devices`."""

    strategy_name = "opdock_single"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The Trainer fills this in.
        self.parallel_devices: list[torch.device] = []

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else self._root_device


class OpdockDDPStrategy(DDPStrategy):
    """DDP over the `opdock` process-group backend, on the opdock device, the CPU or CUDA."""

    strategy_name = "opdock_ddp"

    def __init__(self, *, process_group_backend: str = "opdock", **kwargs: Any) -> None:
        super().__init__(process_group_backend=process_group_backend, **kwargs)

    def determine_ddp_device_ids(self) -> list[int] | None:
        # Given any, Lightning makes a CUDA stream.
        return super().determine_ddp_device_ids() if self.root_device.type == "cuda" else None

    def _register_ddp_hooks(self) -> None:
        # Lightning drops communication hooks anywhere but on CUDA.
        assert isinstance(self.model, torch.nn.parallel.DistributedDataParallel)
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)


def _register(name: str) -> None:
    if name not in AcceleratorRegistry:
        AcceleratorRegistry.register(name, OpdockAccelerator, description="An opdock adapter's devices")
        StrategyRegistry.register(f"{name}_single", OpdockSingleDeviceStrategy, "One opdock device")
        StrategyRegistry.register(f"{name}_ddp", OpdockDDPStrategy, "DDP over opdock's collectives")


_register(OpdockAccelerator.name())
_catalog.when_registered(lambda: _register(_catalog.device_type()))
