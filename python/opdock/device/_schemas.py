"""How a torch operator's schema reads as an opdock schema, and whether an adapter's definition agrees."""

import difflib
import warnings
from typing import NamedTuple

import torch

from . import _decompositions, _dispatch
from ._catalog import Argument, Operator

_TYPES = {
    "Tensor": "tensor",
    "List[Tensor]": "tensor[]",
    "int": "i64",
    "SymInt": "i64",
    "bool": "i64",
    "float": "f64",
    "number": "scalar",
    "List[int]": "i64[]",
    "List[bool]": "i64[]",
    "List[float]": "f64[]",
    "str": "string",
}
# A kernel sees these in the dtype and strides of its result.
_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


class _Slot(NamedTuple):
    argument: Argument
    # An index into torch's arguments followed by its results.
    source: int
    is_result: bool = False


def kernel_schema(operator: str) -> str:
    """The schema with which an adapter defines a torch operator, such as `aten::add.out`, to take it over."""
    slots = _slots(operator)
    arguments = [slot.argument for slot in slots]
    inputs = "|".join(it.name for it in arguments if it.type == "tensor" and it.access == "in")
    in_place = torch.Tag.pointwise in _overload(operator).tags and inputs

    def spell(slot: _Slot) -> str:
        aliases = in_place and slot.argument.access != "in" and not slot.is_result
        return _spell(slot.argument) + (f" aliases {inputs}" if aliases else "")

    return f"{operator}({', '.join(map(spell, slots))})"


def match_kernels(operators: list[Operator]) -> dict[str, list[int]]:
    """For each torch operator that the device has a kernel for, where each of the kernel's arguments comes from."""
    matched = {}
    for operator in operators:
        if not (operator.name.startswith("aten::") and operator.runnable):
            continue
        try:
            overload = _overload(operator.name)
        except ValueError as error:
            # One adapter serves several versions of torch.
            warnings.warn(f"a kernel of the adapter is not used: {error}", stacklevel=4)
            continue
        slots = _slots(operator.name)
        if misfit := _misfit(operator.arguments, slots):
            raise ValueError(
                f"the adapter's {operator.schema} does not fit torch's {overload._schema}: {misfit}. "
                f"Define it as {kernel_schema(operator.name)}"
            )
        matched[operator.name] = [slot.source for slot in slots]
    return matched


def _overload(operator: str) -> torch._ops.OpOverload:
    name, _, overload = operator.removeprefix("aten::").partition(".")
    known = [it for it in torch._C._dispatch_get_all_op_names() if it.startswith("aten::")]
    if operator not in known:
        similar = difflib.get_close_matches(operator, known) or difflib.get_close_matches(f"aten::{operator}", known)
        raise ValueError(f"torch {torch.__version__} has no operator {operator!r}; similar names are {similar}")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _slots(operator: str) -> list[_Slot]:
    overload = _overload(operator)
    schema = overload._schema
    if obstacle := _obstacle(operator, overload):
        raise ValueError(f"an adapter cannot take over {schema}: {obstacle}")
    slots = [
        _Slot(_argument(operator, argument), index)
        for index, argument in enumerate(schema.arguments)
        if argument.name not in _OPTIONS
    ]
    access = "new" if torch.Tag.dynamic_output_shape in overload.tags else "out"
    # A mask says which results are wanted.
    optional = any(str(argument.type) == "List[bool]" for argument in schema.arguments)
    taken = {argument.name for argument in schema.arguments}
    for index, result in enumerate(schema.returns):
        if result.alias_info is None:
            name = result.name or ("result" if len(schema.returns) == 1 else f"result{index}")
            name = f"{name}_result" if name in taken else name
            slots.append(_Slot(Argument(name, "tensor", access, optional), len(schema.arguments) + index, True))
    return slots


def _obstacle(operator: str, overload: torch._ops.OpOverload) -> str | None:
    if overload.is_view or torch.Tag.inplace_view in overload.tags:
        return "it only makes a view"
    if operator in _dispatch.STRUCTURAL or operator in _decompositions.KERNELS:
        return "opdock implements it for every device"
    if overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return "torch differentiates it through the operators that it calls, so take those over"
    if any(str(result.type) != "Tensor" for result in overload._schema.returns):
        return "a kernel's results can only be single tensors"
    return None


def _argument(operator: str, argument: torch.Argument) -> Argument:
    optional = isinstance(argument.type, torch.OptionalType)
    torch_type = str(argument.type.getElementType() if optional else argument.type)
    if torch_type == "Generator":
        return Argument("seed", "i64", "in", False)
    if torch_type not in _TYPES:
        raise ValueError(
            f"an adapter cannot take over {operator}: opdock has no type for {argument.name}, a {torch_type}"
        )
    value_type = _TYPES[torch_type]
    # Batch norm writes its running statistics without saying so.
    unmarked = argument.name.startswith("running_") and "backward" not in operator
    written = unmarked or (argument.alias_info is not None and argument.alias_info.is_write)
    access = "out" if argument.is_out else "inout" if written else "in"
    return Argument(
        argument.name, "scalar" if optional and value_type in ("i64", "f64") else value_type, access, optional
    )


def _misfit(given: list[Argument], slots: list[_Slot]) -> str | None:
    for argument, slot in zip(given, slots, strict=False):
        expected = slot.argument
        is_output = argument.type == "tensor" and argument.access in ("out", "new") and not argument.host
        if not (is_output if slot.is_result else argument == expected):
            return f"expected '{_spell(expected)}', got '{_spell(argument)}'"
    if len(given) != len(slots):
        return f"expected {len(slots)} arguments, got {len(given)}"
    if len({argument.access for argument, slot in zip(given, slots, strict=True) if slot.is_result}) > 1:
        return "its results must be all 'out' or all 'new'"
    return None


def _spell(argument: Argument) -> str:
    words = [argument.access] * (argument.access != "in") + ["host"] * argument.host
    return " ".join([*words, argument.type + "?" * argument.optional, argument.name])
