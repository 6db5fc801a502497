"""The operators of `op_db` that `op_samples.py` expects to fail or to fall back, by check.

Those under f32 may do so in every check.
"""

import torch

FAILURES = {
    # They take CSR tensors, which the device cannot hold.
    "f32": "sparse.mm.reduce sparse.sampled_addmm",
    # An `out` that overlaps an index only once it has grown gets the right values, where the CPU raises.
    "errors": "gather",
    # As on CUDA, the saved statistics are f32. The CPU's are bf16.
    "bf16": "_batch_norm_with_update _native_batch_norm_legit native_batch_norm native_layer_norm",
}
if torch.__version__ >= "2.16":
    # Torch sums these in f32 only on the CPU and on CUDA, unless `acc_dtype` says so.
    FAILURES["bf16"] += " nn.functional.linear_cross_entropy.chunked nn.functional.linear_cross_entropy.chunked_none"

# On an adapter with the five primitives.
FALLBACKS = {
    # Linear algebra, FFT, sparse tensors, a few special functions, one way to resize, and norms with a negative eps.
    "f32": """
        cholesky_inverse cholesky_solve fft.fft fft.fft2 fft.fftn fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2
        fft.ifftn fft.ihfft fft.ihfft2 fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn geqrf
        hash_tensor histogram histogramdd igamma igammac linalg.cholesky linalg.cholesky_ex linalg.cond linalg.det
        linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.householder_product linalg.inv linalg.inv_ex
        linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve linalg.lstsq linalg.lstsq.grad_oriented linalg.lu
        linalg.lu_factor linalg.lu_factor_ex linalg.lu_solve linalg.matrix_norm linalg.matrix_power
        linalg.matrix_rank linalg.matrix_rank.hermitian linalg.matrix_sqrth linalg.norm
        linalg.norm.subgradients_at_zero linalg.pinv linalg.pinv.hermitian linalg.pinv.singular linalg.polar
        linalg.qr linalg.slogdet linalg.solve linalg.solve_ex linalg.solve_triangular linalg.svd linalg.svdvals
        linalg.tensorinv linalg.tensorsolve logdet lu lu_solve lu_unpack matrix_exp native_group_norm
        native_layer_norm nn.functional.group_norm nn.functional.interpolate.inter-area nn.functional.layer_norm
        norm.nuc ormqr pca_lowrank pinverse
        special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1 stft svd svd_lowrank
        to_sparse torch.ops.aten._scaled_dot_product_flash_attention_for_cpu triangular_solve
    """,
    "gradients": "_segment_reduce.lengths _segment_reduce.offsets polar",
    "strided": "_segment_reduce.lengths _segment_reduce.offsets polar",
    "out": "_native_batch_norm_legit narrow_copy native_batch_norm",
    # With a `self` that must be broadcast.
    "inplace": "addbmm",
    # A step that is a fraction; convolution and pooling of integers.
    "i64": """
        arange nn.functional.avg_pool1d nn.functional.avg_pool2d nn.functional.avg_pool3d nn.functional.conv1d
        nn.functional.conv2d nn.functional.conv3d nn.functional.conv_transpose1d nn.functional.conv_transpose2d
        nn.functional.conv_transpose3d nn.functional.local_response_norm nn.functional.max_pool2d
        nn.functional.max_pool3d
    """,
}
if torch.__version__ < "2.14":
    FALLBACKS["f32"] += " cholesky qr"
