"""What torch says about its own operators, which are named as in `aten::add.out`."""

import collections
import difflib
import functools

import torch
from torch._ops import OpOverload

_COMPOSITE_KEYS = [
    torch.DispatchKey.CompositeImplicitAutograd,
    torch.DispatchKey.CompositeExplicitAutograd,
    torch.DispatchKey.CompositeExplicitAutogradNonFunctional,
]

# These broadcast their inputs as pointwise operators do, but torch has not tagged them so.
_UNTAGGED_POINTWISE = {
    *("_prelu_kernel", "_prelu_kernel_backward", "complex", "copy", "elu_backward", "floor_divide"),
    *("hardshrink_backward", "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward"),
    *("log_sigmoid_backward", "masked_fill", "normal", "polar", "rsub", "softplus_backward", "softshrink_backward"),
}
_FOREACH_REDUCTIONS = {"_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum"}


def with_kernel(dispatch_key: str) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return [name for name in names if name.startswith("aten::")]


def family(operator: str) -> str:
    """`add` for `aten::add.Tensor`, `aten::add_.Scalar` and `aten::add.out`."""
    name = operator.removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def _families() -> dict[str, list[str]]:
    families = collections.defaultdict(list)
    for operator in torch._C._dispatch_get_all_op_names():
        if operator.startswith("aten::"):
            families[family(operator)].append(operator)
    return dict(families)


def exists(operator: str) -> bool:
    return operator in _families().get(family(operator), [])


def find(operator: str) -> OpOverload:
    if not exists(operator):
        known = [name for names in _families().values() for name in names]
        similar = difflib.get_close_matches(operator, known) or difflib.get_close_matches(f"aten::{operator}", known)
        raise ValueError(f"torch {torch.__version__} has no operator {operator!r}; similar names are {similar}")
    name, _, overload = operator.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def other_forms(operator: str) -> list[str]:
    """Those of the plain, in-place and `out=` forms of the operator that are not the operator itself."""

    def inputs(name: str) -> list[tuple[str, str]]:
        return [(it.name, str(it.type)) for it in find(name)._schema.arguments if not it.is_out]

    return [name for name in _families()[family(operator)] if name != operator and inputs(name) == inputs(operator)]


def is_composite(operator: str) -> bool:
    """Whether torch computes it, on a device that has no kernel for it, by calling other operators."""
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator, key) for key in _COMPOSITE_KEYS)


def is_pointwise(operator: str) -> bool:
    """Whether each element of the result depends only on the same element of the inputs, once they are broadcast."""
    if family(operator).startswith("_foreach_"):
        schema = find(operator)._schema
        is_reduction = family(operator) in _FOREACH_REDUCTIONS
        return is_marked_written(schema.arguments[0]) or (bool(schema.returns) and not is_reduction)
    forms = [operator, *other_forms(operator)]
    return family(operator) in _UNTAGGED_POINTWISE or any(torch.Tag.pointwise in find(it).tags for it in forms)


def is_marked_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def is_random(operator: str) -> bool:
    return torch.Tag.nondeterministic_seeded in find(operator).tags


def takes_indices(operator: str) -> bool:
    """Whether it is of the family of `self[indices]`."""
    return any(str(it.type) == "List[Optional[Tensor]]" for it in find(operator)._schema.arguments)


def has_shape_from_data(operator: str) -> bool:
    """For indexing only masks would make it so, and those become positions before a kernel is called."""
    return torch.Tag.dynamic_output_shape in find(operator).tags and not takes_indices(operator)
