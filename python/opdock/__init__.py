"""opdock for PyTorch. Importing it adds the `opdock` backend to torch.distributed."""

# First and alone, since it may load a vendor's package, which imports the modules below.
import torch  # noqa: F401

# Before anything loads the extension.
from . import _torch_release  # noqa: F401

# isort: split
from . import _aten, _backend, device, nn
from ._metrics import Metric, Metrics
from .device._registration import register_device

__all__ = ["Metric", "Metrics", "device", "nn", "register_device"]

_aten.register("CPU")
_backend.register()
