"""What the graph families share: random sizes, inputs, weights and views, and the table of a family's blocks."""

import functools
import inspect
import math
import random
from typing import NamedTuple

import numpy as np

import nnrt
from nnrt import ops
from nnrt.graph import dims
from nnrt.graph.assembly import make_spec
from nnrt.ir.builder import Scope
from nnrt.tracing.functions import finish_model

ACTIVATIONS = (
    lambda x: x,
    ops.relu,
    ops.tanh,
    ops.silu,
    ops.hard_swish,
    ops.elu,
    lambda x: ops.clip(x, 0, 1.5),
    lambda x: ops.leaky_relu(x, 0.2),
    lambda x: x * ops.clip(x + 3, 0, 6) / 6,
    lambda x: ops.gelu(x, approximate=True),
)


# The threshold factors of each block's first graphs, in which it is alone, static and without random views.
_ISOLATED_FACTORS = (1, 2**-6, 2**-20)


class CaseSettings(NamedTuple):
    threshold_factor: float
    is_isolated: bool = True
    is_symbolic: bool = False
    threads: int = 1
    uses_winograd_inner_product: bool = True
    """Whether to use Winograd's inner product, as on a processor with separate FADD units."""
    skips_optional_passes: bool = False


class GraphFamily:
    """A table of blocks. A block is a function `(generator, x, *variant)` that returns the next tensor.

    A seed selects the graph's first block in rotation, so `len(blocks)` consecutive seeds run each block once.
    A block without the parameter `x` creates its own inputs. One that returns None has only added outputs.
    """

    def __init__(self, name, create_input, view_axes):
        self.name, self.create_input, self.view_axes, self.blocks = name, create_input, view_axes, {}

    def register(self, *variants):
        """Return a decorator that adds a block, once for each of `variants` if there are any."""

        def add_block(function):
            for variant in [(argument,) for argument in variants] or [()]:
                self.blocks[" ".join([function.__name__, *map(str, variant)])] = function, variant
            return function

        return add_block

    def _select_block(self, seed):
        """Return the first block's name and its repetition. They seed all choices, so a new block changes few."""
        repetition, index = divmod(seed, len(self.blocks))
        return list(self.blocks)[index], repetition

    def draw_settings(self, seed):
        name, repetition = self._select_block(seed)
        if repetition < len(_ISOLATED_FACTORS):
            return CaseSettings(_ISOLATED_FACTORS[repetition])
        generator = random.Random(f"settings {name} {repetition}")
        return CaseSettings(
            threshold_factor=generator.choice([1, 2**-4, 2**-6, 2**-8, 2**-10, 2**-20]),
            is_isolated=False,
            is_symbolic=generator.random() < 0.4,
            threads=generator.choice([1, 1, 2, 3]),
            uses_winograd_inner_product=generator.random() < 0.5,
            skips_optional_passes=generator.random() < 0.05,
        )

    def generate(self, seed):
        name, repetition = self._select_block(seed)
        generator, x = GraphGenerator(f"{name} {repetition}", self.draw_settings(seed)), None
        extra_count = 0 if generator.settings.is_isolated else generator.choose(0, 1, 1, 2)
        generator.block_names = [name, *generator.random.choices(list(self.blocks), k=extra_count)]
        with generator.scope:
            for function, arguments in map(self.blocks.get, generator.block_names):
                if "x" in inspect.signature(function).parameters:
                    x = self.create_input(generator) if x is None else x
                    if not generator.settings.is_isolated and generator.draw_boolean(0.4):
                        x = generator.apply_view(x, self.view_axes)
                    arguments = (x, *arguments)
                if (result := function(generator, *arguments)) is not None:
                    generator.results.append(x := result)
        return generator


class GraphGenerator:
    """One graph under construction."""

    def __init__(self, seed, settings):
        self.random, self.settings, self.scope = random.Random(seed), settings, Scope()
        self.block_names, self.results, self.outputs = [], [], []
        self._size_ranges, self._input_limits = {}, []

    def choose(self, *options):
        return self.random.choice(options)

    def draw_boolean(self, probability=0.5):
        return self.random.random() < probability

    def draw_integer(self, low, high):
        return self.random.randint(low, high)

    def draw_size(self, low, high):
        """Return a size from `low` to `high`, which may be a symbol. It must become an axis of an input."""
        if not self.settings.is_symbolic or self.draw_boolean(0.25):
            return self.draw_integer(low, high)
        symbol = dims.Symbol(f"n{len(self._size_ranges)}")
        self._size_ranges[symbol] = low, high
        return symbol.dim

    def get_range(self, size):
        """Return the values of `size` when all symbols are smallest, and when all are largest."""
        ends = ({symbol: limits[end] for symbol, limits in self._size_ranges.items()} for end in (0, 1))
        return [dims.substitute(size, values) for values in ends]

    def create_numpy_generator(self):
        return np.random.default_rng(self.random.getrandbits(64))

    def draw_normal(self, *shape, scale=1.0):
        return (self.create_numpy_generator().standard_normal(shape) * scale).astype(np.float32)

    def draw_weights(self, *shape):
        """Return weights that keep the variance of what they multiply. The last axis has the output channels."""
        return self.draw_normal(*shape, scale=math.prod(shape[:-1]) ** -0.5)

    def draw_integers(self, low, high, shape, dtype=np.int64):
        return self.create_numpy_generator().integers(low, high, shape, dtype, endpoint=True)

    def create_input(self, *shape, dtype="float32", limits=None):
        """Return a new input. With `limits` it holds integers in that closed range, and otherwise normal values."""
        name = f"x{len(self._input_limits)}"
        self._input_limits.append(limits)
        return self.scope.add_input(dtype, shape, name)

    def create_strided_input(self, *shape, **options):
        """Return a new input of this shape, or a transposed, reversed, strided or broadcast view of one."""
        axis, kind = self.random.randrange(len(shape)), self.choose("dense", "transpose", "flip", "step", "broadcast")
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        if kind == "transpose":
            return ops.moveaxis(self.create_input(*before, *after, size, **options), -1, axis)
        if kind == "step" and isinstance(size, int):
            wider = self.create_input(*before, 2 * size + 1, *after, **options)
            return ops.slice_axis(wider, axis, 1, size, self.choose(1, 2))
        if kind == "broadcast" and isinstance(size, int):
            return ops.broadcast_to(self.create_input(*before, 1, *after, **options), shape)
        x = self.create_input(*shape, **options)
        return ops.flip(x, axis) if kind == "flip" else x

    def apply_view(self, x, axes):
        """Return a reversed, cropped, strided, broadcast or transposed view of `x` along one of `axes`."""
        axis, kind = self.choose(*axes), self.choose("flip", "crop", "step", "broadcast", "transpose")
        size = x.shape[axis]
        if kind == "transpose":
            is_static = isinstance(size, int)
            others = [other_axis for other_axis in axes if isinstance(x.shape[other_axis], int) == is_static]
            return ops.swapaxes(x, axis, self.choose(*others))
        if kind == "flip" or self.get_range(size)[0] < 2:
            return ops.flip(x, axis)
        if kind == "broadcast":
            return ops.broadcast_to(ops.slice_axis(x, axis, 1, 1), x.shape)
        key = self.choose(slice(1, None), slice(-1)) if kind == "crop" else slice(None, None, self.choose(2, -2))
        return x[(slice(None),) * axis + (key,)]

    def apply_activation(self, x):
        return self.choose(*ACTIVATIONS)(x)

    def apply_expression(self, x):
        """Return a random elementwise expression of `x`, with shared terms and operands that broadcast."""
        terms = [x, x]
        for _ in range(self.draw_integer(1, 6)):
            a = self.choose(*terms[-2:])
            b = self.choose(
                lambda: self.choose(*terms),
                lambda: self.choose(0.5, -0.7, 2.0, 0.0, 1.0),
                lambda: self.choose(0.5, -0.7, 2.0, 0.0, 1.0),
                lambda: self.draw_normal(*x.shape[-1:], scale=0.5) if isinstance(x.shape[-1], int) else 0.3,
                lambda: ops.flip(self.choose(*terms), self.random.randrange(x.ndim)),
                lambda: ops.slice_axis(self.choose(*terms), self.random.randrange(x.ndim), 0, 1),
            )()
            function = self.choose(ops.add, ops.subtract, ops.multiply, ops.minimum, ops.maximum, None)
            terms.append(function(*self.choose((a, b), (a, b), (b, a))) if function else self.apply_activation(a))
        return ops.clip(terms[-1], -4, 4) if len(terms) > 4 else terms[-1]

    def apply_dense(self, x, columns):
        y = x @ self.draw_weights(x.shape[-1], columns)
        return y + self.draw_normal(columns, scale=0.3) if self.draw_boolean(0.7) else y

    def add_outputs(self, *tensors):
        self.outputs += tensors

    def freeze_choices(self, function):
        """Return `function` with the same random choices on each call, since a loop's body is traced several times."""
        seed = self.random.getrandbits(64)

        @functools.wraps(function)
        def call_with_seed(*arguments):
            outer, self.random = self.random, random.Random(seed)
            try:
                return function(*arguments)
            finally:
                self.random = outer

        return call_with_seed

    def build_model(self):
        """Return the Model. Some intermediates become outputs too, to test rewrites on values with two uses."""
        operations = self.scope.graph.operations
        used_operands = {x for operation in operations for x in operation.get_used_operands()}
        outputs = self.outputs + [x for x in self.results if x not in used_operands or x is self.results[-1]]
        intermediates = [
            x
            for operation in operations
            if not operation.subgraphs and operation.kind not in ("empty", "uniform")
            for x in operation.outputs
            if x.dtype.kind == "f"
        ]
        if intermediates and not self.settings.is_isolated and self.draw_boolean(0.4):
            outputs += self.random.choices(intermediates, k=self.draw_integer(1, 2))
        inputs = [
            nnrt.TensorSpec(x.name, x.dtype, [size if isinstance(size, int) else str(size) for size in x.shape])
            for x in self.scope.graph.inputs
        ]
        self._input_types = [(x.dtype, x.shape) for x in self.scope.graph.inputs]
        return finish_model(self.scope, inputs, outputs, [make_spec(x, f"y{index}") for index, x in enumerate(outputs)])

    def draw_arrays(self):
        """Return an array for each input, with new values for the symbolic sizes."""
        sizes = {symbol: self.draw_integer(*limits) for symbol, limits in self._size_ranges.items()}
        arrays = []
        for (dtype, shape), limits in zip(self._input_types, self._input_limits, strict=True):
            shape = dims.substitute(shape, sizes)
            arrays.append(np.asarray(self.draw_integers(*limits, shape) if limits else self.draw_normal(*shape), dtype))
        return arrays
