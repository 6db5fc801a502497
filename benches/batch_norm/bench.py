"""Batch norm forward + backward beside oneDNN, torch and the memory limit. `make bench-batch-norm FILTER=...`."""

import argparse
import ctypes as c
import itertools
import os
import re
import statistics
from collections.abc import Callable, Iterable

import torch
from contenders import DTYPES, LAYOUTS, Case, Contenders, Form, Step, flat
from layers import model_layers, residual_layers
from opdock_ctypes import Call, Device, DeviceInfo, fetch, lib
from timing import keep_freed_memory, measure, time_once

DEFAULT_LAYERS = 16
PEER_TARGETS, LEAST_TARGET, FUSED_TARGET = {"contiguous": 3.2, "channels-last": 2.0}, 1.2, 3.0
LIMIT_TARGETS, LIMIT_FROM_BYTES = {"f32": 1.25, "bf16": 2.0}, 10**6
WARM_UP_RUNS, RUNS_ON_RANKS = 2, 5
MIN = 4  # OPDOCK_REDUCE_MIN
OUR_SIDES = "opdock", "with a group"

# Each case, and each side's time in it.
Results = list[tuple[Case, dict[str, float]]]


def sample_results(step: Step) -> torch.Tensor:
    return torch.stack([flat(result)[::1009].float() for result in step()])


def checked_sides(contenders: Contenders, group: c.c_void_p, onednn: Step | None) -> dict[str, Step]:
    """The sides that compute the layer, once they are seen to give torch's results."""
    sides = {"opdock": contenders.opdock(), "with a group": contenders.opdock(group)}
    if onednn:
        sides["oneDNN"] = onednn
    expected = sample_results(contenders.pytorch())
    # The peers round before the addition, which moves a few sums to the other side of 0.
    allowed = 0.02 if contenders.case.is_fused else 0
    for name, step in sides.items():
        for stale in contenders.results:
            flat(stale)[::1009] = 9
        if (~torch.isclose(sample_results(step), expected, rtol=2e-2, atol=2e-2)).float().mean() > allowed:
            raise SystemExit(f"{contenders.case}: the results of {name!r} differ from torch's")
    return sides | {"torch": contenders.pytorch()}


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def summary(
    name: str, ratios: Iterable[float], combine: Callable[[list[float]], float], sign: str, goal: float
) -> None:
    if values := list(ratios):
        value = combine(values)
        row(name, value, f"{sign} {goal}", "met" if (value >= goal if sign == ">=" else value <= goal) else "MISSED")


def plain_layers(cases: list[Case], group: c.c_void_p) -> None:
    print("\nThe peer is the faster of oneDNN and torch. The limit is a copy and an addition; bare passes also sum.")
    columns = *OUR_SIDES, "oneDNN", "torch", "limit", "bare passes"
    header("case", *columns, "peer / opdock", "opdock / limit", "bare / limit")
    results: Results = []
    for case in cases:
        contenders = Contenders(case)
        sides = checked_sides(contenders, group, contenders.onednn(Form.PLAIN))
        ms = measure(sides | {"limit": contenders.memory_limit(), "bare passes": contenders.bare_passes()})
        ms["peer"] = min(ms["torch"], ms.get("oneDNN", ms["torch"]))
        ratios = ms["peer"] / ms["opdock"], ms["opdock"] / ms["limit"], ms["bare passes"] / ms["limit"]
        row(case, *(ms.get(side, "none") for side in columns), *ratios)
        results.append((case, ms))
    header("ratio", "value", "target", "")
    for side, (layout, target) in itertools.product(OUR_SIDES, PEER_TARGETS.items()):
        over_peer = [ms["peer"] / ms[side] for case, ms in results if case.layout == layout]
        summary(f"peer / {side}, {layout}, geometric mean", over_peer, statistics.geometric_mean, ">=", target)
        summary(f"peer / {side}, {layout}, least", over_peer, min, ">=", LEAST_TARGET)
    large = [(case, ms) for case, ms in results if case.bytes > LIMIT_FROM_BYTES]
    for side, (dtype, target) in itertools.product([*OUR_SIDES, "bare passes"], LIMIT_TARGETS.items()):
        over_limit = [ms[side] / ms["limit"] for case, ms in large if case.dtype == dtype]
        name = f"{side} / limit, {dtype} over 1 MB"
        summary(f"{name}, geometric mean", over_limit, statistics.geometric_mean, "<=", target)
        summary(f"{name}, most", over_limit, max, "<=", target)


def fused_layers(cases: list[Case], group: c.c_void_p) -> None:
    print("\nWith a residual's addition and ReLU. Where oneDNN lacks fuse_norm_add_relu, it fuses only those two.")
    columns = *OUR_SIDES, "oneDNN", "torch", "bare passes"
    header("case", *columns, "oneDNN's form", "torch / opdock", "oneDNN / opdock")
    results: Results = []
    for case in cases:
        contenders = Contenders(case)
        fused = contenders.onednn(Form.FUSED)
        sides = checked_sides(contenders, group, fused or contenders.onednn(Form.IN_STEPS))
        ms = measure(sides | {"bare passes": contenders.bare_passes()})
        ratios = (ms[peer] / ms["opdock"] if peer in ms else "none" for peer in ("torch", "oneDNN"))
        row(case, *(ms.get(side, "none") for side in columns), "fused" if fused else "in steps", *ratios)
        results.append((case, ms))
    header("ratio", "value", "target", "")
    for side, (peer, target), layout in itertools.product(OUR_SIDES, [("torch", FUSED_TARGET), ("oneDNN", 1)], LAYOUTS):
        over_peer = [ms[peer] / ms[side] for case, ms in results if case.layout == layout and peer in ms]
        summary(f"{peer} / {side}, {layout}, geometric mean", over_peer, statistics.geometric_mean, ">=", target)
        summary(f"{peer} / {side}, {layout}, least", over_peer, min, ">=", 1)


def one_rank(cases: list[Case], group: c.c_void_p) -> None:
    description = fetch(lib.opdock_device_describe, DeviceInfo(), Device("cpu").handle).description.decode()
    print(f"Batch norm, forward + backward, in ms, on {description}.")
    print("A group, even this one of one rank, puts a collective between the passes.")
    if plain := [case for case in cases if not case.is_fused]:
        plain_layers(plain, group)
    if fused := [case for case in cases if case.is_fused]:
        fused_layers(fused, group)


def several_ranks(cases: list[Case], group: c.c_void_p) -> None:
    """Every rank does the same at the same time, so both sides share the machine's memory bandwidth alike."""
    speaks, ratios, count = os.environ["RANK"] == "0", [], torch.zeros(1, dtype=torch.int64)
    minimum = Call(Device("cpu"), "all_reduce", {"group": group, "input": count, "output": count, "reduction": MIN})

    def least_among_ranks(value: int) -> int:
        """Also makes the ranks start the next run together."""
        count.fill_(value)
        minimum.dispatch()
        return int(count)

    def measure_together(step: Step) -> float:
        times: list[float] = []
        while least_among_ranks(len(times)) < WARM_UP_RUNS + RUNS_ON_RANKS:
            times += filter(None, [time_once(step)])
        return statistics.median(times[WARM_UP_RUNS:])

    if speaks:
        print(
            f"\nOn {os.environ['WORLD_SIZE']} ranks at once: sync batch norm beside torch's unsynchronised one, in ms."
        )
        header("case, per rank", "opdock", "torch", "torch / opdock")
    for case in cases:
        sides = Contenders(case)
        theirs, ours = measure_together(sides.pytorch()), measure_together(sides.opdock(group))
        ratios.append(theirs / ours)
        if speaks:
            row(case, ours, theirs, theirs / ours)
    if speaks:
        header("ratio", "value", "target", "")
        summary("torch / opdock, geometric mean", ratios, statistics.geometric_mean, ">=", 1.0)
        summary("torch / opdock, worst case", ratios, min, ">=", 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression that a case's name must contain")
    parser.add_argument("--layers", type=int, default=DEFAULT_LAYERS, help="how many of the models' shapes; 0 is all")
    arguments = parser.parse_args()
    pattern = arguments.filter
    shapes = {False: model_layers(arguments.layers), True: residual_layers(every_batch=arguments.layers == 0)}
    keep_freed_memory()
    torch.manual_seed(0)
    cases = [
        Case(is_fused, *values)
        for is_fused in shapes
        for values in itertools.product(LAYOUTS, shapes[is_fused], DTYPES, (1, 2))
    ]
    cases = [case for case in cases if re.search(pattern, str(case))]
    if not cases:
        raise SystemExit(f"no case matches {pattern!r}")
    group = fetch(lib.opdock_group_create, c.c_void_p(), None)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        several_ranks([case for case in cases if case.threads == 1], group)
    else:
        one_rank(cases, group)
    lib.opdock_group_destroy(group)


if __name__ == "__main__":
    main()
