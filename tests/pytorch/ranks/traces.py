"""Checks of what torch's profiler and flight recorder show, for three ranks."""

import pickle
import time

import torch
import torch.distributed as dist
from job import raises
from torch.profiler import ProfilerActivity, profile


def dump(*, stacks=False):
    options = {"backend": "opdock"} if torch.__version__ >= "2.15" else {}
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=stacks, **options))


def recorded(group, **options):
    return [entry for entry in dump(**options)["entries"] if entry["process_group"][0] == group.group_name]


def check_the_profiler_shows_the_wait_for_a_late_rank(device):
    rank, group, store = dist.get_rank(), dist.new_group(), dist.group.WORLD.get_group_store()
    delay = 0.1
    on_host, on_device = torch.ones(2, 3), torch.ones(4, device=device)
    calls = {
        "all_reduce": lambda: dist.all_reduce(on_host, group=group, async_op=True),
        "broadcast": lambda: dist.broadcast(on_host, 0, group, async_op=True),
        "recv": lambda: dist.irecv(on_device, 0, group) if rank == 1 else dist.isend(on_device, 1, group),
    }
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        for name, start in calls.items():
            if rank == 2 and name == "recv":
                continue
            # Rank 0 starts only a while after rank 1 has, however slow that is.
            if rank == 0:
                store.wait([f"profiled/{name}"])
                time.sleep(delay)
            work = start()
            if rank == 1:
                store.set(f"profiled/{name}", "")
            work.wait()
        dist.all_gather([torch.empty_like(on_device) for _ in range(3)], on_device, group)
    events = {event.name: event for event in profiler.events() if event.name.startswith("opdock:")}
    assert events["opdock:all_reduce"].input_shapes == [[2, 3]]
    assert events["opdock:all_gather"].input_shapes == [[4]]
    if rank == 1:
        for name in calls:
            assert events[f"opdock:{name}"].time_range.elapsed_us() >= delay * 1e6, name


def check_the_flight_recorder_retires_a_call_only_once_it_is_complete(device):
    rank, group = dist.get_rank(), dist.new_group([0, 2], group_desc="ends")
    if rank != 1:
        dist.broadcast(torch.ones(2, 3, device=device), 0, group)
    if rank == 0:
        work = dist.all_reduce(torch.ones(5, dtype=torch.int64), group=group, async_op=True)
        first, second = recorded(group, stacks=True)
        assert first["profiling_name"].endswith(":broadcast") and first["input_sizes"] == [[2, 3]] and first["retired"]
        assert second["profiling_name"].endswith(":all_reduce" if torch.__version__ >= "2.15" else ":allreduce")
        assert second["input_dtypes"] == ["Long"]
        assert second["collective_seq_id"] == first["collective_seq_id"] + 1
        # Torch 2.15 retires a call as it is issued.
        assert second["retired"] == torch.__version__.startswith("2.15.")
        assert any(frame["filename"] == __file__ for frame in second["frames"])
        config = dump()["pg_config"][group.group_name]
        assert (config["desc"], config["ranks"]) == ("ends", "[0, 2]")
    dist.barrier()
    if rank == 2:
        work = dist.all_reduce(torch.ones(5, dtype=torch.int64), group=group, async_op=True)
    if rank != 1:
        work.wait()
        # From torch 2.16 a callback retires it, which may run just after the wait.
        deadline = time.monotonic() + (10 if torch.__version__ >= "2.16" else 0)
        while not recorded(group)[-1]["retired"] and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [entry["retired"] for entry in recorded(group)] == [True, True]


def check_the_flight_recorder_keeps_a_failed_call(_device):
    group = dist.new_group()
    dist.barrier()
    group.abort()
    with raises(dist.DistBackendError, "abort"):
        dist.all_reduce(torch.ones(1), group=group)
    assert [entry["retired"] for entry in recorded(group)] == [False]
    with raises(dist.DistBackendError, "abort"):
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    assert recorded(group)[1]["retired"] == torch.__version__.startswith("2.15.")
