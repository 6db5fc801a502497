"""What is known of a value while it is traced. Nothing here adds a guard on a symbolic size."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node


def is_on_device(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.device.type == torch._C._get_privateuse1_backend_name()


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def shape_of(node: Node) -> tuple[Any, ...]:
    """Equal for two tensors only if they have the same shape in every call."""
    return tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in value_of(node).shape)


def _examples(numbers: tuple[Any, ...]) -> list[int] | None:
    """Their values in the call that is being traced, unless one depends on a tensor's data."""
    examples: list[Any] = [number.node.hint if isinstance(number, torch.SymInt) else number for number in numbers]
    return None if None in examples else examples


def order_of(tensor: Tensor) -> list[int]:
    """Its dimensions, from the longest stride to the shortest."""
    sizes, strides = _examples(tensor.shape), _examples(tensor.stride())
    if sizes is None or strides is None:
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], sizes[dim] == 1))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is known to have neither gaps nor overlaps."""
    sizes, strides = _examples(tensor.shape), _examples(tensor.stride())
    if sizes is None or strides is None:
        return False
    expected = 1
    for dim in reversed(order_of(tensor)):
        if sizes[dim] != 1 and strides[dim] != expected:
            return False
        expected *= sizes[dim]
    return True


def viewed_by(node: Node) -> Node | None:
    """The node whose memory this one's result may share, as that of a view or of an in-place operator does."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    if not isinstance(node.target, torch._ops.OpOverload):
        is_one_of_several_views = getattr(node.target, "__name__", "") == "getitem" and viewed_by(source) is not None
        return source if is_one_of_several_views else None
    schema = node.target._schema
    hides_its_alias = schema.name.startswith(("aten::unsafe_split", "aten::_unsafe_view"))
    return source if hides_its_alias or any(result.alias_info for result in schema.returns) else None


def base_of(node: Node) -> Node:
    while (source := viewed_by(node)) is not None:
        node = source
    return node
