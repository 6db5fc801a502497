"""Times the OpenCL adapter beside tinygrad, CLBlast and the driver's own copy, on one device and in one run.

The contenders of a case take turns, and a figure is the median of their runs. Every result is compared with PyTorch's.
"""

import argparse
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from opdock_ctypes import BUILD
from opdock_programs import REDUCTIONS, trace
from peers import Contender, Queue, with_tinygrad

# 128 MB of f32.
LARGE = (4096, 8192)
# The batch, rows, depth and columns, and whether each operand is transposed.
PRODUCTS = {
    "square": [((1, 1024, 1024, 1024), layout) for layout in ("NN", "NT", "TN", "TT")] + [((1, 256, 256, 256), "NN")],
    "linear layer": [((1, 512, 768, 3072), "NT")],
    "its input's gradient": [((1, 512, 3072, 768), "NN")],
    "its weight's gradient": [((1, 3072, 512, 768), "TN")],
    "attention's scores": [((48, 256, 64, 256), "NT")],
    "attention's values": [((48, 256, 256, 64), "NN")],
}
ROUNDS, TURN_SECONDS = 3, 0.1
# Long enough for the threads of the last contender to stop spinning.
PAUSE_SECONDS = 0.02
MOST_LAUNCH_OVERHEAD = 2e-6

# A case's name, and what measures it: that gives its cells, and whether it meets its target.
Row = tuple[list[str], bool]
Cases = Iterator[tuple[str, Callable[[], Row]]]


def measure(contenders: Sequence[Contender]) -> list[float]:
    for contender in contenders:
        contender.run()
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for contender, seconds in zip(contenders, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            deadline = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                contender.run()
                seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


def verify(contenders: Sequence[Contender], expected: torch.Tensor, tolerance: float) -> None:
    for contender in contenders:
        torch.testing.assert_close(contender.result().view(expected.shape), expected, rtol=tolerance, atol=0)


def bandwidths(queue: Queue, rivals: list[Contender], tensors: list[torch.Tensor]) -> tuple[float, float, float]:
    """In GB/s, of the bytes of `tensors`: ours, tinygrad's, and that of the faster way to copy."""
    source = torch.rand(LARGE)
    copies = [queue.driver_copy(source), queue.kernel_copy(source)]
    ours, theirs, *copy_seconds = measure(rivals + copies)
    verify(copies, source, 0)
    gigabytes = sum(tensor.nbytes for tensor in tensors) / 1e9
    return gigabytes / ours, gigabytes / theirs, 2 * source.nbytes / 1e9 / min(copy_seconds)


def bandwidth_cells(ours: float, theirs: float, copy: float) -> list[str]:
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{copy:.1f}", f"{ours / copy:.0%}"]


def map_cases(queue: Queue) -> Cases:
    def row(function: Callable[..., Any], make_inputs: Callable[[], list[torch.Tensor]], share: float) -> Row:
        inputs, output = make_inputs(), torch.empty(LARGE)
        ours = queue.opdock("map", output, program=trace(function, inputs, [output]), inputs=inputs, outputs=[output])
        rivals = [ours, with_tinygrad(function, inputs)]
        speeds = bandwidths(queue, rivals, [*inputs, output])
        verify(rivals, function(*inputs), 1e-6)
        return [*bandwidth_cells(*speeds), f"{share:.0%}"], speeds[0] >= share * speeds[2]

    def sum_with(shape: Sequence[int]) -> Callable[[], Row]:
        return partial(row, lambda a, b: a + b, lambda: [torch.rand(LARGE), torch.rand(shape)], 0.85)

    yield "contiguous: a + b", sum_with(LARGE)
    yield "broadcast: a + row", sum_with((1, LARGE[1]))
    yield "broadcast: a + column", sum_with((LARGE[0], 1))
    yield "transposed: 2 a", partial(row, lambda a: a * 2.0, lambda: [torch.rand(LARGE[::-1]).t()], 0.5)


def reduce_cases(queue: Queue) -> Cases:
    def row(dims: tuple[int, ...]) -> Row:
        values = torch.rand(LARGE)
        expected = values.sum(dims, keepdim=True)
        output = torch.empty_like(expected)
        arguments = dict(program=trace(lambda a: a, [values], [output]), inputs=[values], outputs=[output])
        arguments |= dict(reduction=REDUCTIONS["sum"], dimensions=sum(1 << dim for dim in dims))
        rivals = [queue.opdock("map_reduce", output, **arguments), with_tinygrad(lambda a: a.sum(dims), [values])]
        ours, theirs, copy = bandwidths(queue, rivals, [values, output])
        verify(rivals, expected, 1e-4)
        return [*bandwidth_cells(ours, theirs, copy), "80%, and tinygrad"], ours >= 0.8 * copy and ours > theirs

    for name, dims in {"sum of all": (0, 1), "sums of rows": (1,), "sums of columns": (0,)}.items():
        yield name, partial(row, dims)


def matmul_cases(queue: Queue) -> Cases:
    def row(sizes: tuple[int, ...], layout: str) -> Row:
        batch, rows, depth, columns = sizes
        a = torch.rand(batch, rows, depth) if layout[0] == "N" else torch.rand(batch, depth, rows).mT
        b = torch.rand(batch, depth, columns) if layout[1] == "N" else torch.rand(batch, columns, depth).mT
        output, expected = torch.empty(batch, rows, columns), torch.empty(batch, rows, columns)
        rivals = [
            queue.opdock("matmul", output, a=a, b=b, alpha=1.0, output=output),
            with_tinygrad(lambda a, b: a @ b, [a, b]),
            queue.clblast_product(a, b),
        ]
        on_host = Contender(lambda: torch.bmm(a, b, out=expected), lambda: expected)
        speeds = [2e-9 * batch * rows * depth * columns / seconds for seconds in measure([*rivals, on_host])]
        verify(rivals, expected, 1e-4)
        lead = speeds[0] / max(speeds[1:3])
        return [*(f"{speed:.1f}" for speed in speeds), f"{speeds[0] / speeds[3]:.0%}", f"{lead:.1f}", "3"], lead >= 3

    for name, products in PRODUCTS.items():
        for sizes, layout in products:
            yield f"{name}, {'x'.join(map(str, sizes)).removeprefix('1x')} {layout}", partial(row, sizes, layout)


def launch_cases() -> Cases:
    def row(launches: int) -> Row:
        command = [str(BUILD / "bench-opencl-launch"), str(BUILD / "libopdock.so"), str(launches)]
        ours, bare = map(float, subprocess.check_output(command).split())
        cells = [f"{1e6 * seconds:.2f}" for seconds in (ours, bare, ours - bare, MOST_LAUNCH_OVERHEAD)]
        return cells, ours - bare <= MOST_LAUNCH_OVERHEAD

    yield "cached map, 200 before a wait", partial(row, 200)
    yield "cached map, a wait after each", partial(row, 1)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def table(title: str, unit: str, headings: list[str], cases: Cases, pattern: str) -> None:
    """Measures and prints the cases that match `pattern`, each with its target and whether it is met."""
    chosen = [(name, row) for name, row in cases if re.search(pattern, f"{title} {name}")]
    if chosen:
        print(f"\n| {title}, {unit} | {' | '.join(headings)} | Target | |")
        print_row("---", *["---:"] * (len(headings) + 1), "---")
    for name, row in chosen:
        cells, is_met = row()
        print_row(name, *cells, "met" if is_met else "MISSED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for the tables or cases to run")
    pattern = parser.parse_args().filter
    queue = Queue()
    torch.manual_seed(0)
    torch.set_num_threads(min(queue.compute_units, len(os.sched_getaffinity(0))))
    print(f"{queue.name}: {queue.compute_units} compute units. torch has {torch.get_num_threads()} threads.")
    bandwidth = ["opdock", "tinygrad", "Copy", "Share of the copy"]
    table("map", "GB/s", bandwidth, map_cases(queue), pattern)
    table("reduce", "GB/s", bandwidth, reduce_cases(queue), pattern)
    products = ["opdock", "tinygrad", "CLBlast", "torch's CPU", "Share of torch's", "Times the faster peer"]
    table("matmul", "GFLOPS", products, matmul_cases(queue), pattern)
    table("launch", "µs", ["opdock", "Bare launch", "Above it"], launch_cases(), pattern)


if __name__ == "__main__":
    main()
