"""Builds the extension, and puts libopdock and its adapters inside the package."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
PROFILE = os.environ.get("OPDOCK_PROFILE", "release")
OLDEST_TORCH = "2.11"
OLDEST_SETUPTOOLS = "77"

# What `make libraries` reads. That includes the tool's manifest and the tests' requirements, but neither's code.
LIBRARY_FILES = ["Cargo.lock", "Cargo.toml", "Makefile", "build.rs", "cli/Cargo.toml", "tests/*.txt"]
LIBRARY_FOLDERS = ["adapters", "include", "make", "src"]
# They are around this folder in a checkout, and inside it in a source distribution.
ROOT = HERE / "library" if (HERE / "library").is_dir() else HERE.parent


class SourcesWithLibrary(sdist):  # type: ignore[misc]
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        library = Path(base_dir) / "library"
        litter = shutil.ignore_patterns(".*", "__pycache__", "target", "*.o", "*.so")
        for folder in LIBRARY_FOLDERS:
            shutil.copytree(ROOT / folder, library / folder, ignore=litter, dirs_exist_ok=True)
        for pattern in LIBRARY_FILES:
            for source in ROOT.glob(pattern):
                copy = library / source.relative_to(ROOT)
                copy.parent.mkdir(exist_ok=True)
                shutil.copy2(source, copy)


def is_older(version: str, oldest: str) -> bool:
    return [*map(int, re.findall(r"\d+", version))] < [*map(int, oldest.split("."))]


def missing_tools() -> list[str]:
    programs = {
        "cargo": "it comes with Rust",
        "make": "GNU make",
        (os.environ.get("CC") or "cc").split()[0]: "a C compiler, which CC may name",
        (os.environ.get("CXX") or "c++").split()[0]: "a C++20 compiler, which CXX may name",
    }
    missing = [f"{name} on the PATH: {what}" for name, what in programs.items() if not shutil.which(name)]
    header = Path(sysconfig.get_path("include")) / "Python.h"
    if not header.exists():
        missing.append(f"{header}: install Python's headers, such as Debian's python3-dev")
    return missing


def missing_torch() -> list[str]:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return [
            "the torch that it will run with: install torch first, and give pip --no-build-isolation "
            "(python -m build: --no-isolation), or the build cannot see it"
        ]
    if is_older(torch.__version__, OLDEST_TORCH):
        return [f"torch {OLDEST_TORCH} or later, not {torch.__version__}"]
    return []


def require(missing: list[str]) -> None:
    if missing:
        sys.exit("\n".join(f"error: opdock's build needs {need}" for need in missing))


def build_libraries() -> Path:
    """Runs `make`, and gives the folder that it built in: cargo's, which users may have moved."""
    if subprocess.run(["make", "-C", ROOT, f"PROFILE={PROFILE}", "libraries"]).returncode != 0:
        sys.exit("error: make could not build opdock's library; the cause is above")
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    metadata = json.loads(subprocess.check_output(command, cwd=ROOT))
    return Path(metadata["target_directory"]) / PROFILE


def copy_crate_licences(folder: Path) -> None:
    """The crates are linked into the libraries, and their licences ask that a copy go with them."""
    # After `build_libraries` this compiles nothing, and only lists what was built.
    command = ["cargo", "build", "--locked", "--lib", "--quiet", "--message-format=json"]
    command += ["--release"] if PROFILE == "release" else []
    for message in map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines()):
        if message["reason"] != "compiler-artifact" or message["package_id"].startswith("path+"):
            continue
        crate = Path(message["manifest_path"]).parent
        (folder / crate.name).mkdir(parents=True, exist_ok=True)
        for file in crate.iterdir():
            if file.is_file() and file.name.upper().startswith(("COPYRIGHT", "LICENSE", "NOTICE")):
                shutil.copyfile(file, folder / crate.name / file.name)


def translation_units() -> list[str]:
    """One for each folder of csrc, since parsing torch's headers is most of a file's cost."""
    units = []
    for folder in sorted(path for path in (HERE / "csrc").iterdir() if path.is_dir()):
        text = "".join(f'#include "{folder.name}/{source.name}"\n' for source in sorted(folder.glob("*.cpp")))
        unit = HERE / "build" / "units" / f"{folder.name}.cpp"
        if not unit.exists() or unit.read_text() != text:
            unit.parent.mkdir(parents=True, exist_ok=True)
            unit.write_text(text)
        units.append(str(unit.relative_to(HERE)))
    return units


def build_settings() -> dict[str, Any]:
    """The arguments of `setup` that build against the installed torch."""
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

    # Builds of one release, such as +cpu and +cu130, have the same ABI.
    release = torch.__version__.partition("+")[0]

    class BuildWithLibrary(BuildExtension):
        def run(self) -> None:
            build = build_libraries()
            super().run()
            package = Path(self.get_ext_fullpath("opdock._C")).parent
            (package / "torch_release.txt").write_text(release)
            folder = package / "lib"
            if self.inplace:
                folder.unlink(missing_ok=True)
                folder.symlink_to(build)
                return
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(build / "opdock-adapters", folder / "opdock-adapters")
            shutil.copy(build / "libopdock.so", folder / "libopdock.so.1")
            copy_crate_licences(folder / "licenses")

    # As system headers, torch's are exempt from our warnings.
    flags = [f"-isystem{path}" for path in include_paths()]
    flags += ["-O2" if PROFILE == "release" else "-O0", "-g0", "-std=c++20", "-fopenmp", "-fvisibility=hidden"]
    flags += ["-Wall", "-Wextra"]
    extension = CppExtension(
        "opdock._C",
        translation_units(),
        include_dirs=[str(HERE / "csrc"), str(ROOT / "include")],
        depends=[str(path) for path in [*HERE.glob("csrc/*/*"), *ROOT.glob("include/*.h*")]],
        extra_compile_args=flags,
        extra_link_args=["-fopenmp"],
    )
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": BuildWithLibrary, "sdist": SourcesWithLibrary},
        # The extension works only with the torch that it was compiled against, and ninja ignores system headers.
        "install_requires": [f"torch=={release}"],
        "options": {"build": {"build_base": f"build/{PROFILE}/torch-{torch.__version__}"}},
    }


# pip does not check pyproject.toml's requirements when it builds without isolation.
if is_older(setuptools.__version__, OLDEST_SETUPTOOLS):
    require(
        [f"setuptools {OLDEST_SETUPTOOLS} or later, not {setuptools.__version__}: pip install --upgrade setuptools"]
    )

# Other commands, such as `sdist`, need neither torch nor a compiler.
if any(word.startswith(("bdist", "build", "develop", "dist_info", "editable", "install")) for word in sys.argv[1:]):
    require(missing_tools() + missing_torch())
    setuptools.setup(**build_settings())
else:
    setuptools.setup(cmdclass={"sdist": SourcesWithLibrary}, install_requires=[f"torch>={OLDEST_TORCH}"])
