"""A Lightning run with sync batch norm on uneven batches, against plain torch on the whole batch.

Lightning starts the second rank itself. `--device` is `cpu`, or an adapter's name or path.
"""

import argparse
import copy

import job
import lightning.pytorch as pl
import opdock
import torch
import torch.nn.functional as F
from opdock.lightning import OpdockDDPStrategy, OpdockSyncBatchNorm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

SPLITS = [(3, 5), (7, 1), (4, 4)]
TOTAL = 8


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        features = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
        self.layers = nn.Sequential(*features, nn.Linear(16, 3))

    def loss(self, images, labels):
        return F.cross_entropy(self.layers(images), labels, reduction="sum") / TOTAL

    def train_dataloader(self):
        pairs = zip(batches, SPLITS, strict=True)
        own = [[part.split(sizes)[self.global_rank] for part in batch] for batch, sizes in pairs]
        return torch.utils.data.DataLoader(own, batch_size=None)

    def training_step(self, batch):
        self.trained_on = batch[0].device
        # DDP averages over ranks, and the loss is to be the average over samples.
        loss = self.loss(*batch) * self.trainer.world_size
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def compare(accelerator, strategy):
    torch.manual_seed(0)
    model = Classifier().double()
    reference, initial = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = reference.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        (loss := reference.loss(*batch)).backward()
        optimizer.step()

    trainer = pl.Trainer(
        accelerator=accelerator,
        strategy=strategy,
        devices=2,
        plugins=[OpdockSyncBatchNorm()],
        sync_batchnorm=True,
        use_distributed_sampler=False,
        max_epochs=1,
        precision="64-true",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model)
    assert model.trained_on.type == accelerator and model.trained_on.index in (None, trainer.local_rank)
    assert type(model.layers[1]) is nn.BatchNorm2d
    job.assert_same_training(model.state_dict(), reference.state_dict(), initial, 1e-9)
    assert abs(trainer.callback_metrics["loss"].item() - loss.item()) < 1e-6
    print(f"rank {trainer.global_rank}: {accelerator} matches one process", flush=True)


def counting_hook(calls, bucket):
    calls.append(bucket.index())
    return allreduce_hook(None, bucket)


parser = argparse.ArgumentParser()
parser.add_argument("--device", required=True)
parser.add_argument("--name", default="opdock", help="the device's, in torch")
torch.manual_seed(1)
batches = [(torch.randn(TOTAL, 2, 4, 4, dtype=torch.double), torch.randint(3, (TOTAL,))) for _ in SPLITS]
options = parser.parse_args()
kind = "cpu" if options.device == "cpu" else opdock.register_device(options.device, options.name).type
hook_calls = []
compare(kind, f"{options.name}_ddp")
compare(kind, OpdockDDPStrategy(find_unused_parameters=True, ddp_comm_state=hook_calls, ddp_comm_hook=counting_hook))
assert len(hook_calls) == len(SPLITS)
