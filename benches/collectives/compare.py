"""Runs the shared-memory collectives beside three MPIs and oneCCL, and prints Markdown tables."""

import argparse
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

SIZES = [8 << shift for shift in range(0, 23, 2)] + [64 << 20]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"]
# The least ratio to any peer, at any size.
TARGET = 1.3
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_btl": "self,sm"}
BOUND = ["--bind-to", "core"]


@dataclass
class Timing:
    """Seconds for one call, both from the same processes."""

    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclass
class Peer:
    name: str
    # Where its MPI is installed.
    prefix: Path
    program: Path
    # The launcher's, which give each rank a core.
    options: list[str]
    variables: dict[str, str]

    def measure(self, ranks: int, collective: str, sizes: list[int]) -> list[Timing]:
        launcher = [str(self.prefix / "bin/mpiexec"), "-n", str(ranks), *self.options]
        command = [*launcher, str(self.program), collective, *map(str, sizes)]
        output = subprocess.check_output(command, env=os.environ | self.variables, text=True)
        # oneCCL prints its warnings among the results.
        results = re.findall(r"^\d+ (\S+) (\S+)$", output, re.MULTILINE)
        return [Timing(float(ours), float(theirs)) for ours, theirs in results]


def all_peers(deps: Path, programs: Path) -> list[Peer]:
    intel = deps / "oneccl"
    intel_mpi = {"I_MPI_ROOT": str(intel), "I_MPI_FABRICS": "shm", "I_MPI_PIN_DOMAIN": "core"}
    return [
        Peer("Open MPI", deps / "openmpi", programs / "openmpi", BOUND, OPEN_MPI),
        Peer("MPICH", deps / "mpich", programs / "mpich", BOUND, {}),
        Peer("Intel MPI", intel, programs / "intel-mpi", [], intel_mpi),
        Peer("oneCCL", intel, programs / "oneccl", [], intel_mpi | {"CCL_ROOT": str(intel)}),
    ]


def size_name(size: int) -> str:
    return f"{size >> 20} MB" if size >= 1 << 20 else f"{size >> 10} KB" if size >= 1 << 10 else f"{size} B"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-4 else 0}f}"


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target}x: {'met' if ratio >= target else 'MISSED'})"


def two_ranks(peers: list[Peer], collective: str, sizes: list[int]) -> None:
    print(f"\n### {collective}, 2 ranks, f32\n")
    print("| Size |", *(f"{peer.name} (µs) | opdock beside it |" for peer in peers), "Least ratio |")
    print("| ---: " * (2 * len(peers) + 2) + "|")
    runs = [peer.measure(2, collective, sizes) for peer in peers]
    ratios = []
    for size, *timings in zip(sizes, *runs, strict=True):
        # Ratios are taken within a run, since the distance between two virtual processors can change between runs.
        ratios.append(min(timing.ratio for timing in timings))
        times = " | ".join(f"{microseconds(timing.theirs)} | {microseconds(timing.ours)}" for timing in timings)
        print(f"| {size_name(size)} | {times} | {ratios[-1]:.2f}x |")
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x; lowest {verdict(min(ratios), TARGET)}.", flush=True)


def oversubscribed(open_mpi: Peer) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    # Open MPI yields only where it knows that it is oversubscribed, which on a larger machine it would not.
    options = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    [timing] = replace(open_mpi, options=options).measure(8, "all_reduce", [1024])
    print("\n### all_reduce, 8 ranks on 2 cores, f32\n")
    print("| Size | opdock (µs) | Open MPI (µs) | Ratio |\n| ---: | ---: | ---: | ---: |")
    print(f"| 1 KB | {microseconds(timing.ours)} | {microseconds(timing.theirs)} | {verdict(timing.ratio, 1.0)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deps", type=Path, required=True, help="the folder that holds the peers")
    parser.add_argument("--programs", type=Path, required=True, help="the folder that holds measure.c built for each")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    parser.add_argument("filter", nargs="?", default="", help="a pattern for collectives, oversubscribed or limits")
    args = parser.parse_args()
    peers = all_peers(args.deps, args.programs)
    for collective in COLLECTIVES:
        if re.search(args.filter, collective):
            two_ranks(peers, collective, args.sizes)
    if re.search(args.filter, "oversubscribed"):
        oversubscribed(peers[0])
    if re.search(args.filter, "limits"):
        sys.stdout.flush()
        subprocess.check_call([args.programs / "limits"])


if __name__ == "__main__":
    main()
