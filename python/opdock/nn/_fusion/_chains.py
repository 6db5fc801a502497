"""Finds the chains of batch norm, an optional addition and ReLU in a graph, and makes each a single call."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from .._batch_norm_relu import try_fused
from .._conversion import KNOWN_FORWARDS
from .._sync_batch_norm import SyncBatchNorm

# Functions, and the names of methods.
_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
_ADDITIONS = (operator.add, torch.add, "add")
_ADDITIONS_IN_PLACE = (operator.iadd, "add_")


class _Chain(NamedTuple):
    norm: fx.Node
    # Calls of `nn.Identity`, which models have in place of layers that are switched off.
    identities: list[fx.Node]
    addition: fx.Node | None
    relu: fx.Node


def fuse_chains(graph: fx.Graph, root: nn.Module) -> list[str]:
    """Gives the names of the norms that it has fused."""
    candidates = [_chain_from(node, root) for node in graph.nodes if _calls(node, root, KNOWN_FORWARDS)]
    # Of two norms that are added, the later one takes the ReLU.
    chains = {chain.relu: chain for chain in candidates if chain}.values()
    names = [str(chain.norm.target) for chain in chains]
    for chain in chains:
        _replace(graph, chain)
    return names


def _calls(node: fx.Node, root: nn.Module, forwards: tuple[Callable[..., Any], ...]) -> bool:
    """Whether the node gives one value to a module whose class has one of these `forward` methods."""
    if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
        return False
    return type(root.get_submodule(str(node.target))).forward in forwards


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_operator(node: fx.Node, targets: Any) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def _adds_residual(node: fx.Node, normalised: fx.Node) -> bool:
    if len(node.args) != 2 or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    # `residual += normalised` would change the residual for whoever else holds it.
    return _is_operator(node, _ADDITIONS) or (_is_operator(node, _ADDITIONS_IN_PLACE) and node.args[0] is normalised)


def _can_wait(norm: fx.Node, until: fx.Node, chain: list[fx.Node], root: nn.Module) -> bool:
    """Whether the norm may run as late as `until`: nothing in between can change its input, or see its state."""
    nodes = list(norm.graph.nodes)
    between = [node for node in nodes[nodes.index(norm) : nodes.index(until)] if node not in chain]
    if not between:
        return True
    source = norm.args[0]
    if not isinstance(source, fx.Node) or source.op != "call_module" or _only_user(source) is None:
        return False
    is_new_tensor = isinstance(root.get_submodule(str(source.target)), _ConvNd | nn.Linear)
    layer = root.get_submodule(str(norm.target))
    called = [root.get_submodule(str(node.target)) for node in between if node.op == "call_module"]
    reads_state = any(node.op == "get_attr" and str(node.target).startswith(f"{norm.target}.") for node in nodes)
    return is_new_tensor and not reads_state and all(layer not in module.modules() for module in called)


def _chain_from(norm: fx.Node, root: nn.Module) -> _Chain | None:
    """Each value in a chain but the last is used only by the next step."""
    steps = [norm]
    while (user := _only_user(steps[-1])) and _calls(user, root, (nn.Identity.forward,)):
        steps.append(user)
    addition = user if user and _adds_residual(user, steps[-1]) else None
    relu = _only_user(addition) if addition else user
    if relu is None or not (_is_operator(relu, _RELUS) or _calls(relu, root, (nn.ReLU.forward,))):
        return None
    return _Chain(norm, steps[1:], addition, relu) if _can_wait(norm, addition or relu, steps, root) else None


def _replace(graph: fx.Graph, chain: _Chain) -> None:
    norm, identities, addition, relu = chain

    def module_of(call: fx.Node) -> fx.Node | None:
        return graph.create_node("get_attr", call.target) if call.op == "call_module" else None

    with graph.inserting_before(addition or relu):
        arguments: list[Any] = [module_of(norm), tuple(map(module_of, identities)), module_of(relu), norm.args[0]]
        if addition:
            (residual,) = (node for node in addition.all_input_nodes if node not in (norm, *identities))
            arguments += [residual, addition.target in _ADDITIONS_IN_PLACE]
        relu.replace_all_uses_with(graph.call_function(run_chain, tuple(arguments)))
    for node in [relu, addition, *reversed(identities), norm]:
        if node is not None:
            graph.erase_node(node)


def _may_skip(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether a call of the module would run `forward` and nothing else."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    return type(module).forward is forward and "forward" not in module.__dict__


def _has_global_hooks() -> bool:
    hooks = nn.modules.module
    forward_hooks = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward_hooks or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def _may_fuse(norm: nn.Module, identities: tuple[nn.Module, ...], relu: nn.Module | None, input: Tensor) -> bool:
    if _has_global_hooks() or not all(_may_skip(identity, nn.Identity.forward) for identity in identities):
        return False
    if relu is not None and not _may_skip(relu, nn.ReLU.forward):
        return False
    if isinstance(norm, SyncBatchNorm):
        return _may_skip(norm, SyncBatchNorm.forward)
    if not isinstance(norm, _BatchNorm) or not _may_skip(norm, _BatchNorm.forward):
        return False
    # Torch's layers refuse the wrong number of dimensions, and to train on one value for each channel.
    norm._check_input_dim(input)
    return input.numel() > norm.num_features or not norm.training


def run_chain(
    norm: Any,
    identities: tuple[nn.Module, ...],
    relu: nn.Module | None,
    input: Tensor,
    residual: Tensor | None = None,
    adds_in_place: bool | None = None,
) -> Tensor:
    """Runs the steps as one if it can. It decides at each call, since hooks and layers may come and go.

    `relu` is None for a function, and `adds_in_place` is None for a chain with no addition.
    """
    has_addition = adds_in_place is not None
    if (not has_addition or isinstance(residual, Tensor)) and _may_fuse(norm, identities, relu, input):
        fused = try_fused(norm, input, residual, isinstance(norm, SyncBatchNorm))
        if fused is not None:
            return fused
    output = norm(input)
    for identity in identities:
        output = identity(output)
    if has_addition:
        output = operator.iadd(output, residual) if adds_in_place else output + residual
    return torch.relu(output) if relu is None else relu(output)
