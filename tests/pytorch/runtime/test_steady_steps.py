"""What the cache does for the models of the zoo.

Pinned memory is not counted: how much is in flight depends on how far the host runs ahead of the device.
"""

import pytest
import torch
from models import training, zoo

QUICK = {"resnet", "transformer", "dlrm"}
WARM_UP_STEPS = 7
# By adapter and model: what they reserve at most, where that is over 1.25 times the peak in use.
KNOWN_EXCESS = {
    ("sim-reduced", "unet"): 1.26,
    # On a CPU's driver, a product's scratch is most of these tiny models' peak. Among handles it must start a segment.
    ("opencl", "bart"): 1.6,
    ("opencl", "deberta"): 1.5,
    ("opencl", "mobilenet"): 1.45,
}


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.zoo] * (it not in QUICK)) for it in zoo.TASKS])
def test_a_steady_step_allocates_nothing_and_little_is_reserved(device, meter, adapter, name):
    model, batch, loss = zoo.task(name)
    model.to(device)
    optimizer = training.SGD(model.parameters())
    allocations = []
    for _ in range(WARM_UP_STEPS + 2):
        before = meter.allocations.device
        optimizer.zero_grad()
        loss(model, training.moved(batch, device)).backward()
        optimizer.step()
        allocations.append(meter.allocations.device - before)
    ratio = torch.opdock.max_memory_reserved() / torch.opdock.max_memory_allocated()
    print(f"{name}: reserved {ratio:.2f} times the peak in use; allocations in each step: {allocations}")
    assert allocations[WARM_UP_STEPS:] == [0, 0]
    assert ratio <= KNOWN_EXCESS.get((adapter, name), 1.25)
