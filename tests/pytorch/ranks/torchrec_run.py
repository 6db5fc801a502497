"""The manual's TorchRec recipe, and then opdock's sharder over the opdock backend beside FBGEMM's over gloo."""

import copy
import os
import re
import warnings
from dataclasses import replace

import job
import opdock
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from opdock.torchrec import EmbeddingBagCollectionSharder
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D, ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec_harness import (
    ADAGRAD,
    CPU,
    DEVICE,
    FEATURES,
    MIXED,
    OPDOCK,
    RANK,
    RECIPE,
    ROWS,
    TABLES,
    Draw,
    Model,
    Trainer,
    assert_same,
    compare,
    fixed_batches,
    on,
    on_host,
    variable_batches,
)


def check_the_recipe_learns_with_its_schedule():
    assert RECIPE["losses"][-1] < 0.8 * RECIPE["losses"][0], RECIPE["losses"]
    [lookup] = RECIPE["model"].module.sparse_arch.embedding_bag_collection._lookups
    for group in lookup._emb_modules:
        assert isinstance(group.emb_module, opdock.nn.TableBatchedEmbeddingBags)
        assert {weight.device for weight in group.split_embedding_weights()} == {DEVICE}
        assert abs(group.emb_module.lr - 0.1 * 0.9**9) < 1e-9


def check_tables_and_columns_with_uneven_batches():
    compare(fixed_batches())
    compare(fixed_batches(dtype=torch.int32), params={"learning_rate": 0.5})


def check_a_rank_without_samples_and_a_step_without_indices():
    no_indices = Draw(0).batch([torch.empty(0)] * len(FEATURES) * 2, samples=2)
    compare([*fixed_batches(), *fixed_batches([(4, 0)]), no_indices])


def check_a_rank_without_tables():
    compare(fixed_batches(), plan=dict.fromkeys(TABLES, on(1)))
    compare(variable_batches()[0], plan=dict.fromkeys(TABLES, on(1)))


def check_weights_and_clipping():
    params = ADAGRAD | {"gradient_clipping": True, "max_gradient": 0.01}
    compare(fixed_batches(weighted=True), params=params, weighted=True)


def check_learned_weights():
    compare(fixed_batches(), learned_weights=True)


def check_means_and_an_optimizer_for_each_table():
    changes = {name: {"pooling": PoolingType.MEAN} for name in "ab"}
    in_backward = {"a": (RowWiseAdagrad, {"lr": 0.3}), "c": (torch.optim.SGD, {"lr": 0.7, "momentum": 0.0})}
    compare(fixed_batches(), params={}, changes=changes, in_backward=in_backward)


def check_variable_batches():
    compare(variable_batches(weighted=True)[0], weighted=True)


def check_variable_batches_over_several_groups_of_tables():
    # FBGEMM's CPU build cannot do this, so it gets the batches in full.
    changes = {name: {"pooling": PoolingType.MEAN} for name in "bd"}
    plan = {"a": on(0), "b": on(1, 0, 1), "c": on(1, 0), "d": on(0)}
    ours, stock = (Trainer(stock, plan, changes=changes) for stock in (False, True))
    assert_same(ours, stock, *variable_batches())


def check_16_bit_tables():
    changes = {name: {"data_type": DataType.FP16} for name in TABLES}
    params = {"learning_rate": 0.5, "stochastic_rounding": False, "output_dtype": SparseType.FP16}
    compare(fixed_batches(), tolerance=4e-3, params=params, changes=changes)

    # These updates are too small for bf16, so only stochastic rounding keeps any of them.
    changes = {name: {"data_type": DataType.BF16} for name in TABLES}
    params = {"learning_rate": 0.1, "gradient_clipping": True, "max_gradient": 1e-3}
    for stochastic in (False, True):
        ours = Trainer(False, params=params | {"stochastic_rounding": stochastic}, changes=changes)
        [weight] = [value.tensor for value in ours.state()["bags.embedding_bags.c.weight"].local_shards()]
        weight.fill_(0.375)
        ours.train(fixed_batches(), scheduled=False)
        assert weight.dtype == torch.bfloat16 and bool((weight != 0.375).any()) == stochastic


def check_the_planner():
    constraints = {"b": ParameterConstraints(sharding_types=["column_wise"], min_partition=8)}
    constraints["c"] = ParameterConstraints(sharding_types=["table_column_wise"], min_partition=8)

    planner = EmbeddingShardingPlanner(Topology(2, "cuda", hbm_cap=2**30), constraints=constraints)
    for_cuda = planner.collective_plan(Model(), [EmbeddingBagCollectionSharder()])
    for_cpu = copy.deepcopy(for_cuda)
    for sharding in for_cpu.plan["bags"].values():
        for shard in sharding.sharding_spec.shards:
            shard.placement = dist._remote_device(f"rank:{shard.placement.rank()}/cpu")
    assert len(for_cuda.plan["bags"]["b"].ranks) == 3
    assert_same(Trainer(False, for_cuda), Trainer(True, for_cpu), fixed_batches())

    if DEVICE == CPU:
        model = DistributedModelParallel(Model(), sharders=[EmbeddingBagCollectionSharder()])
        assert {sharding.compute_kernel for sharding in model.plan.plan["bags"].values()} == {"fused"}


def check_checkpoints_load_into_torchrec_and_back():
    batches = fixed_batches()
    moved = {"a": on(1), "b": on(0, 0, 1), "c": on(0, 1), "d": on(0)}
    for from_stock in (False, True):
        source = Trainer(from_stock)
        source.train(batches, scheduled=False)
        dcp.save(source.checkpoint(), checkpoint_id=f"from_stock_{from_stock}")

        in_memory, from_disk = Trainer(not from_stock), Trainer(not from_stock, moved)
        in_memory.model.load_state_dict(source.state())
        in_memory.optimizer.load_state_dict(source.optimizer.state_dict())
        torch.testing.assert_close(in_memory.local_tensors(), source.local_tensors(), rtol=0, atol=0)
        dcp.load(from_disk.checkpoint(), checkpoint_id=f"from_stock_{from_stock}")

        # The later steps depend on Adagrad's sums too.
        expected = source.train(batches)
        for resumed in (in_memory, from_disk):
            torch.testing.assert_close(resumed.train(batches), expected, rtol=2e-5, atol=2e-5)


def check_odd_widths_and_checkpoints_under_another_plan():
    def make_bags():
        configs = [EmbeddingBagConfig(ROWS, width, name) for name, width in zip(FEATURES, (5, 1, 8, 3), strict=True)]
        return nn.Sequential(EmbeddingBagCollection(configs))

    def shard(plan, env):
        sharder, model = EmbeddingBagCollectionSharder(), make_bags()
        plan = ShardingPlan({"0": construct_module_sharding_plan(model[0], plan, sharder, device_type="cpu")})
        return DistributedModelParallel(model, env, DEVICE, plan, [sharder])

    source = shard({"w": on(0), "z": on(1), "y": on(1), "x": on(0)}, OPDOCK)
    dcp.save(source.state_dict(), checkpoint_id="odd")
    with_dtensors = ShardingEnv(2, RANK, dist.group.WORLD, output_dtensor=DEVICE == CPU)
    unsharded, moved = make_bags(), shard({"w": on(1), "z": on(1), "y": on(0, 1), "x": on(0)}, with_dtensors)
    for model in (unsharded, moved):
        dcp.load(model.state_dict(), checkpoint_id="odd")

    sparse = fixed_batches()[0].sparse_features
    with torch.no_grad():
        for model in (source, moved):
            pooled = model.eval()(sparse.to(DEVICE)).wait().to_dict()
            torch.testing.assert_close(on_host(pooled), unsharded(sparse).to_dict())


def check_resharding_keeps_weights_and_sums():
    plan = {"a": on(0), "b": on(1), "c": on(0), "d": on(1)}
    ours, stock = Trainer(False, plan), Trainer(True, plan)
    for trainer in (ours, stock):
        trainer.train(fixed_batches(), scheduled=False)
    moved = construct_module_sharding_plan(Model().bags, plan | {"a": on(1)}, device_type="cpu")
    change = {"bags": (0, {"a": moved["a"]})}
    if os.environ["PYTHONHASHSEED"] == "random":
        with job.raises(RuntimeError, "same PYTHONHASHSEED"):
            ours.model.reshard(change, "bags")
    else:
        ours.model.reshard(change, "bags")
        assert len(ours.state()["bags.embedding_bags.a.weight"].local_shards()) == RANK
    rows = [trainer.train(fixed_batches(), scheduled=False) for trainer in (ours, stock)]
    torch.testing.assert_close(*rows, rtol=2e-5, atol=2e-5)


def check_the_training_pipeline():
    ours, stock = Trainer(False), Trainer(True)
    batches = fixed_batches()
    pipeline, source = TrainPipelineSparseDist(ours.model, ours.optimizer, DEVICE), iter(batches)
    rows = [pipeline.progress(source).cpu() for _ in batches]
    torch.testing.assert_close(rows, stock.train(batches, scheduled=False), rtol=2e-5, atol=2e-5)


def check_hyper_parameters_can_change():
    ours, stock = Trainer(False), Trainer(True)
    for trainer in (ours, stock):
        trainer.optimizer.update_hyper_parameters({"eps": 0.5})
    assert_same(ours, stock, fixed_batches())
    with job.raises(NotImplementedError, "cannot set beta1"):
        ours.optimizer.update_hyper_parameters({"beta1": 0.5})


def check_bad_indices():
    batches = fixed_batches()
    for batch in batches:
        batch.sparse_features.values()[::3] += ROWS
        batch.sparse_features.values()[1] = -7
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(batches, params=ADAGRAD | {"bounds_check_mode": BoundsCheckMode.WARNING})
    assert any("read row 0" in str(warning.message) for warning in caught)

    # Each rank finds one in its own tables. A device reports it late, and so would end the group.
    if DEVICE == CPU:
        with job.raises(IndexError, f"but table . has {ROWS} rows"):
            Trainer(False).train(batches)


def check_what_is_refused():
    # Only rank 1 holds `d`, but both ranks must raise.
    refusals = {
        "'d': opdock does not support row_wise sharding": {"plan": MIXED | {"d": row_wise()}},
        "'d': opdock does not support data_parallel sharding": {"plan": MIXED | {"d": data_parallel()}},
        "'d'.* compute kernel 'dense'": {"plan": MIXED | {"d": table_wise(1)}},
        "'d'.* optimizer EmbOptimType.ADAM": {"in_backward": {"d": (torch.optim.Adam, {})}},
        "'d'.* momentum=0.9": {"in_backward": {"d": (torch.optim.SGD, {"momentum": 0.9})}},
        "'d'.* weight_decay=0.1": {"in_backward": {"d": (RowWiseAdagrad, {"weight_decay": 0.1})}},
        "fused parameter 'cache_load_factor'": {"params": {"cache_load_factor": 0.5}},
        "output_dtype SparseType.INT8": {"params": {"output_dtype": SparseType.INT8}},
        "'d'.* data_type DataType.INT8": {"changes": {"d": {"data_type": DataType.INT8}}},
        "'d'.* stash_weights": {"changes": {"d": {"stash_weights": True}}},
        "'d'.* mean pooling of weighted": {"changes": {"d": {"pooling": PoolingType.MEAN}}, "weighted": True},
    }
    for message, options in refusals.items():
        with job.raises(NotImplementedError, message):
            Trainer(False, **options)

    sharder, bags = EmbeddingBagCollectionSharder(), Model().bags
    plan = construct_module_sharding_plan(bags, MIXED | {"b": column_wise(None, [8, 16], "fused")}, device_type="cpu")
    with job.raises(NotImplementedError, "'b'.* different widths on one rank"):
        sharder.shard(bags, plan | {"b": replace(plan["b"], ranks=[0, 0])}, OPDOCK, DEVICE)
    with job.raises(NotImplementedError, "DMPCollection"):
        sharder.shard(bags, plan, object.__new__(ShardingEnv2D), DEVICE)


def check_only_indices_went_through_the_host():
    fell_back = {fallback.operator for fallback in opdock.device.fallbacks()} if DEVICE != CPU else set()
    assert not [name for name in fell_back if re.search("embedding_bags|pooled|index_select_dim0", name)], fell_back


job.run(dict(globals()))
dist.destroy_process_group()
