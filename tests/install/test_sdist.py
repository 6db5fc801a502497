"""The Python package's source distribution, and what setup.py refuses. `make test-install` builds from it."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from opdock_ctypes import BUILD, ROOT

# As in an isolated build.
WITHOUT_TORCH = "sys.modules['torch'] = None"


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name not in ("CARGO_TARGET_DIR", "MAKEFLAGS")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def backend(preparation, call):
    """The command that calls setuptools' build backend, as pip does."""
    return (
        sys.executable,
        "-c",
        f"import os, sys, types, setuptools.build_meta as backend; {preparation}; backend.{call}",
    )


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(*backend(WITHOUT_TORCH, f"build_sdist({str(folder)!r})"), folder=ROOT / "python")
    [archive] = folder.iterdir()
    with tarfile.open(archive) as tar:
        assert all(member.isfile() or member.isdir() for member in tar)
    run("tar", "--extract", "--file", archive, folder=folder)
    return folder / archive.name.removesuffix(".tar.gz")


def prerequisites(rules):
    """The project's files that a compiler's make rules name."""
    words = rules.replace("\\\n", " ").replace("\\ ", "\0").split()
    paths = {(ROOT / word.replace("\0", " ")).resolve() for word in words if not word.endswith(":")}
    return {path.relative_to(ROOT) for path in paths if path.is_file() and path.is_relative_to(ROOT)}


def test_it_holds_every_file_that_the_compilers_read(unpacked):
    needed = set()
    for library in ["libopdock", "libopdock_cuda", "libopdock_opencl"]:
        needed |= prerequisites((BUILD / f"{library}.d").read_text())
    sources = [path.relative_to(ROOT) for path in [*ROOT.glob("adapters/*/*.c"), *ROOT.glob("python/csrc/*/*.cpp")]]
    needed |= prerequisites(
        run("cc", "-MM", "-MG", "-nostdinc", "-Iinclude", "-Ipython/csrc", *sources, folder=ROOT).stdout
    )
    needed |= {path.relative_to(ROOT) for path in ROOT.glob("python/opdock/**/*.py*") if path.suffix != ".pyc"}
    assert {".rs", ".cl", ".ptx", ".in", ".c", ".h", ".cpp", ".hpp", ".py", ".pyi"} <= {path.suffix for path in needed}

    for path in needed:
        copy = unpacked / (path.relative_to("python") if path.is_relative_to("python") else "library" / path)
        assert copy.read_bytes() == (ROOT / path).read_bytes()


def test_cargo_and_make_accept_it(unpacked):
    run("cargo", "tree", "--locked", "--offline", "--edges=normal", folder=unpacked / "library")
    plan = run("make", "--dry-run", "libraries", "MPICC=true", folder=unpacked / "library")
    assert plan.stderr == ""
    assert all(f"libopdock_{name}.so" in plan.stdout for name in ["cuda", "mpi", "opencl", "sim"])


def test_it_has_the_licence_and_leaves_torch_open(unpacked):
    assert (unpacked / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    metadata = (unpacked / "PKG-INFO").read_text().splitlines()
    assert {"License-File: LICENSE", "Dynamic: requires-dist", "Requires-Dist: torch>=2.11"} <= set(metadata)


def test_it_has_nothing_built_or_frozen(unpacked):
    for path in filter(Path.is_file, unpacked.rglob("*")):
        assert {"build", "compatibility", "lib", "target", "torch_release.txt"}.isdisjoint(
            path.relative_to(unpacked).parts
        )
        assert b"\0" not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("preparation", "needs"),
    [
        (WITHOUT_TORCH, ["give pip --no-build-isolation"]),
        ("sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu')", ["torch 2.11 or later, not 2.9.1"]),
        ("sys.modules['setuptools'].__version__ = '66.1.1'", ["setuptools 77 or later, not 66.1.1"]),
        (
            f"{WITHOUT_TORCH}; os.environ['PATH'] = '/nowhere'",
            ["cargo on", "make on", "a C compiler", "C++20 compiler"],
        ),
        (f"{WITHOUT_TORCH}; os.environ['CXX'] = 'absent++ -m64'", ["absent++ on the PATH"]),
        (f"{WITHOUT_TORCH}; import sysconfig; sysconfig.get_path = lambda *_: '/nowhere'", ["/nowhere/Python.h"]),
    ],
)
def test_a_build_names_what_it_lacks(unpacked, tmp_path, preparation, needs):
    command = backend(preparation, f"prepare_metadata_for_build_wheel({str(tmp_path)!r})")
    done = subprocess.run(command, cwd=unpacked, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert all(need in done.stderr for need in needs), done.stderr
