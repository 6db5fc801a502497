import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .. import _C
from ._batch_norm_operators import traceable_sync_batch_norm

# Of the kernels.
_MAX_DIMENSIONS = 5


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
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        if not 2 <= input.dim() <= _MAX_DIMENSIONS:
            self._check_input_dim(input)
            last = _MAX_DIMENSIONS - 1
            return SyncBatchNorm.forward(self, input.flatten(last)).unflatten(last, input.shape[last:])
        momentum, running_mean, running_var, batches = self.momentum, None, None, None
        if self.track_running_stats:
            running_mean, running_var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if momentum is None:
            momentum = 0.0 if batches is None else 1.0 / (float(batches) + 1.0)
        run = traceable_sync_batch_norm if _is_traced(input) else _C.sync_batch_norm
        output = run(input, self.weight, self.bias, running_mean, running_var, momentum, self.eps, self._group())
        if batches is not None:
            batches.add_(1)
        return output

    def _group(self) -> dist.ProcessGroup | None:
        group = self.process_group
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        return group if group is not None and group.size() > 1 else None


def _is_traced(input: Tensor) -> bool:
    """Whether the call has to go through torch's dispatcher, or the input may have no data."""
    return (
        torch.compiler.is_compiling()
        or type(input) is not Tensor
        or input.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )
