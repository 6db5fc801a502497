"""The batch-norm cases that need ranks, each a real process. Use them as `batch_norm_cases` says.

The ranks are this file run as a program. They work through every scenario once for a device, and save the results.
"""

import ctypes as c
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import batch_norm_reference as bn
import fused_batch_norm_reference as fused
import pytest
import torch
from opdock_ctypes import BUILD, Device, check, fetch, lib

RANKS = 2
LAYOUTS = [bn.contiguous, bn.channels_last]
PACKINGS = [fused.POSITIONS, fused.CHANNELS]


def scenario(rows, shape, dtype=torch.float32, parameter_dtype=None, change=lambda x: x):
    batch = bn.problem((sum(rows), *shape), dtype, parameter_dtype=parameter_dtype)
    batch.x = change(batch.x)
    return SimpleNamespace(rows=rows, batch=batch)


def apart(x):
    """Mean 1e4 and spread 1, with the ranks' means a little apart."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return 1e4 + noise + torch.arange(len(x)).view(-1, 1, 1) / 4


def with_nan(x):
    x[-1, 2, 0] = torch.nan
    return x


ORDINARY = {
    "0 and 2 rows": scenario((0, 2), (5, 3)),
    "0 and 2 rows of f16": scenario((0, 2), (5, 3), torch.float16),
    "2 and 0 rows of bf16": scenario((2, 0), (5, 3), torch.bfloat16, torch.bfloat16),
    "1 and 3 rows": scenario((1, 3), (37, 7, 7)),
    "1 and 3 rows of f64": scenario((1, 3), (37, 7, 7), torch.float64),
    "1 element each": scenario((1, 1), (5,)),
    "a large mean": scenario((3, 5), (6, 300), change=apart),
}
SCENARIOS = ORDINARY | {
    "empty": scenario((0, 0), (5, 3)),
    "1 element in all": scenario((0, 1), (5,)),
    "ones": scenario((1, 1), (2, 40_000), torch.float16, torch.float16, torch.ones_like),
    "nan": scenario((2, 2), (5, 3), change=with_nan),
}
FUSED = {
    f"fused, {name}": SimpleNamespace(rows=case.rows, batch=fused.with_residual(case.batch))
    for name, case in ORDINARY.items()
    if name != "a large mean"
}


def run_rank(device_name, folder):
    rank, device = int(os.environ["RANK"]), Device(device_name)
    group = fetch(lib.opdock_group_create, c.c_void_p(), None)
    check(lib.opdock_group_attach(group, device.handle))
    results = {}
    for name, case in SCENARIOS.items():
        own = bn.rows_of(case.batch, sum(case.rows[:rank]), sum(case.rows[: rank + 1]))
        results[name] = bn.whole_layer(device, own, [LAYOUTS[rank]] * 3, group=group)
    for name, case in FUSED.items():
        own = fused.rows_of(case.batch, sum(case.rows[:rank]), sum(case.rows[: rank + 1]))
        results[name] = fused.step(device, own, PACKINGS[rank], [LAYOUTS[rank]] * 4, group=group)
    check(lib.opdock_group_destroy(group))
    torch.save(results, Path(folder, f"{rank}.pt"))


@functools.cache
def results_of_ranks(device_name):
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, __file__, device_name, folder]
        subprocess.run([BUILD / "opdock", "run", "-n", str(RANKS), "--", *rank], check=True)
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(RANKS)]


def combined(device, name):
    """The scenario's batch, and the ranks' results as one process would have them."""
    batch, ranks = (SCENARIOS | FUSED)[name].batch, [results[name] for results in results_of_ranks(device.name)]
    of_data = ranks[0].keys() & {"output", "grad_input", "grad_residual"}
    actual = {name: torch.cat([rank[name] for rank in ranks]) for name in of_data}
    actual |= {name: sum(rank[name] for rank in ranks) for name in ("grad_weight", "grad_bias")}
    for name in "mean", "invstd", "running_mean", "running_var", "count":
        torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0, equal_nan=True, msg=name)
        actual[name] = ranks[0][name]
    assert actual["count"].item() == bn.elements_per_channel(batch.x)
    return batch, actual


@pytest.mark.parametrize("name", ORDINARY)
def test_ranks_match_torch_on_the_concatenated_batch(device, name):
    batch, actual = combined(device, name)
    expected = bn.reference(batch)
    if name == "a large mean":
        # A device with only `batch_norm_stats` merges means that are rounded to f32.
        for loose in "invstd", "running_var":
            torch.testing.assert_close(actual[loose].double(), expected[loose], rtol=4e-4, atol=0)
        bn.assert_matches(actual, expected, batch, set(expected) - {"invstd", "running_var"})
    else:
        bn.assert_matches(actual, expected, batch)


@pytest.mark.parametrize("name", FUSED)
def test_fused_ranks_match_torch_on_the_concatenated_batch(device, name):
    batch, actual = combined(device, name)
    fused.assert_matches(actual, batch)


def test_every_rank_is_empty(device):
    batch, actual = combined(device, "empty")
    assert torch.equal(actual["running_mean"], batch.running_mean)
    assert torch.equal(actual["running_var"], batch.running_var)
    assert not any(actual[name].any() for name in ("mean", "invstd", "grad_weight", "grad_bias"))


def test_one_element_on_all_ranks(device):
    batch, actual = combined(device, "1 element in all")
    assert torch.equal(actual["running_var"], batch.running_var)
    assert torch.equal(actual["mean"], batch.x[0])
    assert all(result.isfinite().all() for result in actual.values())


def test_ranks_hold_more_elements_than_f16_can_count(device):
    batch, actual = combined(device, "ones")
    assert actual["mean"].tolist() == [1, 1]
    torch.testing.assert_close(actual["running_mean"], (0.9 * batch.running_mean.double() + 0.1).half())


def test_a_nan_on_one_rank_stays_in_its_channel(device):
    _, actual = combined(device, "nan")
    for name in "output", "grad_input":
        assert torch.equal(actual[name].isnan(), (torch.arange(5) == 2).view(1, 5, 1).expand(4, 5, 3)), name


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
