"""Fractional pooling, and unpooling."""

import functools
import math
from typing import Any

from torch import Tensor

from ._helpers import counting, like, widened
from ._table import KERNELS, lowers


def _greatest_in_windows(input: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The maxima and their places. For each spatial dimension, `windows` has `[planes..., taps, outputs]`."""
    rank = len(windows)
    places = windows[0].new_zeros((1, 1))
    for size, sources in zip(input.shape[-rank:], windows, strict=True):
        both = places[..., :, None, :, None] * size + sources[..., None, :, None, :]
        places = both.flatten(-4, -3).flatten(-2)
    values, taps = input.flatten(-rank).gather(-1, places.flatten(-2)).view(places.shape).max(-2, keepdim=True)
    shape = (*input.shape[:-rank], *(sources.shape[-1] for sources in windows))
    return like(input, values.view(shape)), places.gather(-2, taps).view(shape)


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(input: Tensor, kernel_sizes: list[int], output_sizes: list[int], draws: Tensor) -> Any:
    rank = len(kernel_sizes)
    draws = draws[: len(input)] if input.dim() == rank + 2 else draws[0]
    # In two dimensions, the first draw is for the last dimension.
    draws_by_dim = (draws.flip(-1) if rank == 2 else draws).split(1, -1)
    windows = []
    for size, kernel, outputs, draw in zip(input.shape[-rank:], kernel_sizes, output_sizes, draws_by_dim, strict=True):
        step = (size - kernel) / max(outputs - 1, 1)
        firsts = ((counting(outputs, input) + draw) * step).long() - (draw * step).long()
        firsts[..., -1] = size - kernel
        windows.append(firsts.unsqueeze(-2) + counting(kernel, input)[:, None])
    return _greatest_in_windows(input, windows)


def _max_pool_backward(gradient: Tensor, input: Tensor, *arguments: Any, rank: int) -> Tensor:
    *_sizes, places = arguments
    terms = widened(gradient).flatten(-rank)
    sums = terms.new_zeros(input.shape)
    sums.flatten(-rank).scatter_add_(-1, places.flatten(-rank), terms)
    return like(input, sums)


for _rank in (2, 3):
    KERNELS[f"aten::fractional_max_pool{_rank}d_backward"] = functools.partial(_max_pool_backward, rank=_rank)


@lowers("max_unpool2d", "max_unpool3d")
def _max_unpool(input: Tensor, places: Tensor, output_sizes: list[int], *_geometry: list[int]) -> Tensor:
    rank = len(output_sizes)
    planes = input.new_zeros((*input.shape[:-rank], math.prod(output_sizes)))
    return like(input, planes.scatter_(-1, places.flatten(-rank), input.flatten(-rank)).unflatten(-1, output_sizes))
