"""Which torch operators the adapter's kernels serve, and how a call of each becomes a call of the kernel."""

import re
import warnings
from typing import NamedTuple

from .. import _C
from . import _operators, _schemas
from ._catalog import Operator

# `NAME aliases INPUT|INPUT`, in a schema as the library prints it.
_ALIAS_CLAUSE = re.compile(r"(\w+) (?:aliases|overlaps) ([\w|]+)")

# Torch would send the other forms of these to the `out=` form, but it first makes a copy that needs the host
# (`baddbmm`), or allocates a result that is not channels-last.
_BETTER_CALLED_DIRECTLY = {
    "baddbmm",
    "reflection_pad3d",
    "reflection_pad3d_backward",
    "replication_pad2d",
    "replication_pad3d",
}


class KernelMapping(NamedTuple):
    """See the struct of this name in csrc/device/adapter_kernel.h."""

    kernel: str
    sources: list[int]
    allowed_aliases: list[tuple[int, int]]
    broadcasts: bool


class Takeover(NamedTuple):
    """Each key is a torch operator."""

    kernels: dict[str, KernelMapping]
    # In-place and `out=` forms, each with the form that returns new tensors, for which the adapter has a kernel.
    through_functional: dict[str, str]

    def operators(self) -> list[str]:
        return [*self.kernels, *self.through_functional]

    def install(self) -> None:
        for operator, mapping in self.kernels.items():
            _C.device.take_over(operator, *mapping)
        for operator, functional in self.through_functional.items():
            _C.device.run_through_functional(operator, functional)
        self._give_reference_kernels()

    def _give_reference_kernels(self) -> None:
        """The library compares a kernel with the operator's `cpu` kernel, so torch's becomes that."""
        kernels = [operator for operator, mapping in self.kernels.items() if mapping.kernel == operator]
        for operator in {*_C.device.compared_among(kernels), *_C.device.captured_among(kernels)}:
            has_cpu_kernel, *_ = _C.device.kernel_counts(operator, "cpu")
            if not has_cpu_kernel and not _operators.is_random(operator):
                _C.device.give_reference_kernel(operator, self.kernels[operator].sources)


def plan(defined: list[Operator]) -> Takeover:
    """Tells torch nothing yet. Raises `ValueError` for a kernel whose schema does not fit torch's."""
    kernels = [it for it in defined if it.name.startswith("aten::") and it.runnable and _is_known(it.name)]
    takeover = Takeover({kernel.name: _own_mapping(kernel) for kernel in kernels}, {})
    for kernel in kernels:
        for form in _other_forms_served_by(kernel.name):
            if form in takeover.kernels:
                continue
            if _has_out_arguments(kernel.name):
                takeover.kernels[form] = _mapping_to_out_form(form, kernel)
            else:
                takeover.through_functional[form] = kernel.name
    if index_put := takeover.kernels.get("aten::index_put_"):
        # Torch's own callers use this form, which only adds a last argument.
        takeover.kernels.setdefault("aten::_index_put_impl_", index_put)
    return takeover


def _is_known(operator: str) -> bool:
    try:
        _operators.find(operator)
    except ValueError as error:
        # Not an error, because one adapter serves several versions of torch.
        warnings.warn(f"a kernel of the adapter is not used: {error}", stacklevel=5)
        return False
    return True


def _has_out_arguments(operator: str) -> bool:
    return any(argument.is_out for argument in _operators.find(operator)._schema.arguments)


def _other_forms_served_by(kernel: str) -> list[str]:
    """The forms of the kernel's operator that it can serve, but for those that torch itself sends to it."""
    schema = _operators.find(kernel)._schema
    updates_an_input = any(_operators.is_marked_written(it) and not it.is_out for it in schema.arguments)
    cannot_size_out = _has_out_arguments(kernel) and _operators.has_shape_from_data(kernel)
    if updates_an_input or cannot_size_out or not schema.returns:
        return []
    call_directly = _has_out_arguments(kernel) and _operators.family(kernel) in _BETTER_CALLED_DIRECTLY
    return [
        form
        for form in _operators.other_forms(kernel)
        if (call_directly or not _operators.is_composite(form))
        and not _schemas.why_not_taken_over(form)
        # Its `out=` form has no seed.
        and form != _schemas.DROPOUT
        and len(_operators.find(form)._schema.returns) == len(schema.returns)
    ]


def _own_mapping(kernel: Operator) -> KernelMapping:
    slots = _schemas.slots_of(kernel.name)
    if difference := _schemas.first_difference(kernel.arguments, slots):
        raise ValueError(
            f"the adapter's {kernel.schema} does not fit torch's {_operators.find(kernel.name)._schema}: "
            f"{difference}. Define it as {_schemas.kernel_schema(kernel.name)}"
        )
    sources = [slot.source for slot in slots]
    return KernelMapping(kernel.name, sources, _allowed_aliases(kernel, sources), _operators.is_pointwise(kernel.name))


def _mapping_to_out_form(operator: str, kernel: Operator) -> KernelMapping:
    # `out` arguments come last, so their indices are those of the other form's results.
    mapping = _own_mapping(kernel)
    arguments = _operators.find(operator)._schema.arguments
    if not _operators.is_marked_written(arguments[0]):
        return mapping
    # In place, the result is the first argument.
    return mapping._replace(allowed_aliases=[(0, source) for _, source in mapping.allowed_aliases])


def _allowed_aliases(kernel: Operator, sources: list[int]) -> list[tuple[int, int]]:
    source_of = {argument.name: source for argument, source in zip(kernel.arguments, sources, strict=True)}
    return [
        (source_of[written], source_of[name])
        for written, inputs in _ALIAS_CLAUSE.findall(kernel.schema)
        for name in inputs.split("|")
    ]
