"""What becomes one launch, and what stays an operator of its own."""

import copy
import math

import opdock
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_matches_cpu, fresh_dynamo, launches, moved  # noqa: F401
from test_lowered_route import steady
from torch import nn

pytestmark = pytest.mark.with_primitives


@pytest.fixture(autouse=True)
def on_the_device():
    with opdock.device.forbid_fallback():
        yield


def compiled_launches(function, inputs, device, **options):
    """Also checks the results."""
    compiled = torch.compile(function, fullgraph=True, **options)
    assert_matches_cpu(function, inputs, device, compiled)
    return launches(compiled, *moved(inputs, device))


def test_a_chain_is_one_launch_forward_and_backward(device, adapter):
    def function(x, bias):
        shifted = x - bias
        return torch.where(shifted > 0, shifted.tanh() * 0.5, 0)

    inputs = [torch.randn(5, 7, requires_grad=True), torch.randn(7)]
    compiled = torch.compile(function)
    assert_matches_cpu(function, inputs, device, compiled)
    x, bias = moved(inputs, device)
    counts = launches(lambda: torch.autograd.grad(compiled(x, bias), x, x))
    # sim's own kernel makes the zeros.
    assert counts.pop("aten::fill_.Scalar", 0) == (2 if adapter == "sim" else 0)
    assert sum(counts.values()) == 2, counts


def test_a_reduction_joins_the_chain_before_it(device):
    def function(x, y):
        return (x - y).square().sum(1), (x * y).abs().amax((0, 1), keepdim=True), (x > y).sum()

    counts = compiled_launches(function, [torch.randn(5, 7), torch.randn(7)], device)
    assert counts == {"fused(sub, pow, sum)": 1, "fused(mul, abs, amax)": 1, "fused(gt, sum)": 1}


def test_an_rms_norm_written_out_takes_two_launches(device):
    def function(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) - 1e-6)).to(x.dtype)

    counts = compiled_launches(function, [torch.randn(5, 8), torch.randn(8)], device, dynamic=True)
    assert sum(counts.values()) == 2, counts


def test_a_costly_function_is_not_repeated_along_a_broadcast(device):
    counts = compiled_launches(lambda x, row: x * (row * 2).exp() - 1, [torch.randn(5, 7), torch.randn(7)], device)
    assert counts == {"fused(mul, exp)": 1, "fused(mul, sub)": 1}


def test_a_chain_ends_where_another_operator_needs_its_result(device):
    def function(x):
        first = x.sin() * 2
        return (first.cumsum(0) * first).cos()

    counts = compiled_launches(function, [torch.randn(5, 7)], device)
    assert counts.keys() == {"fused(sin, mul)", "aten::cumsum", "fused(mul, cos)"}


def test_the_gradients_of_selections_fill_no_tensors(device):
    def function(x):
        return x[:, 0] * x[:, -1] * x[:, 1]

    x = torch.randn(4, 3, 5, requires_grad=True)
    compiled = torch.compile(function, dynamic=True)
    assert_matches_cpu(function, [x], device, compiled)
    counts = launches(lambda x: compiled(x).sum().backward(), moved(x, device))
    assert any("where" in name for name in counts), counts
    assert counts.keys().isdisjoint({"aten::zero_", "aten::select_backward"}), counts


def test_results_keep_their_memory_format(device):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).to(device)
    kept, contiguous = torch.compile(lambda x: (x.sin() * 2, (x.cos() * 2).contiguous()))(x)
    assert kept.stride() == x.stride()
    assert contiguous.is_contiguous()


def test_options_and_defaults_reach_the_formulas(device):
    def function(x, y):
        steps = [
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: torch.sub(x, y, alpha=0.5),
            lambda x: F.elu(x, 2),
            lambda x: F.leaky_relu(x, 0.25),
            lambda x: F.softplus(x, beta=2),
            lambda x: x.logit(eps=0.1),
            lambda x: x.nan_to_num(0, posinf=1),
            lambda x: x - torch.div(y, 0.3, rounding_mode="floor") * y.round(decimals=1),
            lambda x: F.hardtanh(x, -2, 3),
            lambda x: x.clamp(max=y),
            lambda x: 2**x,
            F.silu,
            F.mish,
        ]
        for step in steps:
            x = step(x)
        return x

    inputs = [torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)]
    counts = compiled_launches(function, inputs, device)
    assert all(name.startswith("fused") for name in counts), counts


@pytest.mark.sim_only
def test_a_chain_runs_on_its_tensors_device_and_the_current_stream(device):
    second = torch.device(device.type, 1)
    compiled = torch.compile(lambda x: x.sin() * 2)
    with torch.Stream(second) as stream:
        result = compiled(torch.ones(3, device=second) * 3)
    stream.synchronize()
    assert result.device == second
    torch.testing.assert_close(result.cpu(), torch.full([3], 3.0).sin() * 2)


def many_inputs(*tensors):
    return math.prod(tensors[1:], start=tensors[0])


def many_outputs(x):
    return [x := x.sin() for _ in range(12)]


def many_numbers(x):
    for number in range(40):
        x = x * -1 if number % 2 else x - number
    return x


def many_instructions(x):
    for _ in range(12):
        x = torch.gcd(x, x * x - x)
    return x


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (many_inputs, [torch.full([3], 1.0 + number / 16) for number in range(20)]),
        (many_outputs, [torch.linspace(0, 1, 3)]),
        (many_numbers, [torch.arange(3.0)]),
        (many_numbers, [torch.arange(3)]),
        (many_instructions, [torch.tensor([12, 35])]),
    ],
)
def test_a_chain_is_split_at_the_limits_of_a_program(device, function, inputs):
    counts = compiled_launches(function, inputs, device)
    assert all(name.startswith("fused") for name in counts), counts
    assert sum(counts.values()) == 2, counts


def test_sizes_and_numbers_make_no_new_program(device):
    def function(x, rate):
        return (x * rate - x.size(0)).sin()

    compiled = torch.compile(function, dynamic=True)
    inputs = [(torch.ones(rows, 9, device=device), rows / 7) for rows in range(3, 7)]
    compiled(*inputs[0])
    with steady():
        results = [compiled(*it) for it in inputs]
    torch.testing.assert_close(moved(results, "cpu"), [function(*it) for it in moved(inputs, "cpu")])
    assert sum(launches(compiled, *inputs[-1]).values()) == 1


@pytest.mark.sim_only
def test_the_adapters_own_kernels_still_run(device):
    def function(x):
        return ((x.sin() * 2 + x).relu() * 3).cos()

    counts = compiled_launches(function, [torch.randn(5)], device)
    assert counts == {"fused(sin, mul)": 1, "aten::add.out": 1, "aten::relu": 1, "fused(mul, cos)": 1}


def named_operators(function, *arguments):
    with opdock.device.profile() as profile:
        result = function(*arguments)
        if result.requires_grad:
            result.sum().backward()
    return {row.kernel: row.launches for row in profile.operators if not row.kernel.startswith(("aten::", "fused"))}


@pytest.mark.parametrize(("dynamic", "inference"), [(False, False), (True, True)])
def test_named_operators_stay_whole(device, dynamic, inference):
    def function(x, weight):
        x = F.max_pool2d(F.group_norm(F.conv2d(x, weight), 2), 2)
        x = F.rms_norm(F.layer_norm(x, [3]), [3])
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True).softmax(-1)

    inputs = moved([torch.randn(2, 5, 8, 8).requires_grad_(), torch.randn(4, 5, 3, 3).requires_grad_()], device)
    with torch.inference_mode(inference):
        in_eager_mode = named_operators(function, *inputs)
        assert named_operators(torch.compile(function, dynamic=dynamic), *inputs) == in_eager_mode
    assert {"convolution", "group_norm", "layer_norm", "rms_norm", "attention", "softmax"} <= in_eager_mode.keys()


@pytest.mark.parametrize(
    ("query", "key", "mask"), [((3, 4), (5, 4), (3, 5)), ((2, 3, 4), (6, 1, 2, 5, 4), (5,))], ids=["2d", "broadcast"]
)
def test_attention_takes_the_shapes_that_it_does_in_eager_mode(device, query, key, mask):
    def function(query, key, mask):
        return F.scaled_dot_product_attention(query, key, key, mask)

    inputs = [torch.randn(shape, requires_grad=True) for shape in (query, key, mask)]
    compiled = torch.compile(function, dynamic=True)
    assert_matches_cpu(function, inputs, device, compiled)
    assert "attention" in named_operators(compiled, *moved(inputs, device))


def test_a_call_that_a_chain_declines_raises_eager_modes_error(device):
    compiled = torch.compile(lambda x, divisor: (x * 2) // divisor - 1)
    x = torch.arange(4, device=device)
    assert compiled(x, torch.tensor(2)).tolist() == [-1, 0, 1, 2]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, torch.tensor(0))


@pytest.mark.parametrize("foreach", [True, False])
def test_an_optimizers_step_is_fused(device, adapter, foreach):
    def optimizer_for(model):
        for number, parameter in enumerate(model.parameters()):
            parameter.grad = torch.linspace(-1, number, parameter.numel()).view_as(parameter).to(parameter)
        return torch.optim.AdamW(model.parameters(), 0.1, foreach=foreach)

    reference = nn.Linear(3, 4)
    model = copy.deepcopy(reference).to(device)
    step, reference_step = torch.compile(optimizer_for(model).step), optimizer_for(reference).step
    counts = launches(step)
    reference_step(), reference_step()
    torch.testing.assert_close(moved(model.state_dict(), "cpu"), dict(reference.state_dict()))
    # One launch for each parameter, but sim's own kernel for `add` splits the chain.
    whole, split = 2, 6 if foreach else 12
    if torch.__version__ >= "2.16":
        # It keeps each count of steps on the device, where that takes a chain of its own.
        whole, split = 4, 12 if foreach else 16
    assert sum(counts.values()) == (split if adapter == "sim" else whole), counts
