"""Gives an adapter a kernel for every torch operator, and checks that its kernels get only what the CPU accepts.

The calls are those that PyTorch's own samples make, forward and backward, each then altered in one tensor's shape,
dtype or memory format. The run fails unless the operators that differ from the CPU are exactly the known ones.
"""

import collections
import contextlib
import itertools
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
sys.path.append(str(Path(__file__).parents[3] / "operators"))

import bare_adapter
import opdock
import spies
import torch
from opdock.device import _catalog, _dispatch, _operators, kernel_schema
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

INVALID_CALL = "get a call that the CPU refuses"
OTHER_RESULT = "have results with other shapes, dtypes or strides than the CPU's"
NOT_USED = "refuse a valid call or leave it to the host"

KNOWN = {
    INVALID_CALL: {
        # Only the data is wrong: indices, offsets, lengths or a mask.
        *("_embedding_bag", "_embedding_bag_backward", "index", "index_fill", "index_select", "masked_scatter"),
        *("multi_margin_loss", "put", "scatter", "segment_reduce", "take"),
        # The call is valid, but the CPU's kernel lacks broadcasting or strides.
        *("gelu_backward", "max_unpool3d", "nll_loss2d_backward"),
        # The CPU's kernel does not resize `out`, and the adapter's gets it resized.
        *("binary_cross_entropy", "binary_cross_entropy_backward"),
        # Not checked yet. Torch's own callers always get these right.
        *("_fft_c2r", "_scaled_dot_product_flash_attention_for_cpu_backward", "_segment_reduce_backward"),
    },
    OTHER_RESULT: {
        # The statistics of 16-bit data are f32.
        *("_batch_norm_with_update", "_native_batch_norm_legit", "native_layer_norm"),
        # The CPU drops channels-last for a small three-dimensional convolution.
        *("convolution", "convolution_backward"),
        # The results that are kept for the backward pass have other sizes.
        "_embedding_bag",
        # The strides are the meta kernel's.
        *("linalg_eig", "max_unpool2d"),
    },
    NOT_USED: {
        # The meta kernel cannot grow `self`, as the CPU does.
        "addbmm",
        # Torch first makes a strided copy, which needs a kernel for `aten::copy_`.
        *("fractional_max_pool2d_backward", "masked_fill"),
    },
}

SAMPLES_PER_OPERATOR = 12
CALLS_PER_OPERATOR = 3


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class CallCollector(TorchDispatchMode):
    """Keeps a small call of each operator for each combination of its tensors' numbers of dimensions."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(dict)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = tensors_in((args, kwargs))
        dimensions = tuple(it.dim() for it in tensors)
        is_plain = all(it.layout == torch.strided and not it._is_zerotensor() for it in tensors)
        is_useful = tensors and is_plain and tensors[0].numel() and 1 < max(it.numel() for it in tensors) < 5000
        if not is_useful or dimensions in self.calls[operator]:
            return operator(*args, **(kwargs or {}))
        call = tree_map_only(torch.Tensor, lambda it: it.detach().clone(), (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        self.calls[operator][dimensions] = call
        return result


def collect_calls():
    from torch.testing._internal.common_methods_invocations import op_db

    collector = CallCollector()
    for op in op_db:
        dtype = torch.float32 if op.supports_dtype(torch.float32, "cpu") else torch.int64
        if not op.supports_dtype(dtype, "cpu"):
            continue
        samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype.is_floating_point)
        for sample in itertools.islice(samples, SAMPLES_PER_OPERATOR):
            # Not every sample suits the backward pass and the in-place form.
            with contextlib.suppress(Exception), collector:
                outputs = [it for it in tensors_in(op(sample.input, *sample.args, **sample.kwargs)) if it.requires_grad]
                if outputs:
                    torch.autograd.backward(outputs, [torch.ones_like(it) for it in outputs])
                op.inplace_variant(sample.input.detach().clone(), *sample.args, **sample.kwargs)

    def images_first(dimensions):
        return 4 not in dimensions, -sum(dimensions)

    return {
        operator: [calls[key] for key in sorted(calls, key=images_first)[:CALLS_PER_OPERATOR]]
        for operator, calls in collector.calls.items()
        if calls and operator.namespace == "aten" and not operator.is_view
    }


def out_form_calls(operator, calls):
    """The `out=` form of the operator, if an adapter can have a kernel for that, and the same calls of it."""
    if operator._schema.is_mutable:
        return {}
    for name in _operators.other_forms(operator.name()):
        out_form = _operators.find(name)
        outs = [it.name for it in out_form._schema.arguments if it.is_out]
        if outs and len(outs) == len(operator._schema.returns) and not _operators.is_composite(name):
            results = [tensors_in(operator(*args, **kwargs)) for args, kwargs in calls]
            return {
                out_form: [
                    (args, kwargs | dict(zip(outs, tensors, strict=True)))
                    for (args, kwargs), tensors in zip(calls, results, strict=True)
                    if len(tensors) == len(outs)
                ]
            }
    return {}


def channels_last(tensor):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats[tensor.dim()]) if tensor.dim() in formats else tensor


def valid_variants(call):
    yield call
    yield tree_map_only(torch.Tensor, channels_last, call)
    yield tree_map_only(torch.Tensor, lambda it: it.bfloat16() if it.dtype == torch.float32 else it, call)


def altered_tensors(tensor):
    yield torch.stack([tensor, tensor])
    yield tensor.double() if tensor.dtype != torch.double else tensor.float()
    if tensor.dim() and tensor.numel():
        yield tensor[0].clone()
        for dim in {0, tensor.dim() - 1}:
            yield torch.cat([tensor] * 3, dim)


def doubtful_variants(call):
    leaves, structure = tree_flatten(call)
    for index, leaf in enumerate(leaves):
        for altered in altered_tensors(leaf) if isinstance(leaf, torch.Tensor) else ():
            yield tree_unflatten([*leaves[:index], altered, *leaves[index + 1 :]], structure)


def layout_of(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tuple(tensor.shape), tensor.dtype, strides if tensor.numel() else []


def outcome(operator, call, device):
    """The layouts of the results, or the message of the error. None if the call is not implemented."""
    args, kwargs = tree_map_only(torch.Tensor, lambda it: it.to(device, copy=True), call)
    if "device" in kwargs:
        kwargs["device"] = torch.device(device)
    try:
        return [layout_of(it) for it in tensors_in(operator(*args, **kwargs))]
    except NotImplementedError:
        return None
    except Exception as error:
        return str(error).partition("\n")[0]


def outcomes_on_cpu(operator, calls):
    """In child processes, since some invalid calls crash the CPU's kernels. The outcome of such a call is None."""
    outcomes = []
    while len(outcomes) < len(calls):
        read_end, write_end = os.pipe()
        child = os.fork()
        if child == 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            for call in calls[len(outcomes) :]:
                os.write(write_end, pickle.dumps(outcome(operator, call, "cpu")))
            os._exit(0)
        os.close(write_end)
        with os.fdopen(read_end, "rb") as pipe, contextlib.suppress(EOFError):
            while True:
                outcomes.append(pickle.load(pipe))
        os.waitpid(child, 0)
        if len(outcomes) < len(calls):
            outcomes.append(None)
    return outcomes


def outcome_on_device(operator, call):
    """Also gives whether the operator's own kernel was called."""
    spies.received.clear()
    result = outcome(operator, call, "opdock")
    return result, _operators.family(operator.name()) in map(_operators.family, spies.received)


def differences(operator, calls, totals):
    """Yields each kind of difference from the CPU, with an example."""
    valid = [variant for call in calls for variant in valid_variants(call)]
    on_device = [outcome_on_device(operator, call) for call in valid]
    # A composite may fail on what other kernels, which compute nothing, leave in their results.
    is_refused = not _operators.is_composite(operator.name()) and any(isinstance(it, str) for it, _ in on_device)
    if not is_refused and not any(reached_kernel for _, reached_kernel in on_device):
        # No adapter can have a kernel for it.
        return
    totals["operators"] += 1
    variants = valid + [variant for call in calls for variant in doubtful_variants(call)]
    for index, (call, expected) in enumerate(zip(variants, outcomes_on_cpu(operator, variants), strict=True)):
        if expected is None:
            continue
        actual, reached_kernel = outcome_on_device(operator, call)
        totals["calls"] += 1
        if isinstance(expected, str):
            totals["invalid calls"] += 1
            if reached_kernel:
                yield INVALID_CALL, expected
        elif index >= len(valid) or torch.Tag.dynamic_output_shape in operator.tags:
            # The CPU accepts some altered calls by accident, and these kernels make no results of their own.
            continue
        elif not reached_kernel and not isinstance(actual, list):
            yield NOT_USED, actual or "it falls back"
        elif reached_kernel and actual != expected:
            yield OTHER_RESULT, f"{actual}, not {expected}"


def register_adapter_with_every_kernel(folder):
    adapter = bare_adapter.compile_into(folder)
    _catalog.find_devices(adapter)
    schemas = []
    for name in _operators.with_kernel("CPU"):
        if not _operators.is_composite(name):
            with contextlib.suppress(ValueError):
                schemas.append(kernel_schema(name))
    schemas += map(kernel_schema, filter(_operators.is_composite, _dispatch._COMPUTING))
    spies.define(schemas, status=spies.OK)
    opdock.register_device(adapter)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        register_adapter_with_every_kernel(folder)
    calls = collect_calls()
    for operator in list(calls):
        calls |= out_form_calls(operator, calls[operator])

    found, totals = {kind: {} for kind in KNOWN}, collections.Counter()
    with opdock.device.forbid_fallback():
        for operator in calls:
            for kind, example in differences(operator, calls[operator], totals):
                found[kind].setdefault(_operators.family(operator.name()), f"{operator.name()}: {example}")
    print(dict(totals))

    report = []
    for kind, known in KNOWN.items():
        if new := [example for name, example in sorted(found[kind].items()) if name not in known]:
            report += [f"These kernels {kind}:", *new]
        if mended := known - found[kind].keys():
            report.append(f"These are listed in KNOWN, but no longer {kind}: {sorted(mended)}")
    if report:
        raise SystemExit("\n".join(report))


if __name__ == "__main__":
    main()
