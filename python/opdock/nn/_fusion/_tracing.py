"""Makes a graph of one module's `forward`, in which its submodules are single calls, or says why none would be true.

Torch's symbolic tracer takes the attributes that it reads for constants, and drops side effects and `with` blocks.
Here `forward` runs on a stand-in that notes each attribute that it reads, and the rest is refused.
"""

import dis
import functools
import inspect
import operator
import pickle
import random
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer, TraceError

_CONSTANTS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_IN_PLACE_OPERATORS = [name for name in operator.__all__ if name.startswith("i") and name[1:] in operator.__all__]
# While tracing these would give another answer than in a real call, or act only once.
_UNTRACEABLE_NAMES = {"isinstance", "type", "hasattr", "is_tensor", "print", "is_autocast_enabled"}
# Their functions and decorators change how the code inside them runs.
_WRAPPERS = ("torch.amp", "torch.utils._contextlib", "torch.utils.checkpoint")
_UNTRACEABLE_INSTRUCTIONS = {
    "WITH_EXCEPT_START": "has a `with` block",
    "STORE_GLOBAL": "sets a global variable",
    "STORE_ATTR": "sets an attribute",
}


class Assumption(NamedTuple):
    """What a graph relies on in the submodule at `path`: which children it has, and the values of some attributes."""

    path: str
    names: tuple[str, ...]
    observed: object

    def holds(self, root: nn.Module) -> bool:
        return _observe(root.get_submodule(self.path), self.names) == self.observed


class Trace(NamedTuple):
    graph: fx.Graph
    # The graph takes this many tensors. Other arguments have their defaults.
    argument_count: int
    # Those of a parent come before those of its children.
    assumptions: list[Assumption]


def trace(module: nn.Module) -> Trace:
    """Raises whatever `forward` raises on symbolic tensors, or a `TraceError`."""
    random_state = _random_state()
    with torch.enable_grad():
        first = _Tracer(module).run()
    with torch.no_grad():
        second = _Tracer(module).run()
    if _random_state() != random_state:
        raise TraceError("it draws random numbers of its own")
    if str(first.graph) != str(second.graph):
        raise TraceError("what it does changes between calls, or with the gradient mode")
    return first


def _observe(module: nn.Module, names: tuple[str, ...]) -> object:
    children = [name for name, child in module._modules.items() if child is not None]
    return children, [getattr(module, name, None) for name in names]


def _random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), torch.get_rng_state().tolist(), numpy and numpy.random.get_state()))


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


@functools.cache
def _why_untraceable(code: CodeType) -> str | None:
    for instruction in dis.get_instructions(code):
        if instruction.opname in _UNTRACEABLE_INSTRUCTIONS:
            return _UNTRACEABLE_INSTRUCTIONS[instruction.opname]
    return next((f"uses `{name}`" for name in code.co_names if name in _UNTRACEABLE_NAMES), None)


class _Value(fx.Proxy):
    """Unlike its base class, it records `a += b` as a change to `a`."""


def _record_in_place(function: Callable[[Any, Any], Any]) -> Callable[[_Value, Any], fx.Proxy]:
    return lambda value, other: value.tracer.create_proxy("call_function", function, (value, other), {})


for _name in _IN_PLACE_OPERATORS:
    setattr(_Value, f"__{_name}__", _record_in_place(getattr(operator, _name)))


class _Tracer(GraphAppendingTracer):
    def __init__(self, root: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.root = root
        # For each module that was looked into, by its path.
        self.names_read: dict[str, list[str]] = {}

    def run(self) -> Trace:
        parameters = list(inspect.signature(self.root.forward).parameters.values())
        if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
            raise TraceError("it takes any number of arguments")
        required = [it.name for it in parameters if it.default is it.empty and it.kind != it.VAR_KEYWORD]
        arguments = [self.create_proxy("placeholder", name, (), {}) for name in required]
        self.graph.output(self.create_arg(self.stand_in(self.root, "").forward(*arguments)))
        assumptions = [
            Assumption(path, tuple(names), _observe(self.root.get_submodule(path), tuple(names)))
            for path, names in self.names_read.items()
        ]
        return Trace(self.graph, len(arguments), assumptions)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self._check_callers()
        return _Value(node, self)

    def _check_callers(self) -> None:
        frame = sys._getframe()
        while frame.f_code is not _Tracer.run.__code__ and frame.f_back is not None:
            package = frame.f_globals.get("__name__", "")
            if package.startswith(_WRAPPERS):
                raise TraceError(f"it runs inside {package}.{frame.f_code.co_name}")
            if not package.startswith(("torch.", __name__)) and (reason := _why_untraceable(frame.f_code)):
                raise TraceError(f"{frame.f_code.co_name} {reason}")
            frame = frame.f_back

    def create_arg(self, a: Any) -> Any:
        if not (isinstance(a, fx.Proxy) or _is_constant(a) or type(a) in (tuple, list, dict, slice)):
            raise TraceError(f"it passes on a {type(a).__name__} of its own")
        return super().create_arg(a)

    def stand_in(self, module: nn.Module, path: str) -> nn.Module:
        kind: type = type(module)
        stand_in: nn.Module = object.__new__(_stand_in_class(kind))
        object.__setattr__(stand_in, "standing_for", (self, module, path))
        return stand_in

    def read(self, module: nn.Module, path: str, name: str) -> object:
        def path_of(child: str) -> str:
            return f"{path}.{child}" if path else child

        names_read = self.names_read.setdefault(path, [])
        if name == "_modules":
            children = module._modules.items()
            return {key: None if child is None else self.stand_in(child, path_of(key)) for key, child in children}
        value = getattr(module, name, None)
        if isinstance(value, nn.Module) and name in module._modules:
            return self.stand_in(value, path_of(name))
        if isinstance(value, Tensor):
            return self.create_proxy("get_attr", path_of(name), (), {})
        if not (_is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType)):
            raise TraceError(f"it reads self.{path_of(name)}, a {type(value).__name__}, which could change unnoticed")
        if name not in names_read:
            names_read.append(name)
        return getattr(module, name)


@functools.cache
def _stand_in_class(kind: type) -> type:
    """A subclass whose methods are those of `kind`, and whose attributes and calls go to the tracer."""

    def get_attribute(stand_in: nn.Module, name: str) -> object:
        tracer, module, path = object.__getattribute__(stand_in, "standing_for")
        is_code = isinstance(inspect.getattr_static(kind, name, None), FunctionType | property)
        if name.startswith("__") or (is_code and name not in vars(module)):
            return object.__getattribute__(stand_in, name)
        return tracer.read(module, path, name)

    def set_attribute(_stand_in: nn.Module, name: str, _value: object) -> NoReturn:
        raise TraceError(f"it sets the attribute {name}")

    def call(stand_in: nn.Module, *args: Any, **kwargs: Any) -> fx.Proxy:
        tracer, _, path = vars(stand_in)["standing_for"]
        if not path:
            raise TraceError("it calls itself")
        return tracer.create_proxy("call_module", path, args, kwargs)

    members = {"__getattribute__": get_attribute, "__setattr__": set_attribute, "__call__": call}
    return type(kind.__name__, (kind,), members)
