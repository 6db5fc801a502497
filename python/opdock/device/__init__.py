"""For an adapter that `opdock.register_device` has made a torch device: what it lacks, and how to supply that."""

from ._autoload import autoload
from ._fallbacks import Fallback, fallback_report, fallbacks, forbid_fallback, reset_fallbacks
from ._profile import OperatorTime, Profile, profile
from ._schemas import kernel_schema

__all__ = [
    "Fallback",
    "OperatorTime",
    "Profile",
    "autoload",
    "fallback_report",
    "fallbacks",
    "forbid_fallback",
    "kernel_schema",
    "profile",
    "reset_fallbacks",
]
