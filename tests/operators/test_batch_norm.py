"""The shared batch-norm cases on the CPU adapter, and on `sim` with its mix of kernels and composites."""

from batch_norm_cases import *  # noqa: F403
from batch_norm_rank_cases import *  # noqa: F403
from composite_routes import SLOW_KINDS, device_fixture

device = device_fixture("cpu", "sim", *SLOW_KINDS)
