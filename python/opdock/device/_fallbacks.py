"""What ran on the host in place of the device, and the mode that refuses to."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from .. import _C
from . import _catalog, _dispatch


@dataclasses.dataclass(frozen=True)
class Fallback:
    """One operator's runs on the host. `seconds` includes the copies, and `reason` is that of the latest run."""

    operator: str
    calls: int
    seconds: float
    reason: str


_at_reset: dict[str, Fallback] = {}
_forbidden = os.environ.get("OPDOCK_FORBID_FALLBACK", "")


def _totals() -> dict[str, Fallback]:
    totals = {fields[0]: Fallback(*fields) for fields in _C.device.fallbacks()}
    operators = _catalog.operators(_catalog.registered[0]) if _catalog.registered else []
    for operator in operators:
        # An adapter may give a torch operator a CPU kernel. Then the library, too, can fall back for it.
        by_torch = totals.get(operator.name, Fallback(operator.name, 0, 0.0, operator.route_reason))
        totals[operator.name] = _added(by_torch, operator.fallback_calls, operator.fallback_seconds)
    return totals


def _added(fallback: Fallback, calls: int, seconds: float) -> Fallback:
    return dataclasses.replace(fallback, calls=fallback.calls + calls, seconds=fallback.seconds + seconds)


def fallbacks() -> list[Fallback]:
    """Torch's and opdock's operators that have run on the host since the last reset, the costliest first."""
    counts = _totals()
    for operator, earlier in _at_reset.items():
        counts[operator] = _added(counts[operator], -earlier.calls, -earlier.seconds)
    return sorted((fallback for fallback in counts.values() if fallback.calls), key=lambda fallback: -fallback.seconds)


def reset_fallbacks() -> None:
    """Starts counting afresh, as after a warm-up step."""
    _at_reset.update(_totals())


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
    if patterns not in ("", "*") and _catalog.registered:
        _name_torchs_operators()


def _name_torchs_operators() -> None:
    """Keeps the library, which does not know these names, from reporting a right pattern as matching nothing."""
    _C.device.forbidden_among(_dispatch.operators_that_can_fall_back())


def apply_variables() -> None:
    """Applies the two fallback variables to torch's operators, once the device is registered."""
    _name_torchs_operators()
    # Where the adapter has given a torch operator a CPU kernel, the library falls back to that.
    runnable = {operator.name for operator in _catalog.operators(_catalog.registered[0]) if operator.runnable}
    for operator in _C.device.forced_among(_dispatch.operators_that_can_fall_back()):
        if operator not in runnable:
            _C.device.force_to_host(operator)
