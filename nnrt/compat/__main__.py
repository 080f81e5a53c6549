"""Runs a Python program with its imports of ONNX Runtime and LiteRT redirected to nnrt."""

import os
import runpy
import sys

from nnrt.compat import install

_USAGE = "usage: python -m nnrt.compat (SCRIPT | -m MODULE | -c COMMAND) [ARGUMENT ...]"
_EXIT_USAGE = 2


def main() -> int:
    """Set `sys.argv` and `sys.path` as the interpreter does for the same arguments, and run the program."""
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(f"{_USAGE}\n\n{__doc__}")
        case ["-m", module, *arguments]:
            install()
            sys.argv[:] = module, *arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", command, *arguments]:
            install()
            sys.argv[:] = "-c", *arguments
            sys.modules["__main__"] = main_module = type(sys)("__main__")
            exec(compile(command, "<string>", "exec"), vars(main_module))
        case [script, *arguments] if not script.startswith("-"):
            if not os.path.exists(script):
                print(f"nnrt.compat: cannot open {script!r}: no such file or directory", file=sys.stderr)
                return _EXIT_USAGE
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            install()
            sys.argv[:] = script, *arguments
            runpy.run_path(script, run_name="__main__")
        case _:
            print(_USAGE, file=sys.stderr)
            return _EXIT_USAGE
    return 0


if __name__ == "__main__":
    sys.exit(main())
