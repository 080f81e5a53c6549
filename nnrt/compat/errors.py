"""Defines the exceptions of ONNX Runtime and LiteRT as nnrt errors."""

from typing import NoReturn

from nnrt.errors import Error, ExecutionError, InputError, ModelError, UnsupportedError


class InvalidArgument(Error, ValueError):
    """A model, an input or an argument is invalid."""


class InvokeError(Error, RuntimeError):
    """An `Interpreter` is not ready to run, or failed while it ran."""


class Fail(ExecutionError, RuntimeError):
    """A run of an `InferenceSession` failed or was terminated, or an `IOBinding` or `OrtValue` was misused."""


class NoSuchFile(ModelError):
    """The model file does not exist."""


class InvalidProtobuf(ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(ModelError):
    """The file is an ONNX model that is invalid."""


class NotImplemented(UnsupportedError):
    """The model or the call needs a feature that nnrt lacks."""


# Programs name these in `except` clauses. They describe states that nnrt does not have, so nothing raises them.
class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoadCanceled(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


class RuntimeException(Error): ...


_ERROR_CLASSES: dict[type[Error], type[Error]] = {
    ExecutionError: Fail,
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
}


def raise_converted(error: Error) -> NoReturn:
    """Raise the exception of ONNX Runtime that corresponds to `error`, or `error` itself if there is none."""
    error_class = _ERROR_CLASSES.get(type(error))
    if error_class is None:
        raise error
    if error_class is InvalidGraph and isinstance(error.__cause__, FileNotFoundError):
        error_class = NoSuchFile
    elif error_class is InvalidGraph and "is not an ONNX or TFLite model" in str(error):
        error_class = InvalidProtobuf
    raise error_class(*error.args) from error
