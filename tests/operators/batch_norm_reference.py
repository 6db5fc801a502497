"""Inputs for the batch-norm tests, what PyTorch makes of them in f64, and the operators as functions of a device."""

import math
import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
EPS, MOMENTUM = 1e-5, 0.1
# Fills outputs and the gaps in views, so that an element left unwritten or written by mistake shows.
FILLER = 777.0


def statistics_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def arrange(values, order, steps=None, margins=None):
    """`values` in new memory: dimensions in `order`, outermost first, with a step in each and a margin around it."""
    steps, margins = steps or [1] * values.dim(), margins or [0] * values.dim()
    padded = [size * step + 2 * margin for size, step, margin in zip(values.shape, steps, margins, strict=True)]
    memory = torch.empty_permuted(padded, list(order), dtype=values.dtype).fill_(FILLER)
    cuts = zip(padded, steps, margins, strict=True)
    return memory[tuple(slice(margin, size - margin, step) for size, step, margin in cuts)].copy_(values)


def contiguous(values):
    return arrange(values, range(values.dim()))


def channels_last(values):
    return arrange(values, [0, *range(2, values.dim()), 1])


def sliced(values):
    return arrange(values, range(values.dim()), [1] * (values.dim() - 1) + [2], [1] * values.dim())


def transposed(values):
    return arrange(values, range(values.dim())[::-1])


def any_layout(rng: random.Random):
    """A function that arranges tensors in ways that `rng` chooses."""

    def layout(values):
        dims = values.dim()
        order = rng.choice([range(dims), [0, *range(2, dims), 1][:dims], rng.sample(range(dims), dims)])
        steps = [rng.choice([1] * 7 + [2]) for _ in range(dims)]
        return arrange(values, order, steps, [rng.choice([0] * 5 + [1]) for _ in range(dims)])

    return layout


def assert_gaps_untouched(view):
    memory = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage().clone())
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(FILLER)
    assert torch.equal(memory, torch.full_like(memory, FILLER)), "something was written outside the view"


def problem(shape, dtype, seed=0, parameter_dtype=None):
    """A batch whose channels differ in mean and spread, with its output gradient and a layer's state."""
    generator = torch.Generator().manual_seed(seed)
    channels, parameter_dtype = shape[1], parameter_dtype or statistics_dtype(dtype)

    def normal(*size):
        return torch.randn(size, generator=generator, dtype=statistics_dtype(dtype))

    per_channel = (channels, *[1] * (len(shape) - 2))
    return SimpleNamespace(
        x=(normal(*shape) * (0.5 + normal(*per_channel).abs()) + 2 * normal(*per_channel)).to(dtype),
        dy=(normal(*shape) + 0.25).to(dtype),
        weight=normal(channels).to(parameter_dtype),
        bias=normal(channels).to(parameter_dtype),
        running_mean=normal(channels).to(parameter_dtype),
        running_var=(0.5 + normal(channels).abs()).to(parameter_dtype),
    )


def rows_of(batch, start, stop):
    return SimpleNamespace(**vars(batch) | {"x": batch.x[start:stop], "dy": batch.dy[start:stop]})


def elements_per_channel(x):
    return x.shape[0] * math.prod(x.shape[2:])


def reference(batch):
    """PyTorch's batch norm and its gradients, in f64."""
    x = batch.x.double().contiguous().clone().requires_grad_()
    weight = (torch.ones(x.shape[1]) if batch.weight is None else batch.weight).double().clone().requires_grad_()
    bias = (torch.zeros(x.shape[1]) if batch.bias is None else batch.bias).double().clone().requires_grad_()
    running_mean, running_var = batch.running_mean.double().clone(), batch.running_var.double().clone()
    y = F.batch_norm(x, running_mean, running_var, weight, bias, True, MOMENTUM, EPS)
    (y * batch.dy.double()).sum().backward()
    variance, mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
    return {
        "output": y.detach(),
        "mean": mean,
        "invstd": (variance + EPS).rsqrt(),
        "running_mean": running_mean,
        "running_var": running_var,
        "grad_input": x.grad,
        "grad_weight": weight.grad,
        "grad_bias": bias.grad,
    }


def assert_matches(actual, expected, batch, names=None):
    """Each result is off by at most its own rounding, plus a few of the statistics' on the terms that make it up."""
    precision = 16 * torch.finfo(statistics_dtype(batch.x.dtype)).eps * (8 if batch.x.dtype == torch.float64 else 1)
    # The mean is stored rounded, which counts for more the further it is from 0 in units of the spread.
    conditioning = 4 + expected["mean"].abs() * expected["invstd"]
    weight = 1 if batch.weight is None else batch.weight.double().abs()
    count, per_channel = elements_per_channel(batch.x), (-1, *[1] * (batch.x.dim() - 2))
    scales = {
        "output": (1 + weight * conditioning).view(per_channel),
        "mean": conditioning / expected["invstd"],
        "invstd": 4 * expected["invstd"],
        "running_mean": conditioning / expected["invstd"],
        "running_var": 4 * expected["running_var"],
        "grad_input": (2 * weight * expected["invstd"] * conditioning).view(per_channel),
        "grad_weight": count * conditioning / 4,
        "grad_bias": count,
    }
    for name in names or expected:
        limits = torch.finfo(actual[name].dtype)
        allowed = (expected[name].abs() + limits.tiny) * limits.eps * 0.51 + precision * scales[name]
        error = (actual[name].double() - expected[name]).abs()
        assert (error <= allowed).all(), f"{name} is off by {(error / allowed).max():.3g} times what is allowed"


def blank(shape, dtype):
    return torch.full(shape, FILLER, dtype=dtype)


def prepare(batch, layouts, small_layout, in_place):
    """Every tensor of a step, by its name in the operators' schemas."""
    x, dy, channels = layouts[0](batch.x), layouts[1](batch.dy), batch.x.shape[1:2]
    small = {name: getattr(batch, name) for name in ("weight", "bias", "running_mean", "running_var")}
    small |= {name: blank(channels, statistics_dtype(x.dtype)) for name in ("mean", "invstd", "sum_dy", "sum_dy_xmu")}
    small |= {name: blank(channels, batch.running_mean.dtype) for name in ("grad_weight", "grad_bias")}
    tensors = {name: None if tensor is None else small_layout(tensor) for name, tensor in small.items()}
    tensors |= {"input": x, "grad_output": dy, "count": torch.tensor([-1])}
    tensors["output"] = layouts[2](batch.x if in_place else blank(x.shape, x.dtype))
    tensors["grad_input"] = dy if in_place else layouts[2](blank(x.shape, x.dtype))
    return tensors


def caller(device, tensors):
    def call(operator, names, **others):
        device.call(operator, **{name: tensors[name] for name in names.split()} | others)

    return call


def check_memory(tensors, batch, in_place):
    for name, tensor in tensors.items():
        if tensor is not None and name != "count":
            assert_gaps_untouched(tensor)
    for name, original in [("input", batch.x)] + ([] if in_place else [("grad_output", batch.dy)]):
        torch.testing.assert_close(tensors[name], original, rtol=0, atol=0, equal_nan=True)
    return tensors


def whole_layer(device, batch, layouts=(contiguous,) * 3, small_layout=contiguous, in_place=False, group=None):
    """One step with `sync_batch_norm_forward` and `_backward`. `layouts` arrange x, dy and the results."""
    tensors = prepare(batch, layouts, small_layout, in_place)
    call, x = caller(device, tensors), tensors["output" if in_place else "input"]
    names = "weight bias running_mean running_var output mean invstd count"
    call("sync_batch_norm_forward", names, input=x, group=group, momentum=MOMENTUM, eps=EPS)
    names = "grad_output input weight mean invstd count grad_input grad_weight grad_bias"
    call("sync_batch_norm_backward", names, group=group)
    return check_memory(tensors, batch, in_place)


def one_by_one(device, batch, layouts=(contiguous,) * 3, small_layout=contiguous, in_place=False):
    """The same step with PyTorch's five operators."""
    tensors = prepare(batch, layouts, small_layout, in_place)
    call, x = caller(device, tensors), tensors["output" if in_place else "input"]
    means, invstds = (blank((1, x.shape[1]), tensors["mean"].dtype) for _ in range(2))
    counts = tensors["count"] = torch.tensor([elements_per_channel(x)])
    call("batch_norm_stats", "input", eps=EPS, mean=means[0], invstd=invstds[0])
    gathered = {"means": means, "invstds": invstds, "counts": counts, "momentum": MOMENTUM, "eps": EPS}
    call("batch_norm_gather_stats_with_counts", "running_mean running_var mean invstd", **gathered)
    call("batch_norm_elemt", "weight bias mean invstd output", input=x)
    call("batch_norm_backward_reduce", "grad_output input mean invstd sum_dy sum_dy_xmu grad_weight grad_bias")
    names = "grad_output input mean invstd weight sum_dy sum_dy_xmu grad_input"
    call("batch_norm_backward_elemt", names, counts=counts)
    return check_memory(tensors, batch, in_place)
