"""Sync and fused batch norm as functional torch operators, which `torch.compile` and other tracers can see."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType

from .. import _C
from .._aten import new_statistic


def traceable_sync_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """Stands in for `_C.sync_batch_norm`, and takes the calls that it declines."""
    # The kernels take up to five dimensions.
    data = input.flatten(4) if input.dim() > 5 else input
    output, _, _, _, new_mean, new_var = _forward(
        data, weight, bias, running_mean, running_var, momentum, eps, _name_of(group)
    )
    _update_buffers([(running_mean, new_mean), (running_var, new_var)], batches)
    return output if data is input else output.unflatten(4, input.shape[4:])


def traceable_fused_batch_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float,
    eps: float,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """Stands in for `_C.fused_batch_norm`. It declines other devices, whose compilers join the addition and ReLU."""
    if not input.is_cpu or not 2 <= input.dim() <= 5:
        return None
    if residual is not None and not (
        residual.is_cpu and residual.shape == input.shape and residual.dtype == input.dtype
    ):
        return None
    output, _, _, _, _, new_mean, new_var = _fused_forward(
        input, residual, weight, bias, running_mean, running_var, momentum, eps, _name_of(group)
    )
    _update_buffers([(running_mean, new_mean), (running_var, new_var)], batches)
    return output


def _update_buffers(updates: list[tuple[Tensor | None, Tensor]], batches: Tensor | None) -> None:
    for running, new in updates:
        if running is not None:
            running.copy_(new)
    if batches is not None:
        batches.add_(1)


def _name_of(group: dist.ProcessGroup | None) -> str | None:
    return None if group is None or group.size() == 1 else group.group_name


def _group_named(name: str | None) -> dist.ProcessGroup | None:
    return None if name is None else _resolve_process_group(name)  # type: ignore[arg-type]


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An operator cannot return None."""
    return like.new_empty(0) if tensor is None else tensor


@torch.library.custom_op("opdock::sync_batch_norm_forward", mutates_args=())
def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    group_name: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    new_mean, new_var = (None if running is None else running.clone() for running in (running_mean, running_var))
    group = _group_named(group_name)
    results = _C.sync_batch_norm_forward(input, weight, bias, new_mean, new_var, momentum, eps, group)
    return *results, _or_empty(new_mean, input), _or_empty(new_var, input)


@_forward.register_fake
def _forward_shapes(
    input: Tensor, _weight: Any, _bias: Any, running_mean: Tensor | None, running_var: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    statistics = new_statistic(input), new_statistic(input), input.new_empty(1, dtype=torch.int64)
    updated = (torch.empty_like(_or_empty(running, input)) for running in (running_mean, running_var))
    return torch.empty_like(input), *statistics, *updated


@torch.library.custom_op("opdock::sync_batch_norm_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    count: Tensor,
    group_name: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    group = _group_named(group_name)
    gradients = _C.sync_batch_norm_backward(grad_output, input, weight, bias, mean, invstd, count, group)
    return gradients[0], _or_empty(gradients[1], input), _or_empty(gradients[2], input)


@_backward.register_fake
def _backward_shapes(
    _grad_output: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(_or_empty(tensor, input)) for tensor in (input, weight, bias))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.group_name = inputs[-1]


def _wanted(ctx: Any, gradients: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """Those of the first arguments that autograd asks for, and None for the last five, which have none."""
    pairs = zip(gradients, ctx.needs_input_grad, strict=False)
    return tuple(gradient if needed else None for gradient, needed in pairs) + (None,) * 5


def _differentiate(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return _wanted(ctx, _backward(grad_output, *ctx.saved_tensors, ctx.group_name))


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("opdock::fused_batch_norm_forward", mutates_args=())
def _fused_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    group_name: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    new_mean, new_var = (None if running is None else running.clone() for running in (running_mean, running_var))
    group = _group_named(group_name)
    results = _C.fused_batch_norm_forward(input, residual, weight, bias, new_mean, new_var, momentum, eps, group)
    return *results, _or_empty(new_mean, input), _or_empty(new_var, input)


def _new_mask(input: Tensor) -> Tensor:
    """As `new_mask` in `batch_norm_tensors.cpp`."""
    rows, channels, positions = input.shape[0], input.shape[1], math.prod(input.shape[2:])
    if positions == 1 or (channels > 1 and input.stride(1) == 1):
        return input.new_empty(rows, positions, (channels + 7) // 8, dtype=torch.uint8).transpose(1, 2)
    return input.new_empty(rows, channels, (positions + 7) // 8, dtype=torch.uint8)


@_fused_forward.register_fake
def _fused_forward_shapes(input: Tensor, _residual: Any, *others: Any) -> tuple[Tensor, ...]:
    unfused = _forward_shapes(input, *others)
    return *unfused[:4], _new_mask(input), *unfused[4:]


@torch.library.custom_op("opdock::fused_batch_norm_backward", mutates_args=())
def _fused_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    count: Tensor,
    mask: Tensor,
    has_residual: bool,
    group_name: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    saved = input, weight, bias, mean, invstd, count, mask
    gradients = _C.fused_batch_norm_backward(grad_output, *saved, has_residual, _group_named(group_name))
    return gradients[0], _or_empty(gradients[1], input), _or_empty(gradients[2], input), _or_empty(gradients[3], input)


@_fused_backward.register_fake
def _fused_backward_shapes(
    _grad_output: Tensor, input: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    *_, has_residual, _group_name = others
    residual = input if has_residual else None
    return tuple(torch.empty_like(_or_empty(tensor, input)) for tensor in (input, residual, weight, bias))


def _save_fused(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:4], *output[1:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.group_name = inputs[-1]


def _differentiate_fused(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return _wanted(ctx, _fused_backward(grad_output, *ctx.saved_tensors, ctx.needs_input_grad[1], ctx.group_name))


_fused_forward.register_autograd(_differentiate_fused, setup_context=_save_fused)

# Ranks whose batches differ compile different graphs. Their collectives must still come in one order.
for _operator in _forward, _backward, _fused_forward, _fused_backward:
    _operator.register_effect(EffectType.ORDERED)
