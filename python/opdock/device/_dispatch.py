"""Which of the kernels in csrc/device/kernels.h serves which torch operator."""

import torch

from .. import _C

# What makes a tensor a tensor. An adapter cannot take these over.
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


def operators_with_kernel(dispatch_key: str) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return [name for name in names if name.startswith("aten::")]


def register(adapter_kernels: dict[str, list[int]]) -> None:
    """`adapter_kernels` is what `match_kernels` gives."""
    for name, sources in adapter_kernels.items():
        _C.device.take_over(name, sources)
    # `copy_` reaches the adapter's kernel through `_copy_from`, once transfers and plain copies are out of the way.
    taken_over = dict.fromkeys(adapter_kernels.keys() - {"aten::copy_"}, "operator")
    _C.device.register_kernels("PrivateUse1", STRUCTURAL | _COMPUTING | taken_over)
    _C.device.register_default_kernel("PrivateUse1", "operator")

    # Each by name, or a composite that is meant for dense tensors would come before the default kernel.
    sparse = dict.fromkeys(operators_with_kernel("SparseCPU"), "operator")
    _C.device.register_kernels("SparsePrivateUse1", sparse | dict.fromkeys(_SPARSE_STRUCTURAL, "sparse_metadata_only"))
    _C.device.register_default_kernel("SparsePrivateUse1", "operator")

    # Torch resolves these lazy bits by copying, so the copy itself has to accept them.
    for dispatch_key in ("Conjugate", "Negative"):
        _C.device.register_kernels(dispatch_key, {"aten::_copy_from": "fallthrough"})
