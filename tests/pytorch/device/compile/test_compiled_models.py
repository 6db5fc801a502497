"""Other people's models train compiled as they do in eager mode on the CPU. `make test-compile` runs these."""

import opdock
import pytest
import torch
from compiling import fresh_dynamo, graphs_compiled  # noqa: F401
from models import training, zoo

pytestmark = pytest.mark.with_primitives


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet", "unet", "transformer", "dlrm", "t5", "convnext"])
def test_a_model(device, name):
    task = zoo.task(name)
    with opdock.device.forbid_fallback():
        actual = training.train(task._replace(loss=torch.compile(task.loss)), device)
    training.assert_same_run(actual, training.train(task, "cpu"), 1e-2)
    assert graphs_compiled() > 0
