"""`torch.profiler` and the legacy profiler."""

import json

import opdock
import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule


def device_times(profiler):
    return {row.key: row.device_time_total for row in profiler.key_averages() if row.device_type == DeviceType.CPU}


def kernels_of(profiler, operator):
    return [kernel.name for event in profiler.events() if event.name == operator for kernel in event.kernels]


def device_events(profiler):
    return [event for event in profiler.events() if event.device_type == DeviceType.PrivateUse1]


def test_each_operator_has_its_device_time(device):
    layer, data = torch.nn.Linear(16, 16).to(device), torch.ones(16, 16)
    with profile() as profiler, record_function("step"):
        layer(data.to(device)).tanh().sum().backward()
        layer.weight.grad.cpu()
    times = device_times(profiler)
    operators = ["aten::linear", "aten::addmm", "aten::tanh", "aten::sum", "aten::to", "step"]
    assert all(times[name] > 0 for name in [*operators, "aten::tanh_backward", "AddmmBackward0"]), times
    assert times["aten::t"] == 0 and times["aten::linear"] == times["aten::addmm"]
    assert kernels_of(profiler, "aten::addmm") == ["metered::matmul"]
    assert {"Memcpy HtoD", "Memcpy DtoH", "metered::map"} <= {event.name for event in device_events(profiler)}
    # Nothing is counted twice, or left without an operator.
    by_operator = sum(
        event.self_device_time_total for event in profiler.events() if event.device_type == DeviceType.CPU
    )
    assert by_operator == pytest.approx(sum(event.device_time_total for event in device_events(profiler)))
    assert "Self OPDOCK" in profiler.key_averages().table(sort_by="self_device_time_total")


def test_it_waits_only_on_a_device_that_cannot_time_events(device, adapter):
    data = torch.ones(4, device=device)
    with profile():
        before = opdock._C.device.wait_count()
        data.sin().cos()
        assert opdock._C.device.wait_count() - before == (4 if adapter == "sim-reduced" else 0)


@pytest.mark.sim_only
def test_the_trace_has_a_row_for_each_stream_and_an_arrow_for_each_launch(device, tmp_path):
    first, second, side = torch.ones(64, device=device), torch.ones(64, device="opdock:1"), torch.Stream()
    torch.opdock.synchronize()
    with profile() as profiler:
        first.sin()
        second.sin()
        with side:
            first.sin()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert [(event["pid"], event["tid"]) for event in kernels] == [(0, 0), (1, 0), (0, side.stream_id)]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert (names[0], names[1]) == ("opdock:0", "opdock:1")
    calls = {event["args"]["correlation"]: event for event in events if event["name"] == "opdock_dispatch"}
    arrows = {(event["ph"], event["id"]) for event in events if event.get("cat") == "ac2g"}
    for kernel in kernels:
        number = kernel["args"]["correlation"]
        assert {("s", number), ("f", number)} <= arrows
        assert kernel["dur"] > 0 and -100 < kernel["ts"] - calls[number]["ts"] < 600e6


def test_only_the_chosen_steps_and_activities_are_recorded(device):
    data, launches = torch.ones(4, device=device), []

    def count(profiler):
        launches.append(len(device_events(profiler)))

    with profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=2), on_trace_ready=count) as profiler:
        for _ in range(8):
            data.sin()
            profiler.step()
    for activity in (ProfilerActivity.CPU, ProfilerActivity.PrivateUse1):
        with profile(activities=[activity], on_trace_ready=count):
            data.sin()
    assert launches == [2, 2, 0, 1]


def test_memory_is_charged_to_the_operator(device):
    data = torch.ones(1024, device=device)
    with profile(profile_memory=True) as profiler:
        result = data.sin()
    assert {row.key: row.device_memory_usage for row in profiler.key_averages()}["aten::sin"] == result.nbytes


@pytest.mark.sim_only
def test_a_call_that_is_declined_or_falls_back_shows_what_ran(device):
    data = torch.eye(4, dtype=torch.double).to(device)
    with profile() as profiler, opdock.device.profile() as own_profile:
        torch.relu(data)
        torch.linalg.matrix_exp(data)
    names = [event.name for event in device_events(profiler)]
    assert names == ["metered::map", "Memcpy DtoH", "Memcpy HtoD"]
    assert kernels_of(profiler, "aten::linalg_matrix_exp") == names[1:]
    assert {row.route for row in own_profile.operators} == {"primitives", "fallback"}


def test_the_legacy_profiler(device):
    data = torch.ones(32, 32, device=device, requires_grad=True)
    with torch.autograd.profiler.profile(use_device="opdock") as profiler:
        (data @ data).tanh().sum().backward()
    times = device_times(profiler)
    assert all(times[name] > 0 for name in ["aten::mm", "aten::tanh", "aten::tanh_backward"]), times
    assert "Self OPDOCK" in profiler.key_averages().table()
