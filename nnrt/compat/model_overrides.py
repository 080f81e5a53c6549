"""Applies the ONNX Runtime settings that change a model: free dimensions, initializers and the random seed.

They are written into a copy of the file's bytes, so the session's runtime plans and pickles as that of any file does.
"""

import operator
from collections.abc import Iterator, Mapping
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnrt.compat.errors import InvalidArgument
from nnrt.compat.session_options import EXTERNAL_DATA_DIRECTORY_KEY, OPTIMIZED_DATA_FILE_KEY, SessionOptions
from nnrt.errors import UnsupportedError
from nnrt.io.model_source import ModelSource

if TYPE_CHECKING:
    import onnx

_RANDOM_OPERATORS = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
_seed: int | None = None


def set_seed(seed: int) -> None:
    """Seed the random operators without a `seed` attribute, in the sessions that are created from now on."""
    global _seed
    _seed = operator.index(seed)


def has_overrides(options: SessionOptions) -> bool:
    """Return whether a model may have to be read in another way than `nnrt.load` does."""
    return _seed is not None or _changes_graph(options) or bool(options._external_files or _get_directory(options))


def apply_overrides(source: ModelSource, options: SessionOptions) -> ModelSource:
    """Return `source` with the settings applied."""
    from google.protobuf.message import DecodeError

    from nnrt.frontends.onnx.zero_copy_parser import parse_model

    files = {location: ModelSource.open(data) for location, data in options._external_files.items()}
    source = replace(source, external_files=files, external_data_directory=_get_directory(options))
    seed = _seed
    try:
        if not _changes_graph(options) and (seed is None or not _list_unseeded_nodes(parse_model(source.data))):
            return source
        import onnx

        proto = onnx.ModelProto.FromString(bytes(source.data))
    except DecodeError:
        return source  # The reader reports it.
    _override_dimensions(proto.graph, options._sizes_by_name, options._sizes_by_denotation)
    _override_initializers(proto, options._initializers, files)
    if seed is not None:
        generator = np.random.default_rng(seed % 2**64)
        for node in _list_unseeded_nodes(proto):
            value = int(generator.integers(2**24))  # Exact in float32. Only Dropout's seed is an integer.
            node.attribute.append(
                onnx.helper.make_attribute("seed", value if node.op_type == "Dropout" else float(value))
            )
    return replace(source, data=memoryview(proto.SerializeToString()))


def save_model(source: ModelSource, options: SessionOptions) -> None:
    """Write `source`, which has been read, to `options.optimized_model_filepath`, independent of its data files."""
    import onnx

    from nnrt.frontends.onnx.tensors import TensorStorage

    path = Path(options.optimized_model_filepath)
    if path.suffix == ".ort":
        raise UnsupportedError(f"optimized_model_filepath={str(path)!r}: nnrt does not write the .ort format")
    proto, storage = onnx.ModelProto.FromString(bytes(source.data)), TensorStorage(source, _get_directory(options))
    for tensor in _iterate_tensors(proto):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(storage.read_array(tensor), tensor.name))
    byte_count = sum(file.data.nbytes for file in (source, *source.external_files.values()))
    location = options._entries.get(OPTIMIZED_DATA_FILE_KEY)
    if location := location or (f"{path.name}.data" if byte_count >= onnx.checker.MAXIMUM_PROTOBUF else None):
        (path.parent / location).unlink(missing_ok=True)  # `onnx.save` would append to it.
    onnx.save(proto, path, "protobuf", save_as_external_data=bool(location), location=location)


def _changes_graph(options: SessionOptions) -> bool:
    return bool(options._sizes_by_name or options._sizes_by_denotation or options._initializers)


def _get_directory(options: SessionOptions) -> Path | None:
    directory = options._entries.get(EXTERNAL_DATA_DIRECTORY_KEY)
    return Path(directory).absolute() if directory else None


def _list_unseeded_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [
        node
        for node in _iterate_nodes(proto.graph, *proto.functions)
        if node.op_type in _RANDOM_OPERATORS
        and node.domain in ("", "ai.onnx")
        and (node.op_type != "Dropout" or len(node.input) > 2)  # The third input is `training_mode`.
        and all(attribute.name != "seed" for attribute in node.attribute)
    ]


def _override_initializers(
    proto: onnx.ModelProto, values: Mapping[str, np.ndarray], files: dict[str, ModelSource]
) -> None:
    """Each value becomes an entry of `files`, since a message is limited to 2 GiB. Unknown names are skipped."""
    import onnx

    for index, tensor in enumerate(_iterate_initializers(proto)):
        if (value := values.get(tensor.name)) is None:
            continue
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if (value.dtype, value.shape) != (dtype, shape):
            raise InvalidArgument(
                f"initializer {tensor.name!r}: expected {dtype} of shape {shape}, "
                f"got {value.dtype} of shape {value.shape}"
            )
        location = f"<initializer {index}>"
        files[location] = ModelSource.open(value.tobytes())
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=shape))
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=location)


def _override_dimensions(
    graph: onnx.GraphProto, sizes_by_name: Mapping[str, int], sizes_by_denotation: Mapping[str, int]
) -> None:
    overridden_sizes = {}
    for value in graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            size = sizes_by_denotation.get(dimension.denotation.lower(), sizes_by_name.get(dimension.dim_param))
            if size is None:
                continue
            expected = dimension.dim_value if dimension.HasField("dim_value") and dimension.dim_value >= 0 else size
            if size < 0 or size != expected or sizes_by_name.get(dimension.dim_param, size) != size:
                raise InvalidArgument(f"the free dimension override {size} conflicts with input {value.name!r}")
            overridden_sizes[dimension.dim_param] = size
            dimension.dim_value = size
    for value in graph.output:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param and dimension.dim_param in overridden_sizes:
                dimension.dim_value = overridden_sizes[dimension.dim_param]


def _iterate_nodes(*owners: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for owner in owners:
        for node in owner.node:
            yield node
            yield from _iterate_nodes(*(attribute.g for attribute in node.attribute))


def _iterate_attributes(proto: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    return (attribute for node in _iterate_nodes(proto.graph, *proto.functions) for attribute in node.attribute)


def _iterate_initializers(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in (proto.graph, *(attribute.g for attribute in _iterate_attributes(proto))):
        yield from graph.initializer


def _iterate_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _iterate_initializers(proto)
    for attribute in _iterate_attributes(proto):
        yield from (attribute.t, *attribute.tensors)
