"""`BatchNormReLU` in one process, against torch's three operators."""

import copy
import pickle

import pytest
import torch
from opdock.nn import BatchNormReLU, convert_sync_batchnorm, revert_sync_batchnorm
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

CHANNELS = 11


class ThreeOperators(nn.BatchNorm1d):
    def _check_input_dim(self, input):
        pass

    def forward(self, input, residual=None):
        output = super().forward(input)
        return (output if residual is None else output + residual).relu()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layers(sync=False, **options):
    reference, layer = ThreeOperators(CHANNELS, **options), BatchNormReLU(CHANNELS, sync=sync, **options)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def step(layer, inputs, call=None):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = (layer if call is None else call)(*inputs)
    gradient = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output.dtype)
    return output, torch.autograd.grad(output, [*inputs, *layer.parameters()], gradient), layer.state_dict()


def saved_bytes(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        run()
    return sum(saved)


@pytest.mark.parametrize("input_count", [1, 2])
@pytest.mark.parametrize("positions", [(), (1, 1), (9,), (3, 5), (2, 3, 2), (2, 1, 2, 3)], ids=str)
def test_it_matches_torch_in_training_and_evaluation(positions, input_count):
    layer, reference = layers(dtype=torch.float64)
    inputs = torch.randn(input_count, 4, CHANNELS, *positions, dtype=torch.float64)
    for training in True, False:
        assert_close(step(layer.train(training), inputs), step(reference.train(training), inputs))
        with torch.no_grad():
            assert_close(layer(*inputs), reference(*inputs))


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}], ids=str)
def test_options(options):
    layer, reference = layers(dtype=torch.float64, **options)
    for training in True, True, False:
        inputs = torch.randn(2, 4, CHANNELS, 3, dtype=torch.float64)
        assert_close(step(layer.train(training), inputs), step(reference.train(training), inputs))
        with torch.inference_mode():
            assert_close(layer(*inputs), reference(*inputs))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_keeps_the_layout_and_saves_a_bit_for_each_output(layout):
    layer, reference = BatchNormReLU(16), ThreeOperators(16)
    inputs = [torch.randn(4, 16, 8, 8).contiguous(memory_format=layout).requires_grad_() for _ in range(2)]
    output, gradients, _ = step(layer, inputs)
    assert all(tensor.is_contiguous(memory_format=layout) for tensor in (output, *gradients[:2]))
    assert_close((output, gradients), step(reference, inputs)[:2], rtol=1e-4, atol=1e-4)
    assert saved_bytes(lambda: layer(*inputs)) < output.nbytes * (1 + 1 / 32) + 300
    assert saved_bytes(lambda: reference(*inputs)) > output.nbytes * 2


def test_inference_is_one_pass_over_the_data():
    layer, inputs = BatchNormReLU(CHANNELS).eval(), torch.randn(2, 4, CHANNELS, 3)
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(*inputs)
    assert not {"aten::batch_norm", "aten::relu"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32])
def test_autocast_gives_torchs_types(residual_dtype):
    layer, reference = layers()
    inputs = torch.randn(8, CHANNELS, 5).bfloat16(), torch.randn(8, CHANNELS, 5).to(residual_dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(*inputs), reference(*inputs), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("sync", [False, True])
def test_a_residual_may_be_broadcast_or_be_the_input(sync):
    layer, reference = layers(sync, dtype=torch.float64)
    input = torch.randn(4, CHANNELS, 3, dtype=torch.float64)
    assert_close(step(layer, [input, input[:1]]), step(reference, [input, input[:1]]))
    assert_close(step(layer, [input], lambda x: layer(x, x)), step(reference, [input], lambda x: reference(x, x)))


def test_only_the_residual_needs_a_gradient_and_the_output_may_change():
    layer, reference = (each.requires_grad_(False) for each in layers())
    input, residual = torch.randn(4, CHANNELS), torch.randn(4, CHANNELS, requires_grad=True)
    actual = torch.autograd.grad(layer(input, residual).mul_(2).sum(), residual)
    assert_close(actual, torch.autograd.grad(reference(input, residual).mul(2).sum(), residual))


def test_bad_input_is_refused_and_changes_nothing():
    layer = BatchNormReLU(3)
    with pytest.raises(ValueError, match="at least 2D"):
        layer(torch.ones(3))
    with pytest.raises(ValueError, match=r"\[4\].*\[3\]"):
        layer(torch.ones(2, 4))
    assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())
    with pytest.raises(ValueError, match="sync=True"):
        BatchNormReLU(3, process_group=object())


def test_a_second_derivative_is_refused():
    input, residual = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    (gradient,) = torch.autograd.grad(BatchNormReLU(3)(input, residual).square().sum(), residual, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("sync", [False, True])
def test_it_compiles_and_traces(sync):
    layer, reference = layers(sync, dtype=torch.float64)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in (4, CHANNELS, 5), (3, CHANNELS, 17):
        inputs = [torch.randn(shape, dtype=torch.float64) for _ in range(2)]
        assert_close(step(layer, inputs, compiled), step(reference, inputs))
    assert_close(make_fx(layer)(*inputs)(*inputs[::-1]), reference(*inputs[::-1]))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["contiguous", "channels-last"])
def test_tracers_are_told_the_true_shapes(order):
    input = torch.empty_permuted((4, CHANNELS, 9), order).normal_()
    arguments = input, input.clone(), torch.ones(CHANNELS), None, None, torch.ones(CHANNELS), 0.1, 1e-5, None
    torch.library.opcheck(torch.ops.opdock.fused_batch_norm_forward, arguments, test_utils="test_faketensor")


def test_copies_and_converters_keep_the_relu():
    layer, input = BatchNormReLU(3), torch.randn(4, 3)
    expected = nn.BatchNorm1d(3)(input).relu()
    for other in pickle.loads(pickle.dumps(layer)), nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(layer)):
        assert_close(other(input), expected)
    assert convert_sync_batchnorm(layer).sync and not revert_sync_batchnorm(layer).sync
