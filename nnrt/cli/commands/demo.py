"""Run a built-in model with a loop, and print its plan, result and time."""

import argparse
from typing import Any

import numpy as np

import nnrt
from nnrt.cli.commands.plan import serialize_plan
from nnrt.cli.latency import measure_latencies
from nnrt.cli.report import Report
from nnrt.io.text_format import format_duration, join_paragraphs, wrap_lines

_MATRIX_SIZE = 32


def _run_power_iteration(matrix: Any) -> dict[str, Any]:
    """Compute the largest eigenvalue of a symmetric matrix. Explicit node names replace the default source lines."""
    # These import the IR, which `nnrt --help` does not need.
    from nnrt import ops
    from nnrt.ir.builder import use_node_name

    def run_iteration(carry: Any) -> Any:
        iteration_count, vector, _, _ = carry
        with use_node_name("product"):
            product = matrix @ vector
        with use_node_name("norm"):
            norm = ops.sqrt(ops.sum(product * product))
        with use_node_name("change"):
            unit_vector = product / norm
            return iteration_count + 1, unit_vector, norm, ops.max(abs(unit_vector - vector))

    with use_node_name("not_converged"):
        initial_carry = (0, ops.ones(_MATRIX_SIZE), 0.0, 1.0)
        iteration_count, _, eigenvalue, _ = nnrt.while_loop(
            lambda carry: (carry[3] > 1e-5) & (carry[0] < 1000), run_iteration, initial_carry
        )
    return {"eigenvalue": eigenvalue, "iterations": iteration_count}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has only the common arguments."""


def run_command(options: argparse.Namespace) -> Report:
    random_matrix = np.random.default_rng(0).normal(size=(_MATRIX_SIZE, _MATRIX_SIZE)).astype(np.float32)
    matrix = random_matrix @ random_matrix.T
    runtime = nnrt.Runtime(nnrt.trace(_run_power_iteration, matrix))
    eigenvalue, iteration_count = (output.item() for output in runtime.execute(matrix))
    expected = float(np.linalg.eigvalsh(matrix)[-1])
    seconds = float(np.median(measure_latencies(runtime.execute, matrix, min_seconds=0.1)))
    text = join_paragraphs(
        wrap_lines(
            f"Power iteration: the largest eigenvalue of a {_MATRIX_SIZE} x {_MATRIX_SIZE} matrix, by a WHILE loop."
        ),
        str(runtime.plan()),
        f"result: {eigenvalue:.3f} after {iteration_count} iterations (numpy.linalg.eigvalsh gives {expected:.3f})\n"
        f"time:   {format_duration(seconds)} for the whole loop, in one native call",
    )
    data = {"eigenvalue": eigenvalue, "expected": expected, "iterations": iteration_count, "seconds": seconds}
    return Report(data | {"plan": serialize_plan(runtime.plan())}, text, abs(eigenvalue - expected) <= 1e-4 * expected)
