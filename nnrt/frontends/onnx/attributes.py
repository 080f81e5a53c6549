"""Tracks which attributes a lowering reads, so that none that affects a result is silently ignored."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.frontends.onnx.schemas import MICROSOFT, ML, ONNX

# Attributes that a lowering leaves unread only where they cannot change a result, for every operator that has them.
_INERT_ATTRIBUTES = {
    ONNX: {
        "body",  # Unread only if it never runs.
        "keep_aspect_ratio_policy",  # Applies only to the input `sizes`.
        "momentum",  # Applies only in training mode.
        "noop_with_empty_axes",  # Applies only without axes.
        "ratio",  # Applies only in training mode, as does Dropout's `seed`.
        "round_mode",  # Applies only to float8 results, which are refused, as does `saturate`.
        "saturate",
        "storage_order",  # Applies only to MaxPool's second output.
    },
    MICROSOFT: {
        "k_norm_epsilon",  # The three epsilons apply only with the inputs that hold the normalisation weights.
        "q_norm_epsilon",
        "qk_norm_epsilon",
        "mask_filter_value",  # Applies only with a mask.
        "mask_index_type",  # ONNX Runtime's kernels do not read it.
    },
    ML: {
        "kernel_params",  # These three apply only with support vectors.
        "kernel_type",
        "support_vectors",
        "multi_class",  # It records how the model was trained. `post_transform` determines the scores.
        "nodes_hitrates",  # Hints for performance.
        "nodes_hitrates_as_tensor",
    },
}
# The same, where the name has an effect in other operators.
_INERT_OPERATOR_ATTRIBUTES = {
    (ONNX, "Dropout"): {"seed"},
    (ONNX, "Optional"): {"type"},  # An empty optional or sequence takes the type of the values that join it.
    (ONNX, "SequenceEmpty"): {"dtype"},
    (ONNX, "Pad"): {"value"},  # Applies only in the mode "constant".
    (ONNX, "SplitToSequence"): {"keepdims"},  # Applies only without `split`.
    (ONNX, "TfIdfVectorizer"): {"max_gram_length", "max_skip_count", "weights"},  # Each applies to some pools or modes.
    (ONNX, "TopK"): {"sorted"},  # A sorted result is also a valid unsorted one.
    (MICROSOFT, "Attention"): {"rotary_embedding_dim"},  # Applies only with `do_rotary`.
    (MICROSOFT, "GatherBlockQuantized"): {"bits"},  # Applies only to values that are packed into uint8.
    (MICROSOFT, "MatMulBnb4"): {"training_mode"},  # Only controls prepacking.
    (MICROSOFT, "RotaryEmbedding"): {"scale"},  # ONNX Runtime's kernel does not apply it.
}


class Attributes(Mapping[str, Any]):
    """A mapping that records the names whose values are looked up. The result of `|` shares that record.

    Testing for a name, and iterating over `items()`, are not lookups.
    """

    def __init__(self, values: Mapping[str, Any], read_names: set[str] | None = None) -> None:
        self._values = values
        self.read_names = set() if read_names is None else read_names

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        self.read_names.add(name)
        return self._values.get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> Any:
        return self._values.items()

    def __or__(self, overrides: Mapping[str, Any]) -> Attributes:
        return Attributes({**self._values, **overrides}, self.read_names)

    def __ror__(self, defaults: Mapping[str, Any]) -> Attributes:
        return Attributes({**defaults, **self._values}, self.read_names)


def reject_unread_attributes(domain: str, kind: str, attributes: Attributes, defaults: Mapping[str, Any]) -> None:
    """Raise UnsupportedError for an attribute that was not read, is not at its default and may affect a result.

    Only standard operators have `defaults`. For the others no value is known to be harmless: `causal=0` is not.
    """
    for name, value in attributes.items():
        if name in attributes.read_names or name.startswith("__"):  # ONNX reserves that prefix for annotations.
            continue
        if name in _INERT_ATTRIBUTES.get(domain, ()) or name in _INERT_OPERATOR_ATTRIBUTES.get((domain, kind), ()):
            continue
        if name not in defaults or value != defaults[name]:
            raise UnsupportedError(escape_unprintable(f"{kind} with the attribute {name}={value!r} is not supported"))
