"""Orthogonal polynomials, each from its recurrence. The greatest degree is read back, since it is a count of steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._table import KERNELS

# Of x, of the degree k, and of the polynomials of degree k and k - 1.
Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]

# Each step is a few launches, so the host is quicker beyond this.
_GREATEST_DEGREE = 256


def _chebyshev(x: Tensor, _degree: int, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


# The polynomial of degree 1, and the step to the next.
_FAMILIES: dict[str, tuple[Callable[[Tensor], Tensor], Step]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, last, before: 2 * x * last - 2 * k * before),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, last, before: x * last - k * before),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1),
    ),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1)),
}


def _polynomial(family: str, shifted: bool, x: Tensor, degrees: Tensor) -> Any:
    dtype = torch.result_type(x, degrees)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    device = degrees.device if x.is_cpu else x.device
    x, degrees = torch.broadcast_tensors(x.to(device, dtype), degrees.long().to(device))
    greatest = int(degrees.max()) if degrees.numel() else 0
    if greatest > _GREATEST_DEGREE:
        return NotImplemented
    x = 2 * x - 1 if shifted else x
    first, step = _FAMILIES[family]
    before, last = torch.ones_like(x), first(x)
    result = (degrees == 0).to(dtype)
    for degree in range(1, greatest + 1):
        result = torch.where(degrees == degree, last, result)
        before, last = last, step(x, degree, last, before)
    return result


for _family in _FAMILIES:
    KERNELS[f"aten::special_{_family}"] = functools.partial(_polynomial, _family, False)
    if _family.startswith("chebyshev"):
        KERNELS[f"aten::special_shifted_{_family}"] = functools.partial(_polynomial, _family, True)
