"""Times a whole training step of TorchRec's DLRM: opdock's tables over the opdock backend, beside FBGEMM's over gloo.

Run it under torchrun, on two ranks of one thread. Both sides get the same plan, weights and batches, and must agree
before they are timed. They take turns, and a figure is the median over rounds of the slower rank's time for a step.
"""

import argparse
import logging
import re
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import opdock.torchrec
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, embeddingbag
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

TARGET = 2.0
DENSE_FEATURES, LEARNING_RATE = 13, 0.01
# Steps take turns among this many batches, so that none finds its rows in the cache.
BATCHES = 4
OPTIMIZERS = {"SGD": EmbOptimType.EXACT_SGD, "Adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


@dataclass(frozen=True)
class Case:
    tables: int
    width: int
    bag: int
    # Samples on each rank.
    batch: int
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    # Whether each feature has its own number of distinct bags.
    variable: bool = False


# From a step that is mostly dense layers to one that is mostly tables.
CASES = {
    "one-hot": Case(tables=26, width=16, bag=1, batch=128, bottom=(512, 256, 64), top=(512, 256)),
    "bags of 20": Case(tables=16, width=64, bag=20, batch=1024, bottom=(512, 256), top=(512, 256)),
    "bags of 20, variable": Case(16, 64, 20, 1024, bottom=(512, 256), top=(512, 256), variable=True),
    "bags of 80": Case(tables=16, width=64, bag=80, batch=512, bottom=(256, 128), top=(128, 64)),
}


class Side:
    def __init__(self, sharder: Any, group: Any, case: Case, rows: int) -> None:
        # The same seed gives both sharders the same tables.
        torch.manual_seed(0)
        configs = [EmbeddingBagConfig(rows, case.width, name) for name in table_names(case)]
        bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = DLRMTrain(DLRM(bags, DENSE_FEATURES, [*case.bottom, case.width], [*case.top, 1]))
        owners = {
            name: table_wise(index % dist.get_world_size(), compute_kernel="fused")
            for index, name in enumerate(table_names(case))
        }
        shards = construct_module_sharding_plan(bags, owners, sharder, device_type="cpu")
        plan = ShardingPlan({"model.sparse_arch.embedding_bag_collection": shards})
        env = ShardingEnv.from_process_group(group)
        self.model = DistributedModelParallel(model, env, torch.device("cpu"), plan, [sharder])
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense_optimizer])

    def step(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad(set_to_none=True)
        loss, _ = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def tables(self) -> list[Tensor]:
        return [weight for name, weight in self.model.named_parameters() if "embedding_bags" in name and weight.numel()]


def table_names(case: Case) -> list[str]:
    return [f"table_{index}" for index in range(case.tables)]


def make_batch(case: Case, rows: int) -> Batch:
    names = table_names(case)
    counts, layout = [case.batch] * case.tables, {}
    if case.variable:
        counts = [case.batch // (1 + index // 2 % 4) for index in range(case.tables)]
        inverse = torch.stack([torch.arange(case.batch) % count for count in counts])
        layout = {"stride_per_key_per_rank": [[count] for count in counts], "inverse_indices": (names, inverse)}
    lengths = torch.full([sum(counts)], case.bag, dtype=torch.int32)
    sparse = KeyedJaggedTensor(names, torch.randint(rows, [sum(counts) * case.bag]), lengths=lengths, **layout)
    return Batch(torch.rand(case.batch, DENSE_FEATURES), sparse, torch.randint(2, [case.batch]))


def check_agreement(ours: Side, peer: Side, batches: list[Batch]) -> None:
    """Compares the losses, and each table relative to how far these steps have moved it."""
    initial = [table.clone() for table in peer.tables()]
    for batch in batches:
        torch.testing.assert_close(ours.step(batch), peer.step(batch), rtol=1e-4, atol=0)
    for actual, expected, before in zip(ours.tables(), peer.tables(), initial, strict=True):
        difference = actual.dist(expected) / expected.dist(before)
        assert difference < 0.02, f"a table differs from FBGEMM's by {difference:.1e} of its change"


def seconds_per_step(side: Side, batches: list[Batch], clock: Callable[[], float]) -> float:
    dist.barrier()
    start = clock()
    for batch in batches:
        side.step(batch)
    elapsed = torch.tensor(clock() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / len(batches)


def measure(case: Case, optimizer: EmbOptimType, gloo: Any, options: argparse.Namespace) -> list[float]:
    fused_params = {"optimizer": optimizer, "learning_rate": LEARNING_RATE, "eps": 1e-5}
    ours = Side(opdock.torchrec.EmbeddingBagCollectionSharder(dict(fused_params)), dist.group.WORLD, case, options.rows)
    peer = Side(embeddingbag.EmbeddingBagCollectionSharder(dict(fused_params)), gloo, case, options.rows)
    torch.manual_seed(1 + dist.get_rank())
    batches = [make_batch(case, options.rows) for _ in range(BATCHES)]
    check_agreement(ours, peer, batches)
    clock = time.process_time if options.cpu_time else time.perf_counter
    rounds = [[seconds_per_step(side, batches, clock) for side in (ours, peer)] for _ in range(options.rounds)]
    return [statistics.median(side) for side in zip(*rounds, strict=True)]


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the names of cases")
    parser.add_argument("--rows", type=int, default=200_000, help="of each table")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    dist.init_process_group("opdock")
    gloo = dist.new_group(backend="gloo")

    report(f"{'DLRM step':32} {'opdock, ms':>10} {'FBGEMM, ms':>10} {'speed-up':>8}")
    speed_ups = []
    for case_name, case in CASES.items():
        for optimizer_name, optimizer in OPTIMIZERS.items():
            if re.search(options.filter, name := f"{case_name}, {optimizer_name}"):
                ours, peer = measure(case, optimizer, gloo, options)
                speed_ups.append(peer / ours)
                report(f"{name:32} {ours * 1e3:10.2f} {peer * 1e3:10.2f} {peer / ours:8.2f}")
    if not speed_ups:
        parser.error(f"no case matches {options.filter!r}")
    report(f"geometric mean {statistics.geometric_mean(speed_ups):.2f}, target {TARGET}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
