"""Apart from program.py, since FBGEMM loads with only one release of torch."""

from opdock.torchrec import EmbeddingBagCollectionSharder

EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
