"""Reading and writing by masks and indices."""

from typing import Any

import torch
from torch import Tensor

from ._helpers import along, require_later, uploaded, widened
from ._table import lowers


@lowers("masked_select")
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@lowers("masked_scatter_")
def _masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    mask = mask.expand_as(input)
    # Position 0 is for the elements that keep their value.
    values = torch.cat([source.new_empty(1), source.flatten()])
    ranks = mask.flatten().cumsum(0).view(mask.shape)
    return input.copy_(torch.where(mask, values.take(ranks), input))


@lowers("take")
def _take(input: Tensor, index: Tensor) -> Tensor:
    return input.flatten()[index.flatten()].view(index.shape)


@lowers("put_")
def _put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = input.contiguous().view(-1).index_put_((index.flatten(),), source.flatten(), accumulate)
    return input if input.is_contiguous() else input.copy_(flat.view(input.shape))


@lowers("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def _index_fill_(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    value = value.to(input.device, input.dtype) if isinstance(value, Tensor) else input.new_full((), value)
    torch.atleast_1d(input).movedim(dim, 0).index_put_((index.flatten(),), value)
    return input


@lowers("index_reduce")
def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = torch.atleast_1d(source)
    index = along(dim % source.dim(), source.dim(), index.flatten()).expand_as(source)
    reduced = torch.atleast_1d(input).scatter_reduce(dim, index, source, reduce, include_self=include_self)
    return reduced.view(input.shape)


def owners(ends: Tensor, count: int) -> Tensor:
    """For each of `count` positions, how many of the ascending `ends` are at or before it."""
    marks = ends.new_zeros((*ends.shape[:-1], count + 1))
    return marks.scatter_add_(-1, ends, torch.ones_like(ends))[..., :count].cumsum(-1)


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.numel() == 0:
        return repeats.new_empty(0)
    ends = repeats.cumsum(0)
    if output_size is None:
        least, output_size = torch.stack([repeats.min(), ends[-1]]).tolist()
        torch._check(least >= 0, lambda: "repeats can not be negative")
    else:
        require_later((repeats >= 0) & (ends[-1] == output_size))
    return owners(ends, output_size).to(repeats.dtype)


@lowers("roll")
def _roll(input: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor:
    if not dims:
        return _roll(input.flatten(), shifts, [0]).view(input.shape)
    if input.numel() == 0:
        return input.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        head, tail = input.tensor_split([-shift % input.shape[dim]], dim)
        input = torch.cat([tail, head], dim)
    return input


@lowers("bincount")
def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.numel() == 0:
        return input.new_zeros(minlength, dtype=torch.int64)
    least, greatest = torch.stack([input.min(), input.max()]).tolist()
    torch._check(least >= 0, lambda: "bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(greatest + 1, minlength)).index_add_(0, input.long(), weights)


@lowers("histc")
def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max and input.numel() != 0:
        min, max = torch.stack([input.min(), input.max()]).tolist()
    if min == max:
        min, max = min - 1, max + 1
    torch._check(abs(max - min) < torch.inf, lambda: f"torch.histc: range of [{min}, {max}] is not finite")
    torch._check(min < max, lambda: "torch.histc: max must be larger than min")
    values = input.flatten().to(torch.promote_types(input.dtype, torch.float32))
    chosen = ((values - min) * bins / (max - min)).long().clamp_(0, bins - 1)
    inside = (values >= min) & (values <= max)
    return chosen.new_zeros(bins).index_add_(0, chosen, inside.long()).to(input.dtype)


def _triangle_indices(rows: int, columns: int, offset: int, upper: bool, options: dict[str, Any]) -> Tensor:
    # How many of each row are on or below the diagonal, or for the upper triangle, strictly below it.
    below = int((torch.arange(rows) + offset + (not upper)).clamp(0, columns).sum())
    everything = torch.ones(rows, columns, dtype=torch.bool, device=options["device"])
    triangle, count = (everything.triu(offset), rows * columns - below) if upper else (everything.tril(offset), below)
    return triangle.nonzero_static(size=count).t().contiguous().to(options.get("dtype") or torch.int64)


@lowers("tril_indices")
def _tril_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle_indices(rows, columns, offset, False, options)


@lowers("triu_indices")
def _triu_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    return _triangle_indices(rows, columns, offset, True, options)


@lowers("segment_reduce")
def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
    **_indices: None,
) -> Tensor:
    axis %= data.dim()
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(uploaded(lengths, data).cumsum(-1), (1, 0))
        if not unsafe:
            require_later((offsets.diff() >= 0) & (offsets[..., -1:] == data.shape[axis]))
    # The first and last segments take what lies outside all the real ones.
    segments = along(0, data.dim() - axis, owners(offsets.long(), data.shape[axis])).expand_as(data)
    shape = (*data.shape[:axis], offsets.shape[-1] + 1, *data.shape[axis + 1 :])
    nothing, how = _SEGMENT_REDUCTIONS[reduce]
    values = widened(data)
    start = values.new_full(shape, nothing if initial is None else initial)
    result = start.scatter_reduce(axis, segments, values, how).narrow(axis, 1, offsets.shape[-1] - 1)
    if reduce == "mean":
        counts = along(0, data.dim() - axis, offsets.diff())
        result = result / (counts if initial is None else counts.clamp(min=1))
    return result.to(data.dtype).contiguous()


_SEGMENT_REDUCTIONS = {
    "sum": (0.0, "sum"),
    "mean": (0.0, "sum"),
    "prod": (1.0, "prod"),
    "max": (-torch.inf, "amax"),
    "amax": (-torch.inf, "amax"),
    "min": (torch.inf, "amin"),
    "amin": (torch.inf, "amin"),
}
