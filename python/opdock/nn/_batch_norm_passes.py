"""Sync batch norm's two passes, without autograd.

Over the `opdock` backend each is one call of the whole-layer operator. Over any other, opdock's pieces stand around
that backend's own collective, since a second communicator beside it could deadlock.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from .._aten import new_statistic
from .._backend import communicator_of
from .._library import operator

# torch 2.14 deprecates the older name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Updates the running statistics. Gives the output, and the mean, invstd and count that `backward` needs."""
    output, mean, invstd = torch.empty_like(input), new_statistic(input), new_statistic(input)
    count = input.new_empty(1, dtype=torch.int64)
    data = {"input": input, "weight": weight, "bias": bias, "output": output}
    statistics = {"mean": mean, "invstd": invstd}
    update = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum, "eps": eps}
    communicator = communicator_of(group, input.device)
    if group is None or communicator is not None:
        operator("sync_batch_norm_forward")(group=communicator, count=count, **data, **statistics, **update)
    else:
        moments, counts = _gather_moments(input, mean.dtype, group)
        operator("batch_norm_merge_moments")(moments=moments, counts=counts, count=count, **statistics, **update)
        operator("batch_norm_elemt")(**data, **statistics)
    return output, mean, invstd, count


def _gather_moments(input: Tensor, dtype: torch.dtype, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """Every rank's moments and count, sent as one record of 64-bit words so that the count stays exact."""
    channels = input.shape[1]
    words = 1 + (3 * channels * dtype.itemsize + 7) // 8

    def moments_in(records: Tensor) -> Tensor:
        return records[..., 1:].view(dtype)[..., : 3 * channels].unflatten(-1, (3, channels))

    own = input.new_empty(words, dtype=torch.int64)
    gathered = own.new_empty(group.size(), words)
    operator("batch_norm_moments")(input=input, moments=moments_in(own), count=own[:1])
    _all_gather(gathered.view(-1), own, group=group)
    return moments_in(gathered), gathered[:, 0]


def backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    count: Tensor,
    needed: tuple[bool, ...],
    group: dist.ProcessGroup | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Gives the gradients of input, weight and bias, each if it is `needed`."""
    grad_input, grad_weight, grad_bias = (
        torch.empty_like(tensor) if wanted else None
        for tensor, wanted in zip((input, weight, bias), needed, strict=True)
    )
    saved = {"grad_output": grad_output, "input": input, "mean": mean, "invstd": invstd}
    local = {"grad_weight": grad_weight, "grad_bias": grad_bias}
    communicator = communicator_of(group, input.device)
    if group is None or communicator is not None:
        operator("sync_batch_norm_backward")(
            group=communicator, weight=weight, count=count, grad_input=grad_input, **saved, **local
        )
    else:
        both = mean.new_empty(2, *mean.shape)
        sums = {"sum_dy": both[0], "sum_dy_xmu": both[1]}
        operator("batch_norm_backward_reduce")(**saved, **sums, **local)
        dist.all_reduce(both, group=group)
        if grad_input is not None:
            operator("batch_norm_backward_elemt")(weight=weight, counts=count, grad_input=grad_input, **saved, **sums)
    return grad_input, grad_weight, grad_bias
