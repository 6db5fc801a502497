"""The ways in which `op_samples.py` calls one of torch's operators, and how it compares the device with the CPU."""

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


def plain_samples(op, dtype):
    return op.sample_inputs("cpu", dtype)


def samples_with_gradients(op, dtype):
    return op.sample_inputs("cpu", dtype, requires_grad=True) if op.supports_autograd else ()


def samples_to_stride(op, dtype):
    """With gradients, since those operators get strided tensors too. A few operators expose the layout."""
    exposes_layout = op.name.startswith(("as_strided", "resize_", "sparse."))
    return () if exposes_layout else op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd)


def invalid_samples(op, _dtype):
    return [error.sample_input for error in op.error_inputs("cpu")] if op.error_inputs_func else ()


def plain_call(op, sample, _position):
    return Call(op, (sample.input, *sample.args), sample.kwargs)


def call_in_place(op, sample, position):
    return plain_call(op.inplace_variant, sample, position)


def strided_call(op, sample, position):
    return plain_call(op, sample.noncontiguous(), position)


def call_with_out(op, sample, position):
    """By turns, `out` is empty, or has the right shape and gaps between its elements."""

    def out_for(result):
        return result.new_zeros((*result.shape, 2))[..., 1] if position % 2 else result.new_empty(0)

    call = plain_call(op, sample, position)
    results = op(*call.args, **call.kwargs)
    out = out_for(results) if isinstance(results, torch.Tensor) else tuple(map(out_for, results))
    return call._replace(kwargs=call.kwargs | {"out": out})


class Check(NamedTuple):
    samples: Callable = plain_samples
    call: Callable = plain_call
    dtype: torch.dtype = torch.float32


CHECKS = {
    "f32": Check(),
    "gradients": Check(samples_with_gradients),
    "out": Check(lambda op, dtype: plain_samples(op, dtype) if op.supports_out else (), call_with_out),
    "inplace": Check(lambda op, dtype: plain_samples(op, dtype) if op.inplace_variant else (), call_in_place),
    "strided": Check(samples_to_stride, strided_call),
    "errors": Check(invalid_samples),
    "bf16": Check(dtype=torch.bfloat16),
    "i64": Check(dtype=torch.int64),
    "bool": Check(dtype=torch.bool),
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
    if op.name in ("sort", "argsort") and len(args) == 1:
        # Otherwise equal values may come in any order.
        kwargs |= {"stable": True}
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


def is_floats(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def in_f64(call):
    def widened(value):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return value

    return Call(call.function, *tree_map(widened, (call.args, call.kwargs)))


def is_as_accurate(found, wanted, exact):
    """Whether the device's greatest error is within four times the CPU's own, as in an ill-conditioned sample."""
    finite = wanted.isfinite()
    if not torch.equal(found.isfinite(), finite) or not torch.allclose(found[~finite], wanted[~finite], equal_nan=True):
        return False
    return (found - exact)[finite].abs().max() <= 4 * (wanted - exact)[finite].abs().max()


def assert_close(actual, expected, dtype, find_exact):
    assert len(actual) == len(expected), f"{len(actual)} values, where the CPU gives {len(expected)}"
    for position, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        tolerance = 2e-2 if dtype == torch.bfloat16 else 1e-4
        if isinstance(wanted, torch.Tensor):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), shapes_and_dtypes([found, wanted])
            tolerance *= is_floats(wanted)
            if wanted.layout == torch.strided and not wanted.is_complex() and torch.equal(found, wanted):
                continue
        try:
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError:
            if not is_floats(wanted) or not is_as_accurate(found, wanted, find_exact()[position]):
                raise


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

    def compare(self, op, sample, position, check):
        """Raises if the device differs. Gives False for a sample that was not compared, since the CPU refuses it."""
        is_invalid = check.samples is invalid_samples
        try:
            call = check.call(op, sample, position)
            expected = evaluate(op, call, "cpu")
        except Exception as error:
            if is_invalid:
                assert_raises_alike(op, call, self.device, error)
            return is_invalid
        is_random = not torch.equal(torch.default_generator.get_state(), self.fresh_state)
        actual = evaluate(op, call, self.device)
        if is_random and not self.draws_as_the_cpu:
            assert shapes_and_dtypes(actual) == shapes_and_dtypes(expected), "shapes or dtypes differ"
            # The same seed must give the same numbers.
            expected = evaluate(op, call, self.device)
        assert_close(
            actual, expected, check.dtype, lambda: expected if is_random else evaluate(op, in_f64(call), "cpu")
        )
        return True
