"""Reads the options of builtin operators, and rejects any non-default option that its lowering does not read."""

from collections.abc import Collection
from typing import Any

from nnrt.errors import UnsupportedError
from nnrt.frontends.tflite.flatbuffer import Table
from nnrt.frontends.tflite.schema import DOMAIN
from nnrt.graph import Operation

_NON_DEFAULT = "non_default_options"
"""The attribute that names the options that have non-default values in the file."""

SUBGRAPH_OPTIONS = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "CALL_ONCE": ("init_subgraph_index",),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
    "STABLEHLO_REDUCE_WINDOW": ("body_subgraph_index",),
    "STABLEHLO_SCATTER": ("update_computation_subgraph_index",),
}
"""The options that the reader resolves into `Operation.subgraphs`."""

_HYBRID_OPERATORS = """
    BATCH_MATMUL FULLY_CONNECTED SVDF RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN
    LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM
"""
_OPTIONS_WITHOUT_EFFECT = {
    # The operands' types, shapes or count give the same information.
    "depth_multiplier": "DEPTHWISE_CONV_2D",
    "diagonal_recurrent_tensors": "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "idx_out_type": "UNIQUE",
    "in_data_type": "CAST",
    "out_data_type": "CAST",
    "out_type": "SHAPE",
    "output_type": "ARG_MAX ARG_MIN",
    "quantized_bias_type": "CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
    "values_count": "PACK",
    # These select among LiteRT's approximations of one real-valued result.
    "asymmetric_quantize_inputs": _HYBRID_OPERATORS,
    "pot_scale_int16": "ADD SUB",
    # Hints about the indices, which LiteRT does not read either.
    "indices_are_sorted": "STABLEHLO_GATHER STABLEHLO_SCATTER",
    "unique_indices": "STABLEHLO_SCATTER",
    "validate_indices": "SPARSE_TO_DENSE",
    # The decomposition subgraph defines a composite's result.
    "composite_attributes": "STABLEHLO_COMPOSITE",
    "composite_attributes_format": "STABLEHLO_COMPOSITE",
    "name": "STABLEHLO_COMPOSITE",
    "version": "STABLEHLO_COMPOSITE",
}
"""For each option that a lowering need not read, the operators to which that applies."""


def read_options(operator: Table) -> dict[str, Any]:
    """Return the attributes of a builtin operator: its options, by their names in the schema."""
    options: dict[str, Any] = {}
    non_default: list[str] = []
    for table in filter(None, (operator["builtin_options"], operator["builtin_options_2"])):
        options |= {name: table[name] for name in table.fields}
        non_default += [name for name, field in table.fields.items() if options[name] != field.default]
        non_default += [f"unknown field {slot}" for slot in table.find_unknown_slots()]
    return options | {_NON_DEFAULT: tuple(non_default)} if non_default else options


def reject_unread_options(operation: Operation, read_names: Collection[str]) -> None:
    """Raise UnsupportedError if an option outside `read_names` has a non-default value and can affect the result."""
    kind, attributes = operation.kind, operation.attributes
    if operation.domain == DOMAIN:
        names = attributes.get(_NON_DEFAULT, ())
    else:  # A leading underscore marks an attribute that only TensorFlow's converter uses.
        names = [name for name, value in attributes.items() if value and not str(name).startswith("_")]
    unread = [
        f"{name}={attributes[name]!r:.60}" if name in attributes else name
        for name in names
        if name not in read_names
        and name not in SUBGRAPH_OPTIONS.get(kind, ())
        and kind not in _OPTIONS_WITHOUT_EFFECT.get(name, "").split()
    ]
    if unread:
        raise UnsupportedError(f"these options are not supported: {', '.join(unread)}")
