"""The checker's findings as cases, for people, as JSON and as JUnit XML."""

import collections
import itertools
import json
from typing import NamedTuple
from xml.etree import ElementTree

from ..device import _operators
from ..device._catalog import Device
from .observer import Finding
from .plan import Findings

RESULTS = ("passed", "declined", "skipped", "failed")


class Case(NamedTuple):
    kernel: str
    # That of the samples. None if no sample reached the kernel.
    dtype: str | None
    result: str
    message: str | None
    compared: int = 0
    declined: int = 0

    @property
    def name(self) -> str:
        return f"{self.kernel}/{self.dtype}" if self.dtype else self.kernel


def cases_of(findings: Findings) -> list[Case]:
    cases = []
    for kernel, by_dtype in findings.items():
        cases += [
            Case(kernel, dtype, *_verdict(kernel, it), it.compared, it.declined) for dtype, it in by_dtype.items()
        ]
        if not by_dtype:
            cases.append(Case(kernel, None, "skipped", "no sample reaches it"))
    return cases


def _verdict(kernel: str, finding: Finding) -> tuple[str, str | None]:
    if finding.failure:
        return "failed", finding.failure
    if finding.compared:
        return "passed", None
    if finding.declined:
        return "declined", "the kernel declined every call"
    is_random = kernel.startswith("aten::") and _operators.is_random(kernel)
    return "skipped", "its results are random" if is_random else finding.obstacle


def _counts(cases: list[Case]) -> dict[str, int]:
    counted = collections.Counter(case.result for case in cases)
    return {result: counted[result] for result in RESULTS}


def _by_kernel(cases: list[Case]) -> list[tuple[str, list[Case]]]:
    return [(kernel, list(group)) for kernel, group in itertools.groupby(cases, lambda case: case.kernel)]


def has_passed(cases: list[Case]) -> bool:
    """A run that compared nothing has shown nothing."""
    counts = _counts(cases)
    return counts["failed"] == 0 and counts["passed"] > 0


def as_text(cases: list[Case], device: Device) -> str:
    width = max(len(case.kernel) for case in cases)
    lines = []
    for kernel, group in _by_kernel(cases):
        dtypes = {result: [case.dtype or "all" for case in group if case.result == result] for result in RESULTS}
        summary = "; ".join(f"{result}: {' '.join(names)}" for result, names in dtypes.items() if names)
        lines.append(f"{kernel:{width}}  {sum(case.compared for case in group):6} calls  {summary}")
    reasons = dict.fromkeys(
        f"{case.kernel}: {case.message}" for case in cases if case.result == "skipped" and case.message
    )
    lines += [f"skipped {reason}" for reason in reasons]
    lines += [f"FAILED {case.name}: {case.message}" for case in cases if case.result == "failed"]
    totals = ", ".join(f"{count} {result}" for result, count in _counts(cases).items())
    return "\n".join([*lines, f"{device.name}: {totals}"])


def as_json(cases: list[Case], device: Device, seed: int) -> str:
    listed = [{"name": case.name, **case._asdict()} for case in cases]
    report = {"passed": has_passed(cases), "device": device._asdict(), "seed": seed, "counts": _counts(cases)}
    return json.dumps(report | {"cases": listed}, indent=2)


def as_junit(cases: list[Case], device: Device) -> bytes:
    root = ElementTree.Element("testsuites", _totals(cases), name=f"python -m opdock check {device.name}")
    for kernel, group in _by_kernel(cases):
        suite = ElementTree.SubElement(root, "testsuite", _totals(group), name=kernel)
        for case in group:
            element = ElementTree.SubElement(suite, "testcase", classname=kernel, name=case.name)
            if case.result != "passed":
                # XML cannot hold control characters, which an adapter's message may have.
                message = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in case.message or "")
                ElementTree.SubElement(element, "failure" if case.result == "failed" else "skipped", message=message)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _totals(cases: list[Case]) -> dict[str, str]:
    counts = _counts(cases)
    skipped = counts["declined"] + counts["skipped"]
    return {"tests": str(len(cases)), "failures": str(counts["failed"]), "errors": "0", "skipped": str(skipped)}
