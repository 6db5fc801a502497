"""TorchRec's `DistributedModelParallel` on opdock's table-batched embeddings."""

from ._sharder import EmbeddingBagCollectionSharder

__all__ = ["EmbeddingBagCollectionSharder"]
