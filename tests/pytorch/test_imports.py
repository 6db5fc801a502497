"""The binding's imports point one way. tests/repository holds the Rust crates to the same rule."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PYTHON = Path(__file__).resolve().parents[2] / "python"
# The folders of csrc. Each may include only those before it.
LAYERS = ["core", "device", "distributed", "lowering", "layers", "fusion"]


def includes(csrc):
    """Pairs of an including and an included file. A header and its source count as one."""
    for file in csrc.glob("*/*"):
        for folder, name in re.findall(r'^#include "(\w+)/(\w+)\.h"', file.read_text(), re.MULTILINE):
            yield (file.parent.name, file.stem), (folder, name)


def imports(package):
    """Pairs of an importing and an imported module, each as its path in the package."""
    modules = {file.relative_to(package).with_suffix("").parts: file for file in package.rglob("*.py")}
    for module, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.ImportFrom) or node.level == 0:
                continue
            source = module[: -node.level] + tuple(node.module.split(".") if node.module else ())
            for name in node.names:
                inner = (*source, name.name)
                candidates = [inner, (*inner, "__init__"), source, (*source, "__init__")]
                # The extension has no source here, and imports nothing.
                if name.name != "_C":
                    yield module, next(path for path in candidates if path in modules)


def assert_no_circle(pairs):
    """Within each folder, its files and its folders, each taken whole, must have an order."""
    order = graphlib.TopologicalSorter()
    for user, used in pairs:
        if user != used:
            depth = next(depth for depth, name in enumerate(user) if name != used[depth]) + 1
            order.add(user[:depth], used[:depth])
    assert list(order.static_order())


def test_the_extensions_folders_include_only_downwards():
    upward = [pair for pair in includes(PYTHON / "csrc") if LAYERS.index(pair[0][0]) < LAYERS.index(pair[1][0])]
    assert not upward


def test_the_extension_has_no_circle():
    assert_no_circle(includes(PYTHON / "csrc"))


def test_the_package_has_no_circle():
    assert_no_circle(imports(PYTHON / "opdock"))


def test_a_circle_through_a_folder_is_found(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/inner.py").write_text("from .. import b")
    (tmp_path / "a/other.py").write_text("value = 1")
    (tmp_path / "b.py").write_text("def f():\n    from .a.other import value")
    with pytest.raises(graphlib.CycleError):
        assert_no_circle(imports(tmp_path))
