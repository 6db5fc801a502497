"""Operators that torch expects of an accelerator and that the host cannot stand in for, in terms of other ones."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), hidden.new_empty(0)


def _dropout(input: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator, so it would draw from the CPU's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - probability)
    return (input * mask).mul_(0 if probability == 1 else 1 / (1 - probability)), mask


def _zeros(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _mask_suits_nested_tensor(_input: Tensor, _mask: Tensor) -> bool:
    """Keeps `nn.TransformerEncoder` from turning a padded batch into a nested tensor, which the device cannot hold."""
    return False


# Autograd follows their steps, in place of a fused backward operator.
_DIFFERENTIATED: dict[str, Callable[..., Any]] = {
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
}
KERNELS = _DIFFERENTIATED | {
    "aten::_efficientzerotensor": _zeros,
    "aten::_nested_tensor_from_mask_left_aligned": _mask_suits_nested_tensor,
    "aten::native_dropout": _dropout,
}


def register(served: Collection[str]) -> None:
    """`served` are the operators that the primitives or the adapter's kernels serve instead."""
    for name in KERNELS.keys() - served:
        _LIBRARY.impl(name, KERNELS[name], "PrivateUse1")
    for name in _DIFFERENTIATED.keys() - served:
        _LIBRARY.impl(name, KERNELS[name], "AutogradPrivateUse1")
