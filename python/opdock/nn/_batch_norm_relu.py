"""Batch norm, an optional residual addition and ReLU as one operator."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from .. import _C
from ._batch_norm_operators import traceable_fused_batch_norm
from ._sync_batch_norm import expect_batch_and_channels, synchronised_batch_norm, tensor_of, training_arguments


def try_fused(layer: _NormBase, input: Tensor, residual: Tensor | None, is_synchronised: bool) -> Tensor | None:
    """Gives `relu(norm(input) + residual)`, or None, with nothing done, if the three must run one by one."""
    if torch.compiler.is_compiling():
        # A compiler fuses torch's own batch norm, but cannot see into ours.
        if layer.training and is_synchronised:
            return traceable_fused_batch_norm(input, residual, *training_arguments(layer, True))
        return None
    if type(input) is not Tensor or (residual is not None and type(residual) is not Tensor):
        return None
    if layer.training:
        return _C.fused_batch_norm(input, residual, *training_arguments(layer, is_synchronised))
    state = [tensor_of(layer, name) for name in ("weight", "bias", "running_mean", "running_var")]
    return _C.fused_batch_norm_inference(input, residual, *state, layer.eps)


# Not a subclass of _BatchNorm, which torch's converter would replace with a layer that has no ReLU.
class BatchNormReLU(_NormBase):
    """`relu(batch_norm(input) + residual)` in as many passes over memory as batch norm alone. The residual is optional.

    It has the arguments and `state_dict` of torch's batch norm, and takes any number of dimensions. With `sync`, its
    statistics are those of all ranks of `process_group`, as in `SyncBatchNorm`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if process_group is not None and not sync:
            raise ValueError("a process_group needs sync=True")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.sync = sync
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        expect_batch_and_channels(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sync={self.sync}"

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        output = try_fused(self, input, residual, self.sync)
        if output is not None:
            return output
        if self.training and self.sync:
            output = synchronised_batch_norm(self, input)
        else:
            output = _BatchNorm.forward(self, input)  # type: ignore[arg-type]
        return torch.relu(output if residual is None else output + residual)
