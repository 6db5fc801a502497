"""Builds the adapter with `make`, and puts it inside the package."""

import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent
ADAPTER = "libopdock_acme.so"


class BuildWithAdapter(build_py):
    def run(self) -> None:
        super().run()
        subprocess.run(["make", "-C", HERE, ADAPTER], check=True)
        if self.editable_mode:
            # A link, so that the next `make` takes effect.
            link = HERE / "torch_acme" / ADAPTER
            link.unlink(missing_ok=True)
            link.symlink_to(Path("..") / ADAPTER)
        else:
            shutil.copy(HERE / ADAPTER, Path(self.build_lib) / "torch_acme")


class WithMachineCode(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The adapter uses neither Python nor torch, so one wheel serves all their versions."""

    def get_tag(self) -> tuple[str, str, str]:
        *_, platform = super().get_tag()
        return "py3", "none", platform


setup(distclass=WithMachineCode, cmdclass={"build_py": BuildWithAdapter, "bdist_wheel": WheelForAnyPython})
