"""Random choices, from the device's uniform numbers."""

import torch
from torch import Generator, Tensor

from ._helpers import widened
from ._table import lowers


@lowers("multinomial")
def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    weights = widened(weights)
    totals = weights.sum(-1, keepdim=True)
    finite, positive = torch.stack([((weights >= 0) & (weights < torch.inf)).all(), (totals > 0).all()]).tolist()
    torch._check(finite, lambda: "probability tensor contains either `inf`, `nan` or element < 0")
    torch._check(positive, lambda: "invalid multinomial distribution (sum of probabilities <= 0)")
    if not replacement or count == 1:
        # A race: each choice arrives after an exponential time, at the rate of its weight.
        times = torch.empty_like(weights).exponential_(generator=generator).clamp_(min=torch.finfo(weights.dtype).tiny)
        speeds = weights / totals / times
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    # A scan may round unevenly, which must not give a width to a choice with no weight.
    ends = torch.where(weights > 0, weights.cumsum(-1), 0).cummax(-1).values
    draws = 1 - weights.new_empty((*weights.shape[:-1], count)).uniform_(generator=generator)
    return torch.searchsorted(ends, draws * ends[..., -1:])


@lowers("randperm.generator_out")
def _randperm(count: int, *, generator: Generator | None = None, out: Tensor) -> Tensor:
    keys = out.new_empty(count, dtype=torch.int64).random_(generator=generator)
    return out.resize_(count).copy_(keys.argsort())
