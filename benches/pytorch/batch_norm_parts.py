"""A step of `SyncBatchNorm` with more and more of its parts. Each part's cost is the difference of two such runs."""

import ctypes
import functools

import torch
import torch.distributed as dist
from comparison import Run
from opdock import _C
from opdock_ctypes import Call, Device, fetch, find_op, lib
from torch import Tensor, nn

# The exchange includes the wait for the slower rank, and allocation the rest of the binding's C++. Torch's share is
# what a module that does nothing costs, in caches that the kernels have just flushed.
PARTS = ["Kernels", "Exchange", "Allocation", "Torch's Python and autograd", "Ours"]
KERNELS = ["moments", "merge_moments", "elemt", "backward_reduce", "backward_elemt"]


class Idle(nn.Module):
    """Adds one node to the autograd graph, and touches no data."""

    def forward(self, input: Tensor) -> Tensor:
        return input[...]


@functools.cache
def library_group() -> ctypes.c_void_p:
    return fetch(lib.opdock_group_create, ctypes.c_void_p(), None)


def calls_of(operators: list[str], values: dict[str, object]) -> Run:
    """Calls the library directly, on tensors that exist already."""
    calls = []
    for name in operators:
        arguments = {it.name.decode(): values[it.name.decode()] for it in find_op(name)[1]}
        if name == "batch_norm_merge_moments":
            arguments["moments"] = arguments["moments"].expand(2, -1, -1)  # type: ignore[attr-defined]
        calls.append(Call(Device("cpu", threads=1), name, arguments))
    return lambda: [call.dispatch() for call in calls]


def nested_runs(layer: nn.Module, input: Tensor, gradient: Tensor) -> list[Run]:
    """The kernels alone, with the collectives, as the binding calls them, and beside torch's share."""
    channels = input.shape[1]
    state = {name: getattr(layer, name).detach() for name in ("weight", "bias", "running_mean", "running_var")}
    results = ("mean", "invstd", "sum_dy", "sum_dy_xmu", "grad_weight", "grad_bias")
    values: dict[str, object] = {name: torch.zeros(channels) for name in results} | state
    values |= {"input": input, "grad_output": gradient, "momentum": 0.1, "eps": 1e-5, "group": library_group()}
    values |= {"output": torch.empty_like(input), "grad_input": torch.empty_like(input)}
    values |= {"moments": torch.zeros(3, channels), "count": torch.tensor([0])}
    values["counts"] = torch.tensor([input.numel() // channels] * 2)
    parameters = state["weight"], state["bias"]

    idle, leaf = Idle(), input.detach().requires_grad_()

    def bare_passes(with_autograd: bool) -> object:
        unchanged = idle(leaf) if with_autograd else None
        output, *saved = _C.sync_batch_norm_forward(input, *state.values(), 0.1, 1e-5, dist.group.WORLD)
        if unchanged is not None:
            torch.autograd.grad(unchanged, leaf, gradient)
        return output, _C.sync_batch_norm_backward(gradient, input, *parameters, *saved, dist.group.WORLD)

    kernels = calls_of([f"batch_norm_{kernel}" for kernel in KERNELS], values)
    whole_layer = calls_of(["sync_batch_norm_forward", "sync_batch_norm_backward"], values)
    return [kernels, whole_layer, functools.partial(bare_passes, False), functools.partial(bare_passes, True)]
