"""Checks that calls on the host and calls on a device do not wait for each other, for three ranks."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from job import equal, raises


def check_ranks_may_order_the_two_kinds_differently(device):
    on_host, on_device = torch.ones(2), torch.ones(3, device=device)
    if dist.get_rank() == 0:
        pending = dist.all_reduce(on_host, async_op=True)
    dist.all_reduce(on_device)
    dist.barrier()
    if dist.get_rank() != 0:
        pending = dist.all_reduce(on_host, async_op=True)
    pending.wait()
    equal(on_host, [3, 3])
    equal(on_device, [3, 3, 3])


def check_a_thread_on_the_host_runs_beside_training(device):
    # Its first call on the device comes while the thread is at work.
    group = dist.new_group()

    def on_host():
        for step in range(100):
            gathered = [None] * 3
            dist.all_gather_object(gathered, (step, dist.get_rank()), group)
            assert gathered == [(step, rank) for rank in range(3)]
            dist.barrier(group)

    with ThreadPoolExecutor() as threads:
        other = threads.submit(on_host)
        for step in range(100):
            tensor = torch.full((5,), step, device=device)
            dist.all_reduce(tensor, group=group)
            equal(tensor, [3 * step] * 5)
            dist.barrier(group)
        other.result()


def check_a_barrier_in_place_of_a_devices_collective_is_named(device):
    group, tensor = dist.new_group(), torch.ones(4, device=device)
    dist.all_reduce(tensor, group=group)
    dist.barrier()
    with raises(dist.DistBackendError, "(?=.*barrier)(?=.*all_reduce)"):
        dist.barrier(group) if dist.get_rank() == 1 else dist.all_reduce(tensor, group=group)


def check_a_failure_on_the_device_ends_a_wait_on_the_host(device):
    rank, group = dist.get_rank(), dist.new_group()
    pending = dist.all_reduce(torch.ones(1), group=group, async_op=True) if rank == 0 else None
    with raises(dist.DistBackendError, "(?=.*f32)(?=.*i32)"):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32).to(device), group=group)
    with raises(dist.DistBackendError, "i32"):
        pending.wait() if rank == 0 else dist.all_reduce(torch.ones(1), group=group)
