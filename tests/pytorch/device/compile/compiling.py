"""What the tests of `torch.compile` share."""

import logging

import opdock
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils import _pytree

# Otherwise pytest gives it a handler, and torch then writes out every graph.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def fresh_dynamo(device):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)


def graphs_compiled():
    return counters["aot_autograd"]["ok"]


def moved(values, device):
    """Copies, with the same strides if they have no gaps."""
    return _pytree.tree_map_only(
        torch.Tensor, lambda it: it.detach().to(device, copy=True).requires_grad_(it.requires_grad), values
    )


def launches(function, *arguments):
    """The launches of a call, by operator, once it has been compiled."""
    function(*arguments)
    with opdock.device.profile() as profile:
        function(*arguments)
    counts = {}
    for row in profile.operators:
        counts[row.operator] = counts.get(row.operator, 0) + row.launches
    return counts


def outcome(function, inputs, device):
    """The results, the inputs afterwards, and their gradients, all on the CPU."""
    inputs = moved(inputs, device)
    results = _pytree.tree_leaves(function(*inputs))
    if differentiable := [it for it in results if it.requires_grad]:
        weights = [torch.linspace(-1, 2, it.numel()).view(it.shape).to(it) for it in differentiable]
        torch.autograd.backward(differentiable, weights)
    gradients = [it.grad for it in inputs if isinstance(it, torch.Tensor) and it.requires_grad]
    return moved([results, inputs, gradients], "cpu")


def assert_matches_cpu(function, inputs, device, compiled=None, **tolerances):
    compiled = compiled or torch.compile(function, fullgraph=True)
    torch.testing.assert_close(outcome(compiled, inputs, device), outcome(function, inputs, "cpu"), **tolerances)
