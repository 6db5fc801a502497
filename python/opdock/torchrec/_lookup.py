"""The shards that one rank holds, and their look-up between TorchRec's two exchanges."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import DataType, KeyedJaggedTensor, PoolingType
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbeddingBag, EmbeddingFusedOptimizer
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig
from torchrec.optim.fused import FusedOptimizerModule

from ..nn import TableBatchedEmbeddingBags
from . import _fused_params

DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16, DataType.BF16: torch.bfloat16}
POOLINGS = {PoolingType.SUM: "sum", PoolingType.MEAN: "mean"}


class Lookup(GroupedPooledEmbeddingsLookup):
    """All of a rank's shards of one sharding type. TorchRec groups them by dtype, pooling and fused parameters."""

    def _create_embedding_kernel(
        self, config: GroupedEmbeddingConfig, device: torch.device, pg: dist.ProcessGroup, *_: Any
    ) -> "ShardGroup":
        return ShardGroup(config, pg, device)

    def _forward_with_vbe_merging(self, features_by_group: list[KeyedJaggedTensor], device: torch.device) -> Tensor:
        # TorchRec's own has each group write into one shared output, which only FBGEMM's CUDA kernels can do.
        sizes = self._vbe_splits(features_by_group)
        return self._merge_variable_batch_embeddings(self._forward(features_by_group), sizes)


class Tables(TableBatchedEmbeddingBags):
    """Adds the methods of FBGEMM's tables that TorchRec's fused optimizer calls."""

    def get_learning_rate(self) -> float:
        return self.lr

    def set_learning_rate(self, lr: float) -> None:
        self.lr = float(lr)

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [{"sum": sums} for (sums,) in self.split_optimizer_states()]

    def set_optimizer_step(self, step: int) -> None:
        self._steps = step

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        if others := sorted(params_dict.keys() - {"lr", "eps"}):
            raise NotImplementedError(f"opdock cannot set {', '.join(others)}; it has lr, eps")
        self.lr = float(params_dict.get("lr", self.lr))
        self.eps = float(params_dict.get("eps", self.eps))


class ShardGroup(BaseBatchedEmbeddingBag[Tensor], FusedOptimizerModule):
    """Shards that one call looks up. Checkpoints have TorchRec's layout, since its own classes describe them."""

    def __init__(self, config: GroupedEmbeddingConfig, pg: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(config, pg, device)
        options = _fused_params.parse(config.fused_params, config.embedding_tables[0].name)
        dtype = DTYPES[config.data_type]
        self._on_bad_index = options.on_bad_index
        self._emb_module = Tables(
            list(zip(self._local_rows, self._local_cols, strict=True)),
            self._feature_table_map,
            POOLINGS[config.pooling],
            options.optimizer,
            options.lr,
            eps=options.eps,
            max_gradient=options.max_gradient,
            stochastic_rounding=options.stochastic_rounding and dtype != torch.float32,
            output_dtype=options.output_dtype,
            device="meta",
            dtype=dtype,
        )
        # Ranks often share torch's seed, but hold different tables.
        self._emb_module._seed += pg.rank()
        self._param_per_table = self._allocate(dtype, device)
        self.init_parameters()

        self._optimizer = EmbeddingFusedOptimizer(config, self._emb_module, pg)
        for name, parameter in self._param_per_table.items():
            # This mark is how `in_backward_optimizer_filter` keeps a table from the dense optimizer.
            optimizer = EmbeddingFusedOptimizer(config, self._emb_module, pg, name, parameter)
            parameter._in_backward_optimizers = [optimizer]  # type: ignore[attr-defined]

    @property
    def emb_module(self) -> Tables:
        return self._emb_module

    @property
    def fused_optimizer(self) -> EmbeddingFusedOptimizer:
        return self._optimizer

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        indices = features.values() if self._on_bad_index == "raise" else self._replace_bad_indices(features)
        weights = features.weights_or_none()
        # As in TorchRec's kernels: whole numbers in this place are not weights, but extra data about the indices.
        if weights is not None and not weights.is_floating_point():
            weights = None
        batch_sizes = features.stride_per_key_per_rank() if features.variable_stride_per_key() else None
        return self._emb_module(indices, features.offsets(), weights, batch_sizes)

    def named_parameters(self, prefix: str = "", *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in self._param_per_table.items():
            yield f"{prefix}.{name}.weight" if prefix else f"{name}.weight", parameter

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> dict[str, nn.Parameter]:
        """Gives each table's parameter: its shards on this rank, one below the other, as TorchRec loads them."""
        parameters = {}
        shards = list(zip(self.config.embedding_tables, self._emb_module._tables(), strict=True))
        for name in self.table_name_to_count:
            tables = [table for config, table in shards if config.name == name]
            rows, width = tables[0].weight.shape
            weights = torch.empty(len(tables), rows, width, dtype=dtype, device=device)
            parameters[name] = nn.Parameter(weights.flatten(0, 1), requires_grad=False)
            for table, weight in zip(tables, weights, strict=True):
                table.weight = weight
                if hasattr(table, "optimizer_state"):
                    table.optimizer_state = torch.zeros_like(table.optimizer_state, device=device)
                table._ask_for_huge_pages()
        return parameters

    def _replace_bad_indices(self, features: KeyedJaggedTensor) -> Tensor:
        """Makes an index outside its table 0, as FBGEMM does. It leaves -1, which FBGEMM keeps for pruned rows."""
        indices = features.values()
        by_feature = zip(indices.split(features.length_per_key()), self._feature_table_map, strict=True)
        is_bad = torch.cat([part >= self._local_rows[table] for part, table in by_feature]) | (indices < -1)
        if self._on_bad_index == "warn" and is_bad.any():
            warnings.warn(f"opdock: indices outside the tables {list(self._param_per_table)} read row 0", stacklevel=1)
        return indices.masked_fill(is_bad, 0)
