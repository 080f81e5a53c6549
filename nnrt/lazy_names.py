"""Names of a package that are imported on first use, since most starts need none of them."""

import importlib
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any


def make_lazy_getattr(
    package: str, submodules: Collection[str], modules_by_name: Mapping[str, str]
) -> Callable[[str], Any]:
    """Return the `__getattr__` of `package`. A module outside it has its full name."""

    def import_name(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f"{package}.{name}")
        if name in modules_by_name:
            module_name = modules_by_name[name]
            full_name = module_name if module_name.startswith("nnrt.") else f"{package}.{module_name}"
            value = getattr(importlib.import_module(full_name), name)
            setattr(sys.modules[package], name, value)
            return value
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_name
