"""The registered device in transformers, accelerate and safetensors. Importing this changes none of them."""

import functools

from ..device import _catalog
from . import _accelerate, _safetensors, _transformers

__all__ = ["enable"]


def enable() -> None:
    """Makes `Trainer`, `Accelerator`, `from_pretrained` and safetensors use the device, on one rank or several.

    Call it after `opdock.register_device`, and before loading a model or making an `Accelerator` or
    `TrainingArguments`. It lasts as long as the process; repeating it is harmless.
    """
    if not _catalog.registered:
        raise RuntimeError("call opdock.register_device before opdock.huggingface.enable")
    _enable_once()


@functools.cache
def _enable_once() -> None:
    # This one can refuse, so it comes first.
    _accelerate.enable()
    _transformers.enable()
    _safetensors.enable()
