"""Which of the kernels in csrc/device/kernels.h serves which torch operator."""

import functools
from collections.abc import Iterable

import torch

from .. import _C
from . import _operators

# These allocate, view and transfer tensors. An adapter cannot take these over.
STRUCTURAL = {
    "aten::empty.memory_format": "empty",
    "aten::empty_strided": "empty_strided",
    "aten::resize_": "resize",
    "aten::set_": "set_empty",
    "aten::set_.source_Storage_storage_offset": "set_storage",
    "aten::record_stream": "record_stream",
    "aten::_copy_from": "copy_from",
    "aten::_local_scalar_dense": "item",
    "aten::_reshape_alias": "metadata_only",
    "aten::as_strided": "metadata_only",
    "aten::is_set_to": "metadata_only",
    "aten::set_.source_Storage": "metadata_only",
    "aten::set_.source_Tensor": "metadata_only",
    "aten::unfold": "metadata_only",
    "aten::view": "metadata_only",
    "aten::view_as_complex": "metadata_only",
    "aten::view_as_real": "metadata_only",
}

_COMPUTING = {
    "aten::native_batch_norm": "batch_norm",
    "aten::_native_batch_norm_legit": "batch_norm",
    "aten::native_batch_norm_backward": "batch_norm_backward",
    # Left alone, these would go to stubs that only raise.
    "aten::convolution": "operator",
    "aten::_convolution": "operator",
    "aten::convolution_backward": "operator",
    # Left alone, these would become many small operators.
    "aten::native_group_norm": "operator",
    "aten::native_layer_norm": "operator",
    # Left alone, these would reach their `out` variants with the wrong shape, and warn about it on every call.
    "aten::mse_loss": "operator",
    "aten::smooth_l1_loss": "operator",
}

# These only arrange the dense tensors inside a sparse one, so the CPU's kernels work on any device.
_SPARSE_STRUCTURAL = [
    "aten::_coalesced_",
    "aten::_dimI",
    "aten::_dimV",
    "aten::_indices",
    "aten::_nnz",
    "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors",
    "aten::_values",
    "aten::clone",
    "aten::copy_",
    "aten::copy_sparse_to_sparse_",
    "aten::dense_dim",
    "aten::empty.memory_format",
    "aten::empty_like",
    "aten::indices",
    "aten::is_coalesced",
    "aten::is_pinned",
    "aten::resize_as_sparse_",
    "aten::sparse_dim",
    "aten::sparse_resize_",
    "aten::sparse_resize_and_clear_",
    "aten::values",
    "aten::zero_",
]


@functools.cache
def operators_that_can_fall_back() -> list[str]:
    """Every name that a fallback can have. `aten::sin` is not one, since torch calls `aten::sin.out` for it."""
    by_name = {"aten::copy_", *_operators.with_kernel("PrivateUse1"), *_operators.with_kernel("SparseCPU")}
    by_default = {name for name in torch._C._dispatch_get_all_op_names() if not _operators.is_composite(name)}
    return sorted((by_name | by_default) - STRUCTURAL.keys())


def routed(taken_over: Iterable[str]) -> set[str]:
    """The operators that `register` gives a kernel, and `copy_`, which reaches its own through `_copy_from`."""
    return {*STRUCTURAL, *_COMPUTING, *taken_over, "aten::copy_"}


def register(taken_over: Iterable[str]) -> None:
    """`taken_over` are the operators that the adapter's kernels serve."""
    # `copy_` reaches the adapter's kernel through `_copy_from`, which first deals with transfers and plain copies.
    to_adapter = {operator: "operator" for operator in taken_over if operator != "aten::copy_"}
    # `run_operator` is the one that can be told to use the host.
    to_host = dict.fromkeys(_C.device.forced_among(list(_COMPUTING)), "operator")
    _C.device.register_kernels("PrivateUse1", STRUCTURAL | _COMPUTING | to_adapter | to_host)
    _C.device.register_default_kernel("PrivateUse1", "operator")

    # Each by name, or a composite that is meant for dense tensors would come before the default kernel.
    sparse = dict.fromkeys(_operators.with_kernel("SparseCPU"), "operator")
    _C.device.register_kernels("SparsePrivateUse1", sparse | dict.fromkeys(_SPARSE_STRUCTURAL, "sparse_metadata_only"))
    _C.device.register_default_kernel("SparsePrivateUse1", "operator")

    for dispatch_key in ("PrivateUse1", "SparsePrivateUse1", "AutogradPrivateUse1"):
        _C.device.register_kernels(dispatch_key, {"aten::_has_compatible_shallow_copy_type": "can_set_data"})

    # Torch resolves these lazy bits by copying, so the copy itself has to accept them.
    for dispatch_key in ("Conjugate", "Negative"):
        _C.device.register_kernels(dispatch_key, {"aten::_copy_from": "fallthrough"})
