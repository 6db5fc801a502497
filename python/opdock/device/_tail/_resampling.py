"""Operators whose result is, along each spatial dimension in turn, a weighted sum of a few inputs.

Kinds of interpolation and padding differ only in their taps. Those depend on sizes alone, so the host works them out.
The backward operator is the same sum, transposed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._helpers import along, like, uploaded, widened
from ._table import KERNELS


class Taps(NamedTuple):
    """Each is `[taps, outputs]`. One tap needs no weights."""

    sources: Tensor
    weights: Tensor | None = None


def _resampled(input: Tensor, all_taps: Sequence[Taps]) -> Tensor:
    result = input
    for dim, (sources, weights) in enumerate(all_taps, input.dim() - len(all_taps)):
        result = result.index_select(dim, uploaded(sources.flatten(), result))
        if weights is not None:
            terms = widened(result).unflatten(dim, sources.shape)
            weights = along(dim, input.dim(), uploaded(weights, terms))
            result = torch.where(weights == 0, 0, terms * weights).sum(dim)
    return like(input, result)


def _transposed(gradient: Tensor, all_taps: Sequence[Taps], input_sizes: Sequence[int]) -> Tensor:
    result = widened(gradient)
    for dim, (sources, weights) in enumerate(all_taps, gradient.dim() - len(all_taps)):
        if weights is not None:
            terms = result.unsqueeze(dim) * along(dim, gradient.dim(), uploaded(weights, result))
            result = terms.flatten(dim, dim + 1)
        sums = result.new_zeros((*result.shape[:dim], input_sizes[dim], *result.shape[dim + 1 :]))
        result = sums.index_add_(dim, uploaded(sources.flatten(), result), result)
    return like(gradient, result)


class Axis(NamedTuple):
    """One dimension of an interpolation. Torch finds positions in f32 unless the data is f64."""

    inputs: int
    outputs: int
    scale_factor: float | None
    align_corners: bool
    dtype: torch.dtype

    def step(self) -> Tensor:
        if self.align_corners:
            return torch.tensor(self.inputs - 1, dtype=self.dtype) / max(self.outputs - 1, 1) * (self.outputs > 1)
        if self.scale_factor and self.scale_factor > 0:
            return torch.tensor(1 / self.scale_factor, dtype=self.dtype)
        return torch.tensor(self.inputs, dtype=self.dtype) / self.outputs

    def scaled(self, shift: float) -> Tensor:
        return self.step() * (torch.arange(self.outputs, dtype=self.dtype) + shift)

    def centres(self) -> Tensor:
        return self.scaled(0) if self.align_corners else self.scaled(0.5) - 0.5

    def clamped(self, sources: Tensor) -> Tensor:
        return sources.long().clamp(0, self.inputs - 1)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def cubic(distance: Tensor, a: float) -> Tensor:
    x = distance.abs()
    return torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a * (x < 2))


def _lanczos(distance: Tensor) -> Tensor:
    return distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)


def _nearest(axis: Axis, shift: float) -> Taps:
    return Taps(axis.clamped(axis.scaled(shift))[None])


def _linear(axis: Axis) -> Taps:
    if axis.inputs == axis.outputs:
        return Taps(torch.arange(axis.inputs)[None])
    centres = axis.centres().clamp(0, axis.inputs - 1)
    sources = centres.floor() + torch.arange(2)[:, None]
    return Taps(axis.clamped(sources), _triangle(sources - centres))


def _bicubic(axis: Axis) -> Taps:
    sources = axis.centres().floor() + torch.arange(-1, 3)[:, None]
    return Taps(axis.clamped(sources), cubic(sources - axis.centres(), -0.75))


def _antialiased(axis: Axis, radius: int, kernel: Callable[[Tensor], Tensor]) -> Taps:
    if axis.inputs == axis.outputs:
        return Taps(torch.arange(axis.inputs)[None])
    stretch = max(float(axis.step()), 1)
    centres = axis.scaled(0.5)
    firsts = (centres - radius * stretch + 0.5).long().clamp(min=0)
    sources = firsts + torch.arange(2 * math.ceil(radius * stretch) + 1)[:, None]
    weights = kernel((sources - centres + 0.5) / stretch) * (sources < axis.inputs)
    return Taps(axis.clamped(sources), (weights / weights.sum(0)).nan_to_num(0))


def _add_interpolation(operator: str, taps_of: Callable[[Axis], Taps]) -> None:
    is_nearest = "nearest" in operator
    taps_of = functools.lru_cache(maxsize=64)(taps_of)

    def all_taps(data: Tensor, input_sizes: Sequence[int], output_sizes: list[int], options: Any) -> list[Taps]:
        align_corners, *factors = (False, *options) if is_nearest else options
        factors += [None] * (len(output_sizes) - len(factors))
        dtype = torch.float64 if data.dtype == torch.float64 else torch.float32
        axes = zip(input_sizes[2:], output_sizes, factors, strict=True)
        return [taps_of(Axis(inputs, outputs, factor, align_corners, dtype)) for inputs, outputs, factor in axes]

    def forward(input: Tensor, output_sizes: list[int], *options: Any) -> Any:
        if not is_nearest and not input.is_floating_point():
            return NotImplemented
        return _resampled(input, all_taps(input, input.shape, output_sizes, options))

    def backward(gradient: Tensor, output_sizes: list[int], input_sizes: list[int], *options: Any) -> Tensor:
        return _transposed(gradient, all_taps(gradient, input_sizes, output_sizes, options), input_sizes)

    KERNELS.update({f"aten::{operator}": forward, f"aten::{operator}_backward": backward})


_INTERPOLATIONS: dict[str, Callable[[Axis], Taps]] = {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, shift=0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, shift=0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _bicubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, radius=1, kernel=_triangle),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, radius=2, kernel=functools.partial(cubic, a=-0.5)),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, radius=3, kernel=_lanczos),
}
for _operator, _taps_of in _INTERPOLATIONS.items():
    _add_interpolation(_operator, _taps_of)


def _padding_taps(input: Tensor, padding: list[int], reflects: bool) -> list[Taps]:
    all_taps = []
    for size, before, after in zip(reversed(input.shape), padding[::2], padding[1::2], strict=False):
        places, last = torch.arange(-before, size + after), size - 1
        all_taps.append(Taps((last - (last - places.abs()).abs() if reflects else places.clamp(0, last))[None]))
    return all_taps[::-1]


def _pad(input: Tensor, padding: list[int], reflects: bool) -> Tensor:
    return _resampled(input, _padding_taps(input, padding, reflects))


def _pad_backward(gradient: Tensor, input: Tensor, padding: list[int], reflects: bool) -> Tensor:
    return _transposed(gradient, _padding_taps(input, padding, reflects), input.shape)


for _kind in ("reflection", "replication"):
    for _rank in (1, 2, 3):
        _reflects = _kind == "reflection"
        KERNELS[f"aten::{_kind}_pad{_rank}d"] = functools.partial(_pad, reflects=_reflects)
        KERNELS[f"aten::{_kind}_pad{_rank}d_backward"] = functools.partial(_pad_backward, reflects=_reflects)
