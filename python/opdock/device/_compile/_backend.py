"""The backend: torch's AOTAutograd gives graphs of ATen operators, which run as in eager mode but for their chains."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.fx.graph import _BoxedCodeGen

from ... import _C
from .. import _lowerings
from . import _chains, _decompositions, _random, _views

_claimed_families = functools.cache(_lowerings.claimed_families)


def compile_graph(module: GraphModule, inputs: list[Any], taken_over: frozenset[str]) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. Only the adapter caches on disk, as AOTAutograd does only for Inductor."""
    fuses = _C.fusion.has_primitives()
    claimed = _claimed_families(taken_over)
    backend = aot_autograd(
        fw_compiler=functools.partial(_compile_aten_graph, claimed if fuses else None),
        decompositions=_decompositions.table(claimed) if fuses else {},
        # Computing a chain again in the backward pass saves memory, but is free only where it is fused.
        partition_fn=min_cut_rematerialization_partition if fuses else default_partition,
        keep_inference_input_mutations=True,
    )
    # As for Inductor. Otherwise DDP's split graphs miscount the outputs of an operator with effects.
    with config.patch(unlift_effect_tokens=True):
        return backend(module, inputs)


def _compile_aten_graph(claimed: frozenset[str] | None, module: GraphModule, _inputs: list[Any]) -> Callable[..., Any]:
    """Rewrites a graph of ATen operators. `claimed` is None if the adapter lacks the primitives: nothing fuses."""
    for part in module.modules():
        # The others are the branches and bodies of `cond` and its relatives.
        if isinstance(part, GraphModule):
            _random.replay_with_devices_generator(part.graph)
            _views.simplify(part.graph)
            if claimed is not None:
                _chains.fuse(part.graph, claimed)
            _views.keep_traced_layouts(part.graph)
            part.recompile()
    # The function empties the list of arguments, so that each saved activation is freed after its last use.
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()

    def run(arguments: list[Any]) -> Any:
        return module.forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
