from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from .. import _C
from ._batch_norm_operators import traceable_sync_batch_norm


def expect_batch_and_channels(input: Tensor) -> None:
    if input.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


def tensor_of(layer: _NormBase, name: str) -> Tensor | None:
    """A quicker `getattr`, which reaches a parameter or a buffer only after building an exception."""
    if name in layer._buffers:
        return layer._buffers[name]
    return layer._parameters[name] if name in layer._parameters else getattr(layer, name)


def training_arguments(layer: _NormBase, is_synchronised: bool) -> tuple[Any, ...]:
    """The weight, bias, three buffers, momentum, eps and group for one training step of the layer."""
    running_mean = running_var = batches = None
    if layer.track_running_stats:
        running_mean = tensor_of(layer, "running_mean")
        running_var = tensor_of(layer, "running_var")
        batches = tensor_of(layer, "num_batches_tracked")
    momentum = layer.momentum
    if momentum is None:
        # A cumulative average.
        momentum = 0.0 if batches is None else 1.0 / (float(batches) + 1.0)
    group: Any = None
    if is_synchronised:
        group = layer.process_group
        # Torch 2.11's compiler takes `WORLD` for a group even when it is None.
        if group is None and (not torch.compiler.is_compiling() or dist.is_initialized()):
            group = dist.group.WORLD
    weight, bias = tensor_of(layer, "weight"), tensor_of(layer, "bias")
    return weight, bias, running_mean, running_var, batches, momentum, layer.eps, group


def synchronised_batch_norm(layer: _NormBase, input: Tensor) -> Tensor:
    """One training step of a layer that has a `process_group`."""
    arguments = training_arguments(layer, True)
    if type(input) is Tensor and not torch.compiler.is_compiling():
        output = _C.sync_batch_norm(input, *arguments)
        if output is not None:
            return output
    expect_batch_and_channels(input)
    return traceable_sync_batch_norm(input, *arguments)


# Not a subclass of torch.nn.SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
class SyncBatchNorm(_BatchNorm):
    """Batch norm over the batches of all ranks of `process_group`, whatever its backend.

    It has the arguments and `state_dict` of `torch.nn.SyncBatchNorm`. Batches may differ in size and may be empty,
    but in training every rank must call the layer. Outside a distributed job it is plain batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        expect_batch_and_channels(input)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        return synchronised_batch_norm(self, input)
