"""Each operator's route and device time, and the kernel that is most worth writing next."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

from .. import _C
from . import _catalog, _schemas
from ._lowerings import PRIMITIVES


@dataclasses.dataclass(frozen=True)
class OperatorTime:
    """The launches of one operator that took one route.

    `route` is `native`, `composite`, `primitives` or `fallback`. `kernel` is the operator whose kernel ran them, or
    would if the adapter had one. For an operator that is made of primitives, that is the operator itself.
    """

    operator: str
    route: str
    kernel: str
    calls: int
    launches: int
    seconds: float


@dataclasses.dataclass
class Profile:
    """`operators` is filled in when the block ends, the costliest first."""

    operators: list[OperatorTime] = dataclasses.field(default_factory=list)

    def kernels_to_write(self) -> list[tuple[str, float]]:
        """The kernels that the adapter lacks, each with the seconds that it would take over, the most first."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for row in filter(_could_gain, self.operators):
            seconds[row.kernel] += row.seconds
        return sorted(seconds.items(), key=lambda item: -item[1])

    def report(self) -> str:
        """`operators` as a table, and the first of `kernels_to_write()`."""
        if not self.operators:
            return "No operator ran on the device."
        total = sum(row.seconds for row in self.operators)
        width = max(len(row.operator) for row in self.operators)
        lines = [f"{'operator':{width}}  {'calls':>6}  {'launches':>8}  {'seconds':>9}  {'share':>6}  route"]
        for row in self.operators:
            route = row.route if row.kernel == row.operator else f"{row.route}: {row.kernel}"
            figures = f"{row.calls:6}  {row.launches:8}  {row.seconds:9.4f}  {row.seconds / total:6.1%}"
            lines.append(f"{row.operator:{width}}  {figures}  {route}")
        for kernel, seconds in self.kernels_to_write()[:1]:
            lines.append(f"The kernel most worth writing next is {kernel}, for {seconds / total:.0%} of the time.")
        return "\n".join(lines)


def _could_gain(row: OperatorTime) -> bool:
    if row.route == "native":
        return False
    # One launch of a primitive is the adapter's own code already.
    if row.route == "primitives" and row.launches <= row.calls:
        return False
    return not row.kernel.startswith("aten::") or _can_be_taken_over(row.kernel)


def _can_be_taken_over(operator: str) -> bool:
    try:
        _schemas.slots_of(operator)
    except ValueError:
        return False
    return True


def _route(operator: str, kernel: str, used_host: bool) -> tuple[str, str]:
    if used_host:
        return "fallback", kernel or operator
    if kernel in PRIMITIVES:
        return "primitives", operator
    is_native, *_ = _C.device.kernel_counts(kernel, _catalog.registered[0].name)
    return "native" if is_native else "composite", kernel


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times the operators that any thread runs on the device inside the block.

    It waits for the stream around each launch, so the block runs slower. Warm up first, or compiling is timed too.
    """
    result = Profile()
    _C.start_profile()
    try:
        yield result
    finally:
        calls, launches = _C.stop_profile()
    rows: dict[tuple[str, str, str], list[tuple[int, float]]] = collections.defaultdict(list)
    for (operator, kernel, used_host), figures in launches.items():
        rows[(operator, *_route(operator, kernel, used_host))].append(figures)
    for key, parts in rows.items():
        counts, seconds = zip(*parts, strict=True)
        result.operators.append(OperatorTime(*key, calls.get(key[0], 0), sum(counts), sum(seconds)))
    result.operators.sort(key=lambda row: -row.seconds)
