"""The sharder: what it offers the planner, what it refuses, and where it puts the shards."""

import copy
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.remote_device import _remote_device
from torchrec import EmbeddingBagCollection, PoolingType
from torchrec.distributed import embeddingbag
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ParameterSharding, ShardingEnv, ShardingEnv2D

from . import _device_operators, _fused_params, _lookup, _sharded_tensor
from ._fused_params import choose, unsupported

_SHARDING_TYPES = ["table_wise", "column_wise", "table_column_wise"]
_COMPUTE_KERNEL = "fused"


class ShardedEmbeddingBagCollection(embeddingbag.ShardedEmbeddingBagCollection):
    """TorchRec's sharded module, with opdock's tables in the place of FBGEMM's."""

    def _create_lookups(self) -> None:
        # Every rank checks every table, so that all refuse a plan alike and none is left waiting.
        for infos in self.sharding_type_to_sharding_infos.values():
            for info in infos:
                _check_table(info)
        for sharding in self._embedding_shardings:
            groups = sharding._grouped_embedding_configs
            self._lookups.append(_lookup.Lookup(groups, self._device, self._env.process_group, env=self._env))


class EmbeddingBagCollectionSharder(embeddingbag.EmbeddingBagCollectionSharder):
    """Shards an `EmbeddingBagCollection` onto opdock's tables. It takes the arguments of TorchRec's own sharder.

    Shards go to the device that `DistributedModelParallel` is given, whatever kind the plan was made for. A sharding
    type, kernel, optimizer or fused parameter that opdock lacks raises `NotImplementedError`.
    """

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(_SHARDING_TYPES)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [_COMPUTE_KERNEL]

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingBagCollection]:
        return ShardedEmbeddingBagCollection

    def shard(
        self,
        module: EmbeddingBagCollection,
        params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingBagCollection:
        if isinstance(env, ShardingEnv2D):
            raise NotImplementedError("opdock does not support DMPCollection, which averages only FBGEMM's tables")
        device = _with_index(device)
        _sharded_tensor.register()
        if device.type == torch._C._get_privateuse1_backend_name():
            _device_operators.register()
        return ShardedEmbeddingBagCollection(
            module,
            _place(params, env, device),
            env,
            fused_params=self.fused_params,
            device=device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )

    def reshard(
        self,
        sharded_module: ShardedEmbeddingBagCollection,
        changed_shard_to_params: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
    ) -> ShardedEmbeddingBagCollection:
        device = _with_index(device)
        if device.type != "cuda":
            _check_tags_agree(env)
        return super().reshard(sharded_module, _place(changed_shard_to_params, env, device), env, device)


def _with_index(device: torch.device | None) -> torch.device:
    return torch.empty(0, device=device or "cpu").device


def _place(
    plan: Mapping[str, ParameterSharding], env: ShardingEnv, device: torch.device
) -> EmbeddingModuleShardingPlan:
    """Checks a plan, and gives a copy that names each rank's device. TorchRec's planner knows only a few kinds."""
    for table, sharding in plan.items():
        _check_sharding(table, sharding)
    devices = _devices_by_rank(env, device)
    placed = EmbeddingModuleShardingPlan()
    for table, sharding in plan.items():
        placed[table] = copy.deepcopy(sharding)
        for shard in placed[table].sharding_spec.shards:
            rank = shard.placement.rank()
            if rank not in devices:
                raise ValueError(f"table {table!r}: the plan names rank {rank}, but the ranks are {list(devices)}")
            shard.placement = _remote_device(f"rank:{rank}/{devices[rank]}")
    return placed


def _devices_by_rank(env: ShardingEnv, device: torch.device) -> dict[int, torch.device]:
    if env.process_group is None:
        raise NotImplementedError("opdock does not support a ShardingEnv without a process group")
    ranks = dist.get_process_group_ranks(env.process_group)
    devices = [device] * len(ranks)
    if device.index is not None:
        dist.all_gather_object(devices, device, group=env.process_group)
    return dict(zip(ranks, devices, strict=True))


def _check_tags_agree(env: ShardingEnv) -> None:
    """TorchRec tags the shards that it moves with the hash of a string. NCCL ignores tags, but others would hang."""
    hashes = [0] * env.world_size
    dist.all_gather_object(hashes, hash("table"), group=env.process_group)
    if len(set(hashes)) > 1:
        raise RuntimeError("reshard needs the same PYTHONHASHSEED on all ranks, since TorchRec's tags depend on it")


def _check_sharding(table: str, sharding: ParameterSharding) -> None:
    if sharding.sharding_type not in _SHARDING_TYPES:
        raise unsupported(table, f"{sharding.sharding_type} sharding", f"it has {', '.join(_SHARDING_TYPES)}")
    if sharding.compute_kernel != _COMPUTE_KERNEL:
        advice = f"apply an optimizer in backward before planning, or ask for compute_kernel={_COMPUTE_KERNEL!r}"
        raise unsupported(table, f"the compute kernel {sharding.compute_kernel!r}", advice)
    widths = [shard.shard_sizes[1] for shard in sharding.sharding_spec.shards]
    if len(set(zip(sharding.ranks, widths, strict=True))) > len(set(sharding.ranks)):
        raise unsupported(table, "shards of different widths on one rank", "TorchRec could not load them")


def _check_table(info: EmbeddingShardingInfo) -> None:
    config = info.embedding_config
    _fused_params.parse(info.fused_params, config.name)
    choose(_lookup.DTYPES, config.data_type, config.name, "data_type")
    choose(_lookup.POOLINGS, config.pooling, config.name, "pooling")
    if config.is_weighted and config.pooling == PoolingType.MEAN:
        raise unsupported(config.name, "mean pooling of weighted features", "divide the weights, and use a sum")
    for option in ("use_virtual_table", "stash_weights"):
        if getattr(config, option):
            raise unsupported(config.name, option, "its tables lie wholly on their device")
