"""Implements LiteRT's `Interpreter` API. A tensor's index is its index in the file's subgraph."""

import contextlib
import dataclasses
import enum
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnrt.compat.errors import InvalidArgument, InvokeError
from nnrt.compat.output_selection import append_outputs
from nnrt.compat.subgraph_tensors import Details, SubgraphTensors, VariableTensors
from nnrt.errors import Error, InputError, ModelError, UnsupportedError
from nnrt.execution.session import Session
from nnrt.executor.state import State
from nnrt.graph import Operand, TensorSpec
from nnrt.model import Model, load_primary, read_model, trace
from nnrt.runtime import Runtime


class OpResolverType(enum.Enum):
    """LiteRT's kernel-set selector. It is accepted for compatibility and ignored."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


@dataclasses.dataclass(frozen=True)
class Delegate:
    """The arguments of `load_delegate`."""

    library: str | os.PathLike[str]
    options: Mapping[str, Any]


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Delegate:
    """Return a placeholder without loading `library`. An `Interpreter` that receives it warns and runs on the CPU."""
    return Delegate(library, dict(options or {}))


class Interpreter:
    """Runs a TFLite model through LiteRT's `Interpreter` API.

    `runtime` is the underlying `nnrt.Runtime`. `get_tensor` reads an intermediate tensor after `invoke`. That needs
    `experimental_preserve_all_tensors` if the model has variables or an input has been written since. LiteRT's other
    `experimental_` options are accepted and ignored.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = None,
        experimental_preserve_all_tensors: bool = False,
        **experimental: Any,
    ) -> None:
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter() got an unexpected keyword argument {unknown[0]!r}")
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise InvalidArgument("expected exactly one of model_path and model_content")
        if experimental_delegates:
            warnings.warn("nnrt.compat runs only on the CPU, and ignores delegates", stacklevel=2)
        try:
            model = load_primary(source)
            if model.format != "tflite":
                raise ModelError(f"{model.source} is not a TFLite model: use InferenceSession or nnrt.Runtime")
            if model.source and model.main is not model.frontend_data.subgraphs[0]:
                model = read_model(model.source, "")  # `invoke` runs subgraph 0 even if no signature exports it.
            self._model = _make_resizable(model)
            self.runtime = Runtime(self._model, threads=1 if num_threads is None else num_threads)
        except (ModelError, InputError) as error:
            raise InvalidArgument(str(error)) from error
        self._variables = VariableTensors(self.runtime, model)
        self._subgraphs = {graph: SubgraphTensors(graph, self._variables) for graph in model.frontend_data.subgraphs}
        self._main = self._subgraphs[model.main]
        self._runners: dict[str, SignatureRunner] = {}
        self._session: Session = self.runtime
        self._output_indices = list(self._main.outputs)
        """The tensors that `_session` returns: the outputs, then the intermediate tensors that have been read."""
        self._preserves_tensors = experimental_preserve_all_tensors
        self._last_call: tuple[list[np.ndarray], list[np.ndarray]] | None = None
        """The inputs and the variables that the last `invoke` started from, for as long as they are known."""

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def _get_subgraph(self, index: int) -> SubgraphTensors:
        if not 0 <= index < len(self._subgraphs):
            raise InvalidArgument(
                f"subgraph_index={index} is out of range: expected 0 <= index < {len(self._subgraphs)}"
            )
        return self._subgraphs[self._model.frontend_data.subgraphs[index]]

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.get_details, self._main.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.get_details, self._main.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        tensors = self._get_subgraph(subgraph_index)
        return list(map(tensors.get_details, tensors.indices.values()))

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """With `strict`, only the sizes that are -1 in the input's `shape_signature` may change."""
        if input_index not in self._main.inputs:
            raise InvalidArgument(f"tensor {input_index} is not an input; the inputs are {self._main.inputs}")
        operand, shape = self._main.graph.operands[input_index], tuple(map(int, tensor_size))
        declared = operand.declared.signature
        matches_signature = len(declared) == len(shape) and all(
            old in (-1, new) for old, new in zip(declared, shape, strict=True)
        )
        if min(shape, default=0) < 0 or (strict and not matches_signature):
            raise InvokeError(f"input {operand.name!r}, declared as {declared}, cannot be resized to {shape}")
        self._main.resize_input(input_index, shape)

    def allocate_tensors(self) -> None:
        main = self._main
        if main.is_allocated:
            return
        if main.shapes:
            self._infer_output_shapes()
        main.allocate_values()
        if not main.shapes:
            with contextlib.suppress(Error):  # A plan that depends on input values is deferred to `invoke`.
                self.runtime.plan([main.values[index] for index in main.inputs])

    def _infer_output_shapes(self) -> None:
        """Outputs whose shapes depend on data keep their declared shapes until `invoke`, as in LiteRT."""
        main = self._main
        pairs = zip(self._model.inputs, main.inputs, strict=True)
        specs = [TensorSpec(spec.name, spec.dtype, main.get_shape(index)) for spec, index in pairs]
        try:
            outputs = trace(lambda *inputs: tuple(self._model(*inputs)), *specs).outputs
        except UnsupportedError:
            return
        except Error as error:
            raise InvokeError(
                f"the model cannot run on inputs of shapes {[x.shape for x in specs]}: {error}"
            ) from error
        for index, spec in zip(main.outputs, outputs, strict=True):
            if spec.is_static and index not in main.inputs:
                main.values[index] = np.zeros(spec.shape, spec.dtype)  # type: ignore[arg-type]

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Write an input or a variable tensor."""
        main, array = self._main, np.asarray(value)
        target, operand = self._get_writable_tensor(tensor_index), main.graph.operands[tensor_index]
        if tensor_index not in main.inputs and operand not in self._variables:
            raise InvalidArgument(f"tensor {tensor_index} is not a variable tensor or one of the inputs, {main.inputs}")
        if array.dtype != target.dtype or array.shape != target.shape:
            raise InvalidArgument(
                f"tensor {operand.name!r}: expected {target.dtype} of shape {target.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        target[...] = array

    def invoke(self) -> None:
        main, values = self._main, self._main.values
        if not main.is_allocated:
            raise InvokeError("call allocate_tensors() before invoke()")
        self._variables.flush_writes()
        inputs = [values[index] for index in main.inputs]
        if self._preserves_tensors:
            self._last_call = [array.copy() for array in inputs], self._session._state.snapshot()
        elif not self._model.variables:
            self._last_call = inputs, []
        values.update(zip(self._output_indices, _execute_session(self._session, inputs), strict=False))

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """Return a copy of an input, an output, a variable tensor, a constant or an intermediate tensor."""
        if self._last_call and subgraph_index == 0 and self._main.is_uncomputed(tensor_index):
            self._preserve_tensor(tensor_index, *self._last_call)
        return self._get_subgraph(subgraph_index).get_value(tensor_index).copy()

    def _preserve_tensor(self, index: int, inputs: list[np.ndarray], variables: list[np.ndarray]) -> None:
        """Repeat the last `invoke` with the tensor as an additional output, which it remains in later calls."""
        main = self._main
        indices = [*self._output_indices[len(main.outputs) :], index]
        session = append_outputs(self.runtime, [main.graph.operands[i] for i in indices], tuple(indices))
        main.values[index] = _execute_session(Session(session._variants, State(variables)), inputs)[-1]
        self._session, self._output_indices = session, [*main.outputs, *indices]

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """Return a function that returns the tensor without a copy. Writes to an input or variable tensor apply."""
        return lambda: self._get_writable_tensor(tensor_index)

    def _get_writable_tensor(self, index: int) -> np.ndarray:
        if not self._preserves_tensors and index in self._main.inputs:
            self._last_call = None
        return self._main.get_value(index, writable=True)

    def reset_all_variables(self) -> None:
        """Reset subgraph 0's variable tensors. As in LiteRT, resource variables keep their values."""
        self._variables.reset_values(self._main.graph.operands)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {
                "inputs": list(_map_names_to_operands(model.inputs, model.main.inputs)),
                "outputs": list(_map_names_to_operands(model.outputs, model.main.outputs)),
            }
            for name, model in sorted(self._model.signatures.items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        signatures = self._model.signatures
        name = next(iter(signatures)) if signature_key is None and len(signatures) == 1 else signature_key
        if name not in signatures:
            raise InvalidArgument(f"expected one of the model's signatures, {list(signatures)}, got {name!r}")
        if name not in self._runners:
            model = signatures[name]
            runtime = self.runtime if name == self._model.signature else self.runtime.signature(name)
            self._runners[name] = SignatureRunner(runtime, model, self._subgraphs[model.main], self._variables)
        return self._runners[name]


class InterpreterWithCustomOps(Interpreter):
    """An `Interpreter` that does not call `custom_op_registerers`, and so refuses a model that needs them."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)


class SignatureRunner:
    """Runs one signature on named arrays of any shape, and returns a dict of outputs.

    It shares its interpreter's tensors and variables.
    """

    def __init__(self, runtime: Runtime, model: Model, tensors: SubgraphTensors, variables: VariableTensors) -> None:
        self.runtime, self._tensors, self._variables = runtime, tensors, variables
        self._inputs, self._outputs = (
            {name: tensors.indices[operand] for name, operand in _map_names_to_operands(*side).items()}
            for side in ((model.inputs, model.main.inputs), (model.outputs, model.main.outputs))
        )

    def __call__(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        if inputs.keys() != self._inputs.keys():
            raise InvalidArgument(f"expected the inputs {list(self._inputs)}, got {list(inputs)}")
        tensors = self._tensors
        for name, index in self._inputs.items():
            tensors.resize_input(index, tuple(np.shape(inputs[name])))
        if not tensors.is_allocated:
            tensors.allocate_values()
        self._variables.flush_writes()
        try:
            outputs = self.runtime.execute(inputs)
        except InputError as error:
            raise InvalidArgument(str(error)) from error
        except Error as error:
            raise InvokeError(str(error)) from error
        for name, index in self._inputs.items():
            tensors.values[index][...] = inputs[name]
        tensors.values.update(zip(tensors.outputs, outputs, strict=False))
        return {name: outputs[name].copy() for name in self._outputs}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._tensors.get_details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._tensors.get_details(index) for name, index in self._outputs.items()}


def _execute_session(session: Session, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
    try:
        return session.execute(inputs)
    except Error as error:
        raise InvokeError(str(error)) from error


def _make_resizable(model: Model) -> Model:
    """Return `model` without input shape constraints: LiteRT can resize any input to any shape."""

    def clear_input_shapes(entry: Model) -> Model:
        inputs = tuple(dataclasses.replace(spec, shape=None) for spec in entry.inputs)
        return dataclasses.replace(entry, inputs=inputs, signatures=signatures)

    signatures: dict[str, Any] = {}
    signatures.update((name, clear_input_shapes(entry)) for name, entry in model.signatures.items())
    return clear_input_shapes(model)


def _map_names_to_operands(specs: Sequence[TensorSpec], operands: Sequence[Operand]) -> dict[str, Operand]:
    """Map a signature's tensor names to `operands`, sorted by name as in LiteRT."""
    operands_by_name = {
        name: operand
        for spec, operand in zip(specs, operands, strict=True)
        for name in (spec.name, *(alias for alias in spec.aliases if alias != operand.name))
    }
    return dict(sorted(operands_by_name.items()))
