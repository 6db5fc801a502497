"""TorchRec's DistributedModelParallel on opdock's tables, against FBGEMM over gloo."""

import re

import pytest
from launch import SCRIPTS, torchrun
from torch_release import needs_fbgemm

SCRIPT = "torchrec_run.py"


# Resharding works with a fixed seed for hashes, and is refused without one.
@needs_fbgemm
@pytest.mark.parametrize(("device", "hash_seed"), [("cpu", "random"), ("sim", "0")])
def test_two_ranks_match_fbgemm(device, hash_seed, tmp_path):
    output = torchrun(SCRIPT, "--device", device, "--folder", tmp_path, env={"PYTHONHASHSEED": hash_seed})
    assert re.findall(r"passed (check_\w+)", output) == re.findall(r"def (check_\w+)", (SCRIPTS / SCRIPT).read_text())
