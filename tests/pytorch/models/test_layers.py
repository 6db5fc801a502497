"""What the samples of `op_db` leave out: long sequences, bad indices, statistics, and a few rarer calls."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.quick


def assert_as_on_the_cpu(function, device, *tensors):
    """Compares the result, and the gradient of every tensor of floats."""

    def run(device):
        inputs = [it.detach().to(device).requires_grad_(it.is_floating_point()) for it in tensors]
        result = function(*inputs)
        if not result.requires_grad:
            return [result.cpu()]
        seed = torch.linspace(-1, 2, result.numel()).view(result.shape).to(device)
        gradients = torch.autograd.grad(result, [it for it in inputs if it.requires_grad], seed)
        return [it.cpu() for it in (result, *gradients)]

    torch.testing.assert_close(run(device), run("cpu"), rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((5, 4), (7, 4), (5, 7)),
        ((2, 4, 5, 4), (2, 2, 7, 4), (2, 1, 1, 7)),
        ((2, 3, 5, 4), (1, 1, 7, 4), (3, 5, 7)),
        ((2, 1, 2, 5, 4), (3, 2, 7, 4), (2, 1, 1, 5, 7)),
    ],
)
def test_attention_of_any_rank_with_a_learnt_mask(device, query, key, mask):
    def attend(*tensors):
        result = F.scaled_dot_product_attention(*tensors, enable_gqa=len(query) == 4)
        assert result.is_cpu or "Overrideable" in result.grad_fn.name()
        return result

    assert_as_on_the_cpu(attend, device, *map(torch.randn, (query, key, (*key[:-1], 3), mask)))


def test_attention_never_holds_all_the_scores(device):
    length = 4096
    data = torch.randn(1, 1, length, 2, device=device, requires_grad=True)
    torch.opdock.reset_peak_memory_stats()
    before = torch.opdock.memory_allocated()
    F.scaled_dot_product_attention(data, data, data, is_causal=True).sum().backward()
    assert torch.opdock.max_memory_allocated() - before < length * length * data.itemsize / 2


def test_attention_can_be_asked_for_the_plain_formula(device):
    data = torch.randn(1, 2, 3, 4, device=device, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        assert "Overrideable" not in F.scaled_dot_product_attention(data, data, data).grad_fn.name()


def test_the_gradient_of_attention_drops_the_same_weights(device):
    query, key = torch.randn(2, 1, 1, 16, 16, device=device)
    identity = torch.eye(16, device=device)[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(query, key, identity, dropout_p=0.5)
    assert 0.35 < (weights == 0).float().mean() < 0.65
    weights.backward(identity.detach())
    torch.testing.assert_close(identity.grad.cpu(), weights.detach().mT.cpu())
    assert not torch.equal(weights, F.scaled_dot_product_attention(query, key, identity, dropout_p=0.5))


BAD_INDEXING = {
    "index": lambda data, index: data[index],
    "index_put": lambda data, index: data.index_put_((index,), data.new_ones(())),
    "index_add": lambda data, index: data.index_add_(0, index, data.new_ones(2, 3)),
    "gather": lambda data, index: data.gather(1, index[:, None]),
    "scatter": lambda data, index: data.scatter_(1, index[:, None], 1),
    "embedding": lambda data, index: F.embedding(index, data),
    "embedding_bag": lambda data, index: F.embedding_bag(index[None], data),
    "cross_entropy": lambda data, index: F.cross_entropy(data[:2], index),
}


@pytest.mark.parametrize("name", BAD_INDEXING)
@pytest.mark.parametrize("bad", [3, -4, 2**32])
def test_an_index_out_of_range_raises_and_touches_nothing(device, name, bad):
    memory = torch.zeros(11, 3, device=device)
    with pytest.raises(IndexError):
        BAD_INDEXING[name](memory[4:7], torch.tensor([0, bad], device=device))
        torch.opdock.synchronize()
    assert not memory[:4].any() and not memory[7:].any()


def test_repeated_indices_are_applied_in_order(device):
    index, values = torch.randint(5, (300,)), torch.randn(300, 2)
    for accumulate in (False, True):
        expected = torch.zeros(5, 2).index_put_((index,), values, accumulate)
        actual = torch.zeros(5, 2, device=device).index_put_((index,), values.to(device), accumulate)
        assert torch.equal(actual.cpu(), expected)


def test_a_frequent_token_keeps_its_gradient_in_16_bits(device):
    table = torch.zeros(2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    F.embedding(torch.zeros(1024, dtype=torch.int64, device=device), table).sum().backward()
    assert table.grad.flatten().tolist() == [1024, 0]


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_follows_the_weights(device, count, replacement):
    weights, rows = torch.tensor([1.0, 0, 2, 5, 0]), 4000
    choices = weights.to(device).expand(rows, -1).multinomial(count, replacement).cpu()
    counts, expected = choices[:, 0].bincount(minlength=5), rows * weights / weights.sum()
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()
    assert (weights[choices] > 0).all()
    assert count == 1 or (choices[:, 0] == choices[:, 1]).any() == replacement


def test_randperm_is_uniform(device):
    size = 2000
    order = torch.randperm(size, device=device).cpu()
    assert torch.equal(order.sort().values, torch.arange(size))
    assert torch.corrcoef(torch.stack([order, torch.arange(size)]))[0, 1].abs() < 4 / size**0.5
    assert abs((order.diff() > 0).float().mean() - 0.5) < 0.03


def integers(*shape):
    return torch.randint(6, shape)


def weight_norm(direction, gain):
    return torch._weight_norm(direction, gain, 0)


RARER_CALLS = {
    "bincount": (torch.bincount, lambda: [integers(30)]),
    "isin with many candidates": (torch.isin, lambda: [torch.arange(100), torch.randint(100, (50,))]),
    "triu_indices": (lambda it: torch.triu_indices(3, 5, -1, device=it.device), lambda: [integers(1)]),
    "a list as an index": (lambda it: it[[2, -1], :, [0, 1]], lambda: [torch.randn(3, 4, 2)]),
    "a mask of numbers": (lambda it: it.clone().index_put_((it > 0,), torch.tensor(2.0)), lambda: [torch.randn(3, 4)]),
    "fold": (lambda it: F.fold(it, (4, 5), 2, padding=1, stride=2), lambda: [torch.randn(2, 8, 9)]),
    "weight norm": (weight_norm, lambda: [torch.randn(3, 4, 2), torch.randn(3, 1, 1)]),
    "antialiased bicubic": (
        lambda it: F.interpolate(it, (3, 11), mode="bicubic", antialias=True),
        lambda: [torch.randn(1, 2, 10, 7)],
    ),
    "lanczos": (
        lambda it: F.interpolate(it, (3, 11), mode="lanczos", antialias=True),
        lambda: [torch.randn(1, 2, 10, 7)],
    ),
}


@pytest.mark.parametrize("name", RARER_CALLS)
def test_rarer_calls(device, name):
    function, make_tensors = RARER_CALLS[name]
    assert_as_on_the_cpu(function, device, *make_tensors())


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_torchs_transformer_layers(device, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    data, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def run(layer, data, padding, causal):
        attended = layer.self_attn(data, data, data, padding)
        return [it.cpu() for it in (layer(data, causal), layer(data, causal, padding), *attended)]

    with torch.no_grad():
        actual = run(copy.deepcopy(layer).to(device), *(it.to(device) for it in (data, padding, causal)))
        torch.testing.assert_close(actual, run(layer, data, padding, causal))


def test_channels_last_is_kept(device):
    layers = [nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.AvgPool2d(2)]
    data = torch.randn(2, 4, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
    for layer in layers:
        assert layer.to(device)(data).is_contiguous(memory_format=torch.channels_last), layer


@pytest.mark.quick
def test_rotary_embeddings_with_complex_numbers(device):
    def rotate(heads):
        angles = torch.outer(torch.arange(5.0), torch.tensor([1, 0.1, 0.01])).to(heads.device)
        turns = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(heads.unflatten(-1, (3, 2)))
        rotated = torch.view_as_real(pairs * turns + (0.5 - 1j) * pairs.conj() + 2).flatten(-2)
        return rotated, *torch.autograd.grad(rotated.sin().sum(), heads)

    heads = torch.randn(2, 5, 6)
    actual = rotate(heads.to(device).requires_grad_())
    torch.testing.assert_close([it.cpu() for it in actual], list(rotate(heads.requires_grad_())))


def test_an_assertion_keeps_its_message(device):
    torch._assert_async(torch.ones((), device=device), "holds")
    with pytest.raises(RuntimeError, match="does not hold"):
        torch._assert_async(torch.zeros((), device=device), "does not hold")
