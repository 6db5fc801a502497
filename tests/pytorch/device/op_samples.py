"""Runs PyTorch's own operator samples on the device and on the CPU, and prints which operators disagree or fall back.

An operator passes a check if every sample that works on the CPU gives the same values, dtypes and shapes on the device,
in its results and in its arguments afterwards. The run fails if an operator fails that `op_known.py` does not list.
"""

import argparse
import faulthandler
import fnmatch
import itertools
import random
import warnings
from typing import NamedTuple

import op_known
import opdock
import torch
from op_checks import CHECKS, Comparer

KNOWN = {"failures": op_known.FAILURES, "fallbacks": op_known.FALLBACKS}


class Outcome(NamedTuple):
    samples: int
    failures: list[str]
    fallbacks: list[opdock.device.Fallback]


def chosen_operators(options):
    from torch.testing._internal import common_methods_invocations

    # It would hide from the comparer that an operator has drawn random numbers.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    operators = [op for op in common_methods_invocations.op_db if op.supports_dtype(torch.float32, "cpu")]
    if options.operators:
        names = [op.full_name for op in operators]
        if unknown := [pattern for pattern in options.operators if not fnmatch.filter(names, pattern)]:
            raise SystemExit(f"No operator matches {unknown}")
        operators = [op for op in operators if any(fnmatch.fnmatch(op.full_name, it) for it in options.operators)]
    return operators


def run_check(comparer, op, check, options):
    torch.manual_seed(options.seed)
    samples = list(check.samples(op, check.dtype))
    if options.samples and len(samples) > options.samples:
        samples = random.Random(options.seed).sample(samples, options.samples)
    opdock.device.reset_fallbacks()
    compared, failures = 0, []
    for position, sample in enumerate(samples):
        try:
            compared += comparer.compare(op, sample, position, check)
        except Exception as error:
            compared += 1
            failures.append(" ".join(f"{type(error).__name__}: {error}".split())[:200])
            if options.verbose:
                print(f"{op.full_name}: {sample.summary()}: {error}")
    return Outcome(compared, failures, opdock.device.fallbacks())


def run(comparer, operators, name, options):
    """Gives the outcome of one check for each operator that it applies to."""
    check, outcomes = CHECKS[name], {}
    if options.share < 1:
        operators = random.Random(f"{options.seed} {name}").sample(operators, round(options.share * len(operators)))
    for op in operators:
        if not op.supports_dtype(check.dtype, "cpu"):
            continue
        outcome = run_check(comparer, op, check, options)
        if outcome.samples:
            outcomes[op.full_name] = outcome
        if outcome.failures:
            print(f"{name}: {op.full_name}: {len(outcome.failures)} of {outcome.samples} fail: {outcome.failures[0]}")
        elif outcome.fallbacks and options.fallbacks and op.full_name not in known("fallbacks", name):
            causes = "; ".join(f"{it.operator} ({it.reason})" for it in outcome.fallbacks)
            print(f"{name}: {op.full_name} falls back: {causes}")
    passed = [it for it in outcomes.values() if not it.failures]
    print(
        f"{name}: {len(passed)} of {len(outcomes)} operators pass, {sum(not it.fallbacks for it in passed)} with no "
        f"fallback; {sum(it.samples for it in outcomes.values())} samples",
        flush=True,
    )
    return outcomes


def listed(kind, check):
    return set(KNOWN[kind].get(check, "").split())


def known(kind, check):
    """What is listed for f32 is allowed in the other checks too."""
    return listed(kind, "f32") | listed(kind, check)


def surprises(name, outcomes, options):
    found = {"failures": {op for op, outcome in outcomes.items() if outcome.failures}}
    # An invalid call may go to the host, to get the CPU's error.
    if options.fallbacks and name != "errors":
        found["fallbacks"] = {op for op, outcome in outcomes.items() if outcome.fallbacks} - found["failures"]
    for kind, operators in found.items():
        if new := operators - known(kind, name):
            yield f"{name}: new {kind}: {sorted(new)}"
        # Only a whole run on the reference adapter can show that an entry is out of date.
        stale = (listed(kind, name) & outcomes.keys()) - operators
        if stale and options.fallbacks and not options.samples:
            yield f"{name}: listed {kind} that did not happen: {sorted(stale)}"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="a name or a path")
    parser.add_argument("operators", nargs="*", help="names in op_db, or patterns such as 'index_*'; all by default")
    parser.add_argument("--checks", default="f32", help=f"'all', or some of {','.join(CHECKS)}")
    parser.add_argument("--gradients", action="store_true", help="adds the check of that name")
    parser.add_argument("--fallbacks", action="store_true", help="fail for a fallback that is not a known one")
    parser.add_argument("--samples", type=int, help="at most this many for each operator and check, chosen by the seed")
    parser.add_argument("--share", type=float, default=1, help="of the operators in each check, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every sample that fails")
    options = parser.parse_intermixed_args()
    named = list(CHECKS) if options.checks == "all" else options.checks.split(",")
    options.checks = list(dict.fromkeys(itertools.chain(named, ["gradients"] if options.gradients else [])))
    if unknown := [name for name in options.checks if name not in CHECKS]:
        parser.error(f"no check is named {unknown}")
    return options


def main():
    options = parse_options()
    faulthandler.enable()
    warnings.simplefilter("ignore")

    comparer = Comparer(str(opdock.register_device(options.adapter)))
    operators = chosen_operators(options)
    report = []
    for name in options.checks:
        # A spurious warning would fill a training log, so it counts as a failure. Some invalid calls earn theirs.
        warnings.filterwarnings("ignore" if name == "errors" else "error", "An output with one or more elements")
        report += surprises(name, run(comparer, operators, name, options), options)
    if report:
        raise SystemExit("\n".join(report))


if __name__ == "__main__":
    main()
