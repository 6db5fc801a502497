"""Runs torch's distributed tests against the backend, and fails unless exactly the known failures fail.

Torch starts new interpreters for each test. Here the ranks are forked from a process that has imported everything.
"""

import argparse
import fnmatch
import os
import signal
import sys
import tempfile
import time
import traceback
import unittest
from collections import Counter
from pathlib import Path

import suite
from known_failures import KNOWN_FAILURES

# Most tests spend their time asleep.
TESTS_AT_ONCE = 3
SECONDS_FOR_A_TEST = 300
# Far fewer would mean that a change in torch has made most of them skip.
FEWEST_PASSES = 110
SKIPPED = 77


class Job:
    """The ranks of one test."""

    def __init__(self, name, folder, run_rank):
        self.name, self.folder, self.started = name, folder, time.monotonic()
        self.outcome, self.log = "passed", ""
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir(parents=True)
        self.ranks = {self.fork(rank, run_rank): rank for rank in range(suite.RANKS)}

    def fork(self, rank, run_rank):
        if process := os.fork():
            return process
        code = 1
        try:
            log = os.open(self.folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            run_rank(self.name, rank, self.folder)
            code = 0
        except (unittest.SkipTest, SystemExit) as skip:
            print(repr(skip), end="", flush=True)
            code = SKIPPED
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def is_over(self):
        """The first rank that does not pass decides the outcome."""
        for process, rank in list(self.ranks.items()):
            ended, status = os.waitpid(process, os.WNOHANG)
            if not ended:
                continue
            del self.ranks[process]
            if code := os.waitstatus_to_exitcode(status):
                self.stop("skipped" if code == SKIPPED else "failed", f"rank {rank} ended with code {code}")
                break
        if self.ranks and time.monotonic() - self.started > SECONDS_FOR_A_TEST:
            self.stop("failed", "it did not end")
        return not self.ranks

    def stop(self, outcome, cause):
        for process in self.ranks:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        self.ranks, self.outcome = {}, outcome
        self.log = "\n".join([cause, *(path.read_text() for path in sorted(self.folder.glob("*.log")))])


def run_all(names, folder, run_rank):
    """Yields each job once it is over."""
    waiting, running = list(names), []
    try:
        while waiting or running:
            while waiting and len(running) < TESTS_AT_ONCE:
                name = waiting.pop(0)
                running.append(Job(name, folder / name, run_rank))
            time.sleep(0.01)
            for job in [job for job in running if job.is_over()]:
                running.remove(job)
                yield job
    finally:
        for job in running:
            job.stop("failed", "the run was interrupted")


def judge(job):
    if job.name not in KNOWN_FAILURES:
        return "FAILED" if job.outcome == "failed" else job.outcome
    if job.outcome != "failed":
        return "LISTED BUT DID NOT FAIL"
    return "known failure" if KNOWN_FAILURES[job.name].error in job.log else "FAILED IN ANOTHER WAY"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="of the tests' names")
    parser.add_argument("--verbose", action="store_true", help="list every test, and why it is skipped")
    options = parser.parse_args()

    module, tests = suite.load()
    names = [name for name in dir(tests) if name.startswith("test_")]
    assert KNOWN_FAILURES.keys() <= set(names), "torch no longer has a test that is listed as failing"
    counts, chosen = Counter(), []
    for name in names:
        if options.patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
            continue
        if (reason := suite.reason_to_skip(getattr(tests, name))) is None:
            chosen.append(name)
            continue
        counts["skipped"] += 1
        if options.verbose:
            print(f"skipped {name}: {reason}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        for job in run_all(chosen, Path(folder), lambda *place: suite.run_rank(module, tests, *place)):
            verdict = judge(job)
            counts[verdict] += 1
            if verdict.isupper() or options.verbose:
                log = KNOWN_FAILURES[job.name].reason if verdict == "known failure" else job.log
                print(f"{verdict} {job.name} in {time.monotonic() - job.started:.1f} s {log}", flush=True)
    print(dict(counts))
    too_few = not options.patterns and counts["passed"] < FEWEST_PASSES
    return 1 if too_few or any(verdict.isupper() for verdict in counts) else 0


sys.exit(main())
