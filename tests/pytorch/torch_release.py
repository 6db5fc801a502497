"""For `make TORCH_RELEASE=...`. CI's release has all that these marks ask for, so there nothing is skipped."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch has no TorchScript")
