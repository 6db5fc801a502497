"""Makes an adapter's own operators torch's: `acme::rms_norm` becomes `torch.ops.acme.rms_norm`."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library import fake_impl

from .. import _library
from . import _catalog
from ._catalog import Argument, Operator

# `NAMESPACE::NAME`, or `NAMESPACE::NAME.OVERLOAD`. opdock's built-in operators have no namespace.
_TORCH_NAME = re.compile(r"\w+::\w+(\.\w+)?")
_TORCH_TYPES = {
    "tensor": "Tensor",
    "tensor[]": "Tensor[]",
    "i64": "SymInt",
    "f64": "float",
    "scalar": "Scalar",
    "string": "str",
    "i64[]": "SymInt[]",
    "f64[]": "float[]",
}

# Torch holds only weak references to the definitions.
_defined: list["_VendorOperator"] = []


def register(defined: list[Operator]) -> None:
    for operator in filter(_suits_torch, defined):
        if operator.name in _operators_of_torch():
            warnings.warn(f"the adapter's {operator.name} is not used: torch already has that name", stacklevel=4)
            continue
        try:
            _defined.append(_VendorOperator(operator))
        except RuntimeError as error:
            warnings.warn(f"torch cannot define the adapter's {operator.schema}: {error}", stacklevel=4)


@functools.cache
def _operators_of_torch() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def _suits_torch(operator: Operator) -> bool:
    is_own = _TORCH_NAME.fullmatch(operator.name) is not None and not operator.name.startswith("aten::")
    return is_own and operator.runnable and all(it.type in _TORCH_TYPES for it in operator.arguments)


def _is_result(argument: Argument) -> bool:
    return argument.access in ("out", "new")


def _torch_schema(operator: Operator) -> str:
    """`out` and `new` tensors are the results. An argument that a later version added has the default None or 0."""
    first_version = operator.schema.partition("(")[2].partition(";")[0]
    required = first_version.count(",") + 1 if first_version.strip() else 0
    inputs = []
    for index, argument in enumerate(operator.arguments):
        if _is_result(argument):
            continue
        torch_type = _TORCH_TYPES[argument.type]
        if argument.access == "inout":
            torch_type = torch_type.replace("Tensor", f"Tensor(a{index}!)")
        default = "" if index < required else "=None" if argument.optional else "=0"
        inputs.append(f"{torch_type}{'?' if argument.optional else ''} {argument.name}{default}")
    results = [_TORCH_TYPES[argument.type] for argument in operator.arguments if _is_result(argument)]
    return f"({', '.join(inputs)}) -> ({', '.join(results)})"


class _Layout(NamedTuple):
    """What a fake implementation may know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _layouts_in(value: Any) -> Any:
    """The value with a layout for each tensor, and hashable."""
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), value.dtype)
    return tuple(map(_layouts_in, value)) if isinstance(value, list | tuple) else value


def _allocated(value: Any, device: torch.device | str) -> Any:
    """The reverse of `_layouts_in`, with empty tensors."""
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
    return [_allocated(item, device) for item in value] if isinstance(value, tuple) else value


class _SmallestSizes:
    """What `torch.library.get_ctx()` gives while only the `out` results matter, since the kernel sizes a `new` one."""

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> int:
        return min


class _VendorOperator:
    def __init__(self, operator: Operator) -> None:
        self._name = operator.name
        self._inputs = [argument for argument in operator.arguments if not _is_result(argument)]
        self._results = [argument for argument in operator.arguments if _is_result(argument)]
        self._accesses = {argument.access for argument in self._results}
        self._result_layouts = functools.lru_cache(1024, typed=True)(self._ask_fake)
        written = [argument.name for argument in self._inputs if argument.access == "inout"]

        def run(*values: Any) -> Any:
            return self._run(values)

        # Torch's errors tell the user to call `NAME.register_fake`.
        run.__name__ = "torch.library"
        self._definition = torch.library.custom_op(
            self._name, run, mutates_args=written, schema=_torch_schema(operator)
        )

    def _run(self, values: tuple[Any, ...]) -> Any:
        # Torch leaves out the last values if they are the defaults.
        given = {argument.name: value for argument, value in zip(self._inputs, values, strict=False)}
        device = self._device_of(values)
        outputs = self._allocate_outputs(values, device) if "out" in self._accesses else {}
        made = iter(_library.operator(self._name).call_on(device, **given, **outputs))
        results = tuple(outputs[it.name] if it.access == "out" else next(made) for it in self._results)
        return results[0] if len(results) == 1 else results or None

    def _device_of(self, values: tuple[Any, ...]) -> torch.device:
        """That of the first tensor which is not a `host` one, or else the current device."""
        for argument, value in zip(self._inputs, values, strict=False):
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, Tensor) and not argument.host:
                return first.device
        return torch.device(_catalog.device_type(), torch.accelerator.current_device_index())

    def _allocate_outputs(self, values: tuple[Any, ...], device: torch.device) -> dict[str, Any]:
        fake = self._definition._abstract_fn
        if fake is None:
            raise NotImplementedError(
                f"{self._name} has `out` tensors, and nothing says what their shapes are; "
                f"give them with torch.library.register_fake({self._name!r})"
            )
        layouts = self._result_layouts(fake, *map(_layouts_in, values))
        return {
            result.name: _allocated(layout, "cpu" if result.host else device)
            for result, layout in zip(self._results, layouts, strict=True)
            if result.access == "out"
        }

    def _ask_fake(self, fake: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
        with fake_impl.set_ctx_getter(_SmallestSizes) if "new" in self._accesses else contextlib.nullcontext():
            answer = _layouts_in(fake(*(_allocated(value, "meta") for value in inputs)))
        layouts = (answer,) if len(self._results) == 1 else answer
        is_complete = type(layouts) is tuple and len(layouts) == len(self._results)
        if not is_complete or not all(map(_describes, layouts, self._results)):
            expected = ", ".join(f"{result.type} {result.name}" for result in self._results)
            raise TypeError(f"the fake implementation of {self._name} must return ({expected}), but gave {answer}")
        return layouts


def _describes(layout: Any, result: Argument) -> bool:
    if result.type == "tensor[]":
        return type(layout) is tuple and all(isinstance(item, _Layout) for item in layout)
    return isinstance(layout, _Layout) or (layout is None and result.optional)
