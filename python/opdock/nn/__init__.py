"""Layers that run on opdock's operators."""

from ._batch_norm_relu import BatchNormReLU
from ._conversion import convert_sync_batchnorm, revert_sync_batchnorm
from ._embedding_bags import TableBatchedEmbeddingBags
from ._fusion import fuse_batchnorm_relu, unfuse_batchnorm_relu
from ._sync_batch_norm import SyncBatchNorm

__all__ = [
    "BatchNormReLU",
    "SyncBatchNorm",
    "TableBatchedEmbeddingBags",
    "convert_sync_batchnorm",
    "fuse_batchnorm_relu",
    "revert_sync_batchnorm",
    "unfuse_batchnorm_relu",
]
