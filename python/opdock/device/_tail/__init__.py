"""The long tail: torch's rarer operators, in terms of the hot ones that csrc lowers onto the primitives."""

# Each adds its rows to the table.
from . import (  # noqa: F401
    _bags,
    _complex,
    _grids,
    _losses,
    _modules,
    _order,
    _polynomials,
    _resampling,
    _reused,
    _sampling,
    _selection,
    _windows,
)
from ._table import KERNELS

__all__ = ["KERNELS"]
