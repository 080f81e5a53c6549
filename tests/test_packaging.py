"""pyproject.toml declares what the package imports."""

import ast
import re
import sys
import tomllib

from tests.support import ROOT

CONFIGURATION = tomllib.loads((ROOT / "pyproject.toml").read_text())
MODULE_NAMES = {"protobuf": "google", "cuda_bindings": "cuda", "nvmath_python": "nvmath"}
CALLER_MODULES = {"torch"}
"""Imported only to return one of its types to a caller that asks for it."""


def list_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, level=0):
                yield module
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(str(module))]):
                yield module


def test_every_imported_package_is_a_dependency_or_in_an_extra():
    project = CONFIGURATION["project"]
    requirements = [
        *project["dependencies"],
        *(x for extra in project["optional-dependencies"].values() for x in extra),
    ]
    names = {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}
    imported = {x.partition(".")[0] for path in (ROOT / "nnrt").rglob("*.py") for x in list_imported_modules(path)}
    declared = {"nnrt", *CALLER_MODULES, *(MODULE_NAMES.get(name, name) for name in names)}
    assert imported - sys.stdlib_module_names - declared == set()
