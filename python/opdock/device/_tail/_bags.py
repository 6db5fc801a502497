"""Torch's own embedding bags. `opdock.nn.TableBatchedEmbeddingBags` has operators of its own."""

from typing import Any

import torch
from torch import Tensor

from ._helpers import counting, require_later, widened
from ._selection import owners
from ._table import lowers

_SUM, _MEAN, _MAX = range(3)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    index_type = torch.promote_types(indices.dtype, offsets.dtype)
    indices = indices.flatten()
    count = len(offsets) - include_last_offset
    if count == 0:
        indices = indices[:0]
    require_later(offsets.diff() >= 0)
    require_later(offsets[:1] == 0)
    # One more bag takes the padding, and whatever follows the last offset.
    bags = owners(offsets[1:], len(indices))
    counted = torch.where(indices == padding_idx, count, bags)
    sizes = bags.new_zeros(count + 1).index_add_(0, counted, torch.ones_like(bags))[:count]
    rows = widened(weight.index_select(0, indices))
    output = rows.new_zeros(count + 1, weight.shape[1])
    winners = sizes
    if mode == _MAX:
        targets = counted[:, None].expand_as(rows)
        output.scatter_reduce_(0, targets, rows, "amax", include_self=False)
        places = torch.where(rows == output[counted], counting(len(rows), rows)[:, None], len(rows))
        firsts = torch.full_like(output, len(rows), dtype=torch.int64).scatter_reduce_(0, targets, places, "amin")
        winners = torch.cat([indices, indices.new_zeros(1)])[firsts[:count]]
    else:
        output.index_add_(0, counted, rows if per_sample_weights is None else rows * per_sample_weights.view(-1, 1))
    output = output[:count] / sizes.clamp(min=1)[:, None] if mode == _MEAN else output[:count]
    return output.to(weight.dtype), bags.to(index_type), sizes.to(index_type), winners.to(index_type, copy=True)


def _for_each_index(by_bag: Tensor, bags: Tensor) -> Tensor:
    """The row of each index's bag. It is 0 for an index that follows the last bag."""
    return torch.cat([by_bag, by_bag.new_zeros(1, by_bag.shape[1])]).index_select(0, bags)


@lowers("_embedding_bag_backward")
def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    row_count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    # The CPU's kernel has a rule of its own for frequencies, and may have left `bags` out if it ran forward.
    if sparse or scale_grad_by_freq or len(bags) != indices.numel():
        return NotImplemented
    terms, sizes = widened(gradient), sizes[: len(gradient), None]
    if mode == _MAX:
        sums = terms.new_zeros(row_count, terms.shape[1])
        return sums.scatter_add_(0, winners, torch.where(sizes > 0, terms, 0)).to(gradient.dtype)
    terms = _for_each_index(terms / sizes.clamp(min=1) if mode == _MEAN else terms, bags)
    if per_sample_weights is not None:
        terms = terms * per_sample_weights.view(-1, 1)
    return torch.ops.aten.embedding_dense_backward(terms, indices.flatten(), row_count, padding_idx, False).to(gradient)


@lowers("_embedding_bag_per_sample_weights_backward")
def _per_sample_weights_backward(
    gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding_idx: int = -1
) -> Any:
    if len(bags) != len(indices):
        return NotImplemented
    products = widened(_for_each_index(gradient, bags)) * weight.index_select(0, indices)
    return products.sum(1).masked_fill_(indices == padding_idx, 0).to(gradient.dtype)


@lowers("embedding_renorm_")
def _embedding_renorm_(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return weight.index_put_(
        (indices.flatten(),), torch.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    )
