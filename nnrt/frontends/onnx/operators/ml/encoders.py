"""Lowers the operators that look up categories, and those that convert between maps and tensors."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites.lookup import look_up_hashtable
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.ml.common import get_class_labels, get_integers, require_length, take_constants
from nnrt.frontends.onnx.schemas import ML
from nnrt.frontends.onnx.values import Map, MapSequence, StringTensor, Value, as_tensor, get_numbers
from nnrt.graph import dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_LIST_DTYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}
_DEFAULTS = {"O": ("default_string", "_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}
_MAX_TABLE_GROWTH = 16  # Integer keys index a table directly if it has at most this many entries for each key.


def _find_keys(node: Node, value: Value, keys: np.ndarray) -> Tensor:
    """Return the index of the last key that equals each element of `value`, or `len(keys)`. NaN equals NaN."""
    x, key_count = get_numbers(value), len(keys)
    if isinstance(value, StringTensor) != (keys.dtype == object) or (x.dtype.kind == "f") != (keys.dtype.kind == "f"):
        actual = "strings" if isinstance(value, StringTensor) else x.dtype
        raise ModelError(f"expected an input of {'strings' if keys.dtype == object else keys.dtype}, got {actual}")
    if not key_count:
        return ops.zeros(x.shape, np.int64)
    keys = node.frame.model_data.strings.encode(keys) if keys.dtype == object else keys
    dtype = np.result_type(x.dtype, keys.dtype) if x.dtype.kind == "f" else np.int64
    keys, reversed_indices = np.unique(keys[::-1].astype(dtype), return_index=True)
    x, indices = x.astype(dtype), key_count - 1 - reversed_indices
    low, high = keys[0].item() - 1, keys[-1].item() + 1  # The table's first and last entries are for all misses.
    if (
        x.dtype.kind == "i"
        and low >= dims.INT64_MIN
        and high <= min(low + _MAX_TABLE_GROWTH * len(keys), dims.INT64_MAX)
    ):
        table = np.full(high - low + 1, key_count)
        table[keys - low] = indices
        return ops.take(table, ops.clip(x, low, high) - low)
    found = look_up_hashtable(x.reshape(x.size), ops.asarray(keys), ops.asarray(indices), key_count)[0].reshape(x.shape)
    return ops.where(ops.isnan(x), int(indices[-1]), found) if np.isnan(keys[-1]) else found


def _get_list(node: Node, prefix: str) -> np.ndarray:
    """Return the values of the one attribute whose name is `prefix` and a type. Strings are an object array."""
    lists = [np.ravel(np.array(node.get(f"{prefix}_{kind}", ()), dtype)) for kind, dtype in _LIST_DTYPES.items()]
    lists = [values for values in (*lists, np.ravel(node.get(f"{prefix}_tensor", ()))) if values.size]
    if len(lists) != 1:
        raise ModelError(f"expected exactly one non-empty attribute '{prefix}_*', got {len(lists)}")
    return lists[0]


def _map_values(node: Node, x: Value, keys: np.ndarray, values: np.ndarray) -> Value:
    if len(keys) != len(values):
        raise ModelError(f"expected one value for each of {len(keys)} keys, got {len(values)}")
    defaults = {kind: node.get(*default) for kind, default in _DEFAULTS.items()}
    default = np.ravel(np.array(node.get("default_tensor", defaults[values.dtype.kind]), values.dtype))
    require_length("default_tensor", default, 1)
    return take_constants(node, np.concatenate([values, default]), _find_keys(node, x, keys))


def _map_categories(node: Node, x: Value, strings: np.ndarray, integers: np.ndarray) -> Value:
    return _map_values(node, x, *((strings, integers) if isinstance(x, StringTensor) else (integers, strings)))


@register_lowering("LabelEncoder", domain=ML, accepts_non_tensors=True)
def _lower_label_encoder(node: Node, x: Value) -> Value:
    if node.version >= 2:
        return _map_values(node, x, _get_list(node, "keys"), _get_list(node, "values"))
    strings = np.array(node.get("classes_strings", ()), object)
    return _map_categories(node, x, strings, np.arange(len(strings)))


@register_lowering("CategoryMapper", domain=ML, accepts_non_tensors=True)
def _lower_category_mapper(node: Node, x: Value) -> Value:
    return _map_categories(node, x, np.array(node.get("cats_strings", ()), object), get_integers(node, "cats_int64s"))


@register_lowering("OneHotEncoder", domain=ML, accepts_non_tensors=True)
def _lower_one_hot_encoder(node: Node, x: Value) -> Tensor:
    categories = _get_list(node, "cats")
    indices = _find_keys(node, x if isinstance(x, StringTensor) else _truncate_to_category(as_tensor(x)), categories)
    if not node.get("zeros", 1):
        require(to_dim(ops.all(indices < len(categories))), "the input has an unknown category, and zeros=0")
    return (indices[..., None] == np.arange(len(categories))).astype(np.float32)


def _truncate_to_category(x: Tensor) -> Tensor:
    """Convert `x` to int64. NaN must not become 0, which is usually a category."""
    return ops.where(ops.isnan(x), dims.INT64_MIN, x.astype(np.int64)) if x.dtype.kind == "f" else x


@register_lowering("ZipMap", domain=ML, limits="a result that is not a graph output")
def _lower_zip_map(node: Node, x: Tensor) -> MapSequence:
    labels = get_class_labels(node, "classlabels_int64s")
    if x.ndim not in (1, 2):
        raise ModelError(f"expected scores of rank 1 or 2, got shape {x.shape}")
    unify_sizes(x.shape[-1], len(labels), "the numbers of scores and of labels")
    return MapSequence((x if x.ndim == 2 else x[None]).astype(np.float32))


def _as_map(value: Value) -> Map:
    if not isinstance(value, Map):
        raise ModelError("expected a map as input")
    return value


def _scatter_to_row(values: Tensor, indices: Tensor, size: int, fill: object) -> Tensor:
    """Return a row of `size` elements, with `values` at `indices`. An index of `size` or more is dropped."""
    return ops.scatter(ops.full((size + 1,), fill, values.dtype), ops.minimum(indices, size), values)[None, :size]


@register_lowering("DictVectorizer", domain=ML, accepts_non_tensors=True)
def _lower_dict_vectorizer(node: Node, value: Value) -> Value:
    mapping, strings = _as_map(value), np.array(node.get("string_vocabulary", ()), object)
    integers = get_integers(node, "int64_vocabulary")
    keys, positions = np.unique(strings if isinstance(mapping.keys, StringTensor) else integers, return_inverse=True)
    has_strings = isinstance(mapping.values, StringTensor)
    fill = node.frame.model_data.strings.encode(np.array("", object)) if has_strings else 0
    row = _scatter_to_row(get_numbers(mapping.values), _find_keys(node, mapping.keys, keys), len(keys), fill)
    row = ops.take(row, positions, 1)
    return StringTensor(row) if has_strings else row


@register_lowering("CastMap", domain=ML, accepts_non_tensors=True, limits="conversions between strings and numbers")
def _lower_cast_map(node: Node, value: Value) -> Value:
    mapping, size = _as_map(value), node.get("max_map", 1)
    dtype = node.map_attribute("cast_to", {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": None}, "TO_FLOAT")
    if isinstance(mapping.values, StringTensor) != (dtype is None):
        raise UnsupportedError("CastMap between strings and numbers is not supported")
    values = get_numbers(mapping.values).astype(dtype or np.int64)
    if node.get_option("map_form", ("DENSE", "SPARSE"), "DENSE") == "DENSE":
        row = values[None]
    else:
        fill = 0 if dtype else node.frame.model_data.strings.encode(np.array("0.f", object))
        row = _scatter_to_row(values, require_nonnegative_indices(as_tensor(mapping.keys)), size, fill)
    return row if dtype else StringTensor(row)
