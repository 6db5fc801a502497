"""Batch norm fused with an addition and ReLU, against PyTorch in f64, on every route."""

import math
import random

import batch_norm_cases
import batch_norm_reference as bn
import fused_batch_norm_reference as fused
import pytest
import torch
from composite_routes import SLOW_KINDS, WaitSpy, cost, device_fixture
from fused_batch_norm_reference import CHANNELS, POSITIONS
from opdock_ctypes import OpdockError
from primitives_support import assert_same, each, on

device = device_fixture("cpu", "sim", *SLOW_KINDS)
each_packing = pytest.mark.parametrize("packing", [POSITIONS, CHANNELS], ids=["positions", "channels"])
LAYOUT_OF = {POSITIONS: bn.contiguous, CHANNELS: bn.channels_last}


def check_step(device, batch, packing, *arguments, **options):
    actual = fused.step(device, batch, packing, *arguments, **options)
    fused.assert_matches(actual, batch)
    fused.assert_mask_matches(actual["mask"], batch, packing)


@on("cpu")
@each_packing
@each("dtype", bn.DTYPES)
@each("has_residual", [True, False])
def test_tuned_layouts_match_torch(device, packing, dtype, has_residual):
    for shape in batch_norm_cases.SHAPES:
        batch = fused.with_residual(bn.problem(shape, dtype), has_residual)
        check_step(device, batch, packing, [LAYOUT_OF[packing]] * 4)


@on("cpu")
@each_packing
@each("shape", [(6, 72, 60, 64), (5, 75, 61, 71)])
def test_threads_share_a_large_batch(device, packing, shape):
    check_step(device, fused.with_residual(bn.problem(shape, torch.float32)), packing, [LAYOUT_OF[packing]] * 4)


@on("cpu", "sim", "fixed", "bare", "sim without primitives", *SLOW_KINDS)
def test_any_strides_and_either_mask_match_torch(device):
    rng = random.Random(0)
    for seed in range(200 if device.name == "cpu" else 12):
        shape = [rng.choice([4, 5]), rng.choice([1, 3, 8, 19]), *rng.choices([1, 2, 3, 4], k=rng.randrange(4))]
        dtype = rng.choice([dtype for dtype in bn.DTYPES if device.name != "fixed" or dtype != torch.float64])
        batch = bn.problem(shape, dtype, seed)
        batch.weight, batch.bias = rng.choice([batch.weight, None]), rng.choice([batch.bias, None])
        batch = fused.with_residual(batch, rng.random() < 0.7)
        packing, make_mask = rng.choice([POSITIONS, CHANNELS]), rng.choice([fused.natural_mask, fused.strided_mask])
        check_step(device, batch, packing, [bn.any_layout(rng)] * 4, make_mask, in_place=rng.random() < 0.5)


@on("opencl")
def test_a_step_matches_torch_on_a_driver(device):
    check_step(device, fused.with_residual(bn.problem((17, 5, 6, 7), torch.float32)), POSITIONS)


@each_packing
@each("dtype", bn.DTYPES)
def test_zero_and_values_that_are_not_finite_pass_as_in_torch(device, packing, dtype):
    values = torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, 1, -1], dtype=dtype)
    x, dy = (LAYOUT_OF[packing](part.repeat(2, 19, 1)) for part in torch.cartesian_prod(values, values).unbind(1))
    statistics = bn.statistics_dtype(dtype)
    identity = dict(input=x, mean=torch.zeros(19, dtype=statistics), invstd=torch.ones(19, dtype=statistics))
    output, grad_residual = torch.empty_like(x), torch.empty_like(x)
    mask = fused.natural_mask(fused.pack(x > 0, packing).shape, packing)
    device.call("fused_batch_norm_elemt", output=output, mask=mask, **identity)
    sums = dict(sum_dy=identity["mean"], sum_dy_xmu=identity["mean"], counts=torch.tensor([98]))
    device.call(
        "fused_batch_norm_backward_elemt", grad_output=dy, mask=mask, grad_residual=grad_residual, **identity, **sums
    )
    leaf = x.clone().requires_grad_()
    assert_same(output, x.relu())
    assert_same(grad_residual, torch.autograd.grad(leaf.relu(), leaf, dy)[0])


@each_packing
def test_masked_gradients_and_unused_bits_are_not_read(device, packing):
    batch = bn.problem((3, 19, 5, 7), torch.float32)
    is_kept = batch.x > 0
    mask = fused.pack(is_kept, packing) | ~fused.pack(torch.ones_like(is_kept), packing)
    x, dy = map(LAYOUT_OF[packing], (batch.x, batch.dy.masked_fill(~is_kept, math.nan)))
    sums = dict(sum_dy=torch.empty(19), sum_dy_xmu=torch.empty(19))
    statistics = dict(mean=torch.zeros(19), invstd=torch.ones(19))
    device.call("fused_batch_norm_backward_reduce", grad_output=dy, mask=mask, input=x, **statistics, **sums)
    masked = batch.dy * is_kept
    torch.testing.assert_close(sums["sum_dy"], masked.sum([0, 2, 3]), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(sums["sum_dy_xmu"], (masked * x).sum([0, 2, 3]), rtol=1e-5, atol=1e-4)


@each_packing
def test_each_result_may_be_asked_for_alone(device, packing):
    batch = fused.with_residual(bn.problem((3, 19, 5, 7), torch.float32))
    whole = fused.step(device, batch, packing, [LAYOUT_OF[packing]] * 4)
    call = bn.caller(device, whole)
    output = torch.zeros_like(whole["output"])
    call("fused_batch_norm_elemt", "input residual weight bias mean invstd", output=output)
    assert_same(output, whole["output"])
    for name in "grad_input", "grad_residual", "grad_weight", "grad_bias":
        alone = torch.zeros_like(whole[name])
        call("fused_batch_norm_backward", "grad_output mask input weight mean invstd count", **{name: alone})
        assert_same(alone, whole[name], name)


@each_packing
@each("shape", [(0, 3, 5), (2, 3, 0), (2, 0, 5)])
def test_an_empty_batch_changes_nothing(device, packing, shape):
    batch = fused.with_residual(bn.problem(shape, torch.float32))
    actual = fused.step(device, batch, packing)
    assert_same([actual["running_mean"], actual["running_var"]], [batch.running_mean, batch.running_var])
    assert not any(actual[name].any() for name in ("mean", "invstd", "grad_weight", "grad_bias"))


@on("cpu")
@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("mask", torch.zeros(2, 9, 1, dtype=torch.uint8), r"expected u8\[2, 9, 2\] or u8\[2, 2, 12\], got u8"),
        ("mask", torch.zeros(2, 9, 2, dtype=torch.bool), r"expected u8\[2, 9, 2\] or u8\[2, 2, 12\], got bool"),
        ("residual", torch.zeros(1, 9, 3, 4), r"expected f32\[2, 9, 3, 4\]"),
        ("residual", torch.zeros(2, 9, 3, 4).half(), r"expected f32\[2, 9, 3, 4\]"),
    ],
)
def test_a_wrong_argument_is_named(device, name, wrong, message):
    x, output = torch.ones(2, 9, 3, 4), torch.ones(2, 9, 3, 4)
    arguments = dict(input=x, output=output, mean=torch.ones(9), invstd=torch.ones(9), count=torch.tensor([0]))
    with pytest.raises(OpdockError, match=f"argument '{name}': {message}"):
        device.call("fused_batch_norm_forward", **arguments, **{name: wrong})
    assert output.eq(1).all()


def test_nothing_waits():
    spy = WaitSpy()
    fused.step(spy, fused.with_residual(bn.problem((4, 3, 5), torch.float16)), POSITIONS)
    assert spy.waited and not any(spy.waited.values())


def test_a_step_takes_few_launches_and_no_new_programs():
    def step(shape):
        return cost(lambda device: fused.step(device, fused.with_residual(bn.problem(shape, torch.float16)), POSITIONS))

    small, large = step((3, 5, 2)), step((32, 6, 9, 11))
    assert large.scratch < 1.1 * 32 * 6 * 9 * 11
    assert large.launches <= 16 and large.programs == small.programs
