"""`torch.compile` for the device. Nothing that is slow to import is imported before the first graph arrives."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree

from . import _attention, _traced


def register(taken_over: Collection[str]) -> None:
    """Sends graphs that use the device to our backend instead of Inductor. `taken_over` have the adapter's kernels.

    Inductor's own hooks for a device come after its decompositions, which dissolve the norms, softmax and whatever
    else the adapter has a kernel for. And a default backend would miss callers that name "inductor", as libraries do.
    """
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, module: GraphModule, inputs: list[Any], **options: Any) -> Any:
        if not _uses_device(module, inputs):
            return inductor(self, module, inputs, **options)
        from . import _backend

        return _backend.compile_graph(module, inputs, frozenset(taken_over))

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign,assignment]
    _attention.register()


def _uses_device(module: GraphModule, inputs: list[Any]) -> bool:
    graphs = [it.graph for it in module.modules() if isinstance(it, GraphModule)]
    values = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    return any(map(_traced.is_on_device, _pytree.tree_leaves([inputs, values])))
