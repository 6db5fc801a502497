"""SyncBatchNorm in one process, conversion, and the aten kernels."""

import copy
import pickle

import opdock
import pytest
import torch
from opdock.nn import SyncBatchNorm, convert_sync_batchnorm, revert_sync_batchnorm
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch_release import needs_torchscript


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5), (2, 3, 2, 3, 2), (2, 3, 2, 1, 2, 3)])
def test_outside_a_job_it_is_batch_norm(shape):
    layer, reference = SyncBatchNorm(3).double(), nn.BatchNorm1d(3).double()
    input = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    for training in (True, False):
        expected = reference.train(training)(input.reshape(shape[0], 3, -1)).view(shape)
        assert_close(layer.train(training)(input), expected)
        assert_close(layer.state_dict(), reference.state_dict())
    assert torch.autograd.gradcheck(layer.train(), input)


def test_torchs_threads_give_the_same_result():
    input, threads = torch.randn(8, 32, 40, 40), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_close(SyncBatchNorm(32)(input), nn.BatchNorm2d(32)(input))
    finally:
        torch.set_num_threads(threads)


def negated(values):
    """A tensor with these values, whose memory holds their negations."""
    return torch._neg_view(-values)


@pytest.mark.parametrize("shape", [(4, 3, 2), (2, 3, 2, 1, 2, 3)], ids=["eager", "operator"])
def test_lazily_negated_tensors_count_by_their_values(shape):
    plain, lazy = SyncBatchNorm(3), SyncBatchNorm(3)
    nn.init.normal_(plain.bias)
    lazy.load_state_dict({name: negated(value) for name, value in plain.state_dict().items()}, assign=True)
    assert lazy.weight.is_neg() and lazy.running_var.is_neg()
    values, gradient = torch.randn(2, *shape)
    results = []
    for layer, view in [(plain, torch.clone), (lazy, negated)]:
        input = view(values).requires_grad_()
        output = layer(input)
        gradients = torch.autograd.grad(output, [input, *layer.parameters()], view(gradient))
        results.append((output, gradients, layer.state_dict()))
    assert_close(*results)


def test_lazy_zeros_are_read_but_not_written():
    layer, zeros = SyncBatchNorm(3), torch._efficientzerotensor(4, 3)
    assert_close(layer(zeros), torch.zeros(4, 3))
    input = torch.randn(4, 3, requires_grad=True)
    assert_close(torch.autograd.grad(layer(input), input, zeros)[0], torch.zeros(4, 3))
    layer.running_mean = torch._efficientzerotensor(3)
    with pytest.raises(ValueError, match="immutable"):
        layer(input)


def test_state_dict_is_torchs():
    assert_close(SyncBatchNorm(3).state_dict(), nn.SyncBatchNorm(3).state_dict())
    assert list(SyncBatchNorm(3, bias=False, track_running_stats=False).state_dict()) == ["weight"]


def test_bad_input_is_refused_and_changes_nothing():
    layer = SyncBatchNorm(3)
    with pytest.raises(ValueError, match="at least 2D"):
        layer(torch.ones(3))
    with pytest.raises(ValueError, match=r"\[4\].*\[3\]"):
        layer(torch.ones(2, 4))
    with pytest.raises(ValueError, match="i64"):
        layer(torch.ones(2, 3, dtype=torch.int64))
    assert_close(layer.state_dict(), SyncBatchNorm(3).state_dict())


@pytest.mark.parametrize("frozen", ["input", "weight", "bias"])
def test_gradients_of_the_rest_when_one_is_frozen(frozen):
    def gradients(layer):
        tensors = {"input": torch.linspace(-1, 2, 12).view(4, 3).exp(), **dict(layer.named_parameters())}
        wanted = [tensor for name, tensor in tensors.items() if tensor.requires_grad_(name != frozen).requires_grad]
        return torch.autograd.grad(layer(tensors["input"]).exp().sum(), wanted)

    assert_close(gradients(SyncBatchNorm(3)), gradients(nn.BatchNorm1d(3)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("affine", [True, False])
def test_a_second_derivative_is_refused_and_never_dropped(affine):
    linear, layer = nn.Linear(3, 3), SyncBatchNorm(3, affine=affine)
    input = torch.randn(4, 3, requires_grad=True)
    # A gradient penalty, in which the gradient that reaches the layer is a constant.
    (gradient,) = torch.autograd.grad(layer(linear(input)), input, torch.randn(4, 3), create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(gradient.square().sum(), linear.weight)


def test_a_changed_input_is_noticed():
    input = torch.randn(4, 3)
    output = SyncBatchNorm(3)(input)
    input.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, input: make_fx(layer)(input),
        pytest.param(lambda layer, input: torch.jit.trace(layer, input), marks=needs_torchscript),
    ],
    ids=["fx", "jit"],
)
def test_tracers_see_the_layer(trace):
    traced, input = trace(SyncBatchNorm(3), torch.randn(4, 3)), torch.randn(4, 3)
    assert_close(traced(input), nn.BatchNorm1d(3)(input))


def test_it_compiles_outside_a_job():
    layer, reference, input = SyncBatchNorm(3), nn.BatchNorm1d(3), torch.randn(4, 3)
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(input), reference(input))
    assert_close(layer.state_dict(), reference.state_dict())


def test_a_weight_that_is_computed():
    layer, reference, input = SyncBatchNorm(3), nn.BatchNorm1d(3), torch.randn(4, 3)
    for each in (layer, reference):
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Sigmoid())
    assert_close(layer(input), reference(input))


def test_shapes_on_the_meta_device():
    assert SyncBatchNorm(3, device="meta")(torch.empty(2, 3, 4, device="meta")).shape == (2, 3, 4)


def test_conversion_there_and_back():
    shared, calls = nn.BatchNorm1d(2, momentum=0.3), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    shared.register_load_state_dict_pre_hook(lambda layer, *_: calls.append(type(layer)))
    model = nn.Sequential(shared, nn.Sequential(nn.BatchNorm2d(2).eval(), nn.SyncBatchNorm(2), shared), nn.ReLU())
    kinds, parameters = [type(module) for module in model.modules()], list(map(id, model.parameters()))

    assert convert_sync_batchnorm(convert_sync_batchnorm(model)) is model
    assert all(type(layer) is SyncBatchNorm for layer in [model[0], *model[1]])
    assert model[0] is model[1][2] and model[0].momentum == 0.3 and not model[1][0].training
    model[0](torch.randn(3, 2))
    model[0].load_state_dict(model[0].state_dict())
    assert calls == [1, SyncBatchNorm]

    revert_sync_batchnorm(model)
    assert [type(module) for module in model.modules()] == kinds
    assert list(map(id, model.parameters())) == parameters and model[0].num_batches_tracked == 1


def test_a_lone_layer_is_converted_without_changing_the_original():
    original = nn.BatchNorm3d(2)
    converted = pickle.loads(pickle.dumps(convert_sync_batchnorm(original)))
    assert (type(original), type(converted)) == (nn.BatchNorm3d, SyncBatchNorm)
    assert type(revert_sync_batchnorm(converted)) is nn.BatchNorm3d
    plain, input = revert_sync_batchnorm(SyncBatchNorm(2)), torch.randn(3, 2, 4)
    assert not isinstance(plain, SyncBatchNorm)
    assert_close(plain(input), nn.BatchNorm1d(2)(input))


def test_conversion_refuses_what_it_would_break():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, input):
            return super().forward(input).relu()

    for layer, reason in [(WithActivation(2), "own forward"), (nn.LazyBatchNorm2d(), "lazy")]:
        model, hooked = nn.Sequential(nn.BatchNorm2d(2), layer), []
        model[0].register_load_state_dict_pre_hook(lambda layer, *_, hooked=hooked: hooked.append(layer))
        with pytest.raises(ValueError, match=f"convert 1: .*{reason}"):
            opdock.nn.convert_sync_batchnorm(model)
        model[0].load_state_dict(model[0].state_dict())
        assert type(model[0]) is nn.BatchNorm2d and hooked == [model[0]]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_five_aten_operators_make_batch_norm(dtype, tolerance):
    reference = nn.BatchNorm2d(3, dtype=torch.float64)
    nn.init.normal_(reference.weight)
    layer = copy.deepcopy(reference).to(torch.promote_types(dtype, torch.float32)).requires_grad_(False)
    whole, gradient = torch.randn(2, 5, 3, 4, 2).to(dtype)
    exact = whole.double().clone().requires_grad_()
    expected = reference(exact)
    expected.backward(gradient.double())

    def close(actual, expected):
        assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)

    parts, counts = whole.split([2, 3]), torch.tensor([16.0, 24.0])
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, layer.eps) for part in parts), strict=True))
    saved = torch.batch_norm_gather_stats_with_counts(
        whole, means, invstds, layer.running_mean, layer.running_var, layer.momentum, layer.eps, counts
    )
    close(layer.running_var, reference.running_var)
    close(torch.batch_norm_elemt(whole, layer.weight, layer.bias, *saved, layer.eps), expected)
    *sums, grad_weight, absent = torch.batch_norm_backward_reduce(
        gradient, whole, *saved, layer.weight, True, True, False
    )
    assert absent is None
    close(grad_weight, reference.weight.grad)
    close(torch.batch_norm_backward_elemt(gradient, whole, *saved, layer.weight, *sums, counts.int()), exact.grad)
