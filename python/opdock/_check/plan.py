"""Finds which operators reach each kernel, and then runs the best of those in every dtype."""

import collections
from collections.abc import Iterable

from ..device import _operators
from . import samples
from .observer import Finding
from .worker import Worker

_SAMPLES_TO_DISCOVER = 3
_OPERATORS_PER_KERNEL = 5

# By kernel, and then by the dtype of the samples.
Findings = dict[str, dict[str, Finding]]


def check(worker: Worker, operators: Iterable[str], dtypes: list[str], count: int) -> Findings:
    findings: Findings = {kernel: collections.defaultdict(Finding) for kernel in worker.kernels}
    reached_by: dict[str, dict[str, int]] = collections.defaultdict(dict)

    def run(job: samples.Job) -> None:
        for kernel, finding in worker.run(job).items():
            findings.setdefault(kernel, collections.defaultdict(Finding))[job.dtype].add(finding)
            reached_by[kernel].setdefault(job.operator, finding.compared + finding.declined)

    for operator in operators:
        is_namesake = any(_is_named_for(operator, kernel) for kernel in worker.kernels)
        for dtype in [dtype for dtype in dtypes if samples.supports(operator, dtype)][:1]:
            run(samples.Job(operator, dtype, count if is_namesake else min(count, _SAMPLES_TO_DISCOVER)))

    chosen = {operator for kernel, calls in reached_by.items() for operator in _best(kernel, calls)}
    for operator in sorted(chosen):
        for dtype in dtypes:
            if samples.supports(operator, dtype):
                run(samples.Job(operator, dtype, count))
    return findings


def _is_named_for(operator: str, kernel: str) -> bool:
    family = _operators.family(kernel).removeprefix("native_").strip("_").partition("_backward")[0]
    return family in (part.strip("_") for part in operator.split("."))


def _best(kernel: str, calls: dict[str, int]) -> list[str]:
    ranked = sorted(calls, key=lambda operator: (not _is_named_for(operator, kernel), -calls[operator]))
    return ranked[:_OPERATORS_PER_KERNEL]
