"""What the functions of the long tail share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that its sums are computed in."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def like(model: Tensor, result: Tensor) -> Tensor:
    """`result` with the dtype and the memory format of `model`."""
    return result.to(model.dtype).contiguous(memory_format=suggest_memory_format(model))


def counting(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)


def uploaded(tensor: Tensor, beside: Tensor) -> Tensor:
    """The tensor on the device of `beside`, without a wait. Floats also get its dtype."""
    if not tensor.is_cpu:
        return tensor
    tensor = tensor.to(beside.dtype) if tensor.is_floating_point() else tensor
    return tensor.contiguous().pin_memory().to(beside.device, non_blocking=True)


def along(dim: int, rank: int, vector: Tensor) -> Tensor:
    """A view that broadcasts along the other dimensions."""
    return vector.view(vector.shape + (1,) * (rank - 1 - dim))


def require_later(valid: Tensor) -> None:
    """Checks data without waiting for it: unless all are true, the next wait reports an index out of range."""
    valid.new_empty(1).index_select(0, (~valid.all()).long())


def gradients_of(function: Callable[..., Any], inputs: Sequence[Tensor], grad_output: Tensor) -> tuple[Tensor, ...]:
    """Has autograd, which is off inside a kernel, differentiate a forward function."""
    allow = torch._C._SetExcludeDispatchKeyGuard
    autograd, views = torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.ADInplaceOrView
    keep_as_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with allow(autograd, False), allow(views, False), torch.enable_grad(), keep_as_is:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad_output, materialize_grads=True)
