"""The manual's TorchRec recipe, and then opdock's sharder over the opdock backend beside FBGEMM's over gloo."""

import argparse
import copy
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path

import job
import opdock
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from opdock.torchrec import EmbeddingBagCollectionSharder
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, embeddingbag
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D, ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

MANUAL = Path(__file__).resolve().parents[3] / "docs/torchrec.md"
CPU = torch.device("cpu")
ROWS = 12
# The widths and features of the tables. Two features share `a`, and the feature `y` reads two tables.
TABLES = {"a": (8, ["x", "y"]), "b": (24, ["z"]), "c": (16, ["y"]), "d": (4, ["w"])}
FEATURES = ["w", "z", "y", "x"]
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.2, "eps": 1e-3}


def on(*ranks):
    """A table on one rank, or its columns divided among several."""
    if len(ranks) == 1:
        return table_wise(ranks[0], compute_kernel="fused")
    return column_wise(list(ranks), compute_kernel="fused")


MIXED = {"a": on(0), "b": on(1, 0, 1), "c": on(1, 0), "d": on(1)}


class Model(nn.Module):
    def __init__(self, changes=None, weighted=False, learned_weights=False):
        super().__init__()
        changes = changes or {}
        configs = [
            EmbeddingBagConfig(ROWS, width, name, feature_names=list(features), **changes.get(name, {}))
            for name, (width, features) in TABLES.items()
        ]
        self.bags = EmbeddingBagCollection(configs, weighted or learned_weights, device=torch.device("meta"))
        self.keys = list(self.bags._embedding_names)
        if learned_weights:
            positions = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 4))
            self.bags = FeatureProcessedEmbeddingBagCollection(self.bags, positions)
        self.top = nn.Linear(sum(width * len(features) for width, features in TABLES.values()), 1)

    def forward(self, batch):
        pooled = self.bags(batch.sparse_features)
        row = torch.cat([pooled[key] for key in self.keys], dim=1).float()
        return (self.top(row.tanh()).squeeze(1) - batch.labels).square().mean(), row.detach()


class Trainer:
    """A sharded model with its optimizer and schedule. All start from the same weights."""

    def __init__(
        self, stock, plan=MIXED, params=ADAGRAD, changes=None, weighted=False, learned_weights=False, in_backward=None
    ):
        self.device = CPU if stock else DEVICE
        torch.manual_seed(0)
        model = Model(changes, weighted, learned_weights)
        for name, (optimizer, arguments) in (in_backward or {}).items():
            _apply_optimizer_in_backward(optimizer, model.bags.embedding_bags[name].parameters(), dict(arguments))
        kind = embeddingbag.EmbeddingBagCollectionSharder if stock else EmbeddingBagCollectionSharder
        sharder = kind(fused_params=dict(params))
        if learned_weights:
            sharder = FeatureProcessedEmbeddingBagCollectionSharder(sharder)
        if not isinstance(plan, ShardingPlan):
            plan = ShardingPlan({"bags": construct_module_sharding_plan(model.bags, plan, sharder, device_type="cpu")})
        self.model = DistributedModelParallel(model, GLOO if stock else OPDOCK, self.device, plan, [sharder])

        # Loading whole tables makes each rank pick out its columns.
        generator = torch.Generator().manual_seed(1)
        whole = {name: torch.rand(value.size(), generator=generator) - 0.5 for name, value in self.state().items()}
        self.model.load_state_dict(whole)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        assert not any("embedding_bags" in name for name in dense)
        dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, lr=0.01))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense_optimizer])
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.5)

    def state(self):
        return self.model.state_dict()

    def checkpoint(self):
        return {"model": self.state(), "optimizer": self.optimizer.state_dict()}

    def train(self, batches, scheduled=True):
        """Gives each step's pooled rows."""
        rows = []
        for batch in batches:
            self.optimizer.zero_grad()
            # FBGEMM corrects bad indices in place.
            loss, pooled = self.model(copy.deepcopy(batch).to(self.device))
            loss.backward()
            self.optimizer.step()
            if scheduled:
                self.schedule.step()
            rows.append(pooled.cpu())
        return rows

    def local_tensors(self):
        """Copies of this rank's weights and optimizer state, by name and position."""
        return on_host(self.checkpoint())


def on_host(value):
    if isinstance(value, dict):
        return {name: on_host(inner) for name, inner in value.items()}
    if isinstance(value, ShardedTensor):
        return {str(shard.metadata.shard_offsets): on_host(shard.tensor) for shard in value.local_shards()}
    return value.detach().to(CPU, copy=True)


def assert_same(ours, stock, batches, stock_batches=None, tolerance=2e-5):
    before = ours.local_tensors()["model"]
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(ours.train(batches), stock.train(stock_batches or batches), **close)
    after = ours.local_tensors()
    torch.testing.assert_close(after, stock.local_tensors(), **close)
    for name, shards in before.items():
        for offsets, shard in shards.items() if isinstance(shards, dict) else ():
            assert not torch.equal(shard, after["model"][name][offsets]), f"training did not change {name}"


def compare(batches, tolerance=2e-5, **options):
    assert_same(Trainer(stock=False, **options), Trainer(stock=True, **options), batches, tolerance=tolerance)


class Draw:
    """Random bags that differ between the ranks. Some are empty, and rows repeat."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(2 * seed + RANK)

    def integers(self, limit, count):
        return torch.randint(limit, [count], generator=self.generator)

    def bags(self, count):
        return [self.integers(ROWS, length) for length in self.integers(5, count).tolist()]

    def batch(self, bags, samples, weighted=False, dtype=torch.int64, **layout):
        values = torch.cat([torch.empty(0, dtype=dtype), *bags]).to(dtype)
        weights = torch.rand(len(values), generator=self.generator) if weighted else None
        lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int32)
        sparse = KeyedJaggedTensor(FEATURES, values, weights, lengths, **layout)
        return Batch(torch.empty(samples, 0), sparse, torch.linspace(-1, 1 + RANK, samples))


def fixed_batches(sizes=((5, 5), (3, 7), (6, 1)), **options):
    draw = Draw(0)
    return [draw.batch(draw.bags(len(FEATURES) * size[RANK]), size[RANK], **options) for size in sizes]


def variable_batches(weighted=False):
    """Batches in which each feature has its own number of distinct bags, and the same written out in full."""
    draw, samples = Draw(1), 6
    compact, full = [], []
    for _ in range(3):
        by_feature = [draw.bags(1 + count) for count in draw.integers(samples, len(FEATURES)).tolist()]
        inverse = torch.stack([draw.integers(len(bags), samples) for bags in by_feature])
        layout = {"stride_per_key_per_rank": [[len(bags)] for bags in by_feature]}
        distinct = [bag for bags in by_feature for bag in bags]
        compact.append(draw.batch(distinct, samples, weighted, inverse_indices=(FEATURES, inverse), **layout))
        repeated = [bags[index] for bags, chosen in zip(by_feature, inverse, strict=True) for index in chosen]
        full.append(draw.batch(repeated, samples))
    return compact, full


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


parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--folder", required=True)
arguments = parser.parse_args()
os.chdir(arguments.folder)

[recipe] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
if arguments.device != "cpu":
    recipe = recipe.replace('torch.device("cpu")', f"opdock.register_device({arguments.device!r})")
torch.manual_seed(int(os.environ["RANK"]))
exec(recipe, RECIPE := {})

DEVICE, RANK = RECIPE["device"], dist.get_rank()
assert (DEVICE == CPU) == (arguments.device == "cpu")
OPDOCK = ShardingEnv.from_process_group(dist.group.WORLD)
GLOO = ShardingEnv.from_process_group(dist.new_group(backend="gloo"))
job.run(dict(globals()))
dist.destroy_process_group()
