import numpy as np
import pytest

import nnrt
from tests.frontends.nnapi.models import build_model

FLAG, COUNT = ("TENSOR_BOOL8", (1,)), ("TENSOR_INT32", (1,))
PAIR, VECTOR, UNRANKED = ("TENSOR_FLOAT32", (2,)), ("TENSOR_FLOAT32", (0,)), ("TENSOR_FLOAT32", ())


def build_unary_model(kind, declared=UNRANKED, output=None):
    return build_model([declared], lambda add_operation, x: add_operation(kind, [x], output or declared))


def build_if_model(if_true, if_false, condition=FLAG, declared=UNRANKED):
    def build_if(add_operation, flag, x):
        return add_operation("IF", [flag, if_true, if_false, x], declared)

    return build_model([condition, declared], build_if)


def build_fibonacci_model(declared=VECTOR, condition=None, body=None, outputs=None):
    """`numbers` is input-output and grows, `last` and `count` are state only, and `limit` is input only."""
    inputs = [declared, PAIR, COUNT, COUNT]

    def build_body(add_operation, numbers, last, count, limit):
        older, newer = add_operation("SPLIT", [last, 0, 2], VECTOR, VECTOR)
        total = add_operation("ADD", [older, newer, 0], VECTOR)
        return [
            add_operation("CONCATENATION", [numbers, total, 0], declared),
            add_operation("CONCATENATION", [newer, total, 0], PAIR),
            add_operation("ADD", [count, [1], 0], COUNT),
        ]

    condition = condition or build_model(
        inputs, lambda add_operation, *operands: add_operation("LESS", operands[2:], FLAG)
    )
    body = body or build_model(inputs, build_body)

    def build_main(add_operation, limit):
        operands = [condition, body, np.ones(1), np.array([0.0, 1]), [0], limit]
        return add_operation("WHILE", operands, *(outputs or [declared]))

    return build_model([COUNT], build_main)


@pytest.mark.parametrize("declared", [PAIR, VECTOR, UNRANKED, ("TENSOR_FLOAT16", (2,))])
def test_if_executes_the_selected_branch(declared):
    runtime = nnrt.Runtime(
        build_if_model(build_unary_model("NEG", declared), build_unary_model("ABS", declared), declared=declared)
    )
    assert [runtime.execute([[flag], [1.0, -2.0]])[0].tolist() for flag in (True, False)] == [[-1, 2], [1, 2]]


def test_if_branches_may_differ_in_rank():
    expand_model = build_model([UNRANKED], lambda add_operation, x: add_operation("EXPAND_DIMS", [x, 0], UNRANKED))
    runtime = nnrt.Runtime(build_if_model(expand_model, build_unary_model("ABS")))
    assert [runtime.execute([[flag], [1.0, -2.0]])[0].tolist() for flag in (True, False)] == [[[1, -2]], [1, 2]]


@pytest.mark.parametrize("declared", [VECTOR, UNRANKED])
def test_while_supports_input_output_state_and_input_only_operands(declared):
    runtime = nnrt.Runtime(build_fibonacci_model(declared))
    for iteration_count in (6, 0, 1):
        assert runtime.execute([[iteration_count]])[0].tolist() == [1, 1, 2, 3, 5, 8, 13][: iteration_count + 1]


def test_infinite_loop_times_out():
    condition = build_model(
        [PAIR],
        lambda add_operation, x: add_operation(
            "REDUCE_ALL", [add_operation("EQUAL", [x, x], ("TENSOR_BOOL8", ())), [0], True], FLAG
        ),
    )
    model = build_model(
        [PAIR], lambda add_operation, x: add_operation("WHILE", [condition, build_unary_model("NEG", PAIR), x], PAIR)
    )
    with pytest.raises(nnrt.DeadlineError):
        nnrt.Runtime(model, loop_timeout=0.01).execute([[1.0, 2.0]])


def build_negate_first_model(inputs, output):
    return build_model(inputs, lambda add_operation, x, *_: add_operation("NEG", [x], output))


NEGATE = build_unary_model("NEG")
QUANTIZED = ("TENSOR_QUANT8_ASYMM", (), 0.5)
SIGNATURE_MISMATCHES = {
    "the condition, operand 0, must be TENSOR_BOOL8 of shape": lambda: build_if_model(
        NEGATE, NEGATE, ("TENSOR_BOOL8", (0,))
    ),
    "input 0 of the else model is TENSOR_INT32": lambda: build_if_model(NEGATE, build_unary_model("NEG", COUNT)),
    "input 0 of the then model is TENSOR_FLOAT32 of shape \\(3,\\)": lambda: build_if_model(
        build_unary_model("NEG", ("TENSOR_FLOAT32", (3,))), NEGATE, declared=PAIR
    ),
    "output 0 of the then model is TENSOR_INT32": lambda: build_if_model(
        build_unary_model("CAST", UNRANKED, COUNT), NEGATE
    ),
    "input 0 of the else model .*scale=0.25": lambda: build_if_model(
        build_unary_model("RELU", QUANTIZED), build_unary_model("RELU", (*QUANTIZED[:2], 0.25)), declared=QUANTIZED
    ),
    "the then model must have 1 inputs, got 2": lambda: build_if_model(
        build_negate_first_model([UNRANKED, UNRANKED], UNRANKED), NEGATE
    ),
    "must be a MODEL": lambda: build_if_model(NEGATE, 1.0),
    "the condition model must have 4 inputs": lambda: build_fibonacci_model(condition=NEGATE),
    "the condition model's output": lambda: build_fibonacci_model(
        condition=build_negate_first_model([VECTOR, PAIR, COUNT, COUNT], VECTOR)
    ),
    "the body model must have from 2 to 4 outputs": lambda: build_fibonacci_model(
        body=build_negate_first_model([VECTOR, PAIR, COUNT, COUNT], VECTOR), outputs=[VECTOR, PAIR]
    ),
    "output 0 of the body model is TENSOR_FLOAT32": lambda: build_fibonacci_model(outputs=[COUNT]),
}


@pytest.mark.parametrize("message", SIGNATURE_MISMATCHES)
def test_mismatched_subgraph_signatures_are_rejected(message):
    with pytest.raises(nnrt.ModelError, match=rf"operation 0 \((IF|WHILE)\).*{message}"):
        SIGNATURE_MISMATCHES[message]()


def test_model_nesting_beyond_the_limit_is_rejected():
    def wrap_in_if(inner):
        return build_model(
            [UNRANKED], lambda add_operation, x: add_operation("IF", [[True], inner, NEGATE, x], UNRANKED)
        )

    model = NEGATE
    for _ in range(nnrt.limits.nesting):
        model = wrap_in_if(model)
    assert nnrt.Runtime(model).execute([[2.0]])[0].tolist() == [-2]
    with pytest.raises(nnrt.ModelError, match="nesting"):
        wrap_in_if(model)


@pytest.mark.parametrize("kind", ["IF", "WHILE"])
def test_exponentially_nested_model_exceeds_the_operation_limit(kind):
    model = build_unary_model("LOGICAL_NOT", FLAG)
    with pytest.raises(nnrt.ModelError, match=r"limits\.operations"):
        for _ in range(20):
            operands = [model, model]
            model = build_model(
                [FLAG],
                lambda add_operation, x, operands=operands: add_operation(
                    kind, [x] * (kind == "IF") + [*operands, x], FLAG
                ),
            )
