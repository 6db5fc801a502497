"""Keeps Triton from crashing beside a driver that has an LLVM of its own, as PoCL does.

Such a driver puts its LLVM among the process's global symbols. Triton's library would then bind half to that and half
to its own copy, and crash while it loads. Torch imports Triton if it is installed, for any optimizer or compilation.
"""

import ctypes
import importlib.util
import os
from pathlib import Path


def keep_apart_from_drivers_llvm() -> None:
    """Loads Triton's library so that it prefers its own symbols. A later `import triton` gets that copy."""
    if not hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        return
    package = importlib.util.find_spec("triton")
    for folder in (package.submodule_search_locations or []) if package else []:
        if (library := Path(folder, "_C", "libtriton.so")).exists():
            ctypes.CDLL(str(library), os.RTLD_DEEPBIND)
