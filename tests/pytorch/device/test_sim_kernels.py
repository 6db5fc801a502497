"""The torch operators that sim takes over."""

import opdock
import pytest
import torch
from opdock.device import _catalog
from torch.testing import assert_close

pytestmark = pytest.mark.sim_only


def in_place(first, second):
    first[1:].add_(second, alpha=-2)
    first[:, 1].fill_(3)
    return first.add_(first)


@pytest.mark.parametrize(
    "function",
    [
        lambda first, second: first + second,
        lambda first, second: first.t()[::2] + second[:2, None] + 1.5 + 2 + torch.tensor(3.0),
        lambda first, second: (first @ first.t()).relu(),
        lambda first, second: torch.mm(first[:, :0], first.t()[:0], out=second.new_empty(0)),
        lambda first, second: first.t().relu().nonzero(),
        lambda first, second: first[:0].nonzero(),
        in_place,
        lambda first, second: first.relu_(),
        lambda first, second: (first[1].relu_(), first)[1],
        lambda first, second: torch.ops.aten.relu.out(first, out=second.new_empty(0)),
        lambda first, second: torch.nonzero(first.relu(), out=second.new_empty(0, dtype=torch.long)),
    ],
)
def test_kernels_match_the_cpu_without_the_host(device, function):
    first, second = torch.randn(3, 4), torch.randn(4)
    with opdock.device.forbid_fallback():
        actual = function(first.to(device), second.to(device))
    assert_close(actual.cpu(), function(first, second))


def test_a_product_into_one_of_its_factors_uses_the_old_values(device):
    host = torch.randn(3, 3)
    data = host.to(device)
    with opdock.device.forbid_fallback():
        torch.mm(data, data, out=data)
    assert_close(data.cpu(), host @ host)


@pytest.mark.without_primitives
def test_a_declined_call_runs_on_the_host_with_the_kernels_reason(device, new_fallbacks):
    data = torch.tensor([-1, 2]).to(device)
    assert (data + 0.5).tolist() == [-0.5, 2.5]
    [fallback] = opdock.device.fallbacks()
    assert fallback.operator == "aten::add.out" and "sim computes only in f32" in fallback.reason
    with opdock.device.forbid_fallback(), pytest.raises(NotImplementedError, match="sim computes only in f32"):
        data.relu()


@pytest.mark.with_primitives
def test_a_declined_call_goes_on_to_the_primitives(device):
    data = torch.tensor([-1, 2]).to(device)
    with opdock.device.forbid_fallback():
        assert (data + 0.5).tolist() == [-0.5, 2.5] and data.relu().tolist() == [0, 2]


def test_more_dimensions_than_opdock_takes_run_on_the_host(device, new_fallbacks):
    assert torch.full((1,) * 20, -3.0).to(device).relu().item() == 0
    assert new_fallbacks() == {"aten::relu": 1}


def test_a_wrong_call_gets_torchs_error(device):
    data = torch.ones(2, 3).to(device)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x3 and 2x3\)"):
        torch.mm(data, data, out=torch.empty(2, 3, device=device))


def test_sim_uses_the_suggested_schemas(device):
    """Another adapter that follows the suggestion must not conflict with sim."""
    defined = [it for it in _catalog.operators(_catalog.registered[0]) if it.name.startswith("aten::")]
    assert len(defined) == 5
    assert [it.schema for it in defined] == [opdock.device.kernel_schema(it.name) for it in defined]
