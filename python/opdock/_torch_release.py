"""Refuses a torch that the extension was not compiled against, in which it would lack a symbol or crash."""

from pathlib import Path

import torch

# setup.py writes it beside the extension.
_RECORD = Path(__file__).with_name("torch_release.txt")

if _RECORD.exists() and (_built_for := _RECORD.read_text()) != torch.__version__.partition("+")[0]:
    raise ImportError(
        f"this opdock was built for torch {_built_for}, but torch {torch.__version__} is installed. Install "
        f"torch=={_built_for}, or build opdock again with "
        "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall"
    )
