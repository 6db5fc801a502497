"""What ran on the host in place of the device, and the mode that refuses to."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from .. import _C
from . import _catalog


@dataclasses.dataclass(frozen=True)
class Fallback:
    """One operator's runs on the host. `seconds` includes the copies, and `reason` is that of the latest run."""

    operator: str
    calls: int
    seconds: float
    reason: str


_at_reset: dict[str, Fallback] = {}
_forbidden = os.environ.get("OPDOCK_FORBID_FALLBACK", "")


def _totals() -> list[Fallback]:
    of_torch = [Fallback(*fields) for fields in _C.device.fallbacks()]
    of_opdock = [
        Fallback(operator.name, operator.fallback_calls, operator.fallback_seconds, operator.route_reason)
        for device in _catalog.registered[:1]
        for operator in _catalog.operators(device)
    ]
    # An adapter may give a torch operator a CPU kernel, and then either side can be the one that falls back.
    totals: dict[str, Fallback] = {}
    for fallback in of_opdock + of_torch:
        totals[fallback.operator] = _shifted(fallback, totals.get(fallback.operator), +1)
    return list(totals.values())


def _shifted(fallback: Fallback, by: Fallback | None, sign: int) -> Fallback:
    if by is None:
        return fallback
    return dataclasses.replace(
        fallback, calls=fallback.calls + sign * by.calls, seconds=fallback.seconds + sign * by.seconds
    )


def fallbacks() -> list[Fallback]:
    """Torch's and opdock's operators that have run on the host since the last reset, the costliest first."""
    since_reset = (_shifted(total, _at_reset.get(total.operator), -1) for total in _totals())
    return sorted((fallback for fallback in since_reset if fallback.calls), key=lambda fallback: -fallback.seconds)


def reset_fallbacks() -> None:
    """Starts counting afresh, as after a warm-up step."""
    _at_reset.update((total.operator, total) for total in _totals())


def fallback_report() -> str:
    """`fallbacks()` as a table: the kernels to write next, from the top."""
    rows = fallbacks()
    if not rows:
        return "No operator fell back to the host."
    total = sum(row.seconds for row in rows)
    width = max(len(row.operator) for row in rows)
    lines = [f"{'operator':{width}}  {'calls':>8}  {'seconds':>9}  {'share':>6}  reason"]
    lines += [
        f"{row.operator:{width}}  {row.calls:8}  {row.seconds:9.4f}  {row.seconds / total:6.1%}  {row.reason}"
        for row in rows
    ]
    return "\n".join(lines)


@contextlib.contextmanager
def forbid_fallback(patterns: str = "*") -> Iterator[None]:
    """Inside, on every thread, an operator that would run on the host raises `NotImplementedError`.

    `patterns` choose the operators, in place of `OPDOCK_FORBID_FALLBACK`, such as `"*,-aten::convolution*"`.
    """
    outer = _forbidden
    _forbid(patterns)
    try:
        yield
    finally:
        _forbid(outer)


def _forbid(patterns: str) -> None:
    global _forbidden
    _C.device.forbid_fallback(patterns)
    _forbidden = patterns
