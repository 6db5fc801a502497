"""The kernels of `aten::batch_norm_*`, which torch has only for CUDA."""

import torch
from torch import Tensor

from ._library import operator

_LIBRARY = torch.library.Library("aten", "IMPL")


def new_statistic(input: Tensor) -> Tensor:
    """Room for one statistic of each channel."""
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    return input.new_empty(input.shape[1:2], dtype=dtype)


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, invstd = new_statistic(input), new_statistic(input)
    operator("batch_norm_stats")(input=input, eps=eps, mean=mean, invstd=invstd)
    return mean, invstd


def _gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    mean, invstd = new_statistic(input), new_statistic(input)
    operator("batch_norm_gather_stats_with_counts")(
        means=means.to(mean.dtype),
        invstds=invstds.to(mean.dtype),
        counts=counts.reshape(-1).long(),
        momentum=momentum,
        eps=eps,
        running_mean=running_mean,
        running_var=running_var,
        mean=mean,
        invstd=invstd,
    )
    return mean, invstd


def _elemt(input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _: float) -> Tensor:
    output = torch.empty_like(input)
    operator("batch_norm_elemt")(input=input, weight=weight, bias=bias, mean=mean, invstd=invstd, output=output)
    return output


def _backward_reduce(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    parameter = mean if weight is None else weight
    outputs = {
        "sum_dy": new_statistic(input) if for_input else None,
        "sum_dy_xmu": new_statistic(input) if for_input else None,
        "grad_weight": torch.empty_like(parameter) if for_weight else None,
        "grad_bias": torch.empty_like(parameter) if for_bias else None,
    }
    operator("batch_norm_backward_reduce")(grad_output=grad_output, input=input, mean=mean, invstd=invstd, **outputs)
    return tuple(outputs.values())


def _backward_elemt(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    grad_input = torch.empty_like(input)
    operator("batch_norm_backward_elemt")(
        grad_output=grad_output,
        input=input,
        mean=mean,
        invstd=invstd,
        weight=weight,
        sum_dy=sum_dy,
        sum_dy_xmu=sum_dy_xmu,
        counts=counts.reshape(-1).long(),
        grad_input=grad_input,
    )
    return grad_input


def register(dispatch_key: str) -> None:
    _LIBRARY.impl("batch_norm_stats", _stats, dispatch_key)
    _LIBRARY.impl("batch_norm_gather_stats_with_counts", _gather_stats_with_counts, dispatch_key)
    _LIBRARY.impl("batch_norm_elemt", _elemt, dispatch_key)
    _LIBRARY.impl("batch_norm_backward_reduce", _backward_reduce, dispatch_key)
    _LIBRARY.impl("batch_norm_backward_elemt", _backward_elemt, dispatch_key)
