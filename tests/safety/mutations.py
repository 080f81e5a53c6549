"""Seeded mutations of a model file and its inputs: of raw bytes, or of sizes, indexes, attributes and dtypes."""

import copy
import math

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import AttributeProto, helper, numpy_helper

from tests.frontends.tflite.writer import pack_model

_BOUNDARY_VALUES = [
    127,
    255,
    256,
    1000,
    4096,
    2**16,
    2**20,
    2**24,
    2**30,
    2**31 - 1,
    2**31,
    2**32,
    2**40,
    2**62,
    2**63 - 1,
]
_FLOATS = [0.0, -1.0, 0.5, 2.0, 1e-30, 1e-45, 1e4, 1e9, 1e30, -1e30, math.inf, -math.inf, math.nan]
_DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
_ONNX_KINDS = sorted({entry.name for entry in onnx.defs.get_all_schemas() if not entry.domain})
_MAX_VALUES = 1 << 14


def mutate_number(rng, old, bits=64):
    """Return a value near `old`, a small value, or a boundary value at which sizes and indexes overflow."""
    if isinstance(old, bool):
        return not old
    if isinstance(old, float):
        return rng.choice([*_FLOATS, -old, 3 * old])
    boundary = rng.choice([entry for entry in _BOUNDARY_VALUES if entry < 2 ** (bits - 1)])
    return rng.choice(
        [old - 1, old + 1, 2 * old, 0, rng.randint(-2, 5), rng.randint(0, 70), boundary, boundary, -boundary - 1]
    )


def mutate_list(rng, values, mutate_value):
    """Apply `mutate_value` to one or all of `values`, or change their count, in place."""
    if not len(values):
        return
    index, sample = rng.randrange(len(values)), rng.random()
    if sample < 0.65:
        values[index] = mutate_value(values[index])
    elif sample < 0.85:
        values[:] = [mutate_value(values[index])] * len(values)
    elif sample < 0.93:
        del values[index]
    else:
        values.append(values[index])


def mutate_shape(rng, shape):
    sizes = list(shape) or [1]
    mutate_list(rng, sizes, lambda size: rng.choice([0, 1, 2, 3, size + 1, 2 * size, rng.randint(1, 70)]))
    return sizes if math.prod(sizes) <= _MAX_VALUES else shape


def mutate_array(rng, array):
    """Return a valid array that differs from `array` in shape, dtype or values."""
    sample = rng.random()
    if sample < (0.6 if array.dtype.kind == "f" and array.size > 4 else 0.2):
        return np.resize(array, mutate_shape(rng, array.shape))
    if sample > 0.9:
        return array.astype(rng.choice(_DTYPES))
    values = array.ravel().tolist()
    mutate_list(rng, values, lambda old: mutate_number(rng, old, 8 * array.itemsize))
    is_float = array.dtype.kind not in "iub"  # Such as bfloat16, whose kind is not "f".
    changed = np.array(values if is_float else [x % 2**64 for x in values], "f8" if is_float else "u8").astype(
        array.dtype
    )
    return changed.reshape(array.shape) if changed.size == array.size else changed


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index, sample = rng.randrange(len(data) or 1), rng.random()
        if sample < 0.7:
            data[index : index + 1] = [rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, rng.randrange(256)])]
        elif sample < 0.9:
            index -= index % 4
            data[index : index + 4] = (mutate_number(rng, 1, 32) % 2**32).to_bytes(4, "little")
        else:
            data[index : index + rng.choice([0, 1, 8, len(data)])] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def _walk_graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _walk_graphs(attribute.g)


def _mutate_tensor(rng, tensor):
    if rng.random() < 0.1:
        mutate_list(rng, tensor.dims, lambda old: mutate_number(rng, old))
    else:
        tensor.CopyFrom(numpy_helper.from_array(mutate_array(rng, numpy_helper.to_array(tensor)), tensor.name))


def _mutate_attribute(rng, node):
    """Mutate an attribute of `node`, or add one that its schema allows."""
    schema_attributes = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    name = rng.choice(sorted({*schema_attributes, *(entry.name for entry in node.attribute)}))
    if not (attribute := next((entry for entry in node.attribute if entry.name == name), None)):
        count = max([rng.randint(1, 2), *(len(entry.ints) for entry in node.attribute if entry.name != "pads")])
        attribute = node.attribute.add(name=name, type=int(schema_attributes[name].type))
        attribute.ints.extend([1] * count * (1 + (name == "pads")) * (attribute.type == AttributeProto.INTS))
    if attribute.type == AttributeProto.INT:
        attribute.i = mutate_number(rng, attribute.i)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = mutate_number(rng, attribute.f)
    elif attribute.type == AttributeProto.STRING:
        words = schema_attributes[name].description.replace('"', " ").replace("'", " ").replace(",", " ").split()
        attribute.s = rng.choice([*words, attribute.s.decode()[:-1]]).encode()
    elif attribute.type == AttributeProto.TENSOR:
        _mutate_tensor(rng, attribute.t)
    else:
        mutate_list(rng, attribute.ints or attribute.floats, lambda old: mutate_number(rng, old))


def _mutate_onnx(rng, model, arrays):
    main = model.graph
    graph = rng.choice(list(_walk_graphs(main)))
    node, sample = rng.choice(graph.node), rng.random()
    if sample < 0.3:
        _mutate_attribute(rng, node)
    elif sample < 0.5 and graph.initializer:
        _mutate_tensor(rng, rng.choice(graph.initializer))
    elif sample < 0.75:
        index = rng.randrange(len(arrays))
        array = arrays[index] = mutate_array(rng, arrays[index])
        shape = [rng.choice([size, size, None, mutate_number(rng, size)]) for size in array.shape]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        main.input[index].type.CopyFrom(helper.make_tensor_type_proto(kind, rng.choice([shape, array.shape])))
    elif sample < 0.85:  # Constants and inputs take different code paths in the planner.
        for index in sorted(rng.sample(range(len(arrays)), rng.randint(1, len(arrays))), reverse=True):
            main.initializer.append(numpy_helper.from_array(arrays.pop(index), main.input.pop(index).name))
    elif sample < 0.93:
        names = [entry.name for entry in (*graph.input, *graph.initializer)] + [entry.output[0] for entry in graph.node]
        mutate_list(rng, rng.choice([node.input, node.input, node.output]), lambda _: rng.choice(["", *names]))
    elif sample < 0.97:
        node.op_type = rng.choice(_ONNX_KINDS)
    else:
        rng.choice(model.opset_import).version = rng.randint(5, 26)


def _mutate_field(rng, table):
    """Mutate a numeric scalar or vector field of the FlatBuffers `table`, or of a nested table."""
    name = rng.choice([name for name, value in vars(table).items() if value is not None])
    value = getattr(table, name)
    if isinstance(value, np.ndarray):
        value = value.tolist()
        mutate_list(rng, value, lambda old: mutate_number(rng, old, 32))
        setattr(table, name, value)
    elif isinstance(value, int | float):
        setattr(table, name, mutate_number(rng, value, 32))
    else:
        _mutate_field(rng, rng.choice(value) if isinstance(value, list) else value)


def _mutate_tflite(rng, model, arrays):
    main, graph, sample = model.subgraphs[0], rng.choice(model.subgraphs), rng.random()
    operator, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
    names = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}

    def store_constant(tensor, array):
        tensor.shape, tensor.type = list(array.shape), getattr(schema.TensorType, array.dtype.name.upper())
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))

    if sample < 0.25:
        _mutate_field(rng, operator.builtinOptions or operator.builtinOptions2 or operator)
    elif sample < 0.5:
        tensor = rng.choice([entry for entry in graph.tensors if model.buffers[entry.buffer].data is not None])
        array = model.buffers[tensor.buffer].data.view(names[tensor.type].lower()).reshape(tensor.shape)
        store_constant(tensor, mutate_array(rng, array))
    elif sample < 0.65:
        index = rng.randrange(len(arrays))
        tensor, arrays[index] = main.tensors[main.inputs[index]], mutate_array(rng, arrays[index])
        store_constant(tensor, arrays[index])
        tensor.buffer, tensor.shapeSignature = 0, [rng.choice([size, size, -1]) for size in tensor.shape]
    elif sample < 0.72:
        main.inputs = list(main.inputs)
        for index in sorted(rng.sample(range(len(arrays)), rng.randint(1, len(arrays))), reverse=True):
            store_constant(main.tensors[main.inputs.pop(index)], arrays.pop(index))
    elif sample < 0.78:
        operator.inputs = list(operator.inputs)
        mutate_list(rng, operator.inputs, lambda _: rng.randrange(-1, len(graph.tensors)))
    elif sample < 0.82:
        tensor.type = rng.choice(sorted(names))
    elif sample < 0.86:
        code = model.operatorCodes[operator.opcodeIndex]
        code.builtinCode, code.deprecatedBuiltinCode = rng.randrange(210), 0
    else:
        _mutate_field(rng, rng.choice([tensor, tensor.quantization or tensor, operator, model]))


def mutate_model(rng, data, arrays):
    """Return a mutation of the model file `data`, and its input arrays."""
    if rng.random() < 0.2:
        return mutate_bytes(rng, data), arrays
    is_tflite = data[4:8] == b"TFL3"
    while True:
        model = schema.ModelT.InitFromPackedBuf(data) if is_tflite else onnx.load_from_string(data)
        inputs = copy.copy(arrays)
        try:
            for _ in range(rng.choice([1, 1, 2, 3])):
                (_mutate_tflite if is_tflite else _mutate_onnx)(rng, model, inputs)
            return pack_model(model) if is_tflite else model.SerializeToString(), inputs
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            # The mutation does not apply to this model, or its result cannot be serialized.
            if rng.random() < 0.1:
                return mutate_bytes(rng, data), arrays
