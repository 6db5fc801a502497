"""Loads the distributed tests that ship in torch's wheel, set up for the backend, and runs one rank of one."""

import os
import re
from datetime import timedelta

import opdock  # noqa: F401
import torch._dynamo  # noqa: F401 (optimizers import it, which would cost seconds in each rank of each test)
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

BACKEND, RANKS = "opdock", 3
# Torch keeps many tests from a backend only because it does not know that one. They run here all the same.
ONLY_FOR_OTHER_BACKENDS = re.compile("gloo|mpi", re.IGNORECASE)
# These choose between the CPU and CUDA by the name of the backend, and know no others.
TOLD_IT_IS_GLOO = "test_accumulate_gradients_no_sync"


def needs_a_gpu(test):
    test.needs_a_gpu = True
    return test


def load():
    """Gives torch's module, and the class that has its tests."""
    os.environ |= {"BACKEND": BACKEND, "WORLD_SIZE": str(RANKS)}
    for feature in ("plugin", "ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add(BACKEND)
    # Torch's own find that out only in the ranks.
    common_distributed.skip_if_no_gpu = needs_a_gpu
    common_distributed.skip_if_lt_x_gpu = lambda *_arguments, **_options: needs_a_gpu
    # It asks for eight ranks, for tests that use three.
    common_distributed.skip_if_small_worldsize = lambda test: test

    from torch.testing._internal.distributed import distributed_test

    distributed_test.PROFILING_SUPPORTED_BACKENDS.append(BACKEND)
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(BACKEND)

    class Tests(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def _barrier(self, wait_for=None, timeout=None):
            # A loaded machine may need longer than the ten seconds that torch allows.
            distributed_test.Barrier.sync(wait_for, timeout=120)

    return distributed_test, Tests


def reason_to_skip(test):
    """None for a test that runs. Each of a test's decorators may have marked it."""
    if getattr(test, "needs_a_gpu", False):
        return "It needs a GPU"
    while test is not None:
        reason = vars(test).get("__unittest_skip_why__")
        if reason is not None and not ONLY_FOR_OTHER_BACKENDS.search(reason):
            return reason
        test = getattr(test, "__wrapped__", None)
    return None


def run_rank(module, tests, name, rank, folder):
    """Does what torch's own runner does in each process that it starts."""
    os.environ["TEMP_DIR"] = str(folder)
    module.INIT_METHOD = f"file://{folder}/second_store"
    if name.startswith(TOLD_IT_IS_GLOO):
        module.BACKEND = "gloo"
    case = tests(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=module.CUSTOM_PG_TIMEOUT.get(name, module.default_pg_timeout))
    dist.init_process_group(BACKEND, case.init_method, timeout, RANKS, rank)
    common_utils.set_rng_seed(1234)
    getattr(case, name)()
    case._barrier(RANKS)
    if dist.is_initialized():
        dist.destroy_process_group()
