"""Chooses what a plan assumes about its inputs: which sizes are symbolic, and which values are constants."""

from collections.abc import Iterable, Sequence
from copy import replace

import numpy as np
from msgspec import Struct

from nnrt.executor.program import Program
from nnrt.graph import TensorSpec
from nnrt.planner.options import InputVariant, SymbolicSize

type Arrays = tuple[np.ndarray | None, ...]
type Shapes = Sequence[tuple[int, ...] | None]
type InputAxis = tuple[int, int]
"""The index of an input or variable, and one of its axes."""
type InputGuard = tuple[tuple[int, ...], bytes | None]
"""An input's sizes and its required bytes. A symbolic size is negative, and equal numbers denote equal sizes."""
type Guards = tuple[InputGuard | None, ...]
"""The guards of a program, in built-in types. An omitted input is None."""


class StreamInputs(Struct, frozen=True):
    """What a stream's model declares beyond its ModelGraph."""

    variable_shapes: dict[int, tuple[int | str | None, ...] | None]
    """The declared shape of each variable that stands for an input, by its index among the inputs and variables."""
    fixed_indexes: tuple[int, ...]
    """The indexes of the fixed integer and boolean inputs. An exact plan has the scalars among them as constants."""
    batched_input_count: int = 0
    """The number of leading inputs whose first axis counts frames, and is symbolic in every plan."""


def list_unknown_axes(declared: Iterable[tuple[int, tuple[object, ...] | None]], shapes: Shapes) -> set[InputAxis]:
    """Return the axes of `shapes` that have no integer size in the `declared` shape of the same index."""
    return {
        (index, axis)
        for index, shape in declared
        for axis in range(len(shapes[index] or ()))
        if shape is None or not isinstance(shape[axis], int)
    }


def create_input_variants(
    specs: Sequence[TensorSpec],
    shapes: Shapes,
    arrays: Arrays | None,
    symbolic_axes: set[InputAxis],
    *,
    allows_empty: bool,
    constant_indexes: Sequence[int] = (),
) -> list[InputVariant | None]:
    """Sizes with equal names and values share a symbol. A later call in which they differ gets its own plan."""
    symbols: dict[object, SymbolicSize] = {}

    def create_variant(index: int, spec: TensorSpec, shape: tuple[int, ...]) -> InputVariant:
        symbolic, value = {}, None if arrays is None else arrays[index]
        for axis, size in enumerate(shape):
            if (index, axis) in symbolic_axes and (size or allows_empty):
                name = str(spec.shape[axis] or "") if spec.shape and isinstance(spec.shape[axis], str) else ""
                key = (name, size) if name else (index, axis)
                symbolic[axis] = symbols.setdefault(key, SymbolicSize(name, int(not allows_empty)))
        sizes = tuple(None if value is None and axis in symbolic else size for axis, size in enumerate(shape))
        return InputVariant(spec.dtype, sizes, symbolic, value, index in constant_indexes)

    return [
        None if shape is None else create_variant(index, spec, shape)
        for index, (spec, shape) in enumerate(zip(specs, shapes, strict=True))
    ]


def describe_guards(program: Program) -> Guards:
    numbers: dict[int, int] = {}
    return tuple(
        None
        if binding is None
        else (
            tuple(
                numbers.setdefault(register, -1 - len(numbers)) if size is None else size
                for size, register in zip(binding.sizes, binding.size_registers, strict=True)
            ),
            binding.value,
        )
        for binding in program.inputs
    )


def restore_input_variants(specs: Sequence[TensorSpec], guards: Guards) -> list[InputVariant | None]:
    """Return the variants for which planning gives a program with `guards`."""
    symbols: dict[int, SymbolicSize] = {}

    def create_variant(spec: TensorSpec, sizes: tuple[int, ...], value: bytes | None) -> InputVariant:
        return InputVariant(
            spec.dtype,
            tuple(None if size < 0 else size for size in sizes),
            {axis: symbols.setdefault(size, SymbolicSize()) for axis, size in enumerate(sizes) if size < 0},
            None if value is None else np.frombuffer(value, spec.dtype).reshape(sizes),
            value is not None,
        )

    return [guard and create_variant(spec, *guard) for spec, guard in zip(specs, guards, strict=True)]


def add_empty_axes(program: Program, variants: Sequence[InputVariant | None]) -> Program:
    """Return `program` with guards that accept 0 for each size that lowering has left free to be 0."""
    bindings = [
        replace(binding, empty_axes=tuple(axis for axis, size in variant.symbolic.items() if size.minimum == 0))
        if binding and variant
        else None
        for binding, variant in zip(program.inputs, variants, strict=True)
    ]
    return replace(program, inputs=tuple(bindings))
