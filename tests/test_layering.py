"""Imports and includes run one way, through the layers that docs/architecture.md lists."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("pykernels/**/*.py")
}


def depths():
    """The row of each file or folder in the table of layers."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = page.split("| Layer | Files | Job |")[1].split("\n\n")[0].splitlines()[2:]
    files = [re.findall(r"`(.*?)/?`", row.split("|")[2]) for row in rows]
    return {name: depth for depth, names in enumerate(files) for name in names}


def imports(module):
    """Of our modules, those inside functions included and those for type checkers left out."""
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    nodes, found = [ast.parse(path.read_bytes())], set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names if alias.name != "_C"]
            found |= {name if name in MODULES else base for name in names}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)
    return found & MODULES.keys()


def test_python_imports_no_higher_layer():
    depth = depths()
    parts = {module: module.split(".")[1] for module in MODULES if "." in module}
    parts = {module: part for module, part in parts.items() if not part.startswith("_")}
    assert set(parts.values()) == {name for name in depth if not name.startswith("csrc")}
    for module, part in parts.items():
        upward = [other for other in imports(module) if depth[parts[other]] < depth[part]]
        assert not upward, module


def test_python_imports_form_no_circle():
    assert list(
        graphlib.TopologicalSorter({name: imports(name) for name in MODULES}).static_order()
    )


def test_cpp_includes_only_its_own_folder_and_the_contract():
    for path in ROOT.glob("csrc/*/**/*.*"):
        own, text = path.relative_to(ROOT).parts[1], path.read_text(encoding="utf-8")
        assert set(re.findall(r'#include "(\w+)', text)) <= {own, "common"}, path
        assert own == "ops" or not re.search(r"#include <(torch|ATen|c10|pybind11)", text), path
