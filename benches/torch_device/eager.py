"""Times PyTorch on the OpenCL adapter, beside torch's own CPU kernels and tinygrad. Fallback is forbidden throughout.

Contenders take turns, and a figure is a median. A time includes the wait for the device, unless its table says not.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import opdock
import torch
import workloads
from measuring import Cases, Run, in_turn, medians, seconds_of, table, wait
from torch import Tensor
from torch.nn import functional

CPU = torch.device("cpu")


def tiny_cases(device: torch.device) -> Cases:
    calls = 2000

    def repeat(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> None:
        for _ in range(calls):
            function(x, y)
        wait()

    def measure(function: Callable[[Tensor, Tensor], Tensor]) -> list[str]:
        runs: list[Run] = [partial(repeat, function, *torch.ones(2, 16, device=it)) for it in (device, CPU)]
        ours, theirs = medians(runs, rounds=11)
        return [f"{ours / calls * 1e6:.1f}", f"{theirs / calls * 1e6:.1f}", f"{ours / theirs:.1f}"]

    yield "x + y", partial(measure, lambda x, y: x + y)
    yield "x * 2", partial(measure, lambda x, _: x * 2)


def new_shape_cases(device: torch.device, cache: Path) -> Cases:
    def measure(function: Callable[[Tensor], object]) -> list[str]:
        function(torch.ones(24, 24, device=device))
        inputs = [torch.ones(size, size, device=device) for size in range(25, 125)]
        wait()
        programs = set(cache.rglob("*"))
        seconds = [seconds_of(partial(function, x)) for x in inputs]
        wait()
        compiled = len(set(cache.rglob("*")) - programs)
        return [f"{statistics.median(seconds) * 1e6:.1f}", f"{max(seconds) * 1e6:.0f}", str(compiled)]

    yield "x + x", partial(measure, lambda x: x + x)
    yield "x * 2", partial(measure, lambda x: x * 2)
    yield "gelu(x)", partial(measure, functional.gelu)
    yield "x.bfloat16()", partial(measure, Tensor.bfloat16)
    yield "x.sum(1)", partial(measure, lambda x: x.sum(1))
    yield "x @ x", partial(measure, lambda x: x @ x)


def step_cases(device: torch.device) -> Cases:
    def measure(name: str) -> list[str]:
        import tinygrad_steps

        if tinygrad_steps.device_name() not in opdock.device._catalog.registered[0].description:
            sys.exit(f"tinygrad chose {tinygrad_steps.device_name()}. Leave one driver in OCL_ICD_VENDORS.")
        ours, on_cpu = workloads.torch_step(name, device), workloads.torch_step(name, CPU)
        peer = tinygrad_steps.tinygrad_step(name)
        # This warms up too. The later losses show that the updates agree.
        losses = torch.tensor([[step().item() for step in (ours, peer, on_cpu)] for _ in range(3)])
        torch.testing.assert_close(losses, losses[:, -1:].expand_as(losses), rtol=0.02, atol=0)
        tinygrad_steps.wait()
        waits = opdock._C.device.wait_count()
        ours()
        waits = opdock._C.device.wait_count() - waits
        wait()
        seconds = medians([partial(in_turn, ours, wait), partial(in_turn, peer, tinygrad_steps.wait), on_cpu], rounds=7)
        ratios = [f"{seconds[1] / seconds[0]:.1f}", f"{seconds[0] / seconds[2]:.1f}"]
        return [*(f"{it * 1e3:.0f}" for it in seconds), *ratios, str(waits)]

    for name in (workloads.RESNET, workloads.GPT):
        yield name, partial(measure, name)


def transfer_cases(device: torch.device) -> Cases:
    def measure(copy: Callable[[Tensor], object]) -> list[str]:
        views = [torch.ones(4096, 4096, device=device)[:, 0], torch.ones(4096, device=device)]
        wait()
        return [f"{statistics.median(seconds_of(partial(copy, it)) for _ in range(101)) * 1e6:.0f}" for it in views]

    values = torch.rand(4096)
    yield "To the host", partial(measure, Tensor.cpu)
    yield "From the host", partial(measure, lambda view: view.copy_(values))


def first_step() -> None:
    """Prints the seconds of each stage. It runs in a new process."""
    registering = seconds_of(partial(opdock.register_device, "opencl"))
    step = workloads.torch_step(workloads.GPT, torch.device("opdock"))
    print(registering, *(seconds_of(lambda: step().item()) for _ in range(2)))


def start_cases(folder: Path) -> Cases:
    def measure(must_be_warm: bool) -> list[str]:
        if must_be_warm and not folder.exists():
            measure(False)
        caches = {"OPDOCK_OPENCL_CACHE": str(folder / "opdock"), "POCL_CACHE_DIR": str(folder / "driver")}
        output = subprocess.check_output([sys.executable, __file__, "--first-step"], env=os.environ | caches, text=True)
        return [f"{float(seconds):.2f}" for seconds in output.split()]

    yield "Cold: empty caches", partial(measure, False)
    yield "Warm: the next process", partial(measure, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the tables or cases to run")
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if options.first_step:
        return first_step()
    with tempfile.TemporaryDirectory() as folder, opdock.device.forbid_fallback():
        # The adapter writes a file there for each program that it compiles.
        cache = Path(folder, "programs")
        os.environ["OPDOCK_OPENCL_CACHE"] = str(cache)
        device = opdock.register_device("opencl")
        print(f"{opdock.device._catalog.registered[0].description}. torch has {torch.get_num_threads()} threads.")
        steps = ["opdock", "tinygrad", "CPU", "Times as fast as tinygrad", "Times the CPU's", "Waits"]
        tables = [
            ("tiny: 16 elements, µs", ["opdock", "CPU", "Times the CPU's"], tiny_cases(device)),
            ("shapes: 100 new ones, µs to queue", ["Median", "Most", "Compiled"], new_shape_cases(device, cache)),
            ("column: 4,096 of f32, µs", ["Of a 4,096² matrix", "Contiguous"], transfer_cases(device)),
            ("step: ms", steps, step_cases(device)),
            ("start: the GPT, s", ["register_device", "First step", "Second"], start_cases(Path(folder, "start"))),
        ]
        for title, columns, cases in tables:
            table(title, columns, cases, options.filter)


if __name__ == "__main__":
    main()
