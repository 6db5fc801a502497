"""Checks that a failure is an exception on every rank, for three ranks. Each ends a group of its own."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from job import raises

SHORT = timedelta(seconds=0.3)


def check_ranks_that_disagree(_device):
    group, tensor = dist.new_group(), torch.ones(4, dtype=torch.int32 if dist.get_rank() == 1 else torch.float32)
    with raises(dist.DistBackendError, "(?=.*f32)(?=.*i32)"):
        dist.all_reduce(tensor, group=group)
    work = dist.barrier(group, async_op=True)
    with raises(dist.DistBackendError, "f32"):
        work.wait()
    with raises(RuntimeError, "f32"):
        work.get_future().wait()


def check_one_rank_is_refused(_device):
    group = dist.new_group()
    op = dist._make_nccl_premul_sum(2.0) if dist.get_rank() == 0 else dist.ReduceOp.SUM
    # Gloo carries no reason to another host.
    reason = "PREMUL_SUM takes floating-point" if os.environ["GROUP_RANK"] == "0" else "gloo"
    with raises(ValueError if dist.get_rank() == 0 else dist.DistBackendError, reason):
        dist.all_reduce(torch.ones(4, dtype=torch.int32), op, group=group)


def check_bad_sizes_are_refused(_device):
    with raises((ValueError, dist.DistBackendError), "expected 3 tensors"):
        dist.all_gather([torch.ones(2)] * 2, torch.ones(2), group=dist.new_group())
    with raises((ValueError, dist.DistBackendError), "add up to 5"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [1, 1, 3], group=dist.new_group())


def check_a_rank_that_never_comes(_device):
    group = dist.new_group(timeout=timedelta(seconds=4))
    if dist.get_rank() != 2:
        with raises(dist.DistBackendError, "rank 2"):
            dist.all_reduce(torch.ones(4), group=group)


def check_a_wait_with_a_timeout_can_be_repeated(_device):
    group, tensor = dist.new_group(), torch.ones(1)
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        with raises(dist.DistBackendError, "300 ms"):
            work.wait(SHORT)
    dist.barrier()
    work = work if dist.get_rank() == 0 else dist.all_reduce(tensor, group=group, async_op=True)
    assert work.wait() and tensor.item() == 3


def check_abort_ends_work_in_progress(_device):
    group = dist.new_group()
    if dist.get_rank() == 0:
        works = [dist.all_reduce(torch.ones(4), group=group, async_op=True), dist.irecv(torch.ones(4), 1, group)]
        group.abort()
        for work in works:
            with raises(dist.DistBackendError, "abort"):
                work.wait()
    dist.barrier()
    with raises(dist.DistBackendError, "abort"):
        dist.barrier(group)


def check_a_message_of_the_wrong_size(_device):
    group = dist.new_group()
    if dist.get_rank() == 0:
        with raises(dist.DistBackendError, "4 Float.*5 Float"):
            dist.send(torch.ones(4), 1, group)
            # A small send may be complete before the receiver looks at it.
            dist.recv(torch.ones(1), 1, group)
    elif dist.get_rank() == 1:
        with raises(dist.DistBackendError, "4 Float.*5 Float"):
            dist.recv(torch.ones(5), 0, group)


def check_a_message_that_never_comes(_device):
    group = dist.new_group()
    if dist.get_rank() == 0:
        with raises(dist.DistBackendError, "from rank 1.*300 ms"):
            dist.irecv(torch.ones(1), 1, group).wait(SHORT)


def check_a_forked_child_leaves_the_group_alone(_device):
    tensor, other = torch.ones(1), dist.new_group()
    # On rank 0 this is still running at the fork, on a thread that the child lacks.
    pending = dist.barrier(async_op=True) if dist.get_rank() == 0 else None
    if (child := os.fork()) == 0:
        try:
            for async_op in (False, True):
                with raises(Exception, "fork"):
                    dist.all_reduce(tensor, async_op=async_op)
            dist.group.WORLD.shutdown()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier(other)
    (pending or dist.barrier(async_op=True)).wait()
    dist.all_reduce(tensor)
    assert tensor.item() == 3


def check_a_group_destroyed_with_a_receive_pending(_device):
    group = dist.new_group()
    if dist.get_rank() == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        dist.destroy_process_group(group)
        with raises(dist.DistBackendError, "destroyed"):
            work.wait()
