"""Checks groups of three ranks, of which one joins as release 1.0 does."""

from datetime import timedelta

import torch
import torch.distributed as dist
from job import equal
from opdock import _C

TIMEOUT = timedelta(minutes=1)


class StoreOfRelease1(dist.Store):
    """It drops the keys that release 1.0 does not set. A rank that uses it then joins only the groups that 1.0 does."""

    def __init__(self, store):
        super().__init__()
        self.store = store

    def set(self, key, value):
        assert not key.startswith("device_lane/")
        if not key.startswith(("device_lane_offer/", "monitored_barrier/")):
            self.store.set(key, value)

    def get(self, key):
        return self.store.get(key)

    def check(self, keys):
        return self.store.check(keys)

    def clone(self):
        return self.store.clone()


def join_and_reduce(name, old_rank, device):
    """Gives the backend, and the store that must outlive it."""
    store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    if dist.get_rank() == old_rank:
        store = StoreOfRelease1(store)
    backend = _C.make_backend(store, dist.get_rank(), 3, TIMEOUT, True, [0, 1, 2])
    for tensor in torch.ones(2), torch.ones(2, device=device):
        backend.allreduce([tensor]).wait()
        equal(tensor, [3, 3])
    return backend, store


def check_an_old_rank_joins_in_any_place(device):
    for old_rank in 0, 1:
        backend, _store = join_and_reduce(f"old rank {old_rank}", old_rank, device)
        if dist.get_rank() == old_rank:
            backend.barrier().wait()
        else:
            backend.monitored_barrier(2 * TIMEOUT)
        backend.shutdown()


def check_a_restart_may_bring_an_old_rank(device):
    for old_rank in None, 2:
        backend, _store = join_and_reduce("restart", old_rank, device)
        backend.shutdown()
