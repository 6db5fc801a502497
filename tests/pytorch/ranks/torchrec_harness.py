"""The model, trainer and batches of torchrec_run.py. Importing this runs the manual's recipe, which joins the job."""

import argparse
import copy
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from opdock.torchrec import EmbeddingBagCollectionSharder
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, embeddingbag
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

MANUAL = Path(__file__).resolve().parents[3] / "docs/torchrec.md"
CPU = torch.device("cpu")
ROWS = 12
# The widths and features of the tables. Two features share `a`, and the feature `y` reads two tables.
TABLES = {"a": (8, ["x", "y"]), "b": (24, ["z"]), "c": (16, ["y"]), "d": (4, ["w"])}
FEATURES = ["w", "z", "y", "x"]
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.2, "eps": 1e-3}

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
