"""Runs the shared-memory collectives beside Open MPI and MPICH, and prints Markdown tables."""

import argparse
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

SIZES = [8 << shift for shift in range(0, 23, 2)] + [64 << 20]
# The least geometric mean, and the least ratio at any size.
TARGETS: dict[str, tuple[float, float | None]] = {
    "all_reduce": (2.0, 1.3),
    "all_gather": (1.5, None),
    "reduce_scatter": (1.5, None),
    "broadcast": (1.5, None),
    "all_to_all": (1.5, None),
}
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_btl": "self,sm"}


@dataclass
class Timing:
    """Seconds for one call, both from the same processes."""

    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclass
class Mpi:
    launcher: Path
    program: Path

    def measure(self, options: list[str], collective: str, sizes: list[int]) -> list[Timing]:
        command = [str(self.launcher), *options, str(self.program), collective, *map(str, sizes)]
        output = subprocess.check_output(command, env=os.environ | OPEN_MPI, text=True)
        return [Timing(*map(float, line.split()[1:])) for line in output.splitlines()]


def size_name(size: int) -> str:
    return f"{size >> 20} MB" if size >= 1 << 20 else f"{size >> 10} KB" if size >= 1 << 10 else f"{size} B"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-4 else 0}f}"


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target}x: {'met' if ratio >= target else 'MISSED'})"


def two_ranks(peers: list[Mpi], collective: str, sizes: list[int]) -> None:
    print(f"\n### {collective}, 2 ranks, f32\n")
    print("| Size | Open MPI (µs) | opdock beside it | MPICH (µs) | opdock beside it | Lower ratio |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    runs = [mpi.measure(["-n", "2", "--bind-to", "core"], collective, sizes) for mpi in peers]
    ratios = []
    for size, *timings in zip(sizes, *runs, strict=True):
        # Ratios are taken within a run, since the distance between two virtual processors can change between runs.
        ratios.append(min(timing.ratio for timing in timings))
        times = " | ".join(f"{microseconds(timing.theirs)} | {microseconds(timing.ours)}" for timing in timings)
        print(f"| {size_name(size)} | {times} | {ratios[-1]:.2f}x |")
    mean, least = TARGETS[collective]
    lowest = verdict(min(ratios), least) if least else f"{min(ratios):.2f}x"
    print(f"\nGeometric mean {verdict(geometric_mean(ratios), mean)}; lowest {lowest}.", flush=True)


def oversubscribed(open_mpi: Mpi) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    # Open MPI yields only where it knows that it is oversubscribed, which on a larger machine it would not.
    options = ["-n", "8", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    [timing] = open_mpi.measure(options, "all_reduce", [1024])
    print("\n### all_reduce, 8 ranks on 2 cores, f32\n")
    print("| Size | opdock (µs) | Open MPI (µs) | Ratio |\n| ---: | ---: | ---: | ---: |")
    print(f"| 1 KB | {microseconds(timing.ours)} | {microseconds(timing.theirs)} | {verdict(timing.ratio, 1.0)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deps", type=Path, required=True, help="the folder that holds openmpi and mpich")
    parser.add_argument("--programs", type=Path, required=True, help="the folder that holds measure.c built for each")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    parser.add_argument("filter", nargs="?", default="", help="a pattern for collectives, or 'oversubscribed'")
    args = parser.parse_args()
    peers = [Mpi(args.deps / name / "bin/mpiexec", args.programs / name) for name in ("openmpi", "mpich")]
    for collective in TARGETS:
        if re.search(args.filter, collective):
            two_ranks(peers, collective, args.sizes)
    if re.search(args.filter, "oversubscribed"):
        oversubscribed(peers[0])


if __name__ == "__main__":
    main()
