"""Any adapter as `torch.device("opdock")`. docs/pytorch-device.md is the manual."""

from ._fallbacks import Fallback, fallback_report, fallbacks, reset_fallbacks, strict
from ._registration import register_device
from ._schemas import kernel_schema

__all__ = ["Fallback", "fallback_report", "fallbacks", "kernel_schema", "register_device", "reset_fallbacks", "strict"]
