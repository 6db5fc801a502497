"""Gives each module in which something can be fused a subclass whose `forward` does that, and takes it away again."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.fx.proxy import TraceError
from torch.jit._trace import is_tracing
from torch.nn.modules.batchnorm import _BatchNorm

from ._chains import fuse_chains
from ._tracing import Trace, trace

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_batchnorm_relu(model: _Model) -> _Model:
    """Makes each batch norm in `model` one operator with the ReLU, or the addition and ReLU, that follows it.

    The model changes in place and is returned. Only `forward` methods change, so it keeps its submodules, parameters
    and `state_dict`. Printing it shows what was fused, and a warning names the modules that could not be traced.
    """
    failures: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if reason := _fuse(module):
            failures.setdefault(f"{type(module).__name__}.forward: {reason}", []).append(name or "the model")
    if failures:
        lines = [f"\n  {reason} (in {', '.join(names)})" for reason, names in failures.items()]
        warnings.warn(f"opdock: batch norm stays unfused where it cannot be traced:{''.join(lines)}", stacklevel=2)
    return model


def unfuse_batchnorm_relu(model: _Model) -> _Model:
    """Undoes `fuse_batchnorm_relu`."""
    for module in model.modules():
        _unfuse(module)
    return model


def _unfuse(module: nn.Module) -> None:
    module.__class__ = vars(type(module)).get("_unfused_class", type(module))


def _holds_norm(module: nn.Module) -> bool:
    """Whether a batch norm is one of its children, or an item of one that has no `forward`."""
    children = list(module.children())
    containers = [child for child in children if isinstance(child, nn.ModuleList | nn.ModuleDict)]
    return any(isinstance(child, _BatchNorm) for child in children) or any(map(_holds_norm, containers))


def _fuse(module: nn.Module) -> str | None:
    """Gives the reason if it holds a batch norm and cannot be traced."""
    _unfuse(module)
    if not _holds_norm(module) or type(module).forward is nn.Module.forward:
        return None
    if "forward" in vars(module):
        return "the module has replaced it with another"
    try:
        traced = trace(module)
    except TraceError as error:
        return str(error)
    except Exception as error:  # Code that is given symbolic tensors can fail in any way.
        return f"{type(error).__name__}: {error}"
    if names := fuse_chains(traced.graph, module):
        module.__class__ = _fused_class(type(module), traced, names)
    return None


def _function_of(traced: Trace) -> Callable[..., Any]:
    code = traced.graph.python_code(root_module="self")
    exec(compile(code.src, "<fused forward>", "exec"), code.globals)
    return code.globals["forward"]


def _subclass(kind: type, members: dict[str, Any]) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "_unfused_class": kind, **members})


def _fused_class(kind: type[nn.Module], traced: Trace, names: list[str]) -> type:
    fused_forward, argument_count, assumptions = _function_of(traced), traced.argument_count, traced.assumptions

    def assumptions_hold(self: nn.Module) -> bool:
        return all(assumption.holds(self) for assumption in assumptions)

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_as_traced = not kwargs and len(args) == argument_count and all(isinstance(arg, Tensor) for arg in args)
        if is_as_traced and not is_tracing() and assumptions_hold(self):
            return fused_forward(self, *args)
        return kind.forward(self, *args, **kwargs)

    def extra_repr(self: nn.Module) -> str:
        note = f"fused with ReLU: {', '.join(names)}" if assumptions_hold(self) else ""
        return "\n".join(filter(None, [kind.extra_repr(self), note]))

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return new_module_to_fuse, (kind,), self.__getstate__()

    return _subclass(kind, {"forward": forward, "extra_repr": extra_repr, "__reduce_ex__": reduce})


# Pickles name this function, so it keeps its name and its module.
def new_module_to_fuse(kind: type[nn.Module]) -> nn.Module:
    """An empty module that fuses itself once it has its state. So a pickle holds no generated code."""

    def set_state(self: nn.Module, state: Any) -> None:
        kind.__setstate__(self, state)
        _fuse(self)

    return object.__new__(_subclass(kind, {"__setstate__": set_state}))
