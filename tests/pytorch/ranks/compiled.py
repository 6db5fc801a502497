"""`torch.compile` with DDP, on batches of changing sizes, against eager mode on the CPU with the whole batch."""

import copy

import job
import opdock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

# Each rank's share of each batch.
SPLITS = [(3, 5), (7, 2), (4, 6)]


class Gated(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden * torch.sigmoid(1.7 * hidden)


def train(model, batches, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for (inputs, labels), sizes in zip(batches, SPLITS, strict=True):
        optimizer.zero_grad()
        # DDP averages over ranks, and the loss is to be the average over samples.
        (F.cross_entropy(model(inputs), labels, reduction="sum") * ranks / sum(sizes)).backward()
        optimizer.step()


def compare(reference, wrap, device):
    torch.compiler.reset()
    counters.clear()
    initial = copy.deepcopy(reference.state_dict())
    batches = [(torch.randn(sum(sizes), 8), torch.randint(4, (sum(sizes),))) for sizes in SPLITS]
    own = [
        [part.split(sizes)[dist.get_rank()].to(device) for part in batch]
        for batch, sizes in zip(batches, SPLITS, strict=True)
    ]
    model = opdock.nn.convert_sync_batchnorm(copy.deepcopy(reference)).to(device)
    train(wrap(model), own, dist.get_world_size())
    train(reference, batches, 1)
    job.assert_same_training(model.state_dict(), reference.state_dict(), initial, 1e-3)


def check_a_graph_for_each_bucket(device):
    # Dynamo splits the graph at DDP's buckets, of which the first would hold this whole model.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100

    def wrap(model):
        return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1e-4), dynamic=True)

    compare(nn.Sequential(Gated(8, 12), Gated(12, 4)), wrap, device)
    assert counters["aot_autograd"]["ok"] > 1


def check_sync_batch_norm_inside_ddp(device):
    def wrap(model):
        return DistributedDataParallel(torch.compile(model))

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = Gated(8, 12), nn.BatchNorm1d(12), Gated(12, 4)

        def forward(self, x):
            return self.last(self.norm(self.first(x)))

    compare(Network(), wrap, device)
    assert counters["aot_autograd"]["ok"] > 0


torch.manual_seed(0)
job.run(globals(), job.start())
dist.destroy_process_group()
