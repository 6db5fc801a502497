"""The layers' scratch does not grow with their data. `test_layers.py` runs this with a small limit."""

import os

import pytest
import torch
from layers_calls import CALLS
from layers_support import Meter, on
from layers_support import device as device

LIMIT = int(os.environ["OPDOCK_SCRATCH_BYTES"])


@on("host")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("name", CALLS)
def test_scratch_is_bounded(device, name, dtype):
    for batch, size in [(2, 16), (5, 16), (1, 40)]:
        operator, arguments = CALLS[name](batch, size, dtype)
        weight = arguments.get("weight", arguments.get("grad_weight")) if "convolution" in operator else None
        weight_copies = 0 if weight is None else 2 * 4 * weight.numel()
        with Meter(device) as meter:
            device.call(operator, **arguments)
        assert meter.peak <= LIMIT + weight_copies, f"{meter.peak} bytes for {batch} of size {size}"
        # An asynchronous device might hold all of them at once.
        assert meter.allocations <= 20
