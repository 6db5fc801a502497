"""The table of the long tail."""

from collections.abc import Callable
from typing import Any, TypeVar

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Kernel)

# A function gets the arguments of a valid call, and may return `NotImplemented` to leave that call to the host.
# One for a form that returns new tensors also serves the in-place and `out=` forms.
KERNELS: dict[str, Kernel] = {}


def lowers(*operators: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        KERNELS.update({f"aten::{operator}": function for operator in operators})
        return function

    return add
