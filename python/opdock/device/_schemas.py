"""How a torch operator's schema reads as an opdock schema, and whether an adapter's definition agrees."""

from typing import NamedTuple

import torch

from . import _decompositions, _dispatch, _operators
from ._catalog import Argument

_TYPES = {
    "Tensor": "tensor",
    "List[Tensor]": "tensor[]",
    "List[Optional[Tensor]]": "tensor[]",
    "int": "i64",
    "SymInt": "i64",
    "bool": "i64",
    "float": "f64",
    "number": "scalar",
    "List[int]": "i64[]",
    "List[bool]": "i64[]",
    "List[float]": "f64[]",
    "List[number]": "f64[]",
    "str": "string",
}
# A kernel sees these in the dtype and strides of its result.
_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}
_SEED = Argument("seed", "i64", "in", False)
# It is random, though torch gives it no generator.
DROPOUT = "aten::native_dropout"
# Torch's forms of these follow CUDA's needs, and change between its versions.
_BUILT_IN = {"scaled_dot_product": "attention", "rms_norm": "rms_norm"}


class Slot(NamedTuple):
    """One of a kernel's arguments."""

    argument: Argument
    # An index into torch's arguments followed by its results.
    source: int
    is_result: bool = False


def kernel_schema(operator: str) -> str:
    """The schema with which an adapter defines a torch operator, such as `aten::add.out`, to take it over."""
    slots = slots_of(operator)
    inputs = [slot.argument.name for slot in slots if slot.argument.type == "tensor" and slot.argument.access == "in"]
    # Torch's own tag, and not `is_pointwise`: a suggested schema never changes, or two adapters would disagree.
    may_alias = inputs and torch.Tag.pointwise in _operators.find(operator).tags
    spelled = []
    for slot in slots:
        text = _spell(slot.argument)
        if may_alias and slot.argument.access != "in" and not slot.is_result:
            text += f" aliases {'|'.join(inputs)}"
        spelled.append(text)
    return f"{operator}({', '.join(spelled)})"


def slots_of(operator: str) -> list[Slot]:
    schema = _operators.find(operator)._schema
    if reason := why_not_taken_over(operator):
        for built_in in (name for part, name in _BUILT_IN.items() if part in operator):
            reason = f"register kernels for opdock's own {built_in} operators in its place"
        raise ValueError(f"an adapter cannot take over {schema}: {reason}")
    slots = []
    for index, given in enumerate(schema.arguments):
        if given.name not in _OPTIONS:
            slots.append(Slot(_argument(operator, given), index))
        if str(given.type) == "List[Optional[Tensor]]":
            slots.append(Slot(Argument("dimensions", "i64[]", "in", False), index))
    if operator == DROPOUT:
        slots.append(Slot(_SEED, len(schema.arguments) + len(schema.returns)))
    access = "new" if _operators.has_shape_from_data(operator) else "out"
    # A mask says which results are wanted.
    optional = any(str(argument.type) == "List[bool]" for argument in schema.arguments)
    for index, result in enumerate(schema.returns):
        if result.alias_info is None:
            argument = Argument(_result_name(schema, index), _TYPES[str(result.type)], access, optional)
            slots.append(Slot(argument, len(schema.arguments) + index, is_result=True))
    return slots


def why_not_taken_over(operator: str) -> str | None:
    overload = _operators.find(operator)
    if overload.is_view or torch.Tag.inplace_view in overload.tags:
        return "it only makes a view"
    if operator in _dispatch.STRUCTURAL or (operator in _decompositions.KERNELS and operator != DROPOUT):
        return "opdock implements it for every device"
    if overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return "torch differentiates it through the operators that it calls, so take those over"
    results = [str(result.type) for result in overload._schema.returns]
    is_one_list = results == ["List[Tensor]"] and not _operators.has_shape_from_data(operator)
    if not is_one_list and any(result != "Tensor" for result in results):
        return "a kernel's results can only be single tensors, or one list of them"
    return None


def first_difference(given: list[Argument], slots: list[Slot]) -> str | None:
    """How an adapter's arguments differ from those that the operator needs. Results may have any names."""
    for argument, slot in zip(given, slots, strict=False):
        if slot.is_result:
            fits = argument.type == slot.argument.type and argument.access in ("out", "new") and not argument.host
        else:
            fits = argument == slot.argument
        if not fits:
            return f"expected '{_spell(slot.argument)}', got '{_spell(argument)}'"
    if len(given) != len(slots):
        return f"expected {len(slots)} arguments, got {len(given)}"
    if len({argument.access for argument, slot in zip(given, slots, strict=True) if slot.is_result}) > 1:
        return "its results must be all 'out' or all 'new'"
    return None


def _result_name(schema: torch.FunctionSchema, index: int) -> str:
    name = schema.returns[index].name or ("result" if len(schema.returns) == 1 else f"result{index}")
    is_taken = any(argument.name == name for argument in schema.arguments)
    return f"{name}_result" if is_taken else name


def _argument(operator: str, argument: torch.Argument) -> Argument:
    optional = isinstance(argument.type, torch.OptionalType)
    torch_type = str(argument.type.getElementType() if optional else argument.type)
    if torch_type == "Generator":
        return _SEED
    if torch_type not in _TYPES:
        raise ValueError(
            f"an adapter cannot take over {operator}: opdock has no type for {argument.name}, a {torch_type}"
        )
    value_type = _TYPES[torch_type]
    if optional and value_type in ("i64", "f64"):
        # Only a pointer can be absent.
        value_type = "scalar"
    return Argument(argument.name, value_type, _access(operator, argument), optional)


def _access(operator: str, argument: torch.Argument) -> str:
    if argument.is_out:
        return "out"
    # Batch norm writes its running statistics without saying so.
    is_statistic = argument.name.startswith("running_") and "backward" not in operator
    return "inout" if is_statistic or _operators.is_marked_written(argument) else "in"


def _spell(argument: Argument) -> str:
    access = "" if argument.access == "in" else f"{argument.access} "
    host = "host " if argument.host else ""
    optional = "?" if argument.optional else ""
    return f"{access}{host}{argument.type}{optional} {argument.name}"
