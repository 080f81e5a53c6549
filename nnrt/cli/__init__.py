"""The `nnrt` command: parses arguments, prints a report, and maps errors to one line and an exit status.

Each module of `commands` has `add_arguments(parser)` and `run_command(options) -> Report`.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import nnrt
from nnrt.cli.commands import bench, check, demo, generate, inspect, plan, profile, run
from nnrt.errors import escape_unprintable

_COMMANDS = (demo, run, generate, inspect, plan, profile, bench, check)
_EXIT_FAILURE, _EXIT_USAGE, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 2, 130, 141


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE, f"{self.prog}: {escape_unprintable(message)} (see {self.prog} --help)\n")


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="nnrt", description="Run, inspect and benchmark ONNX and TFLite models.")
    parser.add_argument("--version", action="version", version=f"nnrt {nnrt.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        subparser.set_defaults(command=command)
        command.add_arguments(subparser)
    return parser


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _create_parser()
    options, remaining = parser.parse_known_args(arguments)
    if unknown := [argument for argument in remaining if argument.startswith("-") or "files" not in options]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if remaining:  # argparse does not parse positional inputs that follow an option.
        options.files = [*options.files, *remaining]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not cover paths and tensor names.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parse_arguments(arguments)
    try:
        report = options.command.run_command(options)
        print(report.format_json() if options.json else report.text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        return _EXIT_BROKEN_PIPE
    except (nnrt.Error, OSError, MemoryError) as error:
        message = " ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
        print(f"nnrt: {escape_unprintable(message)}", file=sys.stderr)
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return 0 if report.succeeded else _EXIT_FAILURE
