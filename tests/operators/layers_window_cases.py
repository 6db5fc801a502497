"""Convolutions and pools against PyTorch in f64."""

import math

import pytest
import torch
import torch.nn.functional as F
from layers_support import ADAPTIVE, CEIL, COUNT_PADDING, Case, cases, gradients, on


def check_convolution(case, input_shape, weight_shape, groups=1, padding_after=None, **lists):
    spatial = len(input_shape) - 2
    lists = {"stride": [1] * spatial, "padding": [0] * spatial, "dilation": [1] * spatial} | lists
    x, weight, bias = case.values(*input_shape), case.values(*weight_shape), case.maybe(case.values(weight_shape[0]))
    sides = [
        side for pair in zip(lists["padding"], padding_after or lists["padding"], strict=True) for side in pair[::-1]
    ]
    convolve = getattr(F, f"conv{spatial}d")
    y = convolve(F.pad(x, sides[::-1]), weight, bias, lists["stride"], 0, lists["dilation"], groups)
    dy = case.values(*y.shape)
    dx, dw = gradients(y, dy, x, weight)
    shared = dict(lists, groups=groups, padding_after=padding_after)
    case.check("convolution", {"output": y}, input=x, weight=weight, bias=bias, **shared)
    case.check("convolution_backward_input", {"grad_input": dx}, grad_output=dy, weight=weight, **shared)
    case.check("convolution_backward_weight", {"grad_weight": dw}, grad_output=dy, input=x, **shared)


def random_convolution(case):
    """The taps, the lists, and the groups, channels and outputs."""
    spatial = case.random.choice([1, 2, 2, 3])
    most = 2 if spatial == 3 else 4
    ranges = {"stride": (1, 3), "padding": (0, most - 1), "dilation": (1, case.random.choice([1, most]))}
    lists = {name: case.integers(spatial, *limits) for name, limits in ranges.items()}
    return (
        case.integers(spatial, 1, most),
        lists,
        [case.random.choice(it) for it in ([1, 1, 2, 3], [1, 3, 4], [1, 3, 5])],
    )


def test_convolutions(device):
    for case in cases(device, 40):
        taps, lists, (groups, channels, outputs) = random_convolution(case)
        after = None if case.random.random() < 0.7 else case.integers(len(taps), -1, 2)
        room = zip(taps, lists["dilation"], lists["padding"], after or lists["padding"], strict=True)
        sizes = [max(2, (k - 1) * d + 1 - p - q) + case.random.randrange(9 // len(taps)) for k, d, p, q in room]
        shapes = [case.random.randint(1, 3), groups * channels, *sizes], [groups * outputs, channels, *taps]
        check_convolution(case, *shapes, groups, after, **lists)


def test_transposed_convolutions(device):
    for case in cases(device, 16):
        taps, lists, (groups, channels, outputs) = random_convolution(case)
        stride, padding, dilation = lists.values()
        extra = [case.random.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        x = case.values(2, groups * channels, *(2 * side + case.random.randint(1, 2) for side in padding))
        weight, bias = case.values(groups * channels, outputs, *taps), case.maybe(case.values(groups * outputs))
        y = torch.convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)
        dy = case.values(*y.shape)
        dx, dw = gradients(y, dy, x, weight)
        shared = dict(
            lists, groups=groups, padding_after=[side - more for side, more in zip(padding, extra, strict=True)]
        )
        case.check("convolution_backward_input", {"grad_input": y}, grad_output=x, weight=weight, bias=bias, **shared)
        case.check("convolution", {"output": dx}, input=dy, weight=weight, **shared)
        case.check("convolution_backward_weight", {"grad_weight": dw}, grad_output=x, input=dy, **shared)


@on("host")
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_shapes_of_real_networks(device, layout):
    case = Case(device, layout=layout)
    check_convolution(case, [2, 3, 32, 32], [4, 3, 7, 7], stride=[2, 2], padding=[3, 3])
    check_convolution(case, [2, 4, 14, 18], [4, 4, 3, 3], padding=[1, 1])
    check_convolution(case, [3, 16, 3, 3], [8, 16, 3, 3], padding=[1, 1])
    check_convolution(case, [2, 4, 2, 1], [8, 4, 3, 3], padding=[1, 1])
    check_convolution(case, [2, 4, 24, 24], [5, 4, 1, 1])
    check_convolution(case, [2, 4, 6, 6], [5, 4, 1, 1], stride=[2, 2])
    check_convolution(case, [2, 3, 9, 8], [4, 3, 4, 4], stride=[4, 4])
    check_convolution(case, [2, 6, 8, 8], [6, 1, 3, 3], groups=6, padding=[1, 1])
    check_convolution(case, [1, 3, 5, 5], [4, 3, 3, 3], padding=[40, 4], dilation=[40, 4])


def test_empty_convolutions(device):
    case, lists = Case(device), {"stride": [1], "padding": [1], "dilation": [1], "groups": 1}
    for batch, channels, outputs, size in [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)]:
        x, weight, bias = case.values(batch, channels, size), case.values(outputs, channels, 2), case.values(outputs)
        y = bias[:, None].expand(batch, outputs, size + 1)
        case.check("convolution", {"output": y}, input=x, weight=weight, bias=bias, **lists)
        case.check("convolution_backward_input", {"grad_input": 0 * x}, grad_output=y, weight=weight, **lists)
        case.check("convolution_backward_weight", {"grad_weight": 0 * weight}, grad_output=y, input=x, **lists)


def random_pool(case, most_dilation=1):
    """The input, and the lists."""
    spatial = case.random.choice([1, 2, 2, 3])
    window = case.integers(spatial, 1, 3 if spatial == 3 else 5)
    stride = window if case.random.random() < 0.3 else case.integers(spatial, 1, 4)
    padding = [case.random.choice([0, case.random.randint(0, taps // 2)]) for taps in window]
    dilation = case.integers(spatial, 1, case.random.choice([1, most_dilation]))
    sizes = [
        (taps - 1) * gap + case.random.randint(1, 12 // spatial) for taps, gap in zip(window, dilation, strict=True)
    ]
    lists = {"window": window, "stride": stride, "padding": padding, "dilation": dilation}
    return case.values(*case.integers(2, 1, 3), *sizes), lists


def with_ties_and_specials(case, x):
    x = x.detach().round()
    for special in [-math.inf, math.nan, math.inf]:
        x[torch.rand(x.shape) < case.random.choice([0, 0, 0.2, 0.9 if special < 0 else 0])] = special
    return x.requires_grad_()


def check_max_pool(case, x, y, positions, **shared):
    dy = case.values(*y.shape)
    case.check("max_pool", {"output": y, "positions": case.maybe(positions)}, input=x, **shared)
    case.check(
        "max_pool_backward", {"grad_input": gradients(y, dy, x)[0]}, grad_output=dy, positions=positions, **shared
    )


def check_average_pool(case, x, y, **shared):
    dy = case.values(*y.shape)
    case.check("average_pool", {"output": y}, input=x, **shared)
    case.check("average_pool_backward", {"grad_input": gradients(y, dy, x)[0]}, grad_output=dy, **shared)


def test_max_pools(device):
    for case in cases(device, 40):
        x, lists = random_pool(case, most_dilation=3)
        x, ceil = with_ties_and_specials(case, x), case.random.random() < 0.5
        y, positions = getattr(F, f"max_pool{x.dim() - 2}d")(x, *lists.values(), ceil, True)
        check_max_pool(case, x, y, positions, flags=CEIL * ceil, **lists)


def test_average_pools(device):
    for case in cases(device, 40):
        x, lists = random_pool(case)
        del lists["dilation"]
        ceil, counts_padding = (case.random.random() < 0.5 for _ in range(2))
        divisor = [case.random.choice([-2, 5])] if x.dim() > 3 and case.random.random() < 0.2 else []
        y = getattr(F, f"avg_pool{x.dim() - 2}d")(x, *lists.values(), ceil, counts_padding, *divisor)
        flags = CEIL * ceil | COUNT_PADDING * counts_padding
        check_average_pool(case, x, y, flags=flags, divisor=sum(divisor), **lists)


def test_adaptive_pools(device):
    for case in cases(device, 24):
        spatial = case.random.randint(1, 3)
        x = case.values(*case.integers(2, 1, 3), *case.integers(spatial, 1, 18 // spatial))
        sizes = case.integers(spatial, 1, case.random.choice([1, 3, 6]))
        check_average_pool(case, x, getattr(F, f"adaptive_avg_pool{spatial}d")(x, sizes), flags=ADAPTIVE)
        x = with_ties_and_specials(case, x)
        check_max_pool(case, x, *getattr(F, f"adaptive_max_pool{spatial}d")(x, sizes, True), flags=ADAPTIVE)


def test_a_window_of_nothing_but_padding_has_no_position(device):
    case, lists = Case(device), {"window": [2], "stride": [1], "padding": [1], "dilation": [3]}
    x, nowhere = case.values(1, 2, 2), torch.full((1, 2, 1), -1)
    case.check("max_pool", {"output": nowhere.double() * math.inf, "positions": nowhere}, input=x, **lists)
    case.check("max_pool_backward", {"grad_input": 0 * x}, grad_output=case.values(1, 2, 1), positions=nowhere, **lists)


def test_empty_pools(device):
    case = Case(device)
    for x, y in [(case.values(0, 2, 4), case.values(0, 2, 2)), (case.values(1, 2, 4), case.values(1, 2, 0))]:
        case.check("max_pool", {"output": y, "positions": y.long()}, input=x, flags=ADAPTIVE)
        case.check("average_pool", {"output": y}, input=x, flags=ADAPTIVE)
        case.check("max_pool_backward", {"grad_input": 0 * x}, grad_output=y, positions=y.long(), flags=ADAPTIVE)
        case.check("average_pool_backward", {"grad_input": 0 * x}, grad_output=y, flags=ADAPTIVE)
