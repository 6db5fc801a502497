"""Checks of splitting and shrinking, for three ranks. `sharding.py` has those that need `device_id`."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from job import equal, raises
from torch.distributed.distributed_c10d import SHRINK_ABORT, shrink_group


def members_of(group, device="cpu"):
    """Each member's `RANK`, in the group's order."""
    parts = [torch.zeros(1, device=device) for _ in range(group.size())]
    group.allgather([parts], [torch.tensor([float(os.environ["RANK"])], device=device)]).wait()
    return torch.cat(parts)


def keep_numbering_groups_in_step():
    """For the rank that a shrink leaves out, since torch counts the new group only on the others."""
    if torch.__version__ >= "2.14":
        dist.new_group([dist.get_rank()])


def check_a_split_has_its_ranks_and_fails_alone(device):
    members = [1] if dist.get_rank() == 1 else [0, 2]
    part = dist.group.WORLD.split_group(members, timeout=timedelta(seconds=77), group_name=f"part {members}")
    equal(members_of(part, device), members)
    dist.barrier()
    part.abort()
    equal(members_of(dist.group.WORLD, device), [0, 1, 2])


def check_a_split_leaves_a_rank_out(_device):
    part = dist.group.WORLD.split_group([1, 2], group_name="without 0")
    if dist.get_rank() == 0:
        assert part is None
    else:
        equal(members_of(part), [1, 2])
    dist.barrier()


def check_ranks_that_split_differently_are_told_at_once(_device):
    members = [0, 1, 2] if dist.get_rank() == 0 else [0, 1]
    if dist.get_rank() == 2:
        assert dist.group.WORLD.split_group(members, group_name="differs") is None
    else:
        with raises(dist.DistBackendError, f"splits off .* but rank {1 - dist.get_rank()} was given another list"):
            dist.group.WORLD.split_group(members, group_name="differs")
    with raises(ValueError, r"ranks \[0, 3\] from a group of 3"):
        dist.group.WORLD.split_group([0, 3], group_name="too far")
    equal(members_of(dist.group.WORLD.split_group([0, 1, 2], group_name="agreed")), [0, 1, 2])


def check_shrinking_does_not_wait_for_a_live_excluded_rank(_device):
    group = dist.new_group()
    if dist.get_rank() == 1:
        keep_numbering_groups_in_step()
        return
    pending = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    smaller = shrink_group([1], group, SHRINK_ABORT)
    with raises(dist.DistBackendError, "being shrunk|gloo"):
        pending.wait()
    equal(members_of(smaller), [0, 2])


def check_ranks_that_shrink_differently_are_told_and_may_try_again(_device):
    rank, group = dist.get_rank(), dist.new_group()
    if rank != 2:
        with raises(dist.DistBackendError, r"(?=.*keeps[a-z ]*\[0, 1\])(?=.*keeps[a-z ]*\[1, 2\])"):
            shrink_group([2] if rank == 0 else [0], group)
    dist.barrier()
    if rank == 2:
        keep_numbering_groups_in_step()
    else:
        equal(members_of(shrink_group([2], group)), [0, 1])


def go_on_after_a_death(last_words):
    """Ends rank 1, and makes the other two the default group."""
    # A rank that leaves a barrier and dies could fail that barrier on the others, so they say when they have left.
    store = dist.group.WORLD.get_group_store()
    store.set(f"ready for a death/{dist.get_rank()}", "")
    if dist.get_rank() == 1:
        store.wait([f"ready for a death/{rank}" for rank in (0, 2)])
        print(last_words, flush=True)
        os._exit(0)
    with raises(dist.DistBackendError, "rank 1|gloo"):
        dist.all_reduce(torch.ones(1))
    shrink_group([1], shrink_flags=SHRINK_ABORT)
    assert (dist.get_rank(), dist.get_world_size()) == (int(os.environ["RANK"]) // 2, 2)
    equal(members_of(dist.group.WORLD), [0, 2])
    dist.barrier()
