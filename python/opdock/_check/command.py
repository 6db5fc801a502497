"""The command line of the checker."""

import argparse
import contextlib
import difflib
import os
import sys
import tempfile
from pathlib import Path

from ..device import _autoload
from . import plan, report, samples
from .observer import Settings
from .worker import CannotCheck, Worker

_DESCRIPTION = """Runs PyTorch's samples of its operators on an adapter, forward and backward and in each dtype, and
compares every call of the adapter's kernels with the CPU. Exits with 0 if all agree, 1 if one fails or nothing was
compared, and 2 if the check could not run."""
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m opdock")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="compare an adapter's kernels with the CPU", description=_DESCRIPTION)
    check.add_argument("adapter", help="a name or a path, as for opdock.register_device")
    for flag, meaning in {
        "kernel": "patterns of the kernels to check, such as 'aten::add*'",
        "operator": "the operators of torch's op_db whose samples are run",
        "dtype": f"among {', '.join(samples.DTYPES)}",
    }.items():
        check.add_argument(f"--{flag}", type=_names, action="extend", metavar="LIST", help=f"{meaning}; all by default")
    check.add_argument("--samples", type=_positive, default=30, help="at most this many of an operator in a dtype")
    check.add_argument("--seed", type=int, default=0)
    check.add_argument("--timeout", type=_positive, default=300, help="seconds for an operator's samples in a dtype")
    check.add_argument("--capture", type=Path, metavar="FOLDER", help="save calls that differ, for `opdock replay`")
    check.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    check.add_argument("--json", action="store_true", help="print JSON")
    return parser.parse_args()


def _chosen(what: str, names: list[str] | None, known: list[str]) -> list[str]:
    for name in names or []:
        if name not in known:
            raise CannotCheck(
                f"there is no {what} {name!r}; similar names are {difflib.get_close_matches(name, known)}"
            )
    return names or known


def _check(options: argparse.Namespace) -> bool:
    dtypes = _chosen("dtype", options.dtype, list(samples.DTYPES))
    if options.junit and not options.junit.parent.is_dir():
        raise CannotCheck(f"cannot write {options.junit}: there is no such folder")
    try:
        operators = _chosen("operator", options.operator, list(samples.operators()))
    except ModuleNotFoundError as error:
        raise CannotCheck(f"torch's samples need {error.name}; install opdock[check]") from error

    with contextlib.ExitStack() as cleanup:
        folder = options.capture or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        settings = Settings(options.adapter, options.kernel or ["*"], folder, bool(options.capture), options.seed)
        worker = Worker(settings, options.timeout)
        cleanup.callback(worker.stop)
        if not worker.kernels:
            which = f"that matches {options.kernel}" if options.kernel else "for torch to call"
            raise CannotCheck(f"{worker.device.name} has no kernel {which}; `opdock check` tests the device itself")
        cases = report.cases_of(plan.check(worker, operators, dtypes, options.samples))

    print(report.as_json(cases, worker.device, options.seed) if options.json else report.as_text(cases, worker.device))
    if options.junit:
        options.junit.write_bytes(report.as_junit(cases, worker.device))
    return report.has_passed(cases)


def _restart_without_autoload(adapter: str) -> None:
    """A vendor's wheel has started its adapter in this process, whose forked workers could then not use any."""
    variables = {**os.environ, _AUTOLOAD: "0"}
    if os.path.isfile(path := _autoload.adapters.get(adapter, "")):
        search_path = [os.path.abspath(path), os.environ.get("OPDOCK_ADAPTER_PATH", "")]
        variables["OPDOCK_ADAPTER_PATH"] = os.pathsep.join(search_path)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def main() -> int:
    options = _parse()
    try:
        if _autoload.adapters and os.environ.get(_AUTOLOAD) != "0":
            _restart_without_autoload(options.adapter)
        return 0 if _check(options) else 1
    except (CannotCheck, OSError) as error:
        print(f"opdock: {error}", file=sys.stderr)
        return 2
