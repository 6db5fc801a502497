"""Keeps `GradScaler` from asking for f64, which many chips lack."""

import functools
from typing import Any

import torch

from . import _catalog


def keep_scale_in_f32() -> None:
    """It inverts its scale through `double()`, which gives the same f32 as dividing in f32 does."""
    make_scale = torch.amp.GradScaler._lazy_init_scale_growth_tracker

    @functools.wraps(make_scale)
    def make_scale_that_stays(scaler: Any, dev: torch.device) -> None:
        make_scale(scaler, dev)
        if scaler._scale.device.type == _catalog.device_type():
            scaler._scale.double = scaler._scale.detach().float

    torch.amp.GradScaler._lazy_init_scale_growth_tracker = make_scale_that_stays  # type: ignore[method-assign,assignment]
