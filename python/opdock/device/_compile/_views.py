"""Views in a traced graph. A real result may have other strides than the traced one, which a meta kernel chose."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ._traced import base_of, is_dense, is_on_device, order_of, shape_of, value_of

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_IDENTITIES = {aten.alias.default, aten.detach.default}
# What these give depends on the strides of their first argument.
_READERS_OF_STRIDES = {
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
    aten.view_as_complex.default,
}


def simplify(graph: Graph) -> None:
    """Makes each `view` a `reshape`, which takes any strides, and drops the views that change nothing."""
    written = {base_of(node) for node in graph.nodes if _is_in_place(node)}
    for node in list(graph.nodes):
        if node.target not in {*_RESHAPES, *_IDENTITIES, aten.expand.default} or base_of(node) in written:
            continue
        source = node.args[0]
        if not (isinstance(value_of(node), Tensor) and isinstance(value_of(source), Tensor)):
            continue
        if node.target in _RESHAPES:
            node.target = aten.reshape.default
            if source.target is aten.reshape.default:
                node.update_arg(0, source.args[0])
                _erase_if_unused(source)
                source = node.args[0]
        if shape_of(node) == shape_of(source):
            # An output stays a tensor of its own, since autograd gives each its history.
            node.replace_all_uses_with(source, lambda user: user.op != "output")
            _erase_if_unused(node)


def _is_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _erase_if_unused(node: Node) -> None:
    if not node.users:
        node.graph.erase_node(node)


def keep_traced_layouts(graph: Graph) -> None:
    """Gives a result its traced layout where that matters: if its strides are read, or a view of it is returned."""
    strides_read = [node.args[0] for node in graph.nodes if node.target in _READERS_OF_STRIDES]
    returned_views = [node for node in graph.output_node().all_input_nodes if base_of(node) is not node]
    for base in dict.fromkeys(map(base_of, [*strides_read, *returned_views])):
        value = value_of(base)
        if base.op == "call_function" and is_on_device(value) and value.layout == torch.strided and is_dense(value):
            users = list(base.users)
            with graph.inserting_after(base):
                ordered = graph.call_function(in_order, (base, order_of(value)))
            for user in users:
                user.replace_input_with(base, ordered)


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """The tensor or a copy of it, dense, with its dimensions in this order in memory."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
