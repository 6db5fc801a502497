"""The fused operators that torch's own layers call."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._helpers import widened
from ._table import lowers

_PADDING_MASK = 1


@lowers("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projections = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    query, key, value = (it.unflatten(-1, (heads, -1)).transpose(1, 2) for it in projections)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK and mask.dim() == 2 else mask) != 0
    weights = None
    if need_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)
        mixed = weights @ value
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, None if mask is None else ~mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), projection_weight, projection_bias), weights


@lowers("_transformer_encoder_layer_fwd")
def _encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, projection_weight, projection_bias
        return _multi_head_attention(x, x, x, width, heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, hidden_weight, hidden_bias)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), output_weight, output_bias)

    for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            source = source + block(F.layer_norm(source, [width], weight, bias, eps))
        else:
            source = F.layer_norm(source + block(source), [width], weight, bias, eps)
    return source


@lowers("_assert_async", "_assert_async.msg")
def _assert(condition: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    """It waits, since a fault on the device could not carry the message."""
    torch._check(bool(condition), lambda: message)


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = widened(direction) / norms
    grad_gain = (gradient * unit).sum_to_size(gain.shape)
    return (gain / norms * (gradient - unit * grad_gain)).to(direction.dtype), grad_gain.to(gain.dtype)


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(input: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    return torch.native_batch_norm(input, weight, bias, None, None, *options)


@lowers("_batch_norm_with_update")
def _batch_norm_with_update(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, momentum, eps = arguments
    results = torch.ops.aten.native_batch_norm(input, *tensors, True, momentum, eps)
    return *results, input.new_empty(0, dtype=torch.uint8)


@lowers("batch_norm_backward")
def _batch_norm_backward(*arguments: Any) -> Any:
    *shared, _reserve = arguments
    return torch.ops.aten.native_batch_norm_backward(*shared)
