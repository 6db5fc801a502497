"""Meshes, FSDP2, DTensor and distributed checkpoints on two ranks, each bound to a device of its own."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import job
import opdock
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from job import equal, raises
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import shrink_group
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])


def new_model():
    """Its sizes do not all divide between the ranks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, steps, device="cpu", *, split_batch=False):
    for step in steps:
        batch = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
        model((batch.chunk(2)[RANK] if split_batch else batch).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_matches_one_process(state, steps):
    reference = new_model()
    initial = copy.deepcopy(reference.state_dict())
    train(reference, new_optimizer(reference), range(steps))
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}
    job.assert_same_training(whole, reference.state_dict(), initial, tolerance=1e-3)


def sharded_model(device, mesh=None):
    model, mesh = new_model().to(device), mesh or init_device_mesh(device.type, (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, new_optimizer(model)


def checkpoint_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def check_meshes_in_two_dimensions(device):
    for shape in [(2, 1), (1, 2)]:
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "model"))
        for name, size in zip(mesh.mesh_dim_names, shape, strict=True):
            tensor = torch.ones(1, device=device)
            dist.all_reduce(tensor, group=mesh[name].get_group())
            equal(tensor, [size])


def check_subgroups_of_a_bound_group(device):
    for alone in (dist.new_group([1]), dist.split_group(split_ranks=[[1]])):
        if alone is None:
            assert RANK != 1 and torch.__version__ < "2.14"
        else:
            assert dist.get_rank(alone) == (0 if RANK == 1 else -1)
    backwards = dist.split_group(split_ranks=[[1, 0]])
    gathered = torch.zeros(2, device=device)
    dist.all_gather(list(gathered.split(1)), torch.full((1,), float(RANK), device=device), backwards)
    equal(gathered, dist.get_process_group_ranks(backwards))

    hasty = dist.split_group(split_ranks=[[0, 1]], timeout=timedelta(seconds=4))
    if RANK == 0:
        with raises(dist.DistBackendError, "after 4 s waiting for rank 1"):
            dist.all_reduce(gathered, group=hasty)


def check_fsdp2(device):
    flat = init_device_mesh(device.type, (2,))
    replicated = init_device_mesh(device.type, (2, 1), mesh_dim_names=("replicate", "shard"))
    for mesh in (flat, replicated):
        model, optimizer = sharded_model(device, mesh)
        train(model, optimizer, range(3), device, split_batch=True)
        assert_matches_one_process(model.state_dict(), 3)


def check_fsdp2_with_a_gradient_divide_factor(device):
    layer = fully_shard(nn.Linear(3, 2, bias=False).to(device), mesh=init_device_mesh(device.type, (2,)))
    layer.set_gradient_divide_factor(16)
    layer(torch.full((1, 3), RANK + 1.0, device=device)).sum().backward()
    equal(layer.weight.grad.full_tensor(), torch.full((2, 3), 3 / 16))


def check_fsdp1(device):
    model = FullyShardedDataParallel(new_model(), device_id=device)
    train(model, new_optimizer(model), range(3), device, split_batch=True)
    assert_matches_one_process(model.state_dict(), 3)


def check_zero_redundancy_optimizer(device):
    model = nn.parallel.DistributedDataParallel(new_model().to(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
    train(model, optimizer, range(3), device, split_batch=True)
    assert_matches_one_process(model.module.state_dict(), 3)


def check_dtensors_move_between_placements(device):
    mesh, whole = init_device_mesh(device.type, (2,)), torch.arange(15.0).view(5, 3)
    placements = [Shard(0), Shard(1), Replicate()]
    for source in placements:
        for target in placements:
            equal(distribute_tensor(whole, mesh, [source]).redistribute(mesh, [target]).full_tensor(), whole)
    for target in placements:
        terms = DTensor.from_local((whole * (RANK + 1)).to(device), mesh, [Partial()])
        equal(terms.redistribute(mesh, [target]).full_tensor(), 3 * whole)


def check_tensor_parallelism(device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(new_model().to(device), init_device_mesh(device.type, (2,)), plan)
    train(model, new_optimizer(model), range(3), device)
    assert_matches_one_process(model.state_dict(), 3)


def check_a_checkpoint_saved_during_training_resumes(device):
    model, optimizer = sharded_model(device)
    train(model, optimizer, range(2), device, split_batch=True)
    saving = dcp.async_save(checkpoint_of(model, optimizer), checkpoint_id=FOLDER / "async")
    # The device's collectives go on until both ranks have saved.
    saved = torch.zeros(1, device=device)
    while saved.item() < 2:
        train(model, optimizer, [9], device, split_batch=True)
        dist.barrier()
        dist.all_reduce(saved.fill_(saving.done()))
    saving.result()

    model, optimizer = sharded_model(device)
    checkpoint = checkpoint_of(model, optimizer)
    dcp.load(checkpoint, checkpoint_id=FOLDER / "async")
    set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    train(model, optimizer, range(2, 4), device, split_batch=True)
    assert_matches_one_process(model.state_dict(), 4)


def check_a_sharded_checkpoint_loads_whole_on_the_cpu(device):
    model, optimizer = sharded_model(device)
    train(model, optimizer, range(2), device, split_batch=True)
    dcp.save(model.state_dict(), checkpoint_id=FOLDER / "sharded")
    whole = new_model().state_dict()
    dcp.load(whole, checkpoint_id=FOLDER / "sharded", no_dist=True)
    assert_matches_one_process(whole, 2)


def main():
    device = torch.device(opdock.register_device("sim").type, RANK)
    torch.accelerator.set_device_index(RANK)
    dist.init_process_group("opdock", timeout=timedelta(minutes=5), device_id=device)
    job.run(globals(), device)
    if RANK == 1:
        shrink_group([0])
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor)
        equal(tensor, [1])
    dist.destroy_process_group()
    print("all checks passed", flush=True)


main()
