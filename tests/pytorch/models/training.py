"""Trains a task for a few steps, and compares two runs."""

import copy
import functools
from typing import NamedTuple

import torch

STEPS = 2
SGD = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01)


class Run(NamedTuple):
    losses: torch.Tensor
    # How far training moved each parameter and buffer.
    changes: dict[str, torch.Tensor]


def moved(batch, device):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def train(task, device, make_optimizer=SGD, *, autocast=None, scale=False, clip=False, steps=STEPS):
    device = torch.device(device)
    model, batch = copy.deepcopy(task.model).to(device).train(), moved(task.batch, device)
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=256, growth_interval=1, enabled=scale)
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            losses.append(task.loss(model, batch))
        scaler.scale(losses[-1]).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    initial = task.model.state_dict()
    changes = {name: value.cpu().double() - initial[name].double() for name, value in model.state_dict().items()}
    return Run(torch.stack(losses).detach().float().cpu(), changes)


def assert_same_run(actual, expected, tolerance):
    """Each tensor's error is measured against its change, or if that is only noise, against the typical change."""
    torch.testing.assert_close(actual.losses, expected.losses, rtol=tolerance, atol=0)
    typical = torch.stack([change.norm() for change in expected.changes.values()]).median()
    assert typical > 0
    for name, change in expected.changes.items():
        error = (actual.changes[name] - change).norm() / max(change.norm(), typical)
        assert error <= tolerance, f"{name} differs by {error:.1e} of its change"
