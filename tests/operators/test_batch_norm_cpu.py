"""What is particular to the CPU adapter: large tensors, threads, fork and instruction sets."""

import ctypes as c
import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import batch_norm_reference as bn
import fused_batch_norm_reference as fused
import pytest
import torch
from opdock_ctypes import BUILD, Call, Device, DeviceInfo, OpdockError, check, fetch, lib

CONTIGUOUS, CHANNELS_LAST = [bn.contiguous] * 3, [bn.channels_last] * 3
# Enough work for several tasks, divided in each of the ways that there are.
LARGE = {
    "blocks of planes": ((9, 150, 14, 14), CONTIGUOUS),
    "blocks of tiny planes": ((70, 300, 2, 3), CONTIGUOUS),
    "blocks of the largest joined planes": ((20, 300, 4, 4), CONTIGUOUS),
    "blocks of two rows": ((2, 1100, 7, 7), CONTIGUOUS),
    "stripes of planes": ((7, 3, 150, 151), CONTIGUOUS),
    "stripes of rows": ((9, 70, 19, 19), CHANNELS_LAST),
    "stripes of short rows": ((3, 3, 150, 151), CHANNELS_LAST),
    "stripes of joined rows": ((27, 40, 33, 31), CHANNELS_LAST),
    "stripes of rows that are not joined": ((4, 320, 14, 14), CHANNELS_LAST),
    "stripes on one thread": ((4, 19, 91, 93), CONTIGUOUS),
    "blocks of columns": ((100, 2500), CONTIGUOUS),
    "blocks and stripes": ((10, 2100, 7, 7), CHANNELS_LAST),
    "mixed": ((5, 130, 19, 19), [bn.channels_last, bn.contiguous, bn.channels_last]),
    "sliced": ((3, 5, 9, 40, 41), [bn.sliced] * 3),
}
MAP_NORESERVE = 0x4000
RESULTS = ["output", "mean", "invstd", "running_mean", "running_var", "grad_input", "grad_weight", "grad_bias"]


def assert_same_bits(first, second, names=RESULTS):
    for name in names:
        assert torch.equal(first[name], second[name]), name


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_threads_and_fusion_change_no_bit(name, dtype):
    shape, layouts = LARGE[name]
    batch = bn.problem(shape, dtype)
    serial = bn.whole_layer(Device(threads=1), batch, layouts)
    bn.assert_matches(serial, bn.reference(batch), batch)
    assert_same_bits(serial, bn.whole_layer(Device(threads=7), batch, layouts))
    alone = fetch(lib.opdock_group_create, c.c_void_p(), None)
    assert_same_bits(serial, bn.whole_layer(Device(threads=2), batch, layouts, group=alone))
    check(lib.opdock_group_destroy(alone))


def natural_packing(x):
    return fused.CHANNELS if x.stride(1) == 1 else fused.POSITIONS


@pytest.mark.parametrize("name", LARGE)
def test_threads_and_masks_change_no_bit_of_the_fused_layer(name):
    shape, layouts = LARGE[name]
    layouts = [*layouts, layouts[0]]
    batch = fused.with_residual(bn.problem(shape, torch.float32))
    packing = natural_packing(layouts[0](batch.x))
    serial = fused.step(Device(threads=1), batch, packing, layouts)
    fused.assert_matches(serial, batch)
    fused.assert_mask_matches(serial["mask"], batch, packing)
    parallel = fused.step(Device(threads=7), batch, packing, layouts)
    assert_same_bits(serial, parallel, [*RESULTS, "mask", "grad_residual"])
    # With the other packing, tasks share bytes of the mask.
    other = fused.CHANNELS + fused.POSITIONS - packing
    fused.assert_mask_matches(fused.step(Device(threads=7), batch, other, layouts)["mask"], batch, other)


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts"),
    [
        ((32, 2048, 7, 7), torch.bfloat16, CONTIGUOUS),
        ((9, 3, 251, 251), torch.float32, CONTIGUOUS),
        ((8, 256, 28, 28), torch.float32, CHANNELS_LAST),
    ],
)
def test_outputs_large_enough_to_bypass_the_cache(shape, dtype, layouts):
    batch = bn.problem(shape, dtype)
    bn.assert_matches(bn.whole_layer(Device(), batch, layouts), bn.reference(batch), batch)


@pytest.mark.parametrize("layout", [bn.contiguous, bn.channels_last])
@pytest.mark.parametrize("shape", [(5, 280, 28, 28), (9, 624, 14, 14)])
def test_fused_outputs_large_enough_to_bypass_the_cache(shape, layout):
    batch = fused.with_residual(bn.problem(shape, torch.float32))
    packing = natural_packing(layout(batch.x))
    actual = fused.step(Device(), batch, packing, [layout] * 4)
    fused.assert_matches(actual, batch)
    fused.assert_mask_matches(actual["mask"], batch, packing)


@pytest.mark.parametrize("layout", [bn.contiguous, bn.channels_last])
@pytest.mark.parametrize("shape", [(1, 2, 200_000), (64, 40, 56)])
def test_an_outlier_at_the_start_of_a_constant_channel(shape, layout):
    x = torch.full(shape, 0.1)
    x[0, :, 0] = torch.linspace(100, 5000, shape[1])
    mean, invstd = torch.empty(2, shape[1])
    Device().call("batch_norm_stats", input=layout(x), eps=0.0, mean=mean, invstd=invstd)
    torch.testing.assert_close(invstd.double() ** -2, x.double().var((0, 2), correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("layout", [bn.contiguous, bn.channels_last])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_large_constant_channel_gives_its_bias_and_changes_no_other(dtype, layout):
    batch = bn.problem((9, 150, 14, 14), dtype)
    before = bn.whole_layer(Device(), batch, [layout] * 3)
    batch.x[:, 0] = 30_000
    after = bn.whole_layer(Device(), batch, [layout] * 3)
    assert (after["output"][:, 0] == batch.bias[0].to(dtype)).all()
    for name in "output", "grad_input":
        assert torch.equal(before[name][:, 1:], after[name][:, 1:])


@pytest.mark.parametrize("layout", [bn.contiguous, bn.channels_last])
def test_negative_strides(layout):
    batch = bn.problem((3, 20, 37), torch.float32)
    reversed_x, mean, invstd = layout(batch.x.flip(0, 1, 2)), torch.empty(20), torch.empty(20)
    call = Call(Device(), "batch_norm_stats", {"input": reversed_x, "eps": bn.EPS, "mean": mean, "invstd": invstd})
    descriptor = call.kept[1]
    descriptor.byte_offset = 4 * (reversed_x.numel() - 1)
    for dim in range(3):
        descriptor.strides[dim] *= -1
    call.dispatch()
    bn.assert_matches({"mean": mean, "invstd": invstd}, bn.reference(batch), batch, ["mean", "invstd"])


def test_offsets_past_32_bits():
    batch = bn.problem((2, 3, 50), torch.bfloat16)
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.bfloat16)
    x = memory.as_strided(batch.x.shape, (2**31 + 8, 50, 1)).copy_(batch.x)
    actual = {"output": x, "mean": torch.empty(3), "invstd": torch.empty(3)}
    others = {"weight": batch.weight, "bias": batch.bias, "eps": bn.EPS, "count": torch.tensor([0])}
    Device().call("sync_batch_norm_forward", input=x, **actual, **others)
    bn.assert_matches(actual, bn.reference(batch), batch, actual)


@pytest.mark.parametrize("layout", [bn.contiguous, bn.channels_last])
@pytest.mark.parametrize("dtype", bn.DTYPES, ids=str)
def test_nothing_is_read_past_the_end(dtype, layout):
    memory = torch.frombuffer(mmap.mmap(-1, 33 * mmap.PAGESIZE), dtype=torch.uint8)
    assert c.CDLL(None).mprotect(c.c_void_p(memory[-mmap.PAGESIZE :].data_ptr()), mmap.PAGESIZE, 0) == 0
    for size in range(1, 36):
        batch = bn.problem((5, size, size), dtype)
        ending = memory[: -mmap.PAGESIZE].view(dtype)[-batch.x.numel() :]
        x = ending.as_strided(batch.x.shape, layout(batch.x).stride()).copy_(batch.x)
        actual = {name: bn.blank((size,), bn.statistics_dtype(dtype)) for name in ("mean", "invstd")} | {"output": x}
        others = {"weight": batch.weight, "bias": batch.bias, "eps": bn.EPS, "count": torch.tensor([0])}
        Device().call("sync_batch_norm_forward", input=x, **actual, **others)
        bn.assert_matches(actual, bn.reference(batch), batch, actual)


@pytest.mark.parametrize(("counts", "cause"), [([3, -1], "got -1 at index 1"), ([2**62, 2**62], "overflows")])
def test_bad_counts_are_refused_with_nothing_written(counts, cause):
    outputs = {name: bn.blank((3,), torch.float32) for name in ("mean", "invstd", "running_mean")}
    gathered = {"means": torch.ones(2, 3), "invstds": torch.ones(2, 3), "counts": torch.tensor(counts)}
    with pytest.raises(OpdockError, match=f"'counts'.*{cause}"):
        Device().call("batch_norm_gather_stats_with_counts", momentum=0.1, **gathered, **outputs)
    assert all((output == bn.FILLER).all() for output in outputs.values())


@pytest.mark.parametrize("has_group", [False, True])
def test_the_layer_refuses_a_count_of_zero_with_nothing_written(has_group):
    group = fetch(lib.opdock_group_create, c.c_void_p(), None) if has_group else None
    x, statistic = torch.ones(2, 3), torch.ones(3)
    inputs = {"grad_output": x, "input": x, "mean": statistic, "invstd": statistic, "count": torch.tensor([0])}
    outputs = {"grad_input": bn.blank((2, 3), torch.float32), "grad_bias": bn.blank((3,), torch.float32)}
    with pytest.raises(OpdockError, match=r"'count'.*above 0"):
        Device().call("sync_batch_norm_backward", group=group, **inputs, **outputs)
    assert all((output == bn.FILLER).all() for output in outputs.values())
    if group:
        check(lib.opdock_group_destroy(group))


Task = c.CFUNCTYPE(None, c.c_void_p, c.c_int64)
ParallelFor = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_int64, Task, c.c_void_p)


def device_with(parallel_for):
    device = Device(threads=4)
    device.callback = ParallelFor(parallel_for)
    device.context.parallel_for = c.cast(device.callback, c.c_void_p)
    return device


@pytest.fixture(scope="module")
def job():
    """A step with several tasks, as a function of the device, and its results on one thread."""
    batch = bn.problem((9, 70, 19, 19), torch.float32)
    return lambda device: bn.whole_layer(device, batch), bn.whole_layer(Device(threads=1), batch)


def test_a_frameworks_threads_replace_ours(job):
    step, expected = job
    loops = []

    def backwards(_user, count, task, data):
        with ThreadPoolExecutor(3) as pool:
            loops.append(len(list(pool.map(lambda index: task(data, index), reversed(range(count))))))
        return 0

    assert_same_bits(step(device_with(backwards)), expected)
    assert len(loops) == 2 and min(loops) >= 4


def test_a_frameworks_failure_is_reported(job):
    with pytest.raises(OpdockError, match="parallel_for failed"):
        job[0](device_with(lambda *_: 1))


def test_concurrent_callers(job):
    step, expected = job
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(step, [Device(threads=3)] * 12):
            assert_same_bits(actual, expected)


def worker_states():
    stats = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
    return [stat.split()[2] for stat in stats if "(opdock-worker)" in stat]


def test_idle_workers_sleep(job):
    job[0](Device(threads=3))
    deadline = time.monotonic() + 60
    while len(worker_states()) < 2 or any(set(worker_states()) != {"S"} for _ in range(20)):
        assert time.monotonic() < deadline, worker_states()
        time.sleep(0.01)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_alone():
    x, results = torch.randn(9, 70, 361), torch.zeros(2, 70)
    call = Call(Device(threads=3), "batch_norm_stats", {"input": x, "mean": results[0], "invstd": results[1]})
    call.dispatch()
    expected = results.tolist()
    results.zero_()
    if (child := os.fork()) == 0:
        try:
            call.dispatch()
            os._exit(0 if results.tolist() == expected and len(os.listdir("/proc/self/task")) == 1 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


# Without torch, which is slow to import and has threads of its own.
PROBE = """
import ctypes as c, os, struct, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:int(sys.argv[2])])
lib, device, kept = c.CDLL(sys.argv[1]), c.c_void_p(), []
lib.opdock_last_error.restype = c.c_char_p
def check(status):
    if status:
        sys.exit(lib.opdock_last_error().decode())
def tensor(*shape):
    kept.extend([c.create_string_buffer(4 << 20), (c.c_int64 * len(shape))(*shape)])
    return struct.pack("PiiiBBHPPQ", c.addressof(kept[-2]), 1, 0, len(shape), 2, 32, 1, c.addressof(kept[-1]), 0, 0)
check(lib.opdock_device_find(b"cpu", c.byref(device)))
context = struct.pack("QP56x", 72, device.value)
check(lib.opdock_batch_norm_stats(context, tensor(16, 64, 1024), c.c_double(1), tensor(64), tensor(64)))
print(len(os.listdir("/proc/self/task")))
"""


def probe(processors, **variables):
    """Runs one call in a new process, which prints how many threads it then has."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, "-c", PROBE, BUILD / "libopdock.so", str(processors)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_default_follows_omp_num_threads_and_the_affinity_mask():
    assert int(probe(2).stdout) == 2
    assert int(probe(2, OMP_NUM_THREADS="1").stdout) == 1
    assert int(probe(2, OMP_NUM_THREADS="1,2").stdout) == 1
    assert int(probe(2, OMP_NUM_THREADS="64").stdout) == 2
    assert int(probe(1).stdout) == 1
    assert "ignoring OMP_NUM_THREADS" in probe(2, OMP_NUM_THREADS="many").stderr


def instruction_sets():
    """What this processor has, best first."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "avx2": {"avx2", "fma", "f16c"}}
    return [name for name, needed in needs.items() if needed <= flags] + ["portable"]


@pytest.mark.parametrize("name", ["sse9", *sorted({"avx512", "avx2"} - set(instruction_sets()))])
def test_an_instruction_set_that_is_missing_is_an_error(name):
    message = f'OPDOCK_CPU_ISA: expected one that this processor has ({", ".join(instruction_sets())}), got "{name}"'
    assert message in probe(1, OPDOCK_CPU_ISA=name).stderr


def test_the_description_names_the_instruction_set():
    description = fetch(lib.opdock_device_describe, DeviceInfo(), Device().handle).description.decode()
    assert f"({os.environ.get('OPDOCK_CPU_ISA') or instruction_sets()[0]})" in description
