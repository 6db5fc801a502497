"""The few operators that are taken apart, because their parts fuse with their neighbours. All others stay whole."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._traced import is_on_device

aten = torch.ops.aten

# Those that optimizers and gradient clipping use. Each is applied to every position of a `_foreach` operator's lists.
_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sign", "sqrt")},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "lerp", "clamp_min", "clamp_max")},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, a, b, value=1: _add_scaled(torch.addcmul, torch.mul, x, a, b, value),
    "addcdiv": lambda x, a, b, value=1: _add_scaled(torch.addcdiv, torch.div, x, a, b, value),
    "copy": lambda target, source, non_blocking=False: aten.copy(target, source, non_blocking),
}


def table(claimed: Collection[str]) -> dict[Any, Callable[..., Any]]:
    """The rule for each operator. `claimed` are the families of operators that must stay as they are."""
    rules: dict[Any, Callable[..., Any]] = {}
    if {"select_backward", "arange", "eq", "where"}.isdisjoint(claimed):
        rules[aten.select_backward.default] = _select_backward
    if {"slice_backward", "copy"}.isdisjoint(claimed):
        rules[aten.slice_backward.default] = _slice_backward
    if {"mean", "sum", "div"}.isdisjoint(claimed):
        rules |= {aten.mean.default: _mean, aten.mean.dim: _mean}
    # Dynamo writes `addcmul_` and `add_` with an `alpha` in terms of this, and defines it when it first does.
    if hasattr(torch.ops.prims, "fma"):
        rules[torch.ops.prims.fma.default] = lambda a, b, c: a * b + c
    for name, function in _FOR_EACH.items():
        if f"_foreach_{name}" not in claimed:
            packet = getattr(aten, f"_foreach_{name}")
            overloads = [getattr(packet, overload) for overload in packet.overloads()]
            rules |= {it: functools.partial(_for_each, it, function) for it in overloads if not it._schema.is_mutable}
    return rules


def _mean(x: Tensor, dims: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """The same two launches as in eager mode."""
    dtype = dtype or x.dtype
    if not is_on_device(x) or x.layout != torch.strided or x.dim() == 0 or not dtype.is_floating_point:
        return NotImplemented
    dims = dims or list(range(x.dim()))
    total = x.sum(dims, keepdim, dtype=torch.float64 if dtype == torch.float64 else torch.float32)
    return (total / math.prod(x.size(dim) for dim in dims)).to(dtype)


def _select_backward(gradient: Tensor, sizes: list[int], dim: int, index: int) -> Any:
    """Dynamo makes a `select` for each name in `q, k, v = x`. Each would fill a tensor of its own, to be added up."""
    if not is_on_device(gradient) or not gradient.is_floating_point():
        return NotImplemented
    dim %= len(sizes)
    positions = torch.arange(sizes[dim], device=gradient.device).view(-1, *[1] * (len(sizes) - dim - 1))
    return torch.where(positions == index % sizes[dim], gradient.unsqueeze(dim), 0).contiguous()


def _slice_backward(gradient: Tensor, sizes: list[int], dim: int, *_range: int) -> Any:
    """With dynamic shapes, the `:` in `x[:, 0]` is traced as a slice, which eager mode leaves out."""
    if is_on_device(gradient) and statically_known_true(gradient.size(dim) == sizes[dim]):
        return gradient.clone(memory_format=torch.contiguous_format)
    return NotImplemented


def _add_scaled(
    whole: Callable[..., Tensor], combine: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any
) -> Tensor:
    if isinstance(value, Tensor):
        return (x + combine(value * a, b)).to(torch.promote_types(x.dtype, torch.result_type(a, b)))
    return whole(x, a, b, value=value)


def _for_each(operator: Any, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    lists = [arg for arg in args if isinstance(arg, (list, tuple))]
    if not any(is_on_device(item) for items in lists for item in items):
        return NotImplemented
    names = [argument.name for argument in operator._schema.arguments]
    # `scalars` may be a vector on the CPU.
    has_positions = [
        isinstance(arg, (list, tuple)) or name == "scalars" for name, arg in zip(names, args, strict=False)
    ]
    return [
        function(*(arg[index] if indexed else arg for arg, indexed in zip(args, has_positions, strict=True)), **kwargs)
        for index in range(len(lists[0]))
    ]
