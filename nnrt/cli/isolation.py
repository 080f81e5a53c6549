"""Runs a peer in a subprocess, so that its crashes, logging and spinning threads do not affect the command."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from nnrt.errors import Error
from nnrt.io.import_redirection import set_redirection


class PeerError(Error):
    """A peer is not installed, or failed to run the model."""


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_child, args=(sender, function, arguments))
    process.start()
    sender.close()  # `recv` now raises EOFError if the process exits.
    try:
        failure, result = receiver.recv()
    except EOFError:
        process.join()
        raise PeerError(f"its process exited with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if failure:
        raise PeerError(failure)
    return result


def _run_child(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    set_redirection(False)  # Otherwise nnrt would be compared with itself after `nnrt.compat.install`.
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(null_descriptor, descriptor)
    try:
        sender.send((None, function(*arguments)))
    except Exception as error:  # Each peer has its own exception types, and some cannot be pickled.
        sender.send((" ".join(str(error).split()) or type(error).__name__, None))
