"""Random numbers from the primitives: their distributions, their independence and their seeds."""

import math

import opdock
import pytest
import torch
from torch import distributions
from torch.nn import functional

pytestmark = pytest.mark.with_primitives

COUNT = 20_000
# A right sampler passes a test at this many standard deviations for all but about one seed in a million.
DEVIATIONS = 5


@pytest.fixture(autouse=True)
def seeded_and_on_the_device(device):
    torch.manual_seed(0)
    with opdock.device.forbid_fallback():
        yield


def distance_from(cdf, samples):
    """Kolmogorov and Smirnov's statistic, times the root of the count."""
    ordered = samples.cpu().double().sort().values
    return (cdf(ordered) - (torch.arange(COUNT) + 0.5) / COUNT).abs().max() * math.sqrt(COUNT)


CONTINUOUS = {
    "uniform": (lambda x: x.uniform_(-2, 3), distributions.Uniform(-2, 3)),
    "normal": (lambda x: x.normal_(1, 2), distributions.Normal(1, 2)),
    "normal of tensors": (lambda x: torch.normal(x.fill_(1), x * 2), distributions.Normal(1, 2)),
    "log_normal": (lambda x: x.log_normal_(1, 0.5), distributions.LogNormal(1, 0.5)),
    "exponential": (lambda x: x.exponential_(3), distributions.Exponential(3)),
    "cauchy": (lambda x: x.cauchy_(1, 2), distributions.Cauchy(1, 2)),
    "gamma": (lambda x: torch._standard_gamma(x.fill_(2.5)), distributions.Gamma(2.5, 1)),
    "gamma below 1": (lambda x: torch._standard_gamma(x.fill_(0.5)), distributions.Gamma(0.5, 1)),
    "rrelu": (lambda x: functional.rrelu(x.fill_(-1), 0.25, 0.5, training=True), distributions.Uniform(-0.5, -0.25)),
    "all of i64": (lambda x: x.long().random_(-(2**63), None), distributions.Uniform(-(2.0**63), 2.0**63)),
    "most of i64": (lambda x: x.long().random_(-(2**63), 2**63 - 9), distributions.Uniform(-(2.0**63), 2.0**63)),
}


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(device, name, dtype):
    draw, distribution = CONTINUOUS[name]
    assert distance_from(distribution.cdf, draw(torch.zeros(COUNT, dtype=dtype, device=device))) < 2.7


DISCRETE = {
    "bernoulli": (lambda x: x.bernoulli_(0.3), [0.7, 0.3]),
    "bernoulli of a tensor": (lambda x: x.fill_(0.9).bernoulli(), [0.1, 0.9]),
    "never and always": (lambda x: x.bernoulli_(0) + 2 * x.bernoulli(1), [0, 0, 1]),
    "randint": (lambda x: torch.randint_like(x, -3, 4) + 3, [1 / 7] * 7),
    "bool": (lambda x: x.bool().random_(), [0.5, 0.5]),
    "geometric": (lambda x: x.geometric_(0.5).clamp(max=4), [0, 0.5, 0.25, 0.125, 0.125]),
    "dropout": (lambda x: functional.dropout(x + 3, 0.25), [0.25, 0, 0, 0, 0.75]),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(device, name):
    draw, chances = DISCRETE[name]
    counts = draw(torch.zeros(COUNT, device=device)).cpu().long().bincount(minlength=len(chances))
    for count, chance in zip(counts.tolist(), chances, strict=True):
        assert abs(count - COUNT * chance) <= DEVIATIONS * math.sqrt(COUNT * chance * (1 - chance))


def test_neighbours_and_calls_are_independent(device):
    first, second = (torch.randn(COUNT + 1, device=device).cpu() for _ in range(2))
    correlations = torch.stack([first[1:], first[:-1], second[1:]]).corrcoef() - torch.eye(3)
    assert correlations.abs().max() < DEVIATIONS / math.sqrt(COUNT)


def test_rounding_never_reaches_the_end_of_a_range(device):
    assert torch.rand(COUNT, dtype=torch.bfloat16, device=device).max() < 1


def test_a_seed_or_a_state_repeats_the_numbers_whatever_the_strides(device):
    state, cpu_state = torch.opdock.get_rng_state(), torch.get_rng_state()
    first = torch.rand(3, 5, device=device)
    assert not torch.equal(first, torch.rand(3, 5, device=device)) and torch.equal(cpu_state, torch.get_rng_state())
    torch.opdock.set_rng_state(state)
    assert torch.equal(first, torch.empty(5, 3, device=device).t().uniform_())
    assert torch.equal(first, torch.rand(3, 5, device=device, generator=torch.Generator(device).manual_seed(0)))


def test_dropouts_gradient_has_its_mask(device):
    x = torch.ones(100, device=device, requires_grad=True)
    result = functional.dropout(x, 0.5)
    result.sum().backward()
    assert torch.equal(x.grad, result) and not functional.dropout(x, 1).any()
