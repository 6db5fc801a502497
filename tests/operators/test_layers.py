"""Convolution, pooling, softmax, norms and attention against PyTorch in f64: whole, and cut into many tiles."""

import os
import subprocess
import sys
from pathlib import Path

from layers_row_cases import *  # noqa: F403
from layers_support import device as device
from layers_window_cases import *  # noqa: F403

LIMIT = "OPDOCK_SCRATCH_BYTES"


def test_all_again_with_little_scratch():
    """The library reads its limit once, so this takes a process of its own."""
    tests = [__file__, Path(__file__).with_name("layers_scratch_cases.py")]
    chosen = "(host or fixed) and not real_networks and not little_scratch"
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", "-k", chosen, *tests]
    result = subprocess.run(command, env=os.environ | {LIMIT: "1024"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
