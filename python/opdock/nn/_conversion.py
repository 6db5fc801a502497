"""Swaps a model's batch-norm layers for `SyncBatchNorm`, and back."""

import copy
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _WrappedHook

from ._batch_norm_relu import BatchNormReLU
from ._sync_batch_norm import SyncBatchNorm, expect_batch_and_channels

_Layer = TypeVar("_Layer", bound=nn.Module)

KNOWN_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)


def convert_sync_batchnorm(module: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
    """Replaces every batch-norm layer in `module` with a `SyncBatchNorm`, and gives the result.

    The new layers have the old ones' parameters, buffers and hooks. Without `process_group`, a layer that has a group
    keeps it, and the others use the whole job. A `BatchNormReLU` stays, and gets `sync`.
    """

    def convert(name: str, layer: _BatchNorm) -> nn.Module:
        if type(layer).forward not in KNOWN_FORWARDS:
            raise ValueError(f"cannot convert {name}: {type(layer).__name__} has its own forward, which would be lost")
        if isinstance(layer, SyncBatchNorm):
            converted = layer
        else:
            converted = _copy_as(layer, SyncBatchNorm)
            vars(converted)["_converted_from"] = type(layer)
        if process_group is not None or not hasattr(converted, "process_group"):
            converted.process_group = process_group
        return converted

    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin) and issubclass(layer.cls_to_become or object, _BatchNorm):
            raise ValueError(f"cannot convert {name or 'the module'}: it is lazy, so run one forward pass first")
    converted = _replace(module, _BatchNorm, convert)
    for layer in converted.modules():
        if isinstance(layer, BatchNormReLU):
            layer.sync = True
            layer.process_group = layer.process_group if process_group is None else process_group
    return converted


def revert_sync_batchnorm(module: nn.Module) -> nn.Module:
    """Undoes `convert_sync_batchnorm`. A layer made as a `SyncBatchNorm` becomes a plain one for any dimensions."""

    def revert(_name: str, layer: SyncBatchNorm) -> nn.Module:
        reverted: nn.Module = _copy_as(layer, getattr(layer, "_converted_from", BatchNorm))
        vars(reverted).pop("_converted_from", None)
        if not isinstance(reverted, nn.SyncBatchNorm):
            del reverted.process_group
        return reverted

    for layer in module.modules():
        if isinstance(layer, BatchNormReLU):
            layer.sync, layer.process_group = False, None
    return _replace(module, SyncBatchNorm, revert)


class BatchNorm(_BatchNorm):
    """Torch's batch norm, for input of any number of dimensions."""

    def _check_input_dim(self, input: Tensor) -> None:
        expect_batch_and_channels(input)


def _copy_as(layer: nn.Module, kind: type[_Layer]) -> _Layer:
    """A layer of another class that shares this one's parameters, buffers and hooks."""
    copied = copy.copy(layer)
    copied.__class__ = kind
    return cast("_Layer", copied)


def _replace(root: nn.Module, kind: type, replacement: Callable[..., nn.Module]) -> nn.Module:
    """Makes all replacements before it installs any, so a refusal changes nothing. A shared layer stays shared."""
    named = list(root.named_modules())
    new = {layer: replacement(name or "the module", layer) for name, layer in named if isinstance(layer, kind)}
    for layer in new.values():
        # Unlike other hooks, these hold their module.
        for hook in layer._load_state_dict_pre_hooks.values():
            if isinstance(hook, _WrappedHook) and hook.with_module:
                hook.module = weakref.ref(layer)
    for _, parent in named:
        for name, child in parent._modules.items():
            parent._modules[name] = new.get(child, child)
    return new.get(root, root)
