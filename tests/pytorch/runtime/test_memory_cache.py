"""The caches of device and pinned memory, held to what the adapter itself sees."""

import mmap
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

KIB, MIB = 1 << 10, 1 << 20


def block(device, size):
    return torch.empty(size, dtype=torch.uint8, device=device)


def test_freed_memory_is_kept_until_the_cache_is_emptied(device, meter):
    kept, dropped = block(device, 1000), block(device, MIB)
    address = dropped.data_ptr()
    del dropped
    assert block(device, MIB).data_ptr() == address and meter.allocations.device == 2
    stats = torch.accelerator.memory_stats()
    assert stats["allocated_bytes.all.current"] == 1024 and stats["requested_bytes.all.current"] == kept.nbytes
    assert stats["num_device_alloc"] == stats["segment.all.current"] == 2 and stats["allocation.all.allocated"] == 3
    assert torch.accelerator.memory_reserved() == meter.bytes.device == MIB + 1024

    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved() == meter.bytes.device == 1024
    assert torch.accelerator.max_memory_reserved() == torch.accelerator.max_memory_allocated() == MIB + 1024
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_reserved() == 1024
    free, total = torch.accelerator.get_memory_info()
    assert total - free == 1024


def test_an_emptied_cache_does_not_stay_in_the_adapters_pool(device, meter):
    # The memory of every adapter that is tested is this process's.
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    block(device, 128 * MIB).copy_(torch.ones(128 * MIB, dtype=torch.uint8))
    before = resident()
    torch.opdock.empty_cache()
    assert before - resident() > 100 * MIB


def test_a_segment_is_split_and_joined_again(device, meter):
    block(device, 64 * KIB)
    parts = [block(device, 16 * KIB).fill_(value) for value in range(4)]
    assert [part.cpu().unique().tolist() for part in parts] == [[0], [1], [2], [3]]
    del parts[0], parts[-1]
    torch.opdock.empty_cache()
    assert torch.opdock.memory_stats()["inactive_split_bytes.all.current"] == 32 * KIB
    del parts
    block(device, 64 * KIB)
    assert meter.allocations.device == 1 and torch.opdock.memory_stats()["inactive_split.all.current"] == 0


def test_growing_sizes_leave_no_trail(device, meter):
    for size in range(1, 100):
        block(device, size * 8 * KIB)
    assert torch.opdock.max_memory_reserved() <= 1.25 * torch.opdock.max_memory_allocated()


def test_storages_can_be_sliced_and_resized(device, meter):
    block(device, 64 * KIB)
    data = torch.arange(256, dtype=torch.uint8).to(device)
    part = block(device, 0).set_(data.untyped_storage()[16:20])
    assert part.data_ptr() == data[16:].data_ptr() and (part + 1).tolist() == [17, 18, 19, 20]
    del part
    assert data.resize_(5000)[:256].tolist() == list(range(256))


@pytest.mark.sim_only
def test_threads_and_streams_never_share_a_live_block(device, meter):
    def churn(seed):
        choices, live = random.Random(seed), []
        with torch.Stream() if seed % 2 else torch.opdock.default_stream():
            for mark in range(250):
                expected = torch.full((choices.choice([1, 70, 300, 1000, 9000]),), 1000 * seed + mark)
                live.append((expected.to(device).clone(), expected))
                if len(live) > choices.randrange(30):
                    actual, expected = live.pop(choices.randrange(len(live)))
                    assert actual.cpu().equal(expected)
                if mark % 100 == 99:
                    torch.opdock.empty_cache()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    torch.opdock.empty_cache()
    assert meter.bytes.device == torch.opdock.memory_stats()["active_bytes.all.current"] == 0


def test_a_block_goes_only_to_its_own_stream(device, meter):
    data, side = torch.full((64,), 5.0).to(device), torch.Stream()
    with side:
        temporary = data.clone()
        result = temporary.clone()
        address = temporary.data_ptr()
        del temporary
    assert torch.zeros(64).to(device).data_ptr() != address
    side.synchronize()
    assert result.tolist() == [5] * 64


@pytest.mark.sim_only
@pytest.mark.parametrize("has_room", [True, False])
def test_record_stream_keeps_a_block_from_being_overwritten(device, meter, has_room):
    """With room the cache grows, and the streams overlap. Without, the block's own stream waits for the other."""
    ballast = block(device, MIB if has_room else 0)
    data, side = torch.full((1024,), 5.0).to(device), torch.Stream()
    with side:
        result = torch.empty_like(data)
        for _ in range(20):
            result.copy_(data)
    data.record_stream(side)
    address = data.data_ptr()
    del data
    stats = torch.opdock.memory_stats()
    assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"] + 4096
    reuser = torch.zeros(1024).to(device)
    assert (reuser.data_ptr() != address) == has_room
    side.synchronize()
    assert result.tolist() == [5] * 1024
    if has_room:
        assert block(device, 4096).data_ptr() == address
    del ballast


def test_a_refused_allocation_is_tried_again_without_the_cache(device, meter):
    with torch.Stream():
        block(device, 4 * MIB)
    meter.limit.device = 5 * MIB
    data = block(device, 3 * MIB)
    stats = torch.opdock.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"], meter.bytes.device) == (1, 0, data.nbytes)


def test_a_full_device_is_served_from_what_is_cached(device, meter):
    block(device, MIB)
    pin = block(device, KIB)
    meter.limit.device = MIB
    parts = [block(device, 255 * KIB) for _ in range(4)]
    assert torch.opdock.memory_allocated() == pin.nbytes + sum(part.nbytes for part in parts)


def test_running_out_gives_the_figures_and_the_device_goes_on(device, meter):
    block(device, 4 * MIB)
    held = block(device, 3 * MIB)
    meter.limit.device = 5 * MIB
    figures = (
        r"opdock:0 is out of memory\. Tried to allocate 2\.00 MiB\. It has [\d.]+ GiB, of which [\d.]+ GiB is free\. "
        r"3\.00 MiB is allocated by PyTorch, and 1024\.00 KiB is reserved by it but unallocated\. .*meter has run out"
    )
    with pytest.raises(torch.OutOfMemoryError, match=figures):
        block(device, 2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(device, 2**63 - 1)
    assert torch.opdock.memory_stats()["num_ooms"] == 2
    del held
    assert block(device, 5 * MIB)[:2].fill_(7).tolist() == [7, 7]


@pytest.mark.sim_only
def test_scratch_memory_is_cached_and_can_run_out(device, meter):
    images, filters = torch.ones(1, 3, 12, 12, device=device), torch.ones(16, 3, 5, 5, device=device)
    output_bytes = 4 * 16 * 8 * 8
    meter.limit.device = meter.bytes.device + output_bytes
    with pytest.raises(torch.OutOfMemoryError, match="scratch_allocate: opdock:0 is out of memory"):
        torch.conv2d(images, filters)
    meter.limit.device = MIB
    torch.conv2d(images, filters)
    before = meter.allocations.device
    assert torch.conv2d(images, filters).cpu().unique().tolist() == [75] and meter.allocations.device == before


def test_pinned_memory_is_reused(device, meter):
    for step in range(5):
        uploaded = torch.full((1000,), step).pin_memory().to(device, non_blocking=True)
        downloaded = uploaded.to("cpu", non_blocking=True)
        torch.opdock.synchronize()
        assert downloaded.is_pinned() and downloaded.tolist() == [step] * 1000
        del downloaded
    assert meter.allocations.pinned <= 2
    torch.opdock.synchronize()
    torch.accelerator.empty_host_cache()
    assert meter.bytes.pinned == 0


@pytest.mark.sim_only
@pytest.mark.parametrize("through_numpy", [False, True])
def test_pinned_memory_is_not_reused_while_it_is_copied(device, meter, through_numpy):
    data, pinned = block(device, 500), torch.full((1000,), 5, dtype=torch.uint8).pin_memory()
    source = torch.from_numpy(pinned.numpy()[500:]) if through_numpy else pinned[500:]
    with torch.Stream():
        for _ in range(20):
            data.copy_(source, non_blocking=True)
    del pinned, source
    torch.zeros(1000, dtype=torch.uint8, pin_memory=True)
    torch.opdock.synchronize()
    assert data.tolist() == [5] * 500


def test_pinned_memory_is_tried_again_without_the_cache(device, meter):
    torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
    meter.limit.pinned = meter.bytes.pinned + MIB
    assert torch.empty(2 * MIB, dtype=torch.uint8, pin_memory=True).is_pinned()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(4 * MIB, dtype=torch.uint8, pin_memory=True)


WITHOUT_CACHE = """
import os, opdock, pytest, torch
os.environ["OPDOCK_MEMORY_CACHE"] = "maybe"
with pytest.raises(ValueError, match="OPDOCK_MEMORY_CACHE must be 'on' or 'off', got 'maybe'"):
    opdock.register_device("sim")
os.environ["OPDOCK_MEMORY_CACHE"] = "off"
data = torch.ones(3, device=opdock.register_device("sim"))
side = torch.Stream()
side.wait_stream(torch.accelerator.current_stream())
with side:
    result = data + data
data.record_stream(side)
del data
torch.accelerator.synchronize()
assert result.tolist() == [2, 2, 2] and torch.accelerator.memory_reserved() == result.nbytes
"""


@pytest.mark.sim_only
def test_the_cache_can_be_turned_off():
    subprocess.run([sys.executable, "-c", WITHOUT_CACHE], check=True)
