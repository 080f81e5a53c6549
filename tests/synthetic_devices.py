"""Devices with synthetic support and costs, and random models with nested control flow to partition across them."""

import random

import numpy as np

import nnrt
from nnrt import cond, fori_loop, ops, scan, trace, while_loop
from nnrt.devices import CpuDevice, Device
from tests.reference import Interpreter


class SyntheticDevice(Device):
    """Runs steps with the NumPy interpreter. `costs` is keyed by kind, and any other kind costs `default`."""

    uses_runtime = False

    def __init__(self, name, default=None, **costs):
        self.name, self.default, self.costs = name, default, {kind.rstrip("_"): cost for kind, cost in costs.items()}
        self.models, self.call_count = [], 0

    def cost(self, operation, preference):
        return self.costs.get(operation.kind, self.default)

    def prepare(self, model):
        assert all(self.cost(operation, "") is not None for operation in model.main.walk_operations())
        self.models.append(model)

        runtime = nnrt.Runtime(model, threads=1) if self.uses_runtime else None

        def run_step(arrays):
            self.call_count += 1
            return runtime.execute(arrays) if runtime else Interpreter().run(model.main, arrays)

        return run_step

    def list_step_kinds(self):
        """Return the operation kinds of each step, without those that only compute registers."""
        steps = ([operation.kind for operation in model.main.operations] for model in self.models)
        return sorted([kind for kind in step if kind not in ("from_dims", "read")] for step in steps)


class RandomDevice(SyntheticDevice):
    def __init__(self, name, seed, support_probability, uses_runtime):
        super().__init__(name)
        self.seed, self.support_probability, self.uses_runtime = seed, support_probability, uses_runtime

    def cost(self, operation, preference):
        rng = random.Random(f"{self.seed} {self.name} {operation.kind}")
        return rng.choice([0.0, 0.1, 0.5, 0.9, 1.0, 2.0]) if rng.random() < self.support_probability else None


def create_random_devices(seed, uses_runtime=False):
    """Return three random devices, and a last one that supports the remaining operations."""
    devices = [
        RandomDevice(name, seed, support_probability, uses_runtime)
        for name, support_probability in zip("abc", (0.5, 0.8, 0.97), strict=True)
    ]
    return [*devices, CpuDevice() if seed % 4 else SyntheticDevice("rest", 3.0, while_=None)]


def generate_random_model(seed, depth=2):
    """Return a model of a matrix with a symbolic row count and an integer, with data-dependent sizes and indexes."""

    def build_block(seed, values, n, depth):
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.randint(2, 6)):
            a, b, inner_seed = rng.choice(values), rng.choice(values), rng.random()
            choices = _list_straight_line_builders(a, b, n) + (
                _list_control_flow_builders(a, n, lambda x, n, s=inner_seed: build_block(s, [*values, x], n, depth - 1))
                if depth
                else []
            )
            values.append(rng.choice(choices)())
        return ops.tanh(values[-1] + rng.choice(values).mean(0))

    def compute_outputs(x, n):
        return build_block(seed, [x], n, depth), build_block(seed + 0.5, [x], n, 0), n + 1

    return trace(compute_outputs, nnrt.TensorSpec(shape=(None, 3)), nnrt.TensorSpec(dtype="int64", shape=()))


def _list_straight_line_builders(a, b, n):
    """Return builders of straight-line operations. Each result has three columns and at least one row."""
    return [
        lambda: ops.sin(a) * b[-1],
        lambda: a @ np.float32([[0.5, 0.1, -0.2], [0.3, -0.6, 0.1], [0.2, 0.2, 0.7]]),
        lambda: ops.concat([a[:2], b[:2] * 0.5]),
        lambda: ops.concat([a[a[:, 0] > 0.123], b[:1]]),
        lambda: a[: b[0].argmax() + 1] - 0.25,
        lambda: a.at[n % a.shape[0]].set(b.max(0)),
        lambda: ops.roll(a, n, 1) + (ops.arange(a.shape[0]) / 4)[:, None],
        lambda: ops.softmax(a),
    ]


def _list_control_flow_builders(a, n, inner):
    return [
        lambda: cond(a.sum() > 0.321, lambda: inner(a, n), lambda: -a),
        lambda: cond(n % 2 == 0, lambda: a, lambda: inner(a, n + 1)),
        lambda: fori_loop(0, n % 3, lambda i, x: inner(x, i), a),
        lambda: while_loop(lambda x: x.shape[0] < 3, lambda x: ops.concat([x, inner(x, n)[:1]]), a),
        lambda: scan(lambda total, row: (total + row, inner(total[None], n)[0]), a[0], a[:2])[1],
    ]


def generate_random_inputs(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rng.integers(1, 5), 3)).astype(np.float32), np.asarray(rng.integers(0, 6))]
