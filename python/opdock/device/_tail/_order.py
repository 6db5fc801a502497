"""Operators that sort or search."""

from typing import Any

import torch
from torch import Tensor

from ._helpers import along, counting
from ._table import lowers

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]

# Up to this many candidates, comparing with each is quicker than a search.
_FEW = 32


def _picked(ordered: Pair, dim: int, place: Tensor, keepdim: bool, rank: int) -> Pair:
    values, positions = (it.gather(dim, place) for it in ordered)
    return (values, positions) if keepdim and rank else (values.squeeze(dim), positions.squeeze(dim))


def _middle(input: Tensor, dim: int, keepdim: bool, ignore_nan: bool) -> Pair:
    line = torch.atleast_1d(input)
    numbers = (line == line).sum(dim, keepdim=True)
    place = (numbers - 1).clamp_(min=0) >> 1
    if not ignore_nan:
        # NaNs sort last.
        place = torch.where(numbers < line.shape[dim], numbers, place)
    return _picked(line.sort(dim=dim, stable=True), dim, place, keepdim, input.dim())


@lowers("median.dim")
def _median_along(input: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _middle(input, dim, keepdim, ignore_nan=False)


@lowers("nanmedian.dim")
def _nanmedian_along(input: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _middle(input, dim, keepdim, ignore_nan=True)


@lowers("median")
def _median(input: Tensor) -> Any:
    return _median_along(input.flatten(), 0)[0] if input.numel() else NotImplemented


@lowers("nanmedian")
def _nanmedian(input: Tensor) -> Any:
    return _nanmedian_along(input.flatten(), 0)[0] if input.numel() else NotImplemented


@lowers("kthvalue")
def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, positions = torch.atleast_1d(input).topk(k, dim, largest=False)
    last = torch.full_like(positions.narrow(dim, 0, 1), k - 1)
    return _picked((values, positions), dim, last, keepdim, input.dim())


@lowers("mode")
def _mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    values, positions = torch.atleast_1d(input).sort(dim=dim, stable=True)
    places = along(dim % values.dim(), values.dim(), counting(values.shape[dim], input))
    run_starts = torch.where(values != values.roll(1, dim), places, 0).cummax(dim).values
    end_of_longest_run = (places - run_starts).argmax(dim, keepdim=True)
    return _picked((values, positions), dim, end_of_longest_run, keepdim, input.dim())


@lowers("mode.values")
def _mode_into(input: Tensor, dim: int = -1, keepdim: bool = False, *, values: Tensor, indices: Tensor) -> Pair:
    """Torch's own `out=` form refuses every device but three."""
    found, positions = _mode(input, dim, keepdim)
    return values.resize_(found.shape).copy_(found), indices.resize_(found.shape).copy_(positions)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(sequence, values)
    values = values.to(dtype) if isinstance(values, Tensor) else sequence.new_full((), values, dtype=dtype)
    wanted = values.flatten() if sequence.dim() == 1 else values
    sequence = (sequence if sorter is None else sequence.gather(-1, sorter)).to(dtype)
    is_past = torch.gt if right or side == "right" else torch.ge
    length = sequence.shape[-1]
    low = wanted.new_zeros(wanted.shape, dtype=torch.int64)
    high = low + length
    for _ in range(length.bit_length()):
        middle = (low + high) >> 1
        stays_left = is_past(sequence.gather(-1, middle.clamp(max=length - 1)), wanted) | (low == high)
        low, high = torch.where(stays_left, low, middle + 1), torch.where(stays_left, middle, high)
    return low.view(values.shape).to(torch.int32 if out_int32 else torch.int64)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(boundaries, values, **options)


@lowers("isin.Tensor_Tensor")
def _isin(elements: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    candidates = candidates.flatten()
    if len(candidates) <= _FEW:
        found = (elements.unsqueeze(-1) == candidates).any(-1)
    else:
        # A NaN would send the search the wrong way, so it becomes a copy of the least.
        ordered = candidates.sort().values
        ordered = torch.where(ordered == ordered, ordered, ordered[:1]).sort().values
        found = ordered.take(_searchsorted(ordered, elements).clamp_(max=len(ordered) - 1)) == elements
    return ~found if invert else found


def _runs(rows: Tensor) -> Triple:
    """The first row of each run of equal rows, the run of each row, and the length of each run."""
    differs = rows[1:] != rows[:-1]
    starts = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    starts[1:] = differs if rows.dim() == 1 else differs.flatten(1).any(1)
    firsts = starts.nonzero().squeeze(1)
    return rows[firsts], starts.cumsum(0) - 1, firsts.diff(append=firsts.new_full((1,), len(rows)))


def _distinct(rows: Tensor) -> Triple:
    """As `_runs`, after putting the rows in lexicographic order."""
    columns = [rows] if rows.dim() == 1 else rows.flatten(1).unbind(1)
    order = counting(len(rows), rows)
    for column in reversed(columns):
        order = order[column[order].argsort(stable=True)]
    distinct, inverse, counts = _runs(rows[order])
    return distinct, torch.empty_like(inverse).index_copy_(0, order, inverse), counts


def _as_asked(found: Triple, input: Tensor, dim: int | None, inverse_wanted: bool, counts_wanted: bool) -> Triple:
    values, inverse, counts = found
    if dim is not None:
        return values.movedim(0, dim).contiguous(), inverse, counts
    inverse = inverse.view(input.shape) if inverse_wanted or counts_wanted else inverse.new_empty(0)
    return values, inverse, counts if counts_wanted else counts.new_empty(0)


@lowers("_unique2")
def _unique2(input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Triple:
    return _as_asked(_distinct(input.flatten()), input, None, return_inverse, return_counts)


@lowers("_unique")
def _unique(input: Tensor, sorted: bool = True, return_inverse: bool = False) -> Pair:
    return _unique2(input, sorted, return_inverse)[:2]


@lowers("unique_dim")
def _unique_dim(input: Tensor, dim: int, *_flags: bool) -> Triple:
    return _as_asked(_distinct(input.movedim(dim, 0)), input, dim, True, True)


@lowers("unique_consecutive")
def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Triple:
    rows = input.flatten() if dim is None else input.movedim(dim, 0)
    return _as_asked(_runs(rows), input, dim, return_inverse, return_counts)


@lowers("unique_dim_consecutive")
def _unique_dim_consecutive(input: Tensor, dim: int, *_flags: bool) -> Triple:
    return _unique_consecutive(input, dim=dim)
