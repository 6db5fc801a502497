"""Softmax, the norms and attention against PyTorch in f64."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from layers_support import CAUSAL, CAUSAL_FROM_END, Case, cases, gradients, on, widened


def test_softmax(device):
    for case in cases(device, 24):
        shape = case.integers(case.random.randint(1, 4), 1, 7)
        dimension, is_log = case.random.randrange(len(shape)), case.random.random() < 0.5
        # exp overflows on these without the shift.
        x = (case.values(*shape) + case.random.choice([0, 0, 800, -800])).to(case.dtype).double().detach()
        x[torch.rand(shape) < case.random.choice([0, 0.4])] = case.random.choice([-math.inf] * 3 + [math.inf, math.nan])
        dtype = case.random.choice([case.dtype, widened(case.dtype)])
        shared = {"dimension": dimension, "flags": is_log, "dtypes": {"output": dtype, "grad_output": dtype}}
        y = (torch.log_softmax if is_log else torch.softmax)(x, dimension)
        case.check("softmax", {"output": y}, input=x, **shared)
        y, dy = y.to(dtype).double(), case.values(*shape)
        backward = torch._log_softmax_backward_data if is_log else torch._softmax_backward_data
        dx = backward(dy, y, dimension, torch.float64)
        case.check("softmax_backward", {"grad_input": dx}, grad_output=dy, output=y, **shared)


def check_norm(case, operator, x, y, statistics, eps, **parameters):
    dy = case.values(*y.shape)
    names = ["grad_input", *(f"grad_{name}" for name in parameters)]
    expected = dict(zip(names, map(case.maybe, gradients(y, dy, x, *parameters.values())), strict=True))
    dtypes = dict.fromkeys(statistics, widened(case.dtype))
    dtypes |= {name: case.random.choice([case.dtype, widened(case.dtype)]) for name in [*parameters, *names[1:]]}
    case.check(operator, {"output": y, **statistics}, dtypes, 4, input=x, eps=eps, **parameters)
    saved = {"weight": parameters["weight"], **statistics}
    case.check(f"{operator}_backward", expected, dtypes, 4, grad_output=dy, input=x, **saved)


def random_rows(case):
    x = case.values(*case.integers(case.random.randint(0, 3), 1, 6), case.random.choice([1, 5, 16, 67]))
    return x, [x.shape[-1]], case.random.choice([1e-2, 0.5])


def test_layer_norm(device):
    for case in cases(device, 16):
        x, width, eps = random_rows(case)
        weight, bias = case.maybe(case.values(*width)), case.maybe(case.values(*width))
        y, mean, invstd = torch.native_layer_norm(x, width, weight, bias, eps)
        statistics = {"mean": mean[..., 0], "invstd": invstd[..., 0]}
        check_norm(case, "layer_norm", x, y, statistics, eps, weight=weight, bias=bias)


def test_rms_norm(device):
    for case in cases(device, 12):
        x, width, eps = random_rows(case)
        weight, invrms = case.maybe(case.values(*width)), (x.square().mean(-1) + eps).rsqrt()
        check_norm(case, "rms_norm", x, F.rms_norm(x, width, weight, eps), {"invrms": invrms}, eps, weight=weight)


def test_group_norm(device):
    for case in cases(device, 12):
        batch, groups, each = case.integers(3, 1, 4)
        x, channels = case.values(batch, groups * each, *case.integers(case.random.randint(0, 3), 1, 4)), groups * each
        weight = case.maybe(case.values(channels))
        bias = None if weight is None else case.maybe(case.values(channels))
        y, mean, invstd = torch.native_group_norm(x, weight, bias, batch, channels, x[0, 0].numel(), groups, 0.01)
        check_norm(case, "group_norm", x, y, {"mean": mean, "invstd": invstd}, 0.01, weight=weight, bias=bias)


def test_a_large_mean_costs_the_variance_nothing(device):
    x = torch.stack([1e6 + torch.randn(777), torch.full((777,), 1e4 * math.pi)])
    y, mean, invstd = torch.empty_like(x), torch.empty(2), torch.empty(2)
    device.call("layer_norm", input=x, eps=1e-5, output=y, mean=mean, invstd=invstd)
    torch.testing.assert_close(invstd.double(), (x.double().var(1, correction=0) + 1e-5).rsqrt(), rtol=1e-5, atol=0)
    assert mean.equal(x.double().mean(1).float()) and not y[1].any()


def test_in_place(device):
    x, dy, statistics = torch.randn(3, 5), torch.randn(3, 5), {"mean": torch.empty(3), "invstd": torch.empty(3)}
    expected = F.layer_norm(x, [5]).softmax(1)
    expected_gradient = torch._softmax_backward_data(dy, expected, 1, torch.float32)
    device.call("layer_norm", input=x, eps=1e-5, output=x, **statistics)
    device.call("softmax", input=x, dimension=1, output=x)
    device.call("softmax_backward", grad_output=dy, output=x, dimension=1, grad_input=dy)
    torch.testing.assert_close([x, dy], [expected, expected_gradient])


def test_empty_rows(device):
    case = Case(device)
    for rows, width in [(0, 3), (3, 0)]:
        x, zeros = case.values(rows, width), torch.zeros(width, dtype=torch.float64)
        statistics = dict.fromkeys(["mean", "invstd"], torch.zeros(rows, dtype=torch.float64))
        case.check("softmax", {"output": x}, input=x, dimension=1)
        case.check("softmax_backward", {"grad_input": x}, grad_output=x, output=x, dimension=1)
        case.check("layer_norm", {"output": x, **statistics}, input=x)
        expected = {"grad_input": x, "grad_weight": zeros, "grad_bias": zeros}
        case.check("layer_norm_backward", expected, grad_output=x, input=x, **statistics)


def philox_word(seed, offset, count):
    """Word 0 of Philox4x32-10 for the first `count` positions."""
    low, shift = np.uint64(2**32 - 1), np.uint64(32)
    key = [seed % 2**32, seed // 2**32 % 2**32]
    words = [np.full(count, word, np.uint64) for word in (offset % 2**32, offset // 2**32, 0, 0)]
    words[2] = np.arange(count, dtype=np.uint64)
    for _ in range(10):
        first, second = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        mixed = second >> shift ^ words[1] ^ np.uint64(key[0]), first >> shift ^ words[3] ^ np.uint64(key[1])
        words = [mixed[0], second & low, mixed[1], first & low]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return torch.from_numpy(words[0].astype(np.int64))


def check_attention(case, shape, groups, depth, width, mask=None, flags=0, dropout=0.0):
    """`shape` is that of the scores."""
    batch, heads, queries, keys = shape
    q, k = case.values(batch, heads, queries, depth), case.values(batch, groups, keys, depth)
    v, scale, seed, offset = case.values(batch, groups, keys, width), 0.4, -(2**40) - 3, 2**33 + 8
    is_additive = mask is not None and mask.is_floating_point()
    bias = torch.zeros(shape, dtype=torch.float64)
    if mask is not None:
        bias = bias + mask if is_additive else bias.masked_fill(~mask, -math.inf)
    if flags:
        diagonal = keys - queries if flags == CAUSAL_FROM_END else 0
        bias = bias.masked_fill(~torch.ones(queries, keys, dtype=torch.bool).tril(diagonal), -math.inf)
    keep = philox_word(seed, offset, bias.numel()).view(shape) % 2**24 >= int(dropout * 2**24)
    attend = torch.ops.aten._scaled_dot_product_attention_math
    y = attend(q, k, v, bias, dropout, False, keep if dropout else None, scale=scale, enable_gqa=True)[0]
    log_sum_exp = (scale * q @ k.repeat_interleave(heads // groups, 1).mT + bias).logsumexp(-1)

    dtypes = {"log_sum_exp": widened(case.dtype)}
    dtypes |= dict.fromkeys(["mask", "grad_mask"], case.random.choice([case.dtype, widened(case.dtype)]))
    shared = dict(query=q, key=k, value=v, mask=mask, scale=scale, flags=flags)
    shared |= dict(dropout=dropout, dropout_seed=seed, dropout_offset=offset)
    case.check("attention", {"output": y, "log_sum_exp": case.maybe(log_sum_exp)}, dtypes, 2, **shared)
    dy = case.values(*y.shape)
    found = gradients(y, dy, q, k, v, mask if is_additive else None)
    expected = dict(zip(["grad_query", "grad_key", "grad_value", "grad_mask"], map(case.maybe, found), strict=True))
    # The saved output is rounded to the dtype, and all but the value's gradient depend on it.
    slack = 4 + torch.finfo(case.dtype).eps / torch.finfo(widened(case.dtype)).eps / 4
    case.check(
        "attention_backward", expected, dtypes, slack, grad_output=dy, output=y, log_sum_exp=log_sum_exp, **shared
    )


def random_mask(case, shape):
    shape = [case.random.choice([1, size, size]) for size in shape][case.random.choice([0, 0, 1, 2]) :]
    seen = torch.rand(shape) < case.random.choice([0.3, 0.9])
    return case.random.choice([None, seen, case.values(*shape).detach().masked_fill(~seen, -math.inf).requires_grad_()])


def test_attention(device):
    for case in cases(device, 36):
        batch, groups, shared = case.integers(3, 1, 2)
        shape = [batch, groups * shared, *case.integers(2, 1, 11)]
        flags, dropout = case.random.choice([0, CAUSAL, CAUSAL_FROM_END]), case.random.choice([0.0, 0.0, 0.3])
        check_attention(case, shape, groups, *case.integers(2, 1, 5), random_mask(case, shape), flags, dropout)


@on("host")
def test_attention_in_several_causal_blocks(device):
    check_attention(Case(device), [1, 2, 70, 66], 1, 2, 2, flags=CAUSAL)
    check_attention(Case(device), [1, 1, 70, 9], 1, 2, 2, flags=CAUSAL_FROM_END, dropout=0.5)


def test_attention_of_nothing(device):
    for shape, depth, width in [([0, 2, 3, 4], 2, 2), ([1, 2, 0, 4], 2, 2), ([1, 2, 3, 0], 2, 2), ([1, 2, 3, 4], 0, 2)]:
        case = Case(device)
        batch, heads, queries, keys = shape
        q, k, v = (case.values(batch, heads, *it) for it in [(queries, depth), (keys, depth), (keys, width)])
        scores = q @ k.mT
        y, log_sum_exp = scores.softmax(-1) @ v, scores.logsumexp(-1)
        shared = {"query": q, "key": k, "value": v, "scale": 1.0}
        case.check("attention", {"output": y, "log_sum_exp": log_sum_exp}, **shared)
        expected = dict(zip(["grad_query", "grad_key", "grad_value"], gradients(y, y, q, k, v), strict=True))
        case.check("attention_backward", expected, grad_output=y, output=y, log_sum_exp=log_sum_exp, **shared)


def test_dropout_of_everything_gives_zeros(device):
    case = Case(device)
    x = case.values(1, 1, 3, 2)
    case.check("attention", {"output": 0 * x}, query=x, key=x, value=x, scale=1.0, dropout=1.0)
