"""The tests of torch's distributed suite that fail on the backend, each with its reason and a part of its error."""

from typing import NamedTuple


class Failure(NamedTuple):
    reason: str
    error: str


WORDS_FOR_A_TIMEOUT = Failure(
    'The test wants gloo\'s "Timed out", and the error says "timed out".',
    'does not match "opdock: barrier: timed out after',
)
WHO_IS_NAMED = Failure(
    "With gloo only rank 0 learns who is missing, and the test wants the others to blame rank 0. Here all name it.",
    'but received errors while waiting for send/recv from rank 0" does not match',
)

KNOWN_FAILURES = {
    "test_barrier_timeout_full_group": WORDS_FOR_A_TIMEOUT,
    "test_barrier_timeout_global": WORDS_FOR_A_TIMEOUT,
    "test_barrier_timeout_group": WORDS_FOR_A_TIMEOUT,
    "test_ddp_logging_data_cpu": Failure(
        'DDP logs the name "custom" for any backend that is not torch\'s own.',
        "'custom' != 'opdock'",
    ),
    "test_monitored_barrier_failure_order": WHO_IS_NAMED,
    "test_monitored_barrier_gloo": WHO_IS_NAMED,
    "test_monitored_barrier_gloo_rank_0_timeout": Failure(
        "With a timeout of zero gloo blames the rank that waits. Here the error names a rank that is missing.",
        'timed out in monitoredBarrier" does not match',
    ),
}
