"""The exception hierarchy, and helpers that format its messages."""

from collections.abc import Sequence


class Error(Exception):
    """The base class of every exception that nnrt raises."""


class ModelError(Error):
    """The model is invalid."""


class UnsupportedError(Error):
    """The model is valid, but has an operation that no device supports."""


class InputError(Error):
    """An input is missing, unknown, or of the wrong type or shape."""


class ExecutionError(Error):
    """Execution failed at run time, for example on an index out of range."""


class DeadlineError(Error, TimeoutError):
    """Execution exceeded `timeout` or `loop_timeout`."""


def format_message(message: str, values: Sequence[object]) -> str:
    """Return `message` with each `{}` replaced by the next of `values`."""
    for value in values:
        message = message.replace("{}", str(value), 1)
    return message


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, which comes from a model file and may be printed to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
