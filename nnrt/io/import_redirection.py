"""Switches the imports of ONNX Runtime and LiteRT between the real packages and those in `REDIRECT_DIRECTORY`.

The redirection is an entry of `sys.path`. So `importlib.util.find_spec` and `importlib.metadata` see it, and
`multiprocessing` passes it to child processes.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import ModuleType

REDIRECT_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "compat", "redirects")
_PACKAGES = ("onnxruntime", "ai_edge_litert", "tflite_runtime")
_inactive_modules: dict[str, ModuleType] = {}
"""The imported modules of the side that is not active. An extension module cannot be imported twice."""
_lock = threading.RLock()


def set_redirection(is_enabled: bool) -> bool:
    """Enable or disable the redirection for later imports, and return whether it was enabled."""
    with _lock:
        was_enabled = REDIRECT_DIRECTORY in sys.path
        if was_enabled != is_enabled:
            sys.path[:] = _list_real_path_entries()
            if is_enabled:
                # Programs read `sys.path[0]` as the script's directory, so it moves only if it has a real package.
                has_real_package = any(PathFinder.find_spec(package, sys.path[:1]) for package in _PACKAGES)
                sys.path.insert(0 if has_real_package else 1, REDIRECT_DIRECTORY)
            names = [name for name in sys.modules.copy() if name.partition(".")[0] in _PACKAGES]
            active_modules = {name: sys.modules.pop(name) for name in names}
            sys.modules.update(_inactive_modules)
            _inactive_modules.clear()
            _inactive_modules.update(active_modules)
        return was_enabled


@contextlib.contextmanager
def use_real_packages() -> Iterator[None]:
    """Disable the redirection inside the block, for every thread."""
    with _lock:
        was_enabled = set_redirection(False)
        try:
            yield
        finally:
            set_redirection(was_enabled)


def find_real_directories(package: str) -> list[str]:
    """Return the `__path__` of the real top-level `package` without importing it. It is empty if none is installed."""
    spec = PathFinder.find_spec(package, _list_real_path_entries())
    return list(spec.submodule_search_locations or ()) if spec else []


def _list_real_path_entries() -> list[str]:
    return [entry for entry in sys.path if entry != REDIRECT_DIRECTORY]
