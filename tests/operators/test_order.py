"""`scan` and `sort` against PyTorch: the CPU's kernels, the composites and the fallback."""

import math
import random

import pytest
import torch
from composite_routes import SLOW_KINDS, WaitSpy, cost, device_fixture
from opdock_ctypes import OpdockError
from opdock_programs import REDUCTIONS
from primitives_support import ELEMENTS, FLOATS, Output, assert_same, each, edges, on, sample, scrambled

device = device_fixture("cpu", "sim", "fixed", *SLOW_KINDS)
with_f64 = on("cpu", "sim", *SLOW_KINDS)
SCANS = REDUCTIONS | {"log_sum_exp": 256}


def scan(device, reduction, values, dim, dtype=None):
    output = torch.empty_like(values, dtype=dtype)
    device.call("scan", input=values, dimension=dim, reduction=SCANS[reduction], output=output)
    return output


def sort(device, values, dim, descending=False, kept=None):
    results = {"values": values, "positions": values.long()}
    results = {name: torch.empty_like(it[(slice(None),) * dim + (slice(kept),)]) for name, it in results.items()}
    device.call("sort", input=values, dimension=dim, flags=descending, **results)
    return tuple(results.values())


def drawn(choices, shape):
    return choices[torch.randint(len(choices), shape)]


def random_shape(generator):
    """Also gives a dimension, which is the long one."""
    shape = [generator.randint(1, 3) for _ in range(generator.randint(1, 4))]
    dim = generator.randrange(len(shape))
    shape[dim] = generator.randint(1, generator.choice([6, 40, 300]))
    return shape, dim


def check_scan(device, generator, dtype):
    shape, dim = random_shape(generator)
    reduction = generator.choice(["sum", "product", "min", "max"])
    output_dtype = dtype if dtype.is_floating_point else generator.choice([dtype, torch.int64])
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    positions = None
    if reduction in ("min", "max"):
        values = drawn(edges(dtype), shape)
        expected, expected_positions = getattr(values.to(wide), f"cum{reduction}")(dim)
        positions = generator.choice([None, Output(torch.zeros(shape, dtype=torch.int64), generator)])
    elif reduction == "sum":
        values = sample(shape, dtype)
        expected = values.to(wide).cumsum(dim)
    else:
        values = drawn(torch.tensor([1, 1, 1, 1, 1, -1, 2, 0.5 if dtype.is_floating_point else 3]), shape)
        values = values.to(wide).to(dtype)
        expected = values.to(wide).cumprod(dim)
    in_place = output_dtype == dtype and generator.random() < 0.3
    output = Output(values.to(output_dtype), generator)
    arguments = dict(input=output.argument if in_place else scrambled(values, generator), output=output.argument)
    device.call(
        "scan", dimension=dim, reduction=SCANS[reduction], positions=positions and positions.argument, **arguments
    )
    case = f"{reduction} of {shape} along {dim}"
    assert_same(output.read(), expected.to(output_dtype), case)
    if positions:
        assert_same(positions.read(), expected_positions, case)


@each("dtype", [dtype for dtype in ELEMENTS if dtype != torch.float64])
def test_random_scans_match_torch(device, dtype):
    for seed in range(12):
        check_scan(device, random.Random(f"{dtype}{seed}"), dtype)


@with_f64
def test_random_scans_of_f64_match_torch(device):
    for seed in range(12):
        check_scan(device, random.Random(seed), torch.float64)


def test_scans_of_every_short_length(device):
    for length in range(70):
        values = sample((2, length))
        assert_same(scan(device, "sum", values, 1), values.cumsum(1), length)


@with_f64
@each("dtype", FLOATS)
def test_log_sum_exp_neither_overflows_nor_loses_infinities(device, dtype):
    values = torch.randn(5, 37) * torch.tensor([[1], [1000], [1], [1], [1]])
    values[2, :9], values[3, [5, 20]], values[4, 11] = -math.inf, math.inf, math.nan
    values = values.to(dtype)
    expected = values.double().logcumsumexp(1).to(dtype)
    torch.testing.assert_close(scan(device, "log_sum_exp", values, 1), expected, equal_nan=True)


@each("dtype", [torch.float32, torch.bfloat16])
def test_a_long_sum_loses_no_more_than_a_few_roundings(device, dtype):
    values = torch.full((100_003,), 0.1).to(dtype)
    tolerance = 16 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps / 2
    torch.testing.assert_close(
        scan(device, "sum", values, 0).double(), values.double().cumsum(0), rtol=tolerance, atol=0
    )


@each("dtype", ELEMENTS)
def test_random_sorts_match_torch(device, dtype):
    for seed in range(8):
        generator = random.Random(f"{dtype}{seed}")
        shape, dim = random_shape(generator)
        descending, kept = generator.random() < 0.5, generator.choice([shape[dim], generator.randint(1, shape[dim])])
        values = drawn(edges(dtype), shape)
        if dtype.is_floating_point:
            subnormal = torch.tensor(torch.finfo(dtype).tiny / 4, dtype=dtype)
            values = torch.where(torch.rand(shape) < 0.1, subnormal, values).copysign(torch.randn(shape).to(dtype))
        order = values.sort(dim=dim, descending=descending, stable=True).indices.narrow(dim, 0, kept)
        expected = {"values": values.gather(dim, order), "positions": order}
        names = generator.choice([["values"], ["positions"], ["values", "positions"]])
        outputs = {name: Output(torch.zeros_like(expected[name]), generator) for name in names}
        arguments = {name: output.argument for name, output in outputs.items()}
        device.call("sort", input=scrambled(values, generator), dimension=dim, flags=descending, **arguments)
        for name, output in outputs.items():
            actual, case = output.read(), f"{name}: {kept} of {shape} along {dim}"
            assert_same(actual, expected[name], case)
            assert_same(actual.signbit() | actual.isnan(), expected[name].signbit() | actual.isnan(), case)


@on("cpu", "sim")
def test_the_first_of_every_count(device):
    for length in [*range(10), 31, 32, 33]:
        values = sample((length, 2))
        expected = values.sort(dim=0, stable=True)
        for kept in range(length + 1):
            assert_same(sort(device, values, 0, kept=kept), tuple(it[:kept] for it in expected), (length, kept))


@on("cpu", "sim", "bare", "opencl")
def test_sampling_from_a_vocabulary(device):
    logits = torch.randn(2, 50_257)
    likeliest, words = sort(device, logits, 1, descending=True, kept=50)
    assert_same((likeliest, words), tuple(logits.topk(50)))
    shares = likeliest.softmax(1)
    torch.testing.assert_close(scan(device, "sum", shares, 1), shares.double().cumsum(1).float())


@on("cpu", "sim")
def test_the_most_dimensions_and_broadcast_inputs(device):
    values = sample([2, 1, 1, 3, *[1] * 10, 2, 1]).expand(2, 2, 1, 3, *[1] * 10, 2, 2)
    for dim in 1, 3:
        assert_same(sort(device, values, dim), tuple(values.sort(dim=dim, stable=True)))
        assert_same(scan(device, "sum", values, dim), values.cumsum(dim))


def test_no_lines(device):
    assert sort(device, torch.ones(0, 5), 1)[0].shape == scan(device, "max", torch.ones(0, 5), 1).shape == (0, 5)


def test_a_scan_takes_linear_work_and_logarithmic_launches():
    short, long = (cost(lambda device, n=n: scan(device, "sum", torch.ones(n), 0)) for n in (1003, 65_003))
    assert long.launches <= math.log2(65_003) + 3
    assert long.work < 1.1 * 65_003 and long.scratch < 0.4 * 4 * 65_003
    assert long.programs == short.programs and len(long.programs) == 3


def test_the_first_few_cost_much_less_than_a_whole_sort():
    def sorting(length, kept):
        return cost(lambda device: sort(device, torch.randn(length), 0, kept=kept))

    length = 2**14 - 5
    short, whole, few = sorting(100, 100), sorting(length, length), sorting(length, 8)
    assert whole.launches < 14**2 / 4 and whole.work < 14**2 / 12 * length and whole.scratch < 17 * length
    assert few.work < whole.work / 4 and few.scratch < 9 * length
    assert few.programs <= whole.programs == short.programs and len(whole.programs) <= 7


def test_neither_waits():
    spy = WaitSpy()
    sort(spy, scan(spy, "sum", torch.ones(99), 0), 0)
    assert spy.waited == {"scan": False, "sort": False}


@on("cpu")
@pytest.mark.parametrize(
    "name, changes, culprit",
    [
        ("scan", dict(input=torch.ones(())), "input"),
        ("scan", dict(dimension=2), "dimension"),
        ("scan", dict(reduction=2), "reduction"),
        ("scan", dict(reduction=256, input=torch.ones(2, 3).long(), output=torch.ones(2, 3).long()), "reduction"),
        ("scan", dict(output=torch.ones(2, 3).long()), "output"),
        ("scan", dict(positions=torch.ones(2, 3).long()), "positions"),
        ("sort", dict(dimension=-1), "dimension"),
        ("sort", dict(flags=2), "flags"),
        ("sort", dict(values=None), "values"),
        ("sort", dict(values=torch.ones(2, 4)), "values"),
        ("sort", dict(values=torch.ones(1, 3)), "values"),
        ("sort", dict(values=torch.ones(3)), "values"),
        ("sort", dict(positions=torch.ones(2, 2).long()), "positions"),
    ],
)
def test_a_bad_call_is_refused_by_name(device, name, changes, culprit):
    valid = dict(reduction=1, output=torch.ones(2, 3)) if name == "scan" else dict(values=torch.ones(2, 3))
    with pytest.raises(OpdockError, match=f"argument '{culprit}'"):
        device.call(name, **dict(input=torch.ones(2, 3), dimension=1) | valid | changes)
