"""For `make TORCH_RELEASE=...`. Without that variable nothing is skipped, and what torch lacks fails."""

import os

import pytest
import torch


def skip_if(lacks, reason):
    return pytest.mark.skipif(lacks and bool(os.environ.get("TORCH_RELEASE")), reason=reason)


def needs_torch(release):
    return skip_if(torch.__version__ < release, f"it needs torch {release}")


needs_torchscript = skip_if(torch.__version__ >= "2.16", "this torch has no TorchScript")
needs_fbgemm = skip_if(not torch.__version__.startswith("2.14."), "FBGEMM 1.9 loads only with torch 2.14")
