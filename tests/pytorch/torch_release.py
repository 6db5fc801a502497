"""For `make TORCH_RELEASE=...`. CI's release has all that these marks ask for, so there nothing is skipped."""

import pytest
import torch

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))

needs_torchscript = pytest.mark.skipif(TORCH >= (2, 16), reason="this torch has no TorchScript")
