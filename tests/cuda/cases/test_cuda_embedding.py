"""The embedding cases of every device, and the edges of the CUDA kernels."""

import embedding_cases
import pytest
import torch
from embedding_cases import *  # noqa: F403
from embedding_reference import assert_close, make_case
from embedding_scale_cases import *  # noqa: F403
from embedding_workload import zipf_indices

NATIVE = 1


@pytest.fixture(autouse=True)
def nothing_runs_on_the_host(device):
    yield
    for name in "forward", "backward", "apply", "backward_apply":
        route = device.route(f"embedding_bags_{name}")
        assert (route.route, route.declined_calls) == (NATIVE, 0), name


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(100, 112))
def test_more_random_calls(device, seed):
    embedding_cases.test_random_calls_match_embedding_bag(device, seed)


@pytest.mark.sanitize
def test_more_sort_tiles_than_a_warp_scans_at_once(device):
    torch.manual_seed(0)
    case = make_case([(250, 2)], batch=1700, bag=80)
    assert len(case.indices) > 32 * 2048
    case.indices = zipf_indices(250, len(case.indices))
    reference, (rows, gradients) = case.reference(), case.backward(device, case.gradient())
    assert rows[0].tolist() == reference.rows[0]
    assert_close(gradients[0], reference.gradients[0][rows[0]])
