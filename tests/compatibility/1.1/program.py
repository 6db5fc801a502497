"""What 1.1 added to the Python package that python_api.txt cannot list, as a user's program has it."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import opdock
import opdock.huggingface
import opdock.lightning
import torch
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import StrategyRegistry

assert opdock.device.autoload("./no_such_adapter.so", "absent") is None
assert not torch.absent.is_available() and torch.absent.device_count() == 0
assert "no_such_adapter" in torch.absent.why_unavailable()

device = opdock.register_device("sim", name="acme")
properties = torch.acme.get_device_properties(0)
assert (properties.adapter, properties.adapter_device) == ("sim", "sim:0")
assert properties.name and properties.description and properties.total_memory > 0
assert properties.features >= {"pinned_memory", "asynchronous", "streams", "events"}

stored = torch.load(Path(__file__).with_name("device_tensor.pt"))
assert stored.device == torch.device("acme:1") and stored.tolist() == [1, 2, 3]

square = torch.eye(2).to(device)
with opdock.device.profile() as profile:
    square.relu().cos().softmax(1).matrix_exp()
assert {row.route for row in profile.operators} <= {"native", "composite", "primitives", "fallback"}

for name in "opdock", "acme":
    assert name in AcceleratorRegistry and {f"{name}_single", f"{name}_ddp"} <= set(StrategyRegistry)
opdock.huggingface.enable()
extras = importlib.metadata.metadata("opdock").get_all("Provides-Extra")
assert set(extras) >= {"check", "huggingface", "lightning", "torchrec"}

with tempfile.TemporaryDirectory() as folder:
    check = [sys.executable, "-m", "opdock", "check", "sim", "--kernel=map", "--operator=neg", "--dtype=f32"]
    check += ["--samples=1", "--seed=7", "--timeout=100", "--capture=captures", "--junit=report.xml", "--json"]
    report = json.loads(subprocess.check_output(check, cwd=folder))
    assert "<testcase " in Path(folder, "report.xml").read_text()
assert report["passed"] is True and report["seed"] == 7
assert set(report["device"]) >= {"name", "kind", "description", "adapter"}
assert set(report["counts"]) >= {"passed", "declined", "skipped", "failed"}
[case] = report["cases"]
assert (case["name"], case["kernel"], case["dtype"], case["result"]) == ("map/f32", "map", "f32", "passed")
assert case["message"] is None and case["compared"] > 0 and case["declined"] == 0
