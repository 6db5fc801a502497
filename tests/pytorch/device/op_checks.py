"""The ways in which `op_samples.py` calls one of torch's operators, and how it compares the device with the CPU."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

# Their values are unspecified, so only shapes and dtypes are compared.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Of equal values they may give any position, so a position is replaced with the value that is there.
ANY_OF_EQUALS = {"kthvalue", "median", "mode", "nanmedian", "topk"}


class Call(NamedTuple):
    function: Callable
    args: tuple
    kwargs: dict


def plain_calls(op, dtype, requires_grad=False):
    for sample in op.sample_inputs("cpu", dtype, requires_grad=requires_grad):
        yield Call(op, (sample.input, *sample.args), sample.kwargs)


def calls_with_gradients(op, dtype):
    return plain_calls(op, dtype, requires_grad=True) if op.supports_autograd else ()


def calls_in_place(op, dtype):
    if op.inplace_variant:
        yield from (call._replace(function=op.inplace_variant) for call in plain_calls(op, dtype))


def with_gaps(tensor):
    return tensor.new_zeros(*tensor.shape, 2)[..., 1]


def calls_with_out(op, dtype):
    """By turns, `out` is empty, or has the right shape and gaps between its elements."""
    makers = itertools.cycle([lambda result: result.new_empty(0), with_gaps])
    for call, make_out in zip(plain_calls(op, dtype) if op.supports_out else (), makers, strict=False):
        try:
            results = op(*call.args, **call.kwargs)
            out = make_out(results) if isinstance(results, torch.Tensor) else tuple(map(make_out, results))
        except Exception:
            continue
        yield call._replace(kwargs=call.kwargs | {"out": out})


def strided_calls(op, dtype):
    """With gradients, since those operators get strided tensors too."""
    if op.name.startswith(("as_strided", "resize_")):
        # They expose the layout.
        return
    for sample in op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd):
        if all(it.layout == torch.strided for it in tensors_in((sample.input, sample.args))):
            sample = sample.noncontiguous()
            yield Call(op, (sample.input, *sample.args), sample.kwargs)


def invalid_calls(op, _dtype):
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = error.sample_input
        yield Call(op, (sample.input, *sample.args), sample.kwargs)


class Check(NamedTuple):
    calls: Callable
    dtype: torch.dtype


CHECKS = {
    "f32": Check(plain_calls, torch.float32),
    "gradients": Check(calls_with_gradients, torch.float32),
    "out": Check(calls_with_out, torch.float32),
    "inplace": Check(calls_in_place, torch.float32),
    "strided": Check(strided_calls, torch.float32),
    "errors": Check(invalid_calls, torch.float32),
    "bf16": Check(plain_calls, torch.bfloat16),
    "i64": Check(plain_calls, torch.int64),
    "bool": Check(plain_calls, torch.bool),
}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_to(device, value, storages):
    """Keeps strides, offsets and shared storage, which `Tensor.to` does not."""
    if isinstance(value, torch.device | str) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    storage = value.untyped_storage()
    if storage._cdata not in storages:
        storages[storage._cdata] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
    view = torch.empty(0, dtype=value.dtype, device=device)
    view.set_(storages[storage._cdata], value.storage_offset(), value.shape, value.stride())
    return view.requires_grad_(value.requires_grad)


def gradients(results, arguments):
    """Of the arguments that require one; none unless the samples were made for that."""
    outputs = [it for it in tensors_in(results) if it.requires_grad]
    inputs = [it for it in tensors_in(arguments) if it.requires_grad]
    if not outputs or not inputs:
        return []
    # Not ones, for which many gradients are zero.
    seeds = [torch.linspace(-1, 2, it.numel()).view(it.shape).to(it.dtype).to(it.device) for it in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def values_at_positions(op, call, values, positions):
    """For an operator in `ANY_OF_EQUALS`."""
    data, *rest = call.args
    place_of_dim = 1 if op.name in ("kthvalue", "topk") else 0
    dim = rest[place_of_dim] if len(rest) > place_of_dim else call.kwargs.get("dim", -1)
    positions = positions.cpu() if positions.dim() == data.dim() else positions.cpu().unsqueeze(dim)
    return values, data.detach().gather(dim, positions)


def evaluate(op, call, device):
    """Gives the numbers and tensors in the results, the arguments afterwards and the gradients, all on the CPU."""
    storages = {}
    args, kwargs = tree_map(lambda value: copy_to(device, value, storages), (call.args, call.kwargs))
    if op.name == "tensor_split":
        # Torch wants the indices on the CPU for every device.
        args = args[0], *call.args[1:]
    torch.default_generator.manual_seed(0)
    torch.opdock.manual_seed_all(0)
    results = call.function(*args, **kwargs)
    torch.opdock.synchronize()
    if op.name in UNINITIALISED:
        return [*results.shape, torch.zeros((), dtype=results.dtype)]
    if op.name in ANY_OF_EQUALS and isinstance(results, tuple):
        results = values_at_positions(op, call, *results)
    # `out` is among the results.
    kwargs.pop("out", None)
    leaves = tree_leaves((results, args, kwargs, gradients(results, (args, kwargs))))
    numbers = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | complex | float | int)]
    return [leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in numbers]


def assert_close(actual, expected, dtype):
    assert len(actual) == len(expected), f"{len(actual)} values, where the CPU gives {len(expected)}"
    for found, wanted in zip(actual, expected, strict=True):
        rtol = atol = 1e-4
        if isinstance(wanted, torch.Tensor) and not (wanted.is_floating_point() or wanted.is_complex()):
            rtol = atol = 0
        elif dtype == torch.bfloat16 and isinstance(wanted, torch.Tensor) and wanted.layout == torch.strided:
            # The CPU rounds its intermediate values too, so a small result has the error of the large ones.
            magnitudes = wanted.abs().float().nan_to_num(0, 0).flatten()
            rtol, atol = 2e-2, 1e-2 * max([1, *magnitudes.topk(min(1, len(magnitudes))).values.tolist()])
        torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True)


def assert_raises_alike(op, call, device, expected):
    """An index out of range is always an `IndexError`, where some of the CPU's kernels raise `RuntimeError`."""
    try:
        evaluate(op, call, device)
    except (type(expected), IndexError):
        return
    raise AssertionError(f"no error, where the CPU raises: {expected}")


def shapes_and_dtypes(values):
    return [(it.shape, it.dtype) for it in tensors_in(values)]


class Comparer:
    def __init__(self, device):
        self.device = device
        self.fresh_state = torch.default_generator.manual_seed(0).get_state()
        torch.opdock.manual_seed_all(0)
        self.draws_as_the_cpu = torch.equal(torch.rand(8), torch.rand(8, device=device).cpu())

    def compare(self, op, call, check):
        """Raises if the device differs. Gives False for a call that was not compared, since the CPU refuses it."""
        try:
            expected = evaluate(op, call, "cpu")
        except Exception as error:
            if check.calls is invalid_calls:
                assert_raises_alike(op, call, self.device, error)
            return check.calls is invalid_calls
        is_random = not torch.equal(torch.default_generator.get_state(), self.fresh_state)
        actual = evaluate(op, call, self.device)
        if is_random and not self.draws_as_the_cpu:
            assert shapes_and_dtypes(actual) == shapes_and_dtypes(expected), "shapes or dtypes differ"
            # The same seed must give the same numbers.
            expected = evaluate(op, call, self.device)
        assert_close(actual, expected, check.dtype)
        return True
