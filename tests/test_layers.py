"""Imports are acyclic, and each wrapped library is imported only by its listed packages."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "shapeform"
LAYERS = [
    "arrays",
    "tolerances",
    "compiled",
    "errors",
    "progress",
    "datasets",
    "formula",
    "data",
    "losses",
    "linalg",
    "program",
    "solvers",
    "terms",
    "design",
    "likelihood",
    "constraints",
    "validation",
    "selection",
    "estimation",
    "inference",
    "diagnostics",
    "export",
    "results",
    "model",
    "compare",
    "estimator",
    "cli",
    "__main__",
]
ALLOWED_IMPORTERS = {
    "formulaic": {"data"},
    "lark": {"formula"},
    "sqlglot": {"export"},
    "numba": {"compiled"},
    "cvxpy": {"solvers", "export", "results", "model"},
}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


@cache
def list_imports(path):
    imports = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [[*node.module.split("."), alias.name] for alias in node.names]
    return imports


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_follow_the_layer_order(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for top, *rest in list_imports(path):
        if top == "shapeform" and rest and rest[0] != "__version__":
            assert rest[0] in LAYERS[: LAYERS.index(layer) + 1]
        assert layer in ALLOWED_IMPORTERS.get(top, {layer})


def resolve_module(names):
    """The file that defines a dotted name: its module, or else its package's ``__init__``."""
    path = PACKAGE.parent.joinpath(*names)
    files = [file for file in (path.with_suffix(".py"), path / "__init__.py") if file.exists()]
    return files[0] if files else resolve_module(names[:-1])


def test_there_are_no_import_cycles():
    dependencies = {
        path: {resolve_module(names) for names in list_imports(path) if names[0] == "shapeform"}
        for path in MODULES
    }
    assert (
        PACKAGE / "results/plots/__init__.py" in dependencies[PACKAGE / "results/results.py"]
    )  # inside a method
    TopologicalSorter(dependencies).prepare()  # raises a CycleError that lists the cycle
