"""TableBatchedEmbeddingBags, against torch's embedding_bag in f64."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from huge_pages import assert_asks_for_huge_pages
from opdock.nn import TableBatchedEmbeddingBags
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

TABLES, FEATURES = [(11, 3), (7, 8)], [0, 1, 0]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_bags(counts):
    """Indices and offsets, with that many bags for each feature."""
    bags = [
        [torch.randint(TABLES[table][0], (int(length),)) for length in torch.randint(4, (count,))]
        for table, count in zip(FEATURES, counts, strict=True)
    ]
    flat = [bag for feature in bags for bag in feature]
    return torch.cat(flat), torch.tensor([0, *itertools.accumulate(map(len, flat))])


def pooled_features(weights, indices, offsets, counts, mode="sum", factors=None):
    results = []
    for table, end, count in zip(FEATURES, itertools.accumulate(counts), counts, strict=True):
        bounds = offsets[end - count : end + 1]
        used = slice(bounds[0], bounds[-1])
        options = {"mode": mode, "per_sample_weights": None if factors is None else factors[used]}
        results.append(F.embedding_bag(indices[used], weights[table], bounds[:-1] - bounds[0], **options))
    return results


def exact_weights(module):
    return [weight.double().requires_grad_() for weight in module.split_embedding_weights()]


def close(actual, expected):
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


def train(module, steps=1):
    for _ in range(steps):
        module(*random_bags([4] * 3)).square().sum().backward()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_training(pooling, weighted, optimizer, fused):
    module = TableBatchedEmbeddingBags(TABLES, FEATURES, pooling, optimizer, lr=0.1, eps=1e-3, fused=fused)
    weights, sums = exact_weights(module), [torch.zeros(rows, 1, dtype=torch.float64) for rows, _ in TABLES]
    for module.lr in (0.1, 0.3):
        indices, offsets = random_bags([4] * 3)
        factors = torch.randn(len(indices), requires_grad=True) if weighted else None
        exact_factors = factors.detach().double().requires_grad_() if weighted else None
        output = module(indices, offsets, factors)
        expected = torch.cat(pooled_features(weights, indices, offsets, [4] * 3, pooling, exact_factors), dim=1)
        close(output, expected)
        gradient = torch.randn_like(output)
        output.backward(gradient)
        expected.backward(gradient.double())
        if not fused:
            module.step()
        for weight, state in zip(weights, sums, strict=True):
            state += weight.grad.square().mean(1, keepdim=True)
            weight.data -= module.lr * weight.grad / (1 if optimizer == "sgd" else state.sqrt() + 1e-3)
            weight.grad = None
        close(module.split_embedding_weights(), weights)
        if weighted:
            close(factors.grad, exact_factors.grad)
    close(module.split_optimizer_states(), [] if optimizer == "sgd" else [[state[:, 0]] for state in sums])


def test_variable_batch_runs_rank_feature_sample():
    sizes = [[2, 1], [0, 3], [1, 0]]
    module, counts = TableBatchedEmbeddingBags(TABLES, FEATURES, lr=1), [sum(feature) for feature in sizes]
    weights, (indices, offsets) = exact_weights(module), random_bags(counts)
    features = list(zip(pooled_features(weights, indices, offsets, counts), sizes, strict=True))
    expected = torch.cat([pooled.split(own)[rank].flatten() for rank in range(2) for pooled, own in features])
    output = module(indices.int(), offsets.int(), batch_size_per_feature_per_rank=sizes)
    close(output, expected)
    output.sum().backward()
    expected.sum().backward()
    close(module.split_embedding_weights(), [weight - weight.grad for weight in weights])


def test_no_pooling():
    module, indices = TableBatchedEmbeddingBags([(5, 2), (6, 2)], pooling="none"), torch.tensor([4, 0, 5])
    first, second = module.split_embedding_weights()
    close(module(indices, torch.tensor([0, 2, 3])), torch.cat([first[[4, 0]], second[[5]]]))


def test_unfused_gradients_accumulate_and_suit_torchs_optimizers():
    module = TableBatchedEmbeddingBags(TABLES, FEATURES, lr=0.5, fused=False)
    twin, weights = copy.deepcopy(module), exact_weights(module)
    for _ in range(2):
        batch = random_bags([4] * 3)
        for output in (module(*batch), twin(*batch), torch.cat(pooled_features(weights, *batch, [4] * 3), dim=1)):
            output.square().sum().backward()
    module.step()
    torch.optim.SGD(twin.parameters(), lr=0.5).step()
    for trained in (module, twin):
        close(trained.split_embedding_weights(), [weight - 0.5 * weight.grad for weight in weights])
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_step_takes_a_dense_gradient_too():
    module = TableBatchedEmbeddingBags([(3, 2)], lr=0.5, fused=False)
    (weight,) = module.parameters()
    expected = weight.detach() - 0.5 * torch.tensor([[1.0], [2], [1]])
    (module(torch.tensor([1]), torch.tensor([0, 1])).sum() + weight.sum()).backward()
    module.step()
    close(weight.detach(), expected)


def test_replicas_round_alike_whatever_their_generators():
    options = {"fused": False, "stochastic_rounding": True, "dtype": torch.bfloat16}
    first, second = (TableBatchedEmbeddingBags(TABLES, FEATURES, **options) for _ in range(2))
    for source, target in zip(first.parameters(), second.parameters(), strict=True):
        target.detach().copy_(source)
    for replica in (first, second):
        torch.manual_seed(1)
        train(replica)
        replica.step()
    assert_close(first.split_embedding_weights(), second.split_embedding_weights(), rtol=0, atol=0)


def test_a_checkpoint_resumes_bit_for_bit():
    def make():
        options = {"optimizer": "rowwise_adagrad", "stochastic_rounding": True, "dtype": torch.bfloat16}
        return TableBatchedEmbeddingBags(TABLES, FEATURES, **options)

    module, resumed, file = make(), make(), io.BytesIO()
    train(module, 2)
    torch.save(module.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (module, resumed):
        torch.manual_seed(1)
        train(each, 2)
    assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"Missing.*tables\.0\.optimizer_state"):
        resumed.load_state_dict(TableBatchedEmbeddingBags(TABLES, FEATURES).state_dict())


def test_fused_tables_follow_the_module_but_are_hidden_from_ddp():
    module = TableBatchedEmbeddingBags(TABLES, FEATURES, optimizer="rowwise_adagrad", output_dtype=torch.bfloat16)
    train(module)
    states = copy.deepcopy(module.split_optimizer_states())
    assert not [*module.parameters(), *module.buffers()]
    assert module.half().split_embedding_weights()[1].dtype == torch.float16
    assert_close(module.split_optimizer_states(), states, rtol=0, atol=0)
    assert module(*random_bags([1] * 3)).dtype == torch.bfloat16


def test_max_gradient():
    module = TableBatchedEmbeddingBags([(2, 2)], lr=1, max_gradient=0.5)
    before = module.split_embedding_weights()[0][1].clone()
    module(torch.tensor([1]), torch.tensor([0, 1])).backward(torch.tensor([[3.0, -0.25]]))
    close(before - module.split_embedding_weights()[0][1], torch.tensor([0.5, -0.25]))


def test_a_bad_index_raises_or_is_skipped():
    indices, offsets = torch.tensor([1, 99]), torch.tensor([0, 2])
    with pytest.raises(IndexError, match="99"):
        TableBatchedEmbeddingBags([(4, 2)])(indices, offsets)
    module = TableBatchedEmbeddingBags([(4, 2)], skip_bad_indices=True)
    close(module(indices, offsets)[0], module.split_embedding_weights()[0][1])
    module(indices, offsets).sum().backward()
    assert module.skipped_indices == 2 and indices[1] == 99


def test_bad_arguments_are_named():
    for arguments, message in [
        ({"pooling": "max"}, "pooling.*'max'"),
        ({"optimizer": "adam"}, "optimizer.*'adam'"),
        ({"feature_table_map": [0, 2]}, r"feature_table_map\[1\]"),
        ({"tables": [(3, 0)]}, r"tables\[0\]"),
        ({"tables": []}, "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            TableBatchedEmbeddingBags(**{"tables": TABLES, **arguments})
    module, indices, offsets = TableBatchedEmbeddingBags(TABLES), torch.tensor([0, 1]), torch.tensor([0, 1, 2])
    with pytest.raises(ValueError, match=r"expected 4 .* got 3"):
        module(indices, offsets, batch_size_per_feature_per_rank=[[1], [2]])
    with pytest.raises(ValueError, match="2 lists of one length"):
        module(indices, offsets, batch_size_per_feature_per_rank=[[1], [0, 1]])
    with pytest.raises(ValueError, match="offsets"):
        module(indices, torch.tensor([0, 1, 2, 2]))
    with pytest.raises(RuntimeError, match="fused=False"):
        module.step()


def test_a_compiled_model_updates_once():
    module, batch = TableBatchedEmbeddingBags(TABLES, FEATURES), random_bags([4] * 3)
    twin = copy.deepcopy(module)
    torch.compile(lambda: module(*batch).sin().sum(), backend="aot_eager")().backward()
    twin(*batch).sin().sum().backward()
    assert_close(module.state_dict(), twin.state_dict())


def negated(values):
    """A tensor with these values, whose memory holds their negations."""
    return torch._neg_view(-values)


@pytest.mark.parametrize("fused", [True, False])
def test_lazily_negated_tensors_count_by_their_values(fused):
    plain = TableBatchedEmbeddingBags(TABLES, FEATURES, optimizer="rowwise_adagrad", lr=0.1, fused=fused)
    lazy = copy.deepcopy(plain)
    lazy.load_state_dict({name: negated(value) for name, value in plain.state_dict().items()}, assign=True)
    assert lazy.tables[0].weight.is_neg()
    indices, offsets = random_bags([4] * 3)
    factors, gradient = torch.randn(len(indices)), torch.randn(4, 14)
    outputs = []
    for module, view in [(plain, torch.clone), (lazy, negated)]:
        outputs.append(module(view(indices), view(offsets), view(factors)))
        outputs[-1].backward(view(gradient))
        if not fused:
            module.step()
    assert_close(*outputs)
    assert_close(lazy.state_dict(), plain.state_dict())


def test_a_lazy_zero_gradient_changes_nothing():
    module = TableBatchedEmbeddingBags(TABLES, FEATURES)
    before = copy.deepcopy(module.state_dict())
    module(*random_bags([4] * 3)).backward(torch._efficientzerotensor(4, 14))
    assert_close(module.split_embedding_weights(), [before[f"tables.{table}.weight"] for table in range(2)])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_large_tables_and_states_ask_for_huge_pages(device):
    # So large that malloc maps them afresh, rather than reuse memory that has had the advice.
    module = TableBatchedEmbeddingBags([(9_000_000, 1)], optimizer="rowwise_adagrad", device=device)
    if device == "meta":
        module.to_empty(device="cpu")
    for tensor in module.split_embedding_weights() + module.split_optimizer_states()[0]:
        assert_asks_for_huge_pages(tensor[len(tensor) // 2].data_ptr())


def test_fake_tables_have_no_pages_to_ask_for():
    with FakeTensorMode():
        module = TableBatchedEmbeddingBags([(9_000_000, 1)], fused=False)
    assert module.split_embedding_weights()[0].shape == (9_000_000, 1)
