"""Checks of every call of torch.distributed that succeeds, for three ranks."""

import copy
import time

import opdock
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from job import equal
from torch.distributed import ReduceOp
from torch.distributed._shard.sharded_tensor import Shard, ShardMetadata, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh

RANKS = range(3)
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def data(rank, *shape, dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def own(device, *shape, dtype=torch.float32):
    return data(dist.get_rank(), *shape, dtype=dtype).to(device)


def total(*shape):
    return sum(data(rank, *shape) for rank in RANKS)


def check_reductions(device):
    arithmetic = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul}
    arithmetic |= {ReduceOp.MIN: torch.minimum, ReduceOp.MAX: torch.maximum}
    bitwise = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]:
        for op, combine in (arithmetic if dtype in floats else arithmetic | bitwise).items():
            tensor = own(device, 37, dtype=dtype)
            dist.all_reduce(tensor, op)
            first, second, third = (data(rank, 37, dtype=dtype) for rank in RANKS)
            equal(tensor, combine(combine(first, second), third))
    tensor = own(device, 5) * 3
    dist.all_reduce(tensor, ReduceOp.AVG)
    assert torch.allclose(tensor.cpu(), total(5))
    tensor = own(device, 5, dtype=torch.complex64) * 1j
    dist.all_reduce(tensor)
    equal(tensor, total(5) * 1j)


def check_premultiplied_sums(device):
    rank = dist.get_rank()
    # Each rank has a factor of its own.
    expected = sum(data(other, 6) * 0.5 * (other + 1) for other in RANKS)
    number = 0.5 * (rank + 1)
    for factor in [number, torch.tensor([number]), torch.tensor([number], device=device)]:
        op = dist._make_nccl_premul_sum(factor)
        for dtype in [torch.float32, torch.bfloat16]:
            tensor = own(device, 6, dtype=dtype)
            dist.all_reduce(tensor, op, async_op=True).wait()
            equal(tensor, expected)
        tensor = own(device, 6)
        dist.reduce(tensor, 1, op)
        equal(tensor, expected if rank == 1 else data(rank, 6))

        whole, part = own(device, 6), torch.zeros(2, device=device)
        reduce_scatter_single(part, whole, op)
        equal(part, expected.chunk(3)[rank])
        part = torch.zeros(rank + 1, device=device)
        dist.reduce_scatter(part, list(whole.split([1, 2, 3])), op)
        equal(part, expected.split([1, 2, 3])[rank])
        equal(whole, data(rank, 6))


def check_gathering_a_sharded_tensor(device):
    rank = dist.get_rank()
    place = ShardMetadata([2 * rank], [2], f"rank:{rank}/{device}")
    whole = torch.zeros(6, device=device) if rank == 0 else None
    init_from_local_shards([Shard(own(device, 2), place)], 6).gather(0, whole)
    if rank == 0:
        equal(whole, torch.cat([data(other, 2) for other in RANKS]))


def check_shapes_and_strides(device):
    for shape in [(), (0,), (3, 0, 2), (3_000_001,)]:
        tensor = own(device, *shape)
        dist.all_reduce(tensor)
        equal(tensor, total(*shape))
    whole, expected = own(device, 6, 8), own("cpu", 6, 8)
    dist.all_reduce(whole[1:, ::2].t())
    expected[1:, ::2] = total(6, 8)[1:, ::2]
    equal(whole, expected)


def check_rooted_collectives(device):
    rank = dist.get_rank()
    for dtype in [torch.int16, torch.float32]:
        tensor = own(device, 7, dtype=dtype)
        dist.broadcast(tensor, 1)
        equal(tensor, data(1, 7))
    tensor = own(device, 7)
    dist.reduce(tensor, 2)
    equal(tensor, total(7) if rank == 2 else data(rank, 7))

    parts = [torch.empty(2, 3, device=device) for _ in RANKS] if rank == 1 else None
    dist.gather(own(device, 2, 3), parts, 1)
    for peer, part in enumerate(parts or []):
        equal(part, data(peer, 2, 3))
    tensor = torch.empty(3, 2, device=device).t()
    dist.scatter(tensor, parts, 1)
    equal(tensor, data(rank, 2, 3))
    if hasattr(dist, "gather_single"):
        whole = torch.empty(6, 3, device=device) if rank == 1 else None
        dist.gather_single(tensor, whole, 1)
        assert rank != 1 or torch.equal(whole.cpu(), torch.cat(parts).cpu())


def check_all_gather(device):
    for sizes in [(4, 4, 4), (2, 0, 5)]:
        parts = [torch.empty(size, 2, device=device) for size in sizes]
        dist.all_gather(parts, own(device, sizes[dist.get_rank()], 2))
        for peer, part in enumerate(parts):
            equal(part, data(peer, sizes[peer], 2))
    whole = torch.empty(3, 4, device=device)
    whole[dist.get_rank()] = own(device, 4)
    all_gather_single(whole.view(-1), whole[dist.get_rank()])
    equal(whole, torch.stack([data(peer, 4) for peer in RANKS]))


def check_reduce_scatter(device):
    rank = dist.get_rank()
    for sizes in [(2, 2, 2), (1, 0, 5)]:
        part = torch.empty(sizes[rank], device=device)
        dist.reduce_scatter(part, list(own(device, 6).split(sizes)))
        equal(part, total(6).split(sizes)[rank])
    part = torch.empty(2, 5, device=device)
    reduce_scatter_single(part, own(device, 6, 5))
    equal(part, total(6, 5).chunk(3)[rank])


def check_all_to_all(device):
    rank = dist.get_rank()
    received = torch.empty(6, 2, device=device)
    dist.all_to_all_single(received, own(device, 6, 2))
    equal(received, torch.cat([data(peer, 6, 2).chunk(3)[rank] for peer in RANKS]))

    # Rank 0 sends equal parts, so it may leave its sizes out.
    rows = [[2, 2, 2], [0, 1, 5], [3, 3, 0]]
    expected = [data(peer, 6, 2).split(rows[peer])[rank] for peer in RANKS]
    received = torch.empty(sum(map(len, expected)), 2, device=device)
    dist.all_to_all_single(received, own(device, 6, 2), list(map(len, expected)), rows[rank] if rank else None)
    equal(received, torch.cat(expected))
    parts = [torch.empty_like(part, device=device) for part in expected]
    dist.all_to_all(parts, list(own(device, 6, 2).split(rows[rank])))
    equal(torch.cat(parts), torch.cat(expected))


def check_coalesced_collectives(device):
    for where in [None, device]:
        tensors = [own(device, 3), own(device, 2, 4)]
        with dist._coalescing_manager(device=where, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        equal(tensors[0], total(3))
        equal(tensors[1], total(2, 4))
    gathered, parts = [torch.empty(size * 3, device=device) for size in (1, 4)], [own(device, 1), own(device, 4)]
    with dist._coalescing_manager():
        for whole, part in zip(gathered, parts, strict=True):
            all_gather_single(whole, part)
    equal(gathered[1], torch.cat([data(peer, 4) for peer in RANKS]))
    with dist._coalescing_manager():
        for whole, part in zip(gathered, parts, strict=True):
            reduce_scatter_single(part, whole)
    equal(parts[1], 3 * data(dist.get_rank(), 4))
    lists = [[torch.empty(size, device=device) for size in (1, 4)] for _ in RANKS]
    dist.group.WORLD.allgather_coalesced(lists, [own(device, 1), own(device, 4)]).wait()
    equal(lists[2][1], data(2, 4))


def check_asynchronous_work_keeps_its_order(device):
    tensors = [own(device, size) for size in range(1, 40)]
    works = [dist.all_reduce(tensor, async_op=len(tensor) % 5 != 0) for tensor in tensors]
    for work in reversed(works):
        assert work is None or (work.wait() and work.get_future().done())
    for tensor in tensors:
        equal(tensor, total(len(tensor)))


def check_asynchronous_work_does_not_block(_device):
    other, tensor = dist.new_group(), own("cpu", 3)
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        dist.barrier(other)
        work.wait()
        assert work.is_completed()
    else:
        dist.barrier(other)
        dist.all_reduce(tensor)
    equal(tensor, total(3))


def check_completed_work_needs_no_wait(device):
    # Freeing the input would order the streams.
    kept, parts = own(device, 4), [torch.zeros(4).to(device) for _ in RANKS]
    work = dist.all_gather(parts, kept, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    equal(parts[2], data(2, 4))


def check_a_callback_may_wait_for_another_collective(device):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    futures = [dist.all_reduce(own(device, size), async_op=True).get_future().then(again) for size in (100_000, 3)]
    equal(futures[0].wait(), 3 * total(100_000))
    equal(futures[1].wait(), 3 * total(3))


def check_sparse_all_reduce(_device):
    def sparse(rank):
        return torch.sparse_coo_tensor(
            [[4, 1, 4][: 2 * rank]], data(rank, 3, 2)[: 2 * rank], (6, 2), check_invariants=True
        )

    tensor = sparse(dist.get_rank())
    dist.all_reduce(tensor)
    equal(tensor.to_dense(), sum(sparse(rank).to_dense() for rank in RANKS))


def check_object_collectives(_device):
    rank, objects = dist.get_rank(), [None] * 3
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx"]
    objects = [{"from": rank}]
    dist.broadcast_object_list(objects, 2)
    assert objects == [{"from": 2}]
    gathered = [None] * 3 if rank == 0 else None
    dist.gather_object([rank] * rank, gathered, 0)
    dist.scatter_object_list(objects, gathered, 0)
    assert objects == [[rank] * rank]
    if rank == 0:
        dist.send_object_list(["hello"], 2)
    elif rank == 2:
        dist.recv_object_list(objects, 0)
        assert objects == ["hello"]


def check_subgroups(device):
    rank, outer, alone = dist.get_rank(), dist.new_group([0, 2]), dist.new_group([1])
    tensor = own(device, 4)
    dist.all_reduce(tensor, group=alone if rank == 1 else outer)
    equal(tensor, data(1, 4) if rank == 1 else data(0, 4) + data(2, 4))
    if rank != 1:
        tensor = own(device, 4)
        dist.broadcast(tensor, 2, group=outer)
        equal(tensor, data(2, 4))
        dist.destroy_process_group(outer)


def check_functional_collectives_and_device_mesh(_device):
    mesh = init_device_mesh("cpu", (1, 3), mesh_dim_names=("outer", "inner"))["inner"]
    assert dist.get_backend(mesh.get_group()) == "opdock"
    equal(functional.all_reduce(own("cpu", 6), "sum", mesh) + 0, total(6))
    gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
    equal(gather(own("cpu", 2), 0, mesh) + 0, torch.cat([data(peer, 2) for peer in RANKS]))
    scatter = getattr(functional, "reduce_scatter_single", functional.reduce_scatter_tensor)
    equal(scatter(own("cpu", 6), "sum", 0, mesh) + 0, total(6).chunk(3)[dist.get_rank()])
    exchanged = functional.all_to_all_single(own("cpu", 3), None, None, mesh)
    equal(exchanged + 0, [data(peer, 3)[dist.get_rank()] for peer in RANKS])


def check_sync_batch_norm_over_another_backend(device):
    # Torch's debugging wrapper is the only other backend that serves an opdock device.
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrapped = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    assert opdock._C.host_communicator_of(wrapped) is None
    results = []
    for group in (dist.group.WORLD, wrapped):
        input = own(device, 4, 5).requires_grad_()
        output = opdock.nn.SyncBatchNorm(5, process_group=group, device=device)(input)
        output.square().backward(input.detach())
        results.append(torch.stack([output.cpu(), input.grad.cpu()]))
    equal(*results)


def check_ddp_with_unused_and_sparse_parameters(_device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(5, 3, sparse=True), torch.nn.Linear(3, 1)
            self.unused = torch.nn.Linear(1, 1)

        def forward(self, indices):
            return self.head(self.table(indices)).square().mean()

    torch.manual_seed(0)
    reference = Model()
    model = copy.deepcopy(reference)
    parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    parallel(own("cpu", 4, dtype=torch.int64)).backward()
    reference(torch.cat([data(rank, 4, dtype=torch.int64) for rank in RANKS])).backward()
    assert torch.allclose(model.head.weight.grad, reference.head.weight.grad)
    assert torch.allclose(model.table.weight.grad.to_dense(), reference.table.weight.grad.to_dense())
    assert model.unused.weight.grad is None
