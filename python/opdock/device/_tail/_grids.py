"""Sampling at the points of a grid, and distances between points."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ._helpers import gradients_of, widened
from ._resampling import cubic
from ._table import lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

# The most differences that a distance holds at once.
_DIFFERENCES_AT_ONCE = 1 << 22


def _padded(places: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return places
    if padding == _REFLECTION and (size > 1 or not align_corners):
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = (places - start).abs()
        rest = distance.fmod(span)
        places = torch.where((distance / span).floor() % 2 == 0, rest, span - rest) + start
    # Unlike `clamp`, this has no gradient on the border itself.
    return torch.where(places > 0, torch.where(places < size - 1, places, size - 1), 0)


def _taps(coordinates: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Any]]:
    """The sources along one dimension, with their weights."""
    places = (coordinates + 1) / 2 * (size - 1) if align_corners else ((coordinates + 1) * size - 1) / 2
    if mode == _CUBIC:
        sources = [places.detach().floor() + step for step in range(-1, 3)]
        return [(_padded(it, size, padding, align_corners), cubic(it - places, -0.75)) for it in sources]
    places = _padded(places, size, padding, align_corners)
    if mode == _NEAREST:
        return [(places.detach().round(), 1)]
    below = places.detach().floor()
    return [(below, below + 1 - places), (below + 1, places - below)]


@lowers("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes, planes = input.shape[2:], widened(input).flatten(2)
    # A point has its last dimension first.
    coordinates = widened(grid).flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    taps = [_taps(it, size, mode, padding, align_corners) for it, size in zip(coordinates, sizes, strict=True)]
    total: Any = 0
    for corner in itertools.product(*taps):
        place: Any = 0
        inside: Any = True
        for (source, _), size in zip(corner, sizes, strict=True):
            inside = inside & (source >= 0) & (source < size)
            place = place * size + source.long()
        values = planes.gather(2, (place * inside).expand(-1, input.shape[1], -1))
        total = total + torch.where(inside, values * math.prod(weight for _, weight in corner), 0)
    return total.view(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(gradient: Tensor, input: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return gradients_of(lambda *both: _grid_sample(*both, *options[:3]), (input, grid), gradient)


def _row_blocks(first: Tensor, second: Tensor) -> int:
    """How many rows of `first` to compare with `second` at once."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return max(_DIFFERENCES_AT_ONCE // max(math.prod((*batch, *second.shape[-2:])), 1), 1)


def _distances(first: Tensor, second: Tensor, p: float) -> Tensor:
    differences = first.unsqueeze(-2) - second.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if differences.shape[-1] else differences.sum(-1)


@lowers("_cdist_forward")
def _cdist(first: Tensor, second: Tensor, p: float, _compute_mode: int | None = None) -> Tensor:
    return torch.cat([_distances(rows, second, p) for rows in first.split(_row_blocks(first, second), -2)], -2)


def _pulls(gradient: Tensor, first: Tensor, distances: Tensor, second: Tensor, p: float) -> Tensor:
    differences = first.unsqueeze(-2) - second.unsqueeze(-3)
    shares = differences.abs() / distances.unsqueeze(-1)
    slopes = (shares == 1) if p == torch.inf else shares ** (p - 1)
    return torch.where(differences == 0, 0, differences.sign() * slopes * gradient.unsqueeze(-1)).sum(-2)


@lowers("_cdist_backward")
def _cdist_backward(gradient: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor) -> Tensor:
    split = functools.partial(torch.split, split_size_or_sections=_row_blocks(first, second), dim=-2)
    blocks = zip(split(gradient), split(first), split(distances), strict=True)
    result = torch.cat([_pulls(*block, second, p) for block in blocks], -2)
    return result.zero_() if p == 0 else result


def _pairs(points: Tensor) -> Tensor:
    return torch.ones(len(points), len(points), dtype=torch.bool, device=points.device).triu_(1)


@lowers("_pdist_forward")
def _pdist(points: Tensor, p: float = 2) -> Tensor:
    places = _pairs(points).flatten().nonzero_static(size=math.comb(len(points), 2))
    return _cdist(points, points, p).take(places.squeeze(1))


@lowers("_pdist_backward")
def _pdist_backward(gradient: Tensor, points: Tensor, p: float, distances: Tensor) -> Tensor:
    def square(condensed: Tensor) -> Tensor:
        upper = condensed.new_zeros(len(points), len(points)).masked_scatter_(_pairs(points), condensed)
        return upper + upper.t()

    return _cdist_backward(square(gradient), points, points, p, square(distances))
