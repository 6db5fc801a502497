"""Layers that run on opdock's operators."""

from ._conversion import convert_sync_batchnorm, revert_sync_batchnorm
from ._embedding_bags import TableBatchedEmbeddingBags
from ._sync_batch_norm import SyncBatchNorm

__all__ = ["SyncBatchNorm", "TableBatchedEmbeddingBags", "convert_sync_batchnorm", "revert_sync_batchnorm"]
