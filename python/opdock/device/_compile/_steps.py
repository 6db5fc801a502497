"""Which nodes of a graph can be steps of a chain. csrc/fusion/chain.h has the kinds of step and their arguments."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ... import _C
from .. import _operators
from ._traced import is_on_device, order_of, shape_of, value_of

aten = torch.ops.aten
Kind = _C.fusion.Kind

_CONVERSIONS = {aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default}
_FILLS_LIKE = {aten.zeros_like.default: 0, aten.ones_like.default: 1, aten.full_like.default: None}
_REDUCTIONS = {
    aten.sum.default: Kind.SUM,
    aten.sum.dim_IntList: Kind.SUM,
    aten.amax.default: Kind.MAXIMUM,
    aten.amin.default: Kind.MINIMUM,
}
# In eager mode, these kinds run as those families of operators.
_RUN_AS = {Kind.CONVERT: {"copy"}, Kind.WRITE: {"copy"}, Kind.FILL: {"fill", "zero"}}
# Stand-ins for symbolic numbers. No formula is shorter for these than for another.
_EXAMPLES = {torch.SymInt: 7, torch.SymFloat: 7.0, torch.SymBool: True}


@dataclasses.dataclass
class Step:
    operator: OpOverload
    kind: Any
    # Nodes and constants.
    arguments: list[Any]
    # The shape that its program runs over.
    shape: tuple[Any, ...]
    # A `ChainCost`.
    cost: Any = None

    @property
    def reduces(self) -> bool:
        return self.kind in _REDUCTIONS.values()

    @property
    def borrows_a_shape(self) -> bool:
        """Whether its shape is that of a tensor which it does not load."""
        return self.kind == Kind.FILL and self.arguments[0] is not None

    def native(self, numbers: Mapping[Node, int]) -> Any:
        """The step as csrc takes it. `numbers` gives each node's place among the values of the chain."""
        constants = [None if isinstance(it, Node) else it for it in self.arguments]
        links = {place: numbers[it] for place, it in enumerate(self.arguments) if isinstance(it, Node)}
        schema = self.operator._schema
        return _C.fusion.Step(self.kind, schema.name, schema.overload_name, constants, links)


def step_for(node: Node, claimed: Collection[str]) -> Step | None:
    """The node as a step. None unless the primitives would compute it in eager mode too."""
    if not isinstance(node.target, OpOverload) or not is_on_device(result := value_of(node)):
        return None
    kind, arguments = _kind_and_arguments(node, node.target, result)
    if kind is None or not all(_can_be_passed(it, result.device) for it in [node, *arguments]):
        return None
    if any(family in claimed for family in {_operators.family(node.target.name()), *_RUN_AS.get(kind, ())}):
        return None
    step = Step(node.target, kind, arguments, shape_of(arguments[0] if kind in _REDUCTIONS.values() else node))
    inputs = list(dict.fromkeys(it for it in arguments if isinstance(it, Node)))
    examples = [_EXAMPLES.get(type(value_of(it)), value_of(it)) for it in inputs]
    native = step.native({it: number for number, it in enumerate(inputs)})
    with unset_fake_temporarily():
        step.cost = native.cost(examples, order_of(result), result.device)
    return None if step.cost is None else step


def _kind_and_arguments(node: Node, operator: OpOverload, result: Tensor) -> tuple[Any, list[Any]]:
    schema = operator._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    given: dict[str, Any] = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
    first: Any = node.args[0] if node.args else None
    if operator in _CONVERSIONS and is_on_device(value_of(first)):
        return Kind.CONVERT, [first, result.dtype]
    if operator in (aten.copy.default, aten.copy_.default) and _is_tensor_on_device(source := given["src"]):
        if operator is aten.copy_.default:
            return Kind.WRITE, [first, source]
        return (Kind.CONVERT, [source, result.dtype]) if shape_of(source) == shape_of(node) else (None, [])
    if operator in _FILLS_LIKE:
        return Kind.FILL, [first, given.get("fill_value", _FILLS_LIKE[operator]), result.dtype]
    if operator is aten.scalar_tensor.default or (operator is aten.full.default and result.dim() == 0):
        return Kind.FILL, [None, given.get("fill_value", first), result.dtype]
    if operator in _REDUCTIONS and all(isinstance(dim, int) for dim in given.get("dim") or ()):
        dims = tuple(given.get("dim") or ())
        return _REDUCTIONS[operator], [first, result.dtype, dims, given.get("keepdim", False)]
    if not _C.fusion.has_formula(schema.name, schema.overload_name):
        return None, []
    # A formula reads a `float` argument as one, but a graph may hold an integer there.
    floats = [argument.name for argument in schema.arguments if str(argument.type) in ("float", "Optional[float]")]
    for name in floats:
        if isinstance(given[name], Node) and not isinstance(value_of(given[name]), torch.SymFloat):
            return None, []
        if isinstance(given[name], int):
            given[name] = float(given[name])
    return Kind.POINTWISE, list(given.values())


def _is_tensor_on_device(argument: Any) -> bool:
    return isinstance(argument, Node) and is_on_device(value_of(argument))


def _can_be_passed(argument: Any, device: torch.device) -> bool:
    if not isinstance(argument, Node):
        if isinstance(argument, int):
            return -(2**63) <= argument < 2**63
        return argument is None or isinstance(argument, (float, str, tuple, torch.dtype))
    value = value_of(argument)
    if not isinstance(value, Tensor):
        return isinstance(value, (*_EXAMPLES, int, float))
    is_number = value.device.type == "cpu" and value.dim() == 0
    is_plain = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_complex())
    return is_plain and (is_number or value.device == device)
