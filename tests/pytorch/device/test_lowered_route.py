"""The route through the primitives."""

import contextlib
import ctypes
import itertools
import os
import struct
import subprocess
import sys

import opdock
import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.with_primitives

_unused_constants = itertools.count(0x5EED_0000_0000)


def programs_so_far():
    """Makes a program that is sure to be new, and gives its id."""
    constant, store, i64 = 4, 2, (0, 64, 1)
    code = b"".join(
        struct.pack("<iBBH4iqd", opcode, *i64, 0, 0, 0, 0, integer, 0)
        for opcode, integer in [(constant, next(_unused_constants)), (store, 0)]
    )
    library = ctypes.CDLL(str(opdock._library.FOLDER / "libopdock.so.1"))
    program = ctypes.POINTER(ctypes.c_uint64)()
    assert library.opdock_program_create(code, ctypes.c_int64(2), ctypes.byref(program)) == 0
    return program[1]


@contextlib.contextmanager
def steady():
    """Inside, nothing may fall back, wait for the device or make a program."""
    programs, waits = programs_so_far(), opdock._C.device.wait_count()
    with opdock.device.forbid_fallback():
        yield
    assert opdock._C.device.wait_count() == waits
    assert programs_so_far() == programs + 1


def test_the_probe_sees_a_wait_and_a_new_program(device):
    data = torch.ones(3, dtype=torch.int16, device=device)
    for unsteady in (data.cpu, lambda: torch.lcm(data, data.char())):
        with pytest.raises(AssertionError), steady():
            unsteady()


def test_numbers_and_sizes_are_not_part_of_a_program(device):
    def compute(size, number):
        x = torch.arange(size, device=device) * number + torch.tensor(number, dtype=torch.double)
        x = torch.sub(x, x.clamp(max=number), alpha=number).pow(number).masked_fill(x > number, number)
        return nn.functional.dropout(x, 1 / number).var() + torch.linspace(0, number, size, device=device).norm(number)

    compute(5, 2.5)
    with steady():
        for size in range(6, 9):
            compute(size, size + 0.25)


def test_a_number_is_not_uploaded(device):
    data = torch.ones(4, device=device)
    before = torch.opdock.memory_stats()["allocation.all.allocated"]
    data.mul_(2).sub_(torch.tensor(0.5, dtype=torch.double))
    assert torch.opdock.memory_stats()["allocation.all.allocated"] == before
    assert data.tolist() == [1.5] * 4


OPTIMIZERS = [
    (torch.optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.0, 0.5)}),
    (torch.optim.AdamW, {"weight_decay": 0.1, "maximize": True}),
    (torch.optim.Adagrad, {"weight_decay": 0.1, "lr_decay": 0.1}),
]


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS)
def test_a_step_with_clipping_and_a_schedule_is_steady_and_right(device, optimizer, options, form):
    def train(where, around):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 2)).to(where)
        batch = torch.randn(3, 4).to(where)
        updater = optimizer(model.parameters(), lr=0.1, **options, **{form: True})
        schedule = torch.optim.lr_scheduler.ExponentialLR(updater, 0.7)
        for step in range(5):
            with around() if step >= 2 else contextlib.nullcontext():
                updater.zero_grad()
                model(batch).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                updater.step()
                schedule.step()
        return [parameter.cpu() for parameter in model.parameters()]

    assert_close(train(device, steady), train("cpu", contextlib.nullcontext), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_scaler_skips_and_grows_without_a_wait(device, optimizer):
    def train(where, around):
        weight = nn.Parameter(torch.tensor([1.0, -2.0]).to(where))
        updater = optimizer([weight], lr=0.1, fused=True)
        scaler = torch.amp.GradScaler(torch.device(where).type, init_scale=8, growth_interval=2)
        history = []
        for step, factor in enumerate([1, float("inf"), 2, 3, float("nan"), 4]):
            with around() if step >= 2 else contextlib.nullcontext():
                updater.zero_grad()
                scaler.scale((weight.square() * factor).sum()).backward()
                scaler.step(updater)
                scaler.update()
            history.append([*weight.tolist(), scaler.get_scale()])
        return history

    assert_close(train(device, steady), train("cpu", contextlib.nullcontext), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.double, torch.uint16, torch.cdouble])
def test_every_dtype_is_filled_and_moved_through_views(device, dtype):
    def edit(tensor):
        tensor[:, 1] = 3 + 2j if dtype.is_complex else 3
        tensor[::2, 2].copy_(torch.arange(2).to(dtype))
        return tensor.t().contiguous()[1:, ::2].cpu()

    host = torch.arange(12).view(4, 3).to(dtype)
    with opdock.device.forbid_fallback():
        assert torch.equal(edit(host.to(device)), edit(host))


def test_a_column_is_transferred_without_its_gaps(device):
    matrix = torch.arange(64 * 1024.0).view(64, 1024).to(device)
    values = -torch.arange(64.0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        column = matrix[:, 1].cpu()
        matrix[:, 2] = values
    assert max(event.cpu_memory_usage for event in profile.events()) == column.nbytes
    assert column.tolist() == list(range(1, 64 * 1024, 1024)) and torch.equal(matrix.cpu()[:, 2], values)


def test_a_declined_call_is_counted_under_the_name_that_it_always_had(device, new_fallbacks):
    host = torch.tensor([1 + 2j])
    assert_close(host.to(device).sin().cpu(), host.sin())
    [fallback] = opdock.device.fallbacks()
    assert (fallback.operator, fallback.reason) == ("aten::sin.out", "the primitives have no ComplexFloat")
    with opdock.device.forbid_fallback(), pytest.raises(NotImplementedError, match=r"aten::sin.out.*forbidden"):
        host.to(device).sin()


@pytest.mark.sim_only
def test_the_adapters_kernel_comes_first_and_forcing_skips_both(device):
    script = """
import opdock, torch
x = torch.ones(2).to(opdock.register_device("sim"))
with opdock.device.profile() as profile:
    x + x, x + 1, x.sin(), x.sin_(), x.cos()
print(sorted((it.operator, it.route, it.calls) for it in profile.operators))
"""
    environment = os.environ | {"OPDOCK_FORCE_FALLBACK": "aten::sin.out"}
    output = subprocess.check_output([sys.executable, "-Wignore", "-c", script], env=environment, text=True)
    expected = [("aten::add.out", "native", 2), ("aten::cos", "primitives", 1), ("aten::sin.out", "fallback", 2)]
    assert output.strip() == str(expected)


@pytest.mark.sim_only
def test_a_device_without_f64_prints_converts_and_says_why_it_declines():
    script = """
import os, opdock, torch
device = opdock.register_device(os.path.join(os.environ["OPDOCK_BUILD"], "libopdock_fixed.so"))
with opdock.device.forbid_fallback():
    for host in (torch.randn(3, 2).t(), torch.randn(2000).bfloat16(), torch.randn(2000).double()):
        text = "".join(repr(host.to(device)).split())
        assert text.replace(",device='opdock:0'", "") == "".join(repr(host).split()), text
torch.ones(2, device=device).double()
print(opdock.device.fallback_report())
# That is all that torch means by a capability.
for dtype in torch.accelerator.get_device_capability()["supported_dtypes"]:
    assert torch.ones(2, device=device).to(dtype).to(torch.cfloat).tolist() == [1, 1], dtype
"""
    report = subprocess.check_output([sys.executable, "-Wignore", "-c", script], text=True)
    assert "which declined: fixed has no f64" in report
