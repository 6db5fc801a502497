"""Enough of complex numbers for rotary position embeddings, as pairs of reals."""

from typing import Any

import torch
from torch import Tensor

from ._table import lowers


def _parts(operands: tuple[Any, Any]) -> list[tuple[Any, Any]] | None:
    """The real and imaginary parts of each, if the result is complex."""
    dtype = torch.result_type(*operands)
    if not dtype.is_complex:
        return None
    on_host = [not isinstance(it, Tensor) or it.is_cpu for it in operands]
    values = [complex(it) if is_number else it.to(dtype) for it, is_number in zip(operands, on_host, strict=True)]
    return [(it.real, it.imag) for it in values]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1).contiguous())


def _can_be_parts(first: Tensor, second: Tensor) -> bool:
    """The meta kernels let integers pass, which the CPU refuses."""
    return first.dtype == second.dtype and first.dtype in (torch.float16, torch.float32, torch.float64)


@lowers("complex")
def _complex(real: Tensor, imaginary: Tensor) -> Any:
    return _joined(real, imaginary) if _can_be_parts(real, imaginary) else NotImplemented


@lowers("polar")
def _polar(length: Tensor, angle: Tensor) -> Any:
    return _joined(length * angle.cos(), length * angle.sin()) if _can_be_parts(length, angle) else NotImplemented


def _store(out: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    result = _joined(real, imaginary)
    return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)


# Torch computes the plain and in-place forms with these.
@lowers("mul.out")
def _multiply(first: Any, second: Any, *, out: Tensor) -> Any:
    if (parts := _parts((first, second))) is None:
        return NotImplemented
    (a, b), (c, d) = parts
    return _store(out, a * c - b * d, a * d + b * c)


@lowers("add.out")
def _add(first: Any, second: Any, *, alpha: complex = 1, out: Tensor) -> Any:
    if (parts := _parts((first, second if alpha == 1 else second * alpha))) is None:
        return NotImplemented
    (a, b), (c, d) = parts
    return _store(out, a + c, b + d)
