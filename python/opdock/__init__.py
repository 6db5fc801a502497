"""opdock for PyTorch. Importing it adds the `opdock` backend to torch.distributed."""

from . import _aten, _backend, nn
from ._metrics import Metric, Metrics

__all__ = ["Metric", "Metrics", "nn"]

_aten.register("CPU")
_backend.register()
