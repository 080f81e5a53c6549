"""Writes TFLite files for tests.

    x = make_input(np.ones((2, 3), "f4"))
    data = write_model(Graph([apply_operator("ADD", x, [1.0, 2.0, 3.0], fused_activation_function=1)]))

Options have their names in the schema. An operator input that is not a Tensor is a constant, and None is omitted.
"""

import itertools
import re
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_serials = itertools.count()
_OPTION_TABLES = {
    ".*_POOL_2D": "Pool2D",
    "CONV_3D_TRANSPOSE": "Conv3D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "L2_NORMALIZATION": "L2Norm",
    "MEAN|SUM|REDUCE_(?!WINDOW).*": "Reducer",
    "MULTINOMIAL|RANDOM_.*": "Random",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}


@dataclass(eq=False)
class Tensor:
    dtype: object = "float32"
    """A NumPy type, or the schema's name for one."""
    shape: tuple = ()
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    name: str = ""
    signature: tuple | None = None
    data: bytes | None = None
    sparsity: object = None
    blocks: dict | None = None
    """The fields of BlockwiseQuantization, with Tensors for `scales` and `zero_points`."""
    is_variable: bool = False
    example: np.ndarray | None = None
    """For an input, an example value."""
    operator: object = None
    serial: int = field(default_factory=lambda: next(_serials), init=False)


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list
    outputs: list
    options: dict
    intermediates: list
    custom: bytes | None
    serial: int = field(default_factory=lambda: next(_serials), init=False)


@dataclass(eq=False)
class Graph:
    """The operators that `outputs` and `effects` need, in creation order."""

    outputs: list
    inputs: list | None = None
    """By default, every tensor from `make_input` that it uses."""
    effects: list = field(default_factory=list)

    def __post_init__(self):
        visited, pending = set(), [*self.effects, *(tensor.operator for tensor in self.outputs)]
        while pending:
            if (operator := pending.pop()) and operator not in visited:
                visited.add(operator)
                pending += [tensor.operator for tensor in operator.inputs if tensor]
        self.operators = sorted(visited, key=lambda operator: operator.serial)
        used = [
            tensor
            for operator in self.operators
            for tensor in (*operator.inputs, *operator.outputs, *operator.intermediates)
        ]
        used += [x for tensor in used if tensor and tensor.blocks for x in tensor.blocks.values() if type(x) is Tensor]
        self.tensors = sorted({*used, *self.outputs, *(self.inputs or ())} - {None}, key=lambda tensor: tensor.serial)
        if self.inputs is None:
            self.inputs = [tensor for tensor in self.tensors if tensor.example is not None]

    def get_examples(self):
        return [tensor.example for tensor in self.inputs]


def _to_array(value):
    """Convert `value` to an array. Python floats and ints become float32 and int32."""
    array = np.asarray(value)
    is_python_value = not isinstance(value, np.ndarray | np.generic)
    return (
        array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)) if is_python_value else array
    )


def make_input(example, *quantization, **fields):
    example = _to_array(example)
    return Tensor(example.dtype, example.shape, *quantization, example=example, **fields)


def make_constant(value, *quantization, **fields):
    value = _to_array(value)
    return Tensor(value.dtype, value.shape, *quantization, data=value.tobytes(), **fields)


def make_variable(shape, dtype="float32", *quantization):
    return Tensor(dtype, shape, *quantization, is_variable=True)


def make_tensor_like(tensor):
    return Tensor(tensor.dtype, (), tensor.scale, tensor.zero_point)


def apply_operator(kind, *inputs, out=None, intermediates=(), custom=None, **options):
    """Create an operator and return its outputs, or the operator itself if it has none.

    `out` is a Tensor or a type, or a list of those; by default, one tensor like the first input.
    `custom` holds the options of a custom operator. An option that is a Graph becomes a subgraph.
    """
    inputs = [x if x is None or isinstance(x, Tensor) else make_constant(x) for x in inputs]
    out = make_tensor_like(inputs[0]) if out is None else out
    outputs = [x if isinstance(x, Tensor) else Tensor(x) for x in (out if isinstance(out, list) else [out])]
    operator = Operator(kind, inputs, outputs, options, list(intermediates), custom)
    for tensor in outputs:
        tensor.operator = operator
    return (outputs or operator) if isinstance(out, list) else outputs[0]


def make_table(name, /, **fields):
    """Return the schema's table `name` with `fields` set."""
    result = getattr(schema, f"{name}T")()
    for key, value in fields.items():
        attribute = re.sub("_(.)", lambda match: match[1].upper(), key)
        assert hasattr(result, attribute), f"{name} has no field {key}"
        setattr(result, attribute, value)
    return result


def write_model(graphs):
    return pack_model(build_model(graphs))


def pack_model(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def build_model(graphs):
    """Return the schema's ModelT for a Graph, or for a mapping from signature names to Graphs."""
    file = _ModelBuilder(list(graphs.values()) if isinstance(graphs, dict) else [graphs])
    for index, (name, graph) in enumerate(graphs.items() if isinstance(graphs, dict) else ()):
        inputs, outputs = (
            [
                make_table("TensorMap", name=f"{side}{i}", tensor_index=graph.tensors.index(x))
                for i, x in enumerate(tensors)
            ]
            for side, tensors in (("in", graph.inputs), ("out", graph.outputs))
        )
        signature = make_table("SignatureDef", inputs=inputs, outputs=outputs, signature_key=name, subgraph_index=index)
        file.model.signatureDefs.append(signature)
    return file.model


class _ModelBuilder:
    def __init__(self, graphs):
        self.graphs = graphs
        self.model = make_table(
            "Model", version=3, buffers=[make_table("Buffer")], operator_codes=[], signature_defs=[]
        )
        self.model.subgraphs = [self.build_subgraph(graph) for graph in self.graphs]  # Options append graphs.

    def build_subgraph(self, graph):
        indices = {None: -1} | {tensor: index for index, tensor in enumerate(graph.tensors)}
        return make_table(
            "SubGraph",
            tensors=[self.build_tensor(tensor, indices) for tensor in graph.tensors],
            inputs=[indices[tensor] for tensor in graph.inputs],
            outputs=[indices[tensor] for tensor in graph.outputs],
            operators=[self.build_operator(operator, indices) for operator in graph.operators],
        )

    def build_tensor(self, tensor, indices):
        type_name = tensor.dtype if str(tensor.dtype).isupper() else np.dtype(tensor.dtype).name.upper()
        result = make_table(
            "Tensor",
            name=tensor.name or f"t{indices[tensor]}",
            type=getattr(schema.TensorType, type_name),
            shape=list(tensor.shape),
            shape_signature=tensor.signature,
            is_variable=tensor.is_variable,
            sparsity=tensor.sparsity,
        )
        if tensor.scale is not None:
            scale, zero_point = (x.ravel().tolist() for x in np.broadcast_arrays(tensor.scale, tensor.zero_point))
            result.quantization = make_table(
                "QuantizationParameters", scale=scale, zero_point=zero_point, quantized_dimension=tensor.axis
            )
        if tensor.blocks:
            fields = {key: indices[x] if type(x) is Tensor else x for key, x in tensor.blocks.items()}
            result.quantization = make_table(
                "QuantizationParameters",
                details_type=schema.QuantizationDetails.BlockwiseQuantization,
                details=make_table("BlockwiseQuantization", **{"zero_points": -1} | fields),
            )
        if tensor.data:
            result.buffer = len(self.model.buffers)
            self.model.buffers.append(make_table("Buffer", data=np.frombuffer(tensor.data, np.uint8)))
        return result

    def build_operator(self, operator, indices):
        is_custom = operator.custom is not None
        builtin_code = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else operator.kind)
        result = make_table("Operator", opcode_index=len(self.model.operatorCodes))
        code = make_table("OperatorCode", builtin_code=builtin_code, deprecated_builtin_code=min(builtin_code, 127))
        code.version = 2 if operator.kind == "BROADCAST_TO" else 1  # The lowest that LiteRT registers.
        self.model.operatorCodes.append(code)
        for side in ("inputs", "outputs", "intermediates"):
            setattr(result, side, [indices[tensor] for tensor in getattr(operator, side)])
        if is_custom:
            code.customCode, result.customOptions = operator.kind, list(operator.custom)
        elif operator.options:
            union, name = _find_option_table(operator.kind)
            setattr(result, f"b{union[1:]}Type", getattr(getattr(schema, union), name))
            setattr(
                result,
                f"b{union[1:]}",
                make_table(name, **{k: self.encode_option(v) for k, v in operator.options.items()}),
            )
        return result

    def encode_option(self, value):
        if not isinstance(value, Graph):
            return value
        if value not in self.graphs:
            self.graphs.append(value)
        return self.graphs.index(value)


def _find_option_table(kind):
    stem = next((name for pattern, name in _OPTION_TABLES.items() if re.fullmatch(pattern, kind)), kind)
    expected_name = f"{stem}Options".replace("_", "").lower()
    unions = ("BuiltinOptions", "BuiltinOptions2")
    return next(
        (union, name) for union in unions for name in vars(getattr(schema, union)) if name.lower() == expected_name
    )
