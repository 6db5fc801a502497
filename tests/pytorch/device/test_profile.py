"""`opdock.device.profile`."""

import opdock
import pytest
import torch
from opdock.device import OperatorTime, Profile


def routes_of(profile):
    return {row.operator: (row.route, row.kernel, row.calls) for row in profile.operators}


@pytest.mark.sim_only
def test_each_route_is_named_and_timed(device):
    data = torch.eye(4).to(device)
    norm = torch.nn.BatchNorm1d(4).to(device)
    with opdock.device.profile() as profile:
        torch.relu(torch.relu(data))
        torch.ops.aten.sin.out(data, out=torch.empty_like(data))
        torch.linalg.matrix_exp(data)
        norm(data)
    routes = routes_of(profile)
    assert routes["aten::relu"] == ("native", "aten::relu", 2)
    assert routes["aten::sin.out"] == ("primitives", "aten::sin.out", 1)
    assert routes["aten::linalg_matrix_exp"] == ("fallback", "aten::linalg_matrix_exp", 1)
    assert routes["sync_batch_norm_forward"] == ("composite", "sync_batch_norm_forward", 1)
    seconds = [row.seconds for row in profile.operators]
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] > 0
    assert dict(profile.kernels_to_write()).keys() == {"aten::linalg_matrix_exp", "sync_batch_norm_forward"}


@pytest.mark.sim_only
def test_a_call_that_the_kernel_declines_is_listed_where_it_ran(device):
    data = torch.ones(2, dtype=torch.double).to(device)
    with opdock.device.profile() as profile:
        torch.relu(data)
    assert [row.route for row in profile.operators] == ["primitives"]


def test_backward_is_included_and_profiles_do_not_nest_or_linger(device):
    loss = torch.ones(3).to(device).requires_grad_().tanh().sum()
    with opdock.device.profile() as profile:
        loss.backward()
        with pytest.raises(RuntimeError, match="running already"), opdock.device.profile():
            pass
    assert any(name.startswith("aten::tanh_backward") for name in routes_of(profile))
    loss.exp()
    with opdock.device.profile() as later:
        pass
    assert later.report() == "No operator ran on the device."


def test_the_next_kernel_is_the_one_that_would_take_over_the_most_time():
    rows = [
        OperatorTime("aten::mm", "primitives", "aten::mm", 5, 5, 4.0),
        OperatorTime("aten::relu", "native", "aten::relu", 1, 1, 2.0),
        OperatorTime("aten::var.correction", "primitives", "aten::var.correction", 1, 3, 1.5),
        OperatorTime("aten::convolution", "composite", "convolution", 1, 1, 1.0),
        OperatorTime("aten::convolution_backward", "composite", "convolution", 1, 1, 1.0),
        OperatorTime("aten::equal", "fallback", "aten::equal", 1, 1, 0.5),
    ]
    assert Profile(rows).kernels_to_write() == [("convolution", 2.0), ("aten::var.correction", 1.5)]
    assert Profile(rows).report().endswith("next is convolution, for 20% of the time.")
