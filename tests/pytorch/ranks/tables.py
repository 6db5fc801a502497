"""Checks of TableBatchedEmbeddingBags that need ranks or a device."""

import copy

import opdock
import torch
import torch.distributed as dist
from job import equal, raises


def check_tables_on_the_device_match_the_cpu(device):
    for fused in (True, False):
        host = opdock.nn.TableBatchedEmbeddingBags([(4, 2), (5, 3)], optimizer="rowwise_adagrad", fused=fused)
        moved = copy.deepcopy(host).to(device)
        for bags, where in ((host, "cpu"), (moved, device)):
            indices, offsets = torch.tensor([[1, 1, 4], [0, 2, 3]], device=where)
            bags(indices, offsets).square().sum().backward()
            if not fused:
                bags.step()
        for name, expected in host.state_dict().items():
            assert torch.allclose(moved.state_dict()[name].cpu(), expected), name
        with raises(IndexError, "holds 6"):
            moved(indices + 5, offsets).sum().backward()
            # An asynchronous device reports it at the next wait.
            indices.cpu()


def check_ddp_averages_unfused_tables_and_leaves_fused_ones_alone(_device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = opdock.nn.TableBatchedEmbeddingBags([(4, 2)], lr=3, fused=False)
            self.shard = opdock.nn.TableBatchedEmbeddingBags([(4 + dist.get_rank(), 2)], lr=1)

        def forward(self, *bags):
            return self.shared(*bags) + self.shard(*bags)

    rank, model = dist.get_rank(), Model()
    shared, shard = (bags.split_embedding_weights()[0].zero_() for bags in (model.shared, model.shard))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(torch.tensor([rank]), torch.tensor([0, 1])).sum().backward()
    model.shared.step()
    assert torch.allclose(shared[:, 0], torch.tensor([-1.0, -1, -1, 0]))
    equal(shard[:, 0], [-(row == rank) for row in range(4 + rank)])
