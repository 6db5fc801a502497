"""Batch norm on devices that have no kernel for it, and what its composites cost."""

import math

import batch_norm_cases as cases
import batch_norm_reference as bn
import pytest
import torch
from composite_routes import SLOW_KINDS, WaitSpy, cost, device_fixture
from primitives_support import assert_same, each, on

# `fixed` has no f64, and runs one instruction at a time.
device = device_fixture("fixed", *SLOW_KINDS)
each_way = cases.each_way

test_variance_survives_a_large_mean = cases.test_variance_survives_a_large_mean
test_an_empty_batch_changes_nothing = cases.test_an_empty_batch_changes_nothing
test_a_gradient_may_be_broadcast = cases.test_a_gradient_may_be_broadcast


@on("fixed", "bare", "sim without primitives")
@each_way
@each("dtype", [torch.float32, torch.float16, torch.bfloat16])
@each("parameter_dtype", [torch.float32, torch.float64])
def test_a_step_matches_torch(device, step, dtype, parameter_dtype):
    for shape, layout in ((17, 5, 3, 3), bn.contiguous), ((3, 20, 9), bn.channels_last), ((2, 3, 4, 5), bn.sliced):
        batch = bn.problem(shape, dtype, parameter_dtype=parameter_dtype)
        bn.assert_matches(step(device, batch, [layout] * 3, in_place=True), bn.reference(batch), batch)


@on("opencl")
def test_a_step_matches_torch_on_a_driver(device):
    batch = bn.problem((17, 5, 6, 7), torch.float32)
    bn.assert_matches(bn.whole_layer(device, batch), bn.reference(batch), batch)


@on("fixed", "bare")
@pytest.mark.parametrize("rows", [(0, 2), (3, 0, 1, 5)], ids=str)
def test_merging_parts_gives_the_whole_batch(device, rows):
    cases.test_merging_parts_gives_the_whole_batch(device, rows, torch.float32)


@pytest.mark.parametrize("outlying_rows", [1, 8])
def test_variance_survives_a_sample_that_is_unlike_the_rest(device, outlying_rows):
    x = torch.randn(64, 3, 50)
    x[:outlying_rows] += 1e4
    moments, count = cases.moments_of(device, x)
    torch.testing.assert_close(moments[2].double() / count, x.double().var([0, 2], correction=0), rtol=1e-5, atol=0)
    torch.testing.assert_close(moments[:2].double().sum(0), x.double().mean([0, 2]), rtol=1e-5, atol=0)


def test_a_constant_channel_has_no_variance_at_all_on_any_number_of_ranks(device):
    parts = [torch.full((rows, 1, 7), 12345.678) for rows in (11, 0, 3, 29)]
    moments, counts = map(torch.stack, zip(*(cases.moments_of(device, part) for part in parts), strict=True))
    results = dict(mean=torch.ones(1), invstd=torch.ones(1), count=torch.tensor([-1]))
    device.call("batch_norm_merge_moments", moments=moments, counts=counts.flatten(), **results)
    assert_same(results, dict(mean=parts[0][0, :, 0], invstd=torch.tensor([math.inf]), count=torch.tensor([301])))


def test_merging_no_ranks_gives_zeros(device):
    results = dict(mean=torch.ones(2), invstd=torch.ones(2), count=torch.tensor([-1]))
    device.call("batch_norm_merge_moments", moments=torch.ones(0, 3, 2), counts=torch.ones(0).long(), **results)
    assert not any(result.any() for result in results.values())


def test_parameters_of_f64_are_converted_exactly_without_f64(device):
    patterns = torch.randint(-(2**63), 2**63 - 1, [2000])
    edges = [0, 1e-320, 2**-126, 1 + 2**-24, 1 + 2**-24 + 2**-52, 1 + 3 * 2**-24, 2 - 2**-30, 3.4028235e38, 3.5e38]
    edges = torch.tensor([*edges, math.inf, math.nan], dtype=torch.float64)
    wide = torch.cat([edges, -edges, patterns.view(torch.float64), torch.randn(500).double() * math.pi])
    ones, narrowed = torch.ones(1, len(wide)), torch.empty(1, len(wide))
    device.call("batch_norm_elemt", input=ones, weight=wide, mean=0 * ones[0], invstd=ones[0], output=narrowed)
    # A subnormal result may be rounded twice.
    torch.testing.assert_close(narrowed[0], wide.float(), rtol=0, atol=2**-149, equal_nan=True)

    narrow = torch.cat([wide.float(), patterns.view(torch.float32)])[None]
    ones, widened = torch.ones_like(narrow), torch.empty(narrow.shape[1], dtype=torch.float64)
    device.call(
        "batch_norm_backward_reduce", grad_output=narrow, input=ones, mean=ones[0], invstd=ones[0], grad_bias=widened
    )
    assert_same(widened, narrow[0].double())


def test_an_empty_batch_keeps_every_digit_of_f64_buffers(device):
    batch = bn.problem((0, 3), torch.float32, parameter_dtype=torch.float64)
    batch.running_mean *= math.pi
    assert_same(bn.whole_layer(device, batch)["running_mean"], batch.running_mean)


@each_way
@each("dtype", [torch.float32, torch.float16])
def test_nothing_waits(step, dtype):
    spy = WaitSpy()
    step(spy, bn.problem((4, 3, 5), dtype))
    assert spy.waited and not any(spy.waited.values())


def test_a_devices_own_statistics_are_preferred():
    measured = cost(lambda device: cases.moments_of(device, torch.randn(64, 4, 50)))
    assert measured.work < 10


def test_a_step_takes_few_passes_and_no_new_programs():
    def step(shape):
        return cost(lambda device: bn.whole_layer(device, bn.problem(shape, torch.float16)))

    small, large = step((3, 5)), step((32, 6, 9, 11))
    assert large.work < 4.2 * 32 * 6 * 9 * 11 and large.scratch < 64 * 6
    assert large.launches <= 12 and large.programs == small.programs
