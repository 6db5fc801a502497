"""Runs random programs on several threads and streams of a device that fails now and then, beside the CPU.

    python tests/pytorch/soak/soak.py sim --seconds 60
    python tests/pytorch/soak/soak.py sim --seed 1234 --programs 1     # repeats one program

A seed fixes a program's steps and its plan of faults. Which calls reach the adapter also depends on the caches, and
so on the other threads: if a program passes alone, repeat the whole run.
"""

import argparse
import collections
import ctypes
import faulthandler
import gc
import itertools
import os
import sys
import time
import traceback
import warnings
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from lane import Finding, Lane
from random_program import Program
from saboteur import ADAPTERS, FAULTS, Saboteur

DTYPES = "float32,float32,float64,float16,bfloat16,int64,int32,int8,bool"
# Otherwise malloc counts as in use the blocks that each thread keeps for itself, which hide a small leak.
EXACT_MALLOC = "glibc.malloc.tcache_count=0"
REPEATS = 12
ALLOWED_HOST_BYTES_PER_PROGRAM = 512


class Hang(Finding):
    """No program has taken a step for a long time."""


class MallocFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        *((name, ctypes.c_size_t) for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd")),
        *((name, ctypes.c_size_t) for name in ("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")),
    ]


def is_malloc_exact():
    return EXACT_MALLOC in os.environ.get("GLIBC_TUNABLES", "")


def host_bytes():
    assert is_malloc_exact(), f"the soak needs GLIBC_TUNABLES={EXACT_MALLOC}"
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocFigures
    figures = mallinfo2()
    return figures.hblkhd + figures.uordblks


class Soak:
    def __init__(self, saboteur, threads=3, dtypes=DTYPES, patience=300, grace=3):
        """In seconds, `patience` is how long a step may take, and `grace` how late memory may be freed."""
        self.saboteur, self.patience, self.grace = saboteur, patience, grace
        self.dtypes = [getattr(torch, name) for name in dtypes.split(",")]
        self.helpers = {Lane(saboteur, uses_default_streams=index == 0): Lane(saboteur) for index in range(threads)}
        self.lanes = [*self.helpers, *self.helpers.values()]
        self.programs = 0
        for lane in self.lanes:
            lane.thread.submit(int).result()
        # Each collection would take longer than a program, for torch's own objects.
        gc.freeze()

    def run(self, seeds):
        """Raises a `Finding` for a wrong result, a hang or a leak. Gives the last growth of the host's memory."""
        before = self.settle()
        seeds, taken = itertools.tee(seeds)
        self.run_programs(seeds)
        self.check_resources(before)
        # Caches on the host grow with new programs and shapes. A leak grows each time that the same ones are repeated.
        repeated = list(itertools.islice(taken, max(10, self.programs // 50)))
        for _ in range(REPEATS):
            start = host_bytes()
            self.run_programs(repeated)
            self.check_resources(before)
            if (growth := host_bytes() - start) <= ALLOWED_HOST_BYTES_PER_PROGRAM * max(10, len(repeated)):
                return growth
        raise Finding(f"leak of host memory: {growth} bytes in {len(repeated)} programs")

    def run_programs(self, seeds):
        running, idle = {}, list(self.helpers)

        def run_program(seed, lane):
            Program(seed, self.dtypes, lane, self.helpers[lane]).run()

        def wait_for_one():
            for future in self.watch(running):
                seed, lane = running.pop(future)
                idle.append(lane)
                self.programs += 1
                if error := future.exception():
                    wait(running, self.patience)
                    raise Finding(f"{error}\nRepeat it with --seed {seed} --programs 1") from error

        for seed in seeds:
            lane = idle.pop()
            running[lane.thread.submit(run_program, seed, lane)] = seed, lane
            if not idle:
                wait_for_one()
        while running:
            wait_for_one()

    def watch(self, running):
        """Gives the first programs to end. One may take long while a driver compiles, but it keeps taking steps."""
        while True:
            steps = self.steps_taken()
            # This ends the process if the thread that hangs has Python's lock.
            faulthandler.dump_traceback_later(self.patience + 300, exit=True, file=sys.__stderr__)
            done, _ = wait(running, self.patience, FIRST_COMPLETED)
            faulthandler.cancel_dump_traceback_later()
            if done:
                return done
            if self.steps_taken() == steps:
                raise Hang(f"hang in the programs {[seed for seed, _ in running.values()]}")

    def steps_taken(self):
        return sum(lane.counts["operators"] + lane.counts["comparisons"] for lane in self.lanes)

    def settle(self):
        """Empties the caches, and gives what is then still held."""
        gc.collect()
        for lane in self.lanes:
            lane.thread.submit(lane.wait).result(self.patience)
        torch.accelerator.empty_host_cache()
        torch.opdock.empty_cache()
        held = sum(torch.opdock.memory_reserved(index) for index in range(torch.opdock.device_count()))
        return self.saboteur.resources() | {"bytes in torch's cache": held}

    def check_resources(self, before):
        # Autograd's thread drops its last tensors after `backward` has returned.
        for delay in (0, self.grace / 100, self.grace / 10, self.grace):
            time.sleep(delay)
            leaks = {name: held - before[name] for name, held in self.settle().items() if held > before[name]}
            if not leaks:
                return
        raise Finding(f"leak: {leaks}")

    def close(self):
        for lane in self.lanes:
            lane.thread.shutdown()

    def counts(self):
        counts = sum((lane.counts for lane in self.lanes), collections.Counter())
        counts.update({f"injected {fault}": sum(lane.plan.count(fault) for lane in self.lanes) for fault in FAULTS})
        counts.update(programs=self.programs, launches=self.saboteur.state.launches)
        return counts

    def report(self):
        counts = self.counts()
        work = ["programs", "operators", "launches", "handovers", "comparisons"]
        faults = [fault for fault in [*FAULTS, "index"] if counts[f"injected {fault}"]]
        return "\n".join(
            [
                ", ".join(f"{counts[name]} {name}" for name in work),
                f"{'fault':12}{'injected':>10}{'raised':>10}",
                *(f"{it:12}{counts[f'injected {it}']:10}{counts[f'raised {it}']:10}" for it in faults),
            ]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", choices=ADAPTERS)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the next has the next")
    parser.add_argument("--programs", type=int, default=sys.maxsize)
    parser.add_argument("--seconds", type=float, default=60, help="starts no new program after this time")
    parser.add_argument("--threads", type=int, default=3, choices=range(1, 17), help="each has a second as its helper")
    parser.add_argument("--dtypes", default=DTYPES)
    options = parser.parse_args()

    if not is_malloc_exact():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"GLIBC_TUNABLES": EXACT_MALLOC})
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*falls back to the host")
    soak = Soak(Saboteur(options.adapter), options.threads, options.dtypes)
    end = time.monotonic() + options.seconds
    seeds = itertools.islice(itertools.count(options.seed), options.programs)
    try:
        growth = soak.run(itertools.takewhile(lambda _: time.monotonic() < end, seeds))
    except Finding as finding:
        if isinstance(finding, Hang):
            faulthandler.dump_traceback()
        traceback.print_exc()
        print(f"{options.adapter} FAILED after {soak.report()}", flush=True)
        # A thread may still hang.
        os._exit(1)
    print(f"{options.adapter}: {soak.report()}\nNo wrong result, hang or leak. Host memory grew by {growth} bytes.")


if __name__ == "__main__":
    main()
