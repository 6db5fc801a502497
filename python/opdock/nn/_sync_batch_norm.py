import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ._batch_norm_autograd import sync_batch_norm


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
        self._check_input_dim(input)
        momentum, running_mean, running_var = self.momentum, None, None
        if self.track_running_stats:
            running_mean, running_var = self.running_mean, self.running_var
        counted = self.track_running_stats and self.num_batches_tracked is not None
        if momentum is None:
            momentum = 1.0 / (float(self.num_batches_tracked) + 1.0) if counted else 0.0
        # The kernels take up to five dimensions.
        data = input.flatten(4) if input.dim() > 5 else input
        output = sync_batch_norm(
            data, self.weight, self.bias, running_mean, running_var, momentum, self.eps, self._group()
        )
        if counted:
            self.num_batches_tracked.add_(1)
        return output if data is input else output.unflatten(4, input.shape[4:])

    def _group(self) -> dist.ProcessGroup | None:
        group = self.process_group
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        return group if group is not None and group.size() > 1 else None
