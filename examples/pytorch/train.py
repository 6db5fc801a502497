"""Trains a small network with sync batch norm under DDP. Run: torchrun --nproc-per-node 2 train.py [ADAPTER]"""

import sys
from pathlib import Path

import opdock
import torch
import torch.distributed as dist
from torch import nn


def main(adapter: str | None) -> None:
    device = opdock.register_device(adapter) if adapter else torch.device("cpu")
    dist.init_process_group("opdock")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    lines = (Path(__file__).parents[1] / "digits/digits.csv").read_text().split()
    digits = torch.tensor([[int(field) for field in line.split(",")] for line in lines])
    images, labels = (digits[:, :64] / 16).view(-1, 1, 8, 8).to(device), digits[:, 64].to(device)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    model = nn.parallel.DistributedDataParallel(opdock.nn.convert_sync_batchnorm(network).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        for batch_images, batch_labels in zip(images.split(60), labels.split(60), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch_images[rank::ranks]), batch_labels[rank::ranks]).backward()
            optimizer.step()

    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    if rank == 0:
        print(f"accuracy on the training set, {ranks} ranks on {device}: {accuracy:.1%}")
    dist.destroy_process_group()
    sys.exit(0 if accuracy > 0.9 else "the network has not learnt the digits")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
