"""The shapes of the device's attention, for tracing. Torch's rule takes 3 or 4 dimensions, and no broadcasting."""

import math
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")


def _results(query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """As `lower_attention` in csrc/layers/attention.cpp allocates them."""
    torch._check(query.size(-1) == key.size(-1), lambda: "attention's queries and keys differ in their width")
    torch._check(key.size(-2) == value.size(-2), lambda: "attention's keys and values differ in their length")
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    heads = query.size(-3) if query.dim() >= 3 else 1
    length, width = query.size(-2), value.size(-1)
    if query.dim() >= 3 and query.stride(-3) < query.stride(-2):
        output = query.new_empty((*batch, length, heads, width)).transpose(-2, -3)
    else:
        output = query.new_empty((*batch, heads, length, width))
    if max(query.dim(), key.dim(), value.dim()) == 2:
        output = query.new_empty((length, width))
    if attn_bias is not None:
        attn_bias.expand(*output.shape[:-1], key.size(-2))
    wide = torch.promote_types(query.dtype, torch.float32)
    log_sum_exp = query.new_empty((math.prod(batch), heads, length), dtype=wide)
    seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
    return output, log_sum_exp, None, None, length, key.size(-2), seed, offset, None


def register() -> None:
    name = "aten::_scaled_dot_product_fused_attention_overrideable"
    torch.library.register_fake(name, _results, lib=_LIBRARY, allow_override=True)
