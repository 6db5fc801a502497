"""How torch's calls reach a vendor's kernels, and registration itself. Needs a process with no device yet."""

import os

import bare_adapter
import opdock
import opdock_ctypes as abi
import pytest
import torch
import torch.nn.functional as F
from opdock.device import _catalog, kernel_schema
from spies import DEVICE_ERROR, OK, allocations, define, received
from torch.testing import assert_close

aten = torch.ops.aten
F32, F64, I64 = (abi.DTYPES[dtype] for dtype in (torch.float32, torch.float64, torch.int64))


def test_refused_registrations_leave_torch_alone(tmp_path):
    with pytest.raises(ValueError, match=r"no adapter or kind of device is named 'simm'.*sim"):
        opdock.register_device("simm")
    (tmp_path / "text.so").write_text("not an adapter")
    with pytest.raises(RuntimeError, match=r"text\.so"):
        opdock.register_device(tmp_path / "text.so")
    define(["aten::sub.out(tensor self, tensor other, f64 alpha, out tensor out)"], "sim")
    with pytest.raises(ValueError, match="expected 'scalar alpha', got 'f64 alpha'") as refusal:
        opdock.register_device("sim")
    assert str(refusal.value).endswith(kernel_schema("aten::sub.out"))
    assert str(torch.accelerator.current_accelerator()) != "opdock"
    assert not hasattr(torch, "opdock") and not _catalog.registered


@pytest.mark.parametrize(
    ("operator", "obstacle"),
    [
        ("aten::linear", "torch differentiates it through the operators that it calls"),
        ("aten::transpose.int", "only makes a view"),
        ("aten::empty.memory_format", "opdock implements it"),
        ("aten::equal", "results can only be single tensors"),
        ("aten::scaled_dot_product_attention", "kernels for opdock's own attention operators"),
        ("aten::rms_norm", "kernels for opdock's own rms_norm operators"),
    ],
)
def test_operators_that_cannot_be_taken_over_say_why(operator, obstacle):
    with pytest.raises(ValueError, match=obstacle):
        kernel_schema(operator)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return bare_adapter.compile_into(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def device(adapter):
    _catalog.find_devices(adapter)
    # These decline, so that the host then computes the right result.
    declining = [
        *("mul.out", "cat.out", "convolution", "convolution_backward", "clamp.out", "gelu.out", "uniform_", "copy_"),
        *("upsample_nearest1d.out", "arange.start_out", "native_layer_norm", "tril_indices", "_foreach_add_.Scalar"),
        *("threshold_backward.grad_input", "hardtanh_backward", "_foreach_add_.List", "addmm.out", "index_add.out"),
        *("grid_sampler_2d", "bincount", "_fused_sgd_", "index.Tensor", "index_put_"),
        *("_foreach_mul.List", "_foreach_div_.ScalarList"),
    ]
    define([kernel_schema(f"aten::{name}") for name in declining])
    # These succeed, so that the result is the tensor that the kernel was given.
    succeeding = [
        *("masked_select", "_convolution", "abs.out", "reflection_pad2d", "replication_pad2d.out", "baddbmm.out"),
        *("hardtanh.out", "hardswish", "_foreach_mul_.List", "native_dropout", "_foreach_norm.Scalar"),
    ]
    define([kernel_schema(f"aten::{name}") for name in succeeding], status=OK)
    define([kernel_schema("aten::cos.out")], status=DEVICE_ERROR)
    define(["aten::div.out(tensor self, tensor other, out tensor out)", "aten::rellu(tensor self, out tensor result)"])
    # Too late, on purpose.
    torch.ones(1, requires_grad=True).sum().backward()
    with pytest.warns(UserWarning, match="after a backward pass"), pytest.warns(UserWarning, match="rellu.*aten::relu"):
        return opdock.register_device(adapter)


def test_one_adapter_for_good(device, adapter):
    assert opdock.register_device("bare") == opdock.register_device(os.path.relpath(adapter)) == device
    with pytest.raises(RuntimeError, match="'bare' is already the opdock device"):
        opdock.register_device("sim")


def test_pointwise_inputs_are_broadcast_and_numbers_uploaded(device):
    data = torch.ones(3, 4).to(device)
    assert (data[1:] * data[2]).sum() == 8
    assert received["aten::mul.out"] == {
        "self": (F32, [2, 4], [4, 1], 16),
        "other": (F32, [2, 4], [0, 1], 32),
        "out": (F32, [2, 4], [4, 1], 0),
    }
    for dtype, number, expected in (torch.half, 2, F32), (torch.double, 0.1, F64), (torch.int32, 2, I64):
        data.to(dtype).mul_(number)
        assert received["aten::mul.out"]["other"] == (expected, [3, 4], [0, 0], 0)


def test_lists_options_and_results(device):
    data = torch.ones(1, 2, 5).to(device)
    weight = torch.ones(3, 2, 2).to(device).requires_grad_()
    F.conv1d(data, weight, stride=2, padding=1).sum().backward()
    forward, backward = received["aten::convolution"], received["aten::convolution_backward"]
    assert [forward[name] for name in ("bias", "stride", "padding", "transposed", "groups")] == [None, [2], [1], 0, 1]
    assert forward["result"] == (F32, [1, 3, 3], [9, 3, 1], 0)
    assert backward["output_mask"] == [0, 1, 0] and backward["result0"] is None and backward["result1"][1] == [3, 2, 2]
    assert weight.grad[0].tolist() == [[2, 3], [2, 3]]

    F.layer_norm(data, [5], eps=0.25)
    assert received["aten::native_layer_norm"]["eps"] == 0.25
    assert received["aten::native_layer_norm"]["result2"][1] == [1, 2, 1]
    torch.cat([data, data[:, 1:]], 1)
    assert [it[1] for it in received["aten::cat.out"]["tensors"]] == [[1, 2, 5], [1, 1, 5]]
    torch.ops.aten._foreach_add_.Scalar([data], 1)
    assert received["aten::_foreach_add_.Scalar"] == {"self": [(F32, [1, 2, 5], [10, 5, 1], 0)], "scalar": 1}
    data.clamp(max=-2.5), F.gelu(data, approximate="tanh"), F.interpolate(data, scale_factor=2.0)
    assert (received["aten::clamp.out"]["min"], received["aten::clamp.out"]["max"]) == (None, -2.5)
    assert received["aten::gelu.out"]["approximate"] == "tanh"
    assert received["aten::upsample_nearest1d.out"]["scales"] == 2.0


def test_factories_and_copies(device):
    for end in 2.5, 4.5:
        assert torch.arange(0.0, end, device=device).tolist() == list(range(int(end) + 1))
        assert received["aten::arange.start_out"]["out"][1] == [int(end) + 1]
    indices = torch.tril_indices(2, 2, dtype=torch.int32, device=device)
    assert received["aten::tril_indices"]["result"][:2] == (abi.DTYPES[torch.int32], [2, 3])
    received.pop("aten::copy_", None)
    indices.clone().cpu()
    assert "aten::copy_" not in received
    assert indices.t().double().tolist() == [[0, 0], [1, 0], [1, 1]]
    assert [received["aten::copy_"][name][:3] for name in ("self", "src")] == [
        (F64, [3, 2], [1, 3]),
        (abi.DTYPES[torch.int32], [3, 2], [1, 3]),
    ]


def test_a_random_kernel_gets_seeds_from_the_generator(device):
    def seeds():
        torch.manual_seed(5)
        return [(torch.rand(1, device=device), received["aten::uniform_"]["seed"])[1] for _ in range(2)]

    first = seeds()
    assert first == seeds() and first[0] != first[1]


def test_a_kernels_failure_is_final(device, new_fallbacks):
    data = torch.ones(2).to(device)
    with pytest.raises(RuntimeError, match=r"aten::cos\.out.*the test's kernel says no"):
        data.cos()
    with pytest.raises(RuntimeError, match="succeeded without making 'result'"):
        data.masked_select(torch.tensor([True, False]).to(device))
    assert new_fallbacks() == {}


@pytest.fixture
def ones(device):
    """Makes tensors on the device, and forgets earlier calls of the kernels."""
    received.clear()
    return lambda *shape, **options: torch.ones(shape, **options).to(device)


def test_pointwise_operators_that_torch_has_not_tagged_are_broadcast_too(ones):
    aten.threshold_backward(ones(4, 3), ones(3), 0)
    aten.hardtanh_backward(ones(4, 3), ones(3), 0, 2)
    for kernel in "aten::threshold_backward.grad_input", "aten::hardtanh_backward":
        assert received[kernel]["self"] == (F32, [4, 3], [0, 1], 0)
    totals = [ones(2), ones(4, 3)]
    torch._foreach_add_(totals, [ones(2), ones(3)])
    assert [it[1:3] for it in received["aten::_foreach_add_.List"]["other"]] == [([2], [1]), ([4, 3], [0, 1])]
    assert totals[1].tolist() == [[2] * 3] * 4


INVALID_CALLS = {
    "a bias of the wrong size": lambda ones: F.conv2d(ones(1, 3, 5, 5), ones(4, 3, 1, 1), ones(2)),
    "the wrong number of channels": lambda ones: F.conv2d(ones(1, 2, 5, 5).mT, ones(4, 3, 1, 1)),
    "lists of unequal lengths": lambda ones: torch._foreach_add_([ones(2), ones(2)], [ones(2)]),
    "unequal first tensors": lambda ones: torch._foreach_add_([ones(2)], [ones(3)]),
    "a weight of the wrong size": lambda ones: F.layer_norm(ones(2, 3), [3], ones(4)),
    "counting in two dimensions": lambda ones: torch.bincount(ones(2, 2, dtype=torch.long)),
    "concatenating into an input": lambda ones: torch.cat([data := ones(2)], out=data),
    "unequal later tensors": lambda ones: torch._foreach_add_([ones(2), ones(2)], [ones(2), ones(3)]),
    "reals added to integers": lambda ones: torch._foreach_add_([ones(2), ones(2, dtype=torch.int)], [ones(2)] * 2),
}
# The host decides these, so they count as fallbacks.
INVALID_ON_THE_HOST = {
    "filters of another dtype": lambda ones: F.conv2d(ones(1, 3, 5, 5), ones(4, 3, 1, 1, dtype=torch.double)),
    "a grid of another dtype": lambda ones: aten.grid_sampler_2d(
        ones(1, 1, 2, 2), ones(1, 2, 2, 2, dtype=torch.double), 0, 0, False
    ),
    "a broadcast input inside the result": lambda ones: (data := ones(3, 3)).mul_(data[1]),
}


@pytest.mark.parametrize("name", INVALID_CALLS | INVALID_ON_THE_HOST)
def test_an_invalid_call_raises_the_cpus_error_and_reaches_no_kernel(ones, name):
    call = (INVALID_CALLS | INVALID_ON_THE_HOST)[name]
    with pytest.raises(RuntimeError) as on_cpu:
        call(lambda *shape, **options: torch.ones(shape, **options))
    with opdock.device.forbid_fallback("" if name in INVALID_ON_THE_HOST else "*"):
        for _ in range(2):
            with pytest.raises(RuntimeError) as on_device:
                call(ones)
            assert (on_device.type, str(on_device.value)) == (on_cpu.type, str(on_cpu.value))
    assert not received


def test_shapes_that_the_cpu_never_checks_reach_no_kernel(ones):
    options = {"weight_decay": 0, "momentum": 0, "lr": 1, "dampening": 0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    with pytest.raises(RuntimeError, match="tensor 1 of 'grads' does not have the shape of its parameter"):
        torch._fused_sgd_([ones(2), ones(3)], [ones(2), ones(2)], [], **options, **flags)
    with pytest.raises(RuntimeError, match=r"'grad_output' to have the shape \[1, 4, 5\], but it has \[2, 4, 5\]"):
        aten.convolution_backward(
            ones(2, 4, 5), ones(1, 3, 5), ones(4, 3, 1), None, [1], [0], [1], False, [0], 1, [True, True, False]
        )
    assert not received


def test_checking_a_call_draws_no_random_numbers(device):
    cpu_state = torch.get_rng_state()
    torch.rand(7, 11, device=device)
    assert received["aten::uniform_"]["self"][1] == [7, 11] and torch.equal(torch.get_rng_state(), cpu_state)


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("aten::addmm.out", lambda data: data.addmm_(data + 1, data + 2)),
        ("aten::index_add.out", lambda data: data.index_add_(0, torch.tensor([1, 1]).to(data.device), data + 1)),
        ("aten::div.out", lambda data: data.div_(data)),
    ],
)
def test_an_input_that_the_schema_does_not_let_the_result_alias_is_copied(device, kernel, function):
    data = torch.tensor([[1.0, 2], [3, 4]])
    assert_close(function(data.to(device)).cpu(), function(data))
    given = allocations[kernel]
    assert len(set(given.values())) == len(given)


def place_of(tensor):
    with opdock.device.forbid_fallback(""):
        torch.mul(tensor, tensor)
    del received["aten::mul.out"]
    return allocations["aten::mul.out"]["self"]


def test_an_input_that_the_result_may_alias_is_not_copied(ones):
    data = ones(2, 2)
    place = place_of(data)
    data.mul_(data)
    assert set(allocations["aten::mul.out"].values()) == {place}


def test_in_place_and_aliased_forms_use_the_kernel_that_exists(ones):
    data, batch = ones(2, 2), ones(1, 2, 2)
    with opdock.device.forbid_fallback():
        torch._foreach_mul_([data, batch], [data, batch])
        assert F.hardtanh_(data) is data and allocations["aten::hardtanh.out"]["out"] == place_of(data)
        assert place_of(F.hardtanh(data)) == allocations["aten::hardtanh.out"]["out"]
        assert F.hardswish(data, inplace=True) is data
        assert aten.hardswish.out(data, out=ones(0)).shape == (2, 2)
        torch.baddbmm(ones(2), batch, batch).baddbmm_(batch, batch)
    assert received.keys() == {"aten::_foreach_mul_.List", "aten::hardtanh.out", "aten::hardswish", "aten::baddbmm.out"}


def test_lists_that_read_what_another_position_writes_run_in_order_on_the_host(ones):
    first, second = ones(2), ones(2)
    torch._foreach_add_([first, second], [second, first])
    torch._foreach_add_([first, first], 1)
    assert (first.tolist(), second.tolist(), received) == ([4, 4], [3, 3], {})


def test_lists_may_span_devices(ones):
    tensors = [ones(1), torch.ones(1), torch.ones(1).to("opdock:1")]
    torch._foreach_add_(tensors, 2)
    assert [it.item() for it in tensors] == [3, 3, 3]


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def convolve(images, filters):
    return aten._convolution(images, filters, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, True, True)


@pytest.mark.parametrize("function", [convolve, lambda images, filters: aten.abs(images)])
@pytest.mark.parametrize("last", ["images", "filters", "both", "neither"])
def test_results_have_the_memory_format_of_the_cpus(device, function, last):
    images, filters = torch.ones(2, 3, 5, 5), torch.ones(4, 3, 2, 2)
    images = channels_last(images) if last in ("images", "both") else images
    filters = channels_last(filters) if last in ("filters", "both") else filters
    with opdock.device.forbid_fallback():
        assert function(images.to(device), filters.to(device)).stride() == function(images, filters).stride()


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_keeps_channels_last(device, mode):
    images = channels_last(torch.ones(2, 3, 5, 5))
    with opdock.device.forbid_fallback():
        assert F.pad(images.to(device), [1] * 4, mode).stride() == F.pad(images, [1] * 4, mode).stride()


def test_a_convolution_and_its_gradients_are_channels_last(device):
    images = channels_last(torch.ones(2, 3, 5, 5)).to(device).requires_grad_()
    F.conv2d(images, torch.ones(4, 3, 2, 2).to(device).requires_grad_()).sum().backward()
    assert received["aten::convolution"]["result"][2] == [64, 1, 16, 4]
    gradients = received["aten::convolution_backward"]
    assert (gradients["result0"][2], gradients["result1"][2]) == ([75, 1, 15, 3], [12, 1, 6, 3])


def test_the_host_takes_the_f32_statistics_that_a_layer_norm_kernel_saves(device):
    data = torch.randn(2, 4).bfloat16()
    _, mean, rstd = aten.native_layer_norm(data, [4], None, None, 1e-5)
    expected = aten.native_layer_norm_backward(data.cos(), data, [4], mean, rstd, None, None, [True, False, False])
    gradient, data, mean, rstd = (it.to(device) for it in (data.cos(), data, mean.float(), rstd.float()))
    actual = aten.native_layer_norm_backward(gradient, data, [4], mean, rstd, None, None, [True, False, False])
    assert_close(actual[0].cpu(), expected[0])


def test_indices_arrive_without_gaps_and_masks_as_positions(device):
    data, rows, mask = torch.arange(24.0).view(2, 3, 4), torch.tensor([[1], [0]]), torch.tensor([1, 0, 1, 1]).bool()
    on_device = data.to(device).requires_grad_()
    picked = on_device[rows, :, mask.to(device)]
    assert_close(picked.cpu(), data[rows, :, mask])
    given = received["aten::index.Tensor"]
    assert [it[:2] for it in given["indices"]] == [(I64, [2, 1]), (I64, [3])]
    assert (given["dimensions"], given["result"][1]) == ([0, 2], [2, 3, 3])

    picked.sum().backward()
    assert [received["aten::index_put_"][name] for name in ("dimensions", "accumulate")] == [[0, 2], 1]
    assert on_device.grad[0, 0].tolist() == [1, 0, 1, 1]
    with pytest.raises(IndexError, match="shape of the mask"):
        on_device[mask.to(device)]


def test_dropout_gets_a_seed(ones):
    def seed():
        F.dropout(ones(2, 3), 0.25)
        return received["aten::native_dropout"]["seed"]

    with opdock.device.forbid_fallback():
        torch.manual_seed(1)
        first = [seed(), seed()]
        torch.manual_seed(1)
        assert first == [seed(), seed()] and first[0] != first[1]
    given = received["aten::native_dropout"]
    assert (given["p"], given["result1"][:2]) == (0.25, (abi.DTYPES[torch.bool], [2, 3]))


def test_foreach_kernels_make_lists_and_take_a_scalar_for_each_position(ones):
    products = torch._foreach_mul([ones(2), ones(3)], [ones(2), ones(4, 1)])
    given = received["aten::_foreach_mul.List"]
    assert [it[1] for it in given["result"]] == [it[1] for it in given["self"]] == [[2], [4, 3]]
    torch._foreach_div_(products, [2, 0.25])
    assert received["aten::_foreach_div_.ScalarList"]["scalars"] == [2, 0.25]
    assert [it.sum().item() for it in products] == [1, 48]

    with opdock.device.forbid_fallback():
        assert [it.shape for it in torch._foreach_norm(products)] == [(), ()]
    assert [it[1] for it in received.pop("aten::_foreach_norm.Scalar")["self"]] == [[2], [4, 3]]
    received.clear()
    torch._foreach_div_(products, [2**53 + 1, 1])
    assert "aten::_foreach_div_.ScalarList" not in received
