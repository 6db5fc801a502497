"""Checks of changing a group's timeout, for three ranks."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from job import equal, raises

SHORT, LONG = timedelta(seconds=0.3), timedelta(minutes=5)
# Inside a host, and in gloo's words.
TIMED_OUT = "timed out after 0.3 s|Timed out waiting 300ms"


def check_a_longer_timeout_outlasts_a_late_rank(device):
    group, tensor = dist.new_group(), torch.ones(1, device=device)
    group.set_timeout(SHORT / 3)
    group.set_timeout(LONG)
    if dist.get_rank() == 2:
        time.sleep(SHORT.total_seconds())
    dist.all_reduce(tensor, group=group)
    equal(tensor, [3])


def check_a_shorter_timeout_ends_a_collective(device):
    group, tensor = dist.new_group(timeout=LONG), torch.ones(1, device=device)
    dist.all_reduce(tensor, group=group)
    dist.barrier()
    # With two hosts, this rank is alone on its own.
    if dist.get_rank() == 2:
        group.set_timeout(SHORT)
        with raises(dist.DistBackendError, TIMED_OUT):
            dist.all_reduce(tensor, group=group)


def check_a_shorter_timeout_ends_a_receive(device):
    group = dist.new_group(timeout=LONG)
    dist.barrier()
    if dist.get_rank() == 0:
        group.set_timeout(SHORT)
        with raises(dist.DistBackendError, "from rank 1.*300 ms"):
            dist.recv(torch.ones(1, device=device), 1, group)


def check_a_timeout_must_be_positive(_device):
    with raises(ValueError, "positive"):
        dist.group.WORLD.set_timeout(timedelta(0))
