"""Time and scratch memory of each primitive and composite on one device, at a usual size and at ten times that.

on_device.py [KIND [FILTER]]
"""

import ctypes as c
import re
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from composite_routes import routed
from layers_support import Meter
from opdock_ctypes import Call, Device, check, find_op, lib
from scaling_cases import CASES, Workload

REPEATS = 3


@dataclass
class Cost:
    milliseconds: float
    scratch_megabytes: float


class RepeatedCall(Call):
    """Makes each new tensor once, so that allocating it is not timed again."""

    def __init__(self, *arguments: Any) -> None:
        self.made: dict[int, int] = {}
        super().__init__(*arguments)

    def allocate_output(self, user: Any, index: int, dtype: Any, ndim: int, shape: Any, out: Any) -> int:
        if index not in self.made:
            super().allocate_output(user, index, dtype, ndim, shape, out)
        out[0] = self.made.setdefault(index, out[0])
        return 0


def milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call.dispatch()
    call.device.synchronize()
    return 1e3 * (time.perf_counter() - start)


def measure(device: Device, workload: Workload) -> list[Cost]:
    """The operators share their tensors on the device, so a gradient reads what its forward call saved."""
    operators, arguments = workload
    mirrors: dict[tuple[int, int], c.c_void_p] = {}
    costs = []
    for operator in operators:
        names = {argument.name.decode() for argument in find_op(operator)[1]}
        values = {name: value for name, value in arguments.items() if name in names}
        # The metered call also compiles the programs, and is not timed.
        with Meter(device) as meter:
            milliseconds(Call(device, operator, values, mirrors))
        call = RepeatedCall(device, operator, values, mirrors)
        costs.append(Cost(min(milliseconds(call) for _ in range(REPEATS)), meter.peak / 2**20))
    for mirror in mirrors.values():
        check(lib.opdock_memory_free(c.byref(device.context), mirror, 0))
    return costs


def main(kind: str = "opencl", pattern: str = "") -> None:
    torch.manual_seed(0)
    print(f"\n### Ten times the size, on {kind}\n")
    print("| Operators | What grows | Work grows by | ms | Time grows by | Scratch MiB | Scratch MiB, 10x |")
    print("| --- " * 7 + "|")
    with routed(kind) as device:
        for case in CASES:
            if not re.search(pattern, f"{case.name} {case.grows}"):
                continue
            usual, large = measure(device, case.workload(1)), measure(device, case.workload(10))
            figures = [
                [cost.milliseconds for cost in usual],
                [after.milliseconds / before.milliseconds for before, after in zip(usual, large, strict=True)],
                [max(cost.scratch_megabytes for cost in usual)],
                [max(cost.scratch_megabytes for cost in large)],
            ]
            cells = " | ".join(", ".join(f"{figure:.1f}" for figure in column) for column in figures)
            print(f"| {case.name} | {case.grows} | {case.work:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
