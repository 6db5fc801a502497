"""Compares with torch's own CUDA operators, on torch's memory and stream.

On the stand-in, torch has no GPU. There the same code and the benchmarks are rehearsed on small CPU tensors, with
torch's CUDA calls replaced by objects of the same signatures. That finds slips in the scripts; it times nothing.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "benches/cuda"))
import batch_norm as bench
import embedding as embedding_bench
import harness

STAND_IN = "STAND_IN" in os.environ


def over_channels(values):
    return values.view(-1, 1, 1)


def stats(x, eps):
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_one_rank(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    running_mean.lerp_(means[0], momentum)
    running_var.lerp_((invstds[0] ** -2 - eps) * counts / (counts - 1), momentum)
    return means[0].clone(), invstds[0].clone()


def elemt(x, weight, bias, mean, invstd, eps):
    return ((x - over_channels(mean)) * over_channels(invstd * weight) + over_channels(bias)).to(x.dtype)


def backward_reduce(dy, x, mean, invstd, weight, *wanted):
    sum_dy, sum_dy_xmu = dy.float().sum((0, 2, 3)), (dy * (x - over_channels(mean))).sum((0, 2, 3))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    correction = over_channels(sum_dy) + (x - over_channels(mean)) * over_channels(invstd**2 * sum_dy_xmu)
    return ((dy - correction / counts.sum()) * over_channels(invstd * weight)).to(x.dtype)


@pytest.fixture(autouse=True)
def rehearsal(monkeypatch):
    if not STAND_IN:
        yield
        return
    for name in "Stream", "Event", "CUDAGraph", "set_stream", "get_device_name", "is_current_stream_capturing":
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.Stream.return_value.cuda_stream = 0
    torch.cuda.Event.return_value.elapsed_time.return_value = 1.0
    torch.cuda.is_current_stream_capturing.return_value = False
    for name, value in {"DEVICE": "cpu", "ROUNDS": 1, "CALLS": 1, "COPY_BYTES": 1024}.items():
        monkeypatch.setattr(harness, name, value)
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    # As kernels, so that torch checks each call against its operator's schema.
    library = torch.library.Library("aten", "IMPL")
    kernels = {"stats": stats, "gather_stats_with_counts": gather_one_rank, "elemt": elemt}
    for name, kernel in (kernels | {"backward_reduce": backward_reduce, "backward_elemt": backward_elemt}).items():
        library.impl(f"batch_norm_{name}", kernel, "CPU")
    yield
    del library


@pytest.mark.parametrize("dtype", bench.DTYPES)
@pytest.mark.parametrize("layout", bench.LAYOUTS)
@pytest.mark.parametrize("batch", [bench.LARGE_BATCH, bench.SMALL_BATCH])
@pytest.mark.parametrize(("channels", "side"), [(8, 7)] if STAND_IN else bench.SHAPES)
def test_resnet_layers_match_torch(channels, side, batch, layout, dtype):
    gpu = harness.Gpu()
    torch.manual_seed(0)
    case = bench.Case((batch, channels, side, side), bench.LAYOUTS[layout], bench.DTYPES[dtype])
    running = {name: tensor.clone() for name, tensor in case.take("running_mean running_var").items()}
    expected = case.torch_layer() | case.take("running_mean running_var")
    case.tensors |= running
    forward = case.take("input weight bias running_mean running_var output mean invstd count")
    gpu.device.call("sync_batch_norm_forward", **forward, momentum=bench.MOMENTUM, eps=bench.EPS)
    backward = case.take("grad_output input weight mean invstd count grad_input grad_weight grad_bias")
    gpu.device.call("sync_batch_norm_backward", **backward)
    for name, wanted in expected.items():
        # Torch's f32 sums are the less exact of the two.
        slack = 1e-4 * (case.elements**0.5 if name in ("grad_weight", "grad_bias") else 1)
        relative = max(1e-4, 2 * torch.finfo(wanted.dtype).eps)
        torch.testing.assert_close(case.tensors[name], wanted, rtol=relative, atol=slack, msg=f"{name}: {{}}".format)


@pytest.mark.skipif(STAND_IN, reason="needs a GPU")
@pytest.mark.parametrize("layout", bench.LAYOUTS)
def test_more_than_two_to_the_31_elements(device, layout):
    x = torch.empty(2, 8, 2**14, 2**13 + 8, dtype=torch.bfloat16, device="cuda", memory_format=bench.LAYOUTS[layout])
    x[0], x[1] = over_channels(torch.arange(8, device="cuda")), over_channels(torch.arange(8, device="cuda") + 2)
    results = {name: torch.empty(8, device="cuda") for name in ("mean", "invstd")}
    count = torch.zeros(1, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    device.call("sync_batch_norm_forward", input=x, output=x, count=count, **results)
    assert count.item() == x.numel() // 8
    assert results["mean"].tolist() == pytest.approx(range(1, 9))
    assert [(half.min().item(), half.max().item()) for half in x] == [(-1, -1), (1, 1)]


@pytest.mark.skipif(not STAND_IN, reason="on a GPU the benchmark itself runs")
def test_the_benchmark_runs(monkeypatch, capsys):
    for name, value in {"SHAPES": [(8, 3)], "BANDWIDTH_SHAPES": [(64, 8, 3)], "LARGE_BYTES": 9000}.items():
        monkeypatch.setattr(bench, name, value)
    bench.main()
    report = capsys.readouterr().out
    assert report.count("x8x3x3") == 12 + 4
    assert "not run" not in report


@pytest.mark.skipif(not STAND_IN, reason="a graph's scratch is torch's own memory on a GPU")
def test_the_benchmark_lends_scratch_to_a_graph():
    gpu = harness.Gpu()
    step = bench.Case((2, 8, 3, 3), torch.contiguous_format, torch.float32).our_layer(gpu)
    torch.cuda.is_current_stream_capturing.return_value = True
    # Host memory has no stream order, so here none is given back.
    with mock.patch.object(gpu, "scratch", Kept()) as scratch:
        step()
        gpu.device.synchronize()
    assert len(scratch) == scratch.frees == 2


@pytest.fixture
def small_tables(monkeypatch):
    for name, value in {"TABLES": 2, "ROWS": 50, "BATCH": 3, "WIDTHS": [8]}.items() if STAND_IN else []:
        monkeypatch.setattr(embedding_bench, name, value)


@pytest.mark.parametrize("distribution", ["uniform", "zipf"])
def test_an_embedding_step_matches_torch(small_tables, distribution):
    gpu = harness.Gpu()
    cases = []
    for _ in range(2):
        torch.manual_seed(0)
        cases.append(embedding_bench.Case(64, torch.float32, distribution))
        # Large enough for a wrong update to show.
        cases[-1].gradient *= 100
        cases[-1].joined_gradient *= 100
    ours, theirs = cases
    bags = {
        "weights": ours.joined.detach().split(embedding_bench.ROWS),
        "indices": ours.indices,
        "offsets": ours.offsets,
    }
    gpu.device.call("embedding_bags_forward", **bags, output=ours.output)
    update = {"grad_output": ours.gradient, "learning_rate": embedding_bench.LEARNING_RATE}
    gpu.device.call("embedding_bags_backward_apply", **bags, **update)
    expected = torch.cat(theirs.torch_step().split(embedding_bench.BATCH), dim=1)
    torch.testing.assert_close([ours.output, ours.joined], [expected, theirs.joined], rtol=1e-4, atol=5e-5)


@pytest.mark.skipif(not STAND_IN, reason="on a GPU the benchmark itself runs")
def test_the_embedding_benchmark_runs(small_tables, capsys):
    embedding_bench.main()
    report = capsys.readouterr().out
    assert report.count("width 8") == 4
    assert "not run" not in report


class Kept(dict):
    frees = 0

    def __delitem__(self, key):
        self.frees += key in self
