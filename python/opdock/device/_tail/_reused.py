"""The operators for which torch's own decomposition is right, takes linear time and needs no f64."""

import torch
from torch._decomp import decomposition_table

from ._table import KERNELS

_OPERATORS = """
    _weight_norm_interface channel_shuffle col2im im2col linalg_cross multi_margin_loss
    multilabel_margin_loss_forward renorm trace unfold_backward
"""

for _operator in _OPERATORS.split():
    KERNELS[f"aten::{_operator}"] = decomposition_table[getattr(torch.ops.aten, _operator).default]
