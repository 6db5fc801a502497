"""Puts the primitives between an adapter's own kernels and the host, if the adapter has all five."""

from collections.abc import Collection

from .. import _C
from . import _dispatch, _operators, _tail
from ._catalog import Operator

PRIMITIVES = {"map", "map_reduce", "matmul", "gather", "scatter"}


def claimed_families(taken_over: Collection[str]) -> frozenset[str]:
    """Those that must stay operators, to reach the adapter's kernel or the host that they are forced to."""
    forced = _C.device.forced_among(_dispatch.operators_that_can_fall_back())
    return frozenset(_operators.family(operator) for operator in [*taken_over, *forced])


def register(defined: list[Operator], taken_over: Collection[str]) -> list[str]:
    """Gives the operators that are lowered from now on, but for those that already had a route."""
    on_device = {operator.name for operator in defined if operator.on_device}
    if on_device.issuperset(PRIMITIVES):
        # These are tried after the rows of csrc/lowering. An older torch lacks a few of the operators.
        _C.lowering.add({name: kernel for name, kernel in _tail.KERNELS.items() if _operators.exists(name)})
    elif on_device & {"attention", "rms_norm"}:
        # Torch has no operator that an adapter could take over for these.
        _C.lowering.add_named("attention" in on_device, "rms_norm" in on_device)
    else:
        return []
    lowered: list[str] = _C.lowering.enable(_dispatch.routed(taken_over), claimed_families(taken_over))
    _C.device.register_kernels("PrivateUse1", dict.fromkeys(lowered, "operator"))
    return lowered
