"""ResNet-18 with sync batch norm under DDP, on uneven batches, against torch's batch norm on the whole batch."""

import copy
import sys

import job
import opdock
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from small_resnet import small_resnet
from torch.nn.parallel import DistributedDataParallel


def train(model, batches, scale):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for images, labels in batches:
        optimizer.zero_grad()
        (F.cross_entropy(model(images), labels, reduction="sum") * scale).backward()
        optimizer.step()


def compare(make_model, device, dtype, splits, tolerance):
    rank, total = dist.get_rank(), sum(splits[0])
    torch.manual_seed(0)
    reference = make_model(num_classes=10).to(dtype)
    initial = copy.deepcopy(reference.state_dict())
    batches = [(torch.randn(total, 3, 40, 40, dtype=dtype), torch.randint(10, (total,))) for _ in splits]

    model = opdock.nn.convert_sync_batchnorm(copy.deepcopy(reference)).to(device)
    own = [[part.split(sizes)[rank].to(device) for part in batch] for batch, sizes in zip(batches, splits, strict=True)]
    # DDP averages over ranks, and the loss is to be the average over samples.
    train(DistributedDataParallel(model), own, dist.get_world_size() / total)
    train(reference, batches, 1 / total)
    worst = job.assert_same_training(model.state_dict(), reference.state_dict(), initial, tolerance)
    print(f"rank {rank}: {dtype} matches one process, within {worst:.1e} of each tensor's change", flush=True)


device = job.start()
make_model = small_resnet if "--small" in sys.argv else torchvision.models.resnet18
if "--no-f64" not in sys.argv:
    compare(make_model, device, torch.float64, [(3, 5), (7, 1)], 1e-8)
# One step only: in f32, an input of a ReLU may round to the other side of zero, and later steps amplify that.
compare(make_model, device, torch.float32, [(3, 5)], 5e-2)
dist.destroy_process_group()
