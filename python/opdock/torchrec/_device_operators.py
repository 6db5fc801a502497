"""Kernels on an opdock device for FBGEMM's operators that rearrange pooled rows.

FBGEMM's other operators in TorchRec's path fall back to the host. These cannot: they have a derivative only for the
CPU and CUDA, so the tables would get no gradient.
"""

import functools
import itertools

import torch
from torch import Tensor


def _permute_columns(pooled: Tensor, offsets: Tensor, order: Tensor, *_inverse: Tensor) -> Tensor:
    blocks = pooled.split([end - start for start, end in itertools.pairwise(offsets.tolist())], dim=1)
    return torch.cat([blocks[index] for index in order.tolist()], dim=1)


def _select_rows(
    inputs: Tensor, indices: Tensor, counts: list[int], rows: list[int], columns: list[int], side_by_side: bool = False
) -> Tensor:
    """`inputs` holds matrices end to end, and `indices` the rows to take from each."""
    matrices = inputs.split([height * width for height, width in zip(rows, columns, strict=True)])
    selected = [
        matrix.view(height, width).index_select(0, chosen)
        for matrix, height, width, chosen in zip(matrices, rows, columns, indices.split(counts), strict=True)
    ]
    if side_by_side:
        return torch.cat(selected, dim=1).flatten()
    return torch.cat([matrix.flatten() for matrix in selected])


_KERNELS = {
    "permute_pooled_embs_auto_grad": _permute_columns,
    "permute_pooled_embs_auto_grad_split": _permute_columns,
    "batch_index_select_dim0": _select_rows,
}


@functools.cache
def register() -> torch.library.Library:
    """Registers the kernels once. They last as long as the result, which the cache keeps."""
    library = torch.library.Library("fbgemm", "IMPL")
    for name, kernel in _KERNELS.items():
        for dispatch_key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(name, kernel, dispatch_key)
    return library
