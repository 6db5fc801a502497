"""Times steps with no page faults in them."""

import ctypes as c
import resource
import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS, MS_PER_TURN = 3, 5
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Lets torch's results reuse pages that are already mapped, as every other side's do."""
    libc = c.CDLL(None)
    if not (libc.mallopt(M_MMAP_MAX, 0) and libc.mallopt(M_TRIM_THRESHOLD, -1)):
        raise SystemExit("mallopt failed, so page faults cannot be excluded")


def time_once(step: Callable[[], object]) -> float | None:
    """In milliseconds, or None if the run touched enough new pages to matter."""
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
    step()
    elapsed = 1e3 * (time.perf_counter() - start)
    return elapsed if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 16 + 4 * elapsed else None


def take_turn(step: Callable[[], object]) -> list[float]:
    """The first run meets what another side left in the cache, so it counts only if it is a long one."""
    first = time_once(step)
    times = [first] if first and first > 2 * MS_PER_TURN else []
    total = sum(times)
    for _ in range(10_000):
        if total >= MS_PER_TURN:
            return times
        if elapsed := time_once(step):
            times.append(elapsed)
            total += elapsed
    return times


def measure(sides: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each side's median time. They take turns, so that a change in the machine's speed reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, step in sides.items():
            times[name].append(statistics.median(take_turn(step)))
    return {name: statistics.median(turns) for name, turns in times.items()}
