"""Every operation but IF and WHILE, with expected outputs from NumPy or computed by hand."""

from copy import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.frontends.nnapi.models import OperandValue, make_case, make_quantized

rng = np.random.default_rng(0)


def generate_normal(*shape):
    return rng.normal(size=shape).astype("f4")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def extract_windows(x, size, strides=(1, 1), pads=((0, 0), (0, 0)), fill=0):
    """Return the sliding windows of `x`, with shape (batch, rows, columns, channels, *size)"""
    padded = np.pad(x, ((0, 0), *pads, (0, 0)), constant_values=fill)
    return sliding_window_view(padded, size, (1, 2))[:, :: strides[0], :: strides[1]]


def compute_conv(x, filters, bias, **geometry):
    return np.einsum("nhwcij,oijc->nhwo", extract_windows(x, filters.shape[1:3], **geometry), filters) + bias


def to_nchw(x):
    return x.transpose(0, 3, 1, 2)


def generate_arithmetic_cases():
    x, y, row = generate_normal(2, 3) * 3, generate_normal(2, 3), generate_normal(3)
    positive, integers, mask = abs(x) + 0.1, np.array([5, -5, 7, 0]), x > 0
    unary = {"ABS": abs(x), "NEG": -x, "EXP": np.exp(x), "SIN": np.sin(x), "FLOOR": np.floor(x), "TANH": np.tanh(x)}
    unary |= {"RELU": x.clip(0), "RELU1": x.clip(-1, 1), "RELU6": x.clip(0, 6), "LOGISTIC": sigmoid(x)}
    unary |= {"HARD_SWISH": x * (x + 3).clip(0, 6) / 6}
    yield from (make_case(kind, [x], expected) for kind, expected in unary.items())
    for kind, expected in {"LOG": np.log(positive), "SQRT": positive**0.5, "RSQRT": positive**-0.5}.items():
        yield make_case(kind, [positive], expected)
    for fuse, (kind, expected) in enumerate(
        {"ADD": x + row, "SUB": (x - row).clip(0), "MUL": (x * row).clip(-1, 1), "DIV": (x / row).clip(0, 6)}.items()
    ):
        yield make_case(kind, [x, row, fuse], expected)
    for kind in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum"):
        yield make_case(kind.upper(), [integers, [5]], getattr(np, kind)(integers, 5))
    yield make_case("DIV", [integers, [2], 0], [2, -3, 3, 0])
    yield make_case("ADD", [x.astype("f2"), y.astype("f2"), 0], x.astype("f2") + y.astype("f2"), tolerance=1e-3)
    yield make_case("POW", [positive, row], positive**row)
    yield make_case("PRELU", [x, row], np.where(mask, x, x * row))
    yield make_case("ELU", [x, 0.5], np.where(mask, x, np.expm1(x) / 2))
    yield make_case("LOGICAL_AND", [mask, y > 0], mask & (y > 0))
    yield make_case("LOGICAL_OR", [mask, y > 0], mask | (y > 0))
    yield make_case("LOGICAL_NOT", [mask], ~mask)
    yield make_case("SELECT", [mask, x, y], np.where(mask, x, y))
    yield make_case("CAST", [np.array([-3.5, 2.9, 300])], make_quantized([0, 2, 255], 1))
    yield make_case("CAST", [np.array([-3.5, 2.9])], [-3, 2])
    yield make_case("FULLY_CONNECTED", [x.reshape(1, 1, 6), y, row[:2], 1], (x @ y.T + row[:2]).clip(0))
    yield make_case("BATCH_MATMUL", [x[None], y[None], True, False], (x.T @ y)[None])


def generate_axis_cases():
    x = generate_normal(2, 3, 4)
    for kind, function in {"SUM": np.sum, "PROD": np.prod, "MAX": np.max, "MIN": np.min}.items():
        yield make_case(f"REDUCE_{kind}", [x, [-1, 0, 2], True], function(x, (0, 2), keepdims=True))
    yield make_case("REDUCE_ALL", [x > -1, [2], False], (x > -1).all(2))
    yield make_case("REDUCE_ANY", [x > 1, [0, 1, 2], False], [(x > 1).any()])
    yield make_case("MEAN", [x, [1], 0], x.mean(1))
    yield make_case("ARGMAX", [x, 1], x.argmax(1))
    yield make_case("ARGMIN", [x[0, 0], -1], [x[0, 0].argmin()])
    yield make_case("TOPK_V2", [np.array([[1.0, 4, 2, 4]]), 3], np.array([[4.0, 4, 2]]), [[3, 1, 2]])
    yield make_case("SOFTMAX", [x, 2.0, 1], softmax(2 * x, 1))
    yield make_case("LOG_SOFTMAX", [x, 0.5, -1], np.log(softmax(x / 2)))
    yield make_case("L2_NORMALIZATION", [x, 1], x / np.linalg.norm(x, axis=1, keepdims=True))
    window_sums = sliding_window_view(np.pad(x * x, ((0, 0), (0, 0), (1, 1))), 3, 2).sum(3)
    yield make_case("LOCAL_RESPONSE_NORMALIZATION", [x, 1, 2.0, 0.5, 0.75], x / (2 + window_sums / 2) ** 0.75)
    yield make_case("RANDOM_MULTINOMIAL", [np.array([[-200.0, 0, -200], [0, -200, -200]]), 2, [1, 2]], [[1, 1], [0, 0]])


def generate_movement_cases():
    x, y = generate_normal(2, 3, 4), generate_normal(2, 3, 4)
    pads = [[0, 1], [2, 0], [1, 3]]
    yield make_case("RESHAPE", [x, [4, -1]], x.reshape(4, 6))
    yield make_case("SQUEEZE", [x[:1, :, :1], [2]], x[:1, :, 0])
    yield make_case("SQUEEZE", [x[:1, :1, :1], OperandValue("TENSOR_INT32", None)], x[0, 0, :1])
    yield make_case("TRANSPOSE", [x, [1, 2, 0]], x.transpose(1, 2, 0))
    yield make_case("TRANSPOSE", [x, OperandValue("TENSOR_INT32", None)], x.T)
    yield make_case("EXPAND_DIMS", [x, -2], x[:, :, None])
    yield make_case("CONCATENATION", [x, y[:, :1], 1], np.concatenate([x, y[:, :1]], 1))
    yield make_case("PACK", [1, x, y], np.stack([x, y], 1))
    yield make_case("SPLIT", [x, 2, 2], x[..., :2], x[..., 2:])
    yield make_case("SLICE", [x, [1, 0, 1], [1, 2, -1]], x[1:, :2, 1:])
    yield make_case("STRIDED_SLICE", [x, [1, 0, -1], [2, 1, 0], [1, 2, -2], 0, 2, 1], x[1, ::2, -1:0:-2])
    yield make_case("REVERSE", [x, [1]], x[:, ::-1])
    yield make_case("TILE", [x, [2, 1, 3]], np.tile(x, (2, 1, 3)))
    yield make_case("PAD", [x, pads], np.pad(x, pads))
    yield make_case("PAD_V2", [x, pads, 2.5], np.pad(x, pads, constant_values=2.5))
    yield make_case("MIRROR_PAD", [x, pads, 0], np.pad(x, pads, "reflect"))
    yield make_case("MIRROR_PAD", [x, pads, 1], np.pad(x, pads, "symmetric"))
    yield make_case("CHANNEL_SHUFFLE", [x, 2, -1], x[..., [0, 2, 1, 3]])
    yield make_case("FILL", [[2, 1], 7], [[7], [7]])
    yield make_case("RANK", [x], 3)
    yield make_case("GATHER", [x, 1, [[2, 0]]], x[:, [[2, 0]]])
    yield make_case("EMBEDDING_LOOKUP", [[1, 1, 0], x], x[[1, 1, 0]])
    expected_rows = np.stack([x[0, 2], np.zeros(4), x[0, 0], np.zeros(4)])
    yield make_case(
        "HASHTABLE_LOOKUP", [[90, 3, -7, -8], [-7, 4, 90], x[0]], expected_rows, make_quantized([1, 0, 1, 0], 1)
    )
    # Zero weights clear every bit, so only the offsets remain. test_lookup.py checks the hashes.
    yield make_case("LSH_PROJECTION", [generate_normal(3, 2), [[1, 2], [3, 4]], np.zeros(2), 3], [0, 4, 8])


def generate_image_cases():
    x, filters, bias = generate_normal(2, 5, 6, 4), generate_normal(6, 3, 2, 4), generate_normal(6)
    explicit, geometry = [1, 0, 2, 1, 2, 1], {"pads": ((2, 1), (1, 0)), "strides": (1, 2)}
    yield make_case("CONV_2D", [x, filters, bias, *explicit, 1], compute_conv(x, filters, bias, **geometry).clip(0))
    yield make_case(
        "CONV_2D",
        [to_nchw(x), filters, bias, 1, 1, 1, 0, True],
        to_nchw(compute_conv(x, filters, bias, pads=((1, 1), (0, 1)))),
    )
    dilated = np.insert(filters, 1, 0, 2)
    yield make_case("CONV_2D", [x, filters, bias, 2, 1, 1, 0, False, 2, 1], compute_conv(x, dilated, bias))
    group_outputs = [compute_conv(x[..., 2 * g : 2 * g + 2], filters[3 * g : 3 * g + 3, ..., :2], 0) for g in (0, 1)]
    yield make_case(
        "GROUPED_CONV_2D", [x, filters[..., :2], bias, 2, 1, 1, 2, 0, False], np.concatenate(group_outputs, 3) + bias
    )
    depthwise, offsets = generate_normal(1, 3, 2, 8), generate_normal(8)
    expected = (
        np.einsum("nhwcij,ijc->nhwc", extract_windows(x.repeat(2, 3), (3, 2), **geometry), depthwise[0]) + offsets
    )
    yield make_case("DEPTHWISE_CONV_2D", [x, depthwise, offsets, *explicit, 2, 0], expected)
    upsampled = np.zeros((2, 9, 11, 4))
    upsampled[:, ::2, ::2] = x
    uncropped = compute_conv(upsampled, filters[:, ::-1, ::-1], bias, pads=((2, 2), (1, 1)))
    yield make_case("TRANSPOSE_CONV_2D", [x, filters, bias, 1, 0, 0, 2, 2, 2, 0, False], uncropped[:, :-2, 1:])
    yield make_case("TRANSPOSE_CONV_2D", [x, filters, bias, [2, 10, 12, 6], 1, 2, 2, 0, False], uncropped[:, :10])

    pool_windows = extract_windows(x, (3, 2), fill=np.nan, **geometry)
    yield make_case(
        "MAX_POOL_2D", [to_nchw(x), *explicit, 2, 3, 2, True], to_nchw(np.nanmax(pool_windows, (4, 5)).clip(-1, 1))
    )
    yield make_case("AVERAGE_POOL_2D", [x, *explicit, 2, 3, 0], np.nanmean(pool_windows, (4, 5)))
    yield make_case("L2_POOL_2D", [x, 2, 1, 1, 2, 2, 0], (extract_windows(x, (2, 2)) ** 2).mean((4, 5)) ** 0.5)
    normalized = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1)
    yield make_case("INSTANCE_NORMALIZATION", [x, 2.0, 1.0, 0.1, False], normalized * 2 + 1)

    def make_image(*rows):
        return np.array(rows, "f4")[None, :, :, None]

    gradient = make_image([0, 4, 8])
    yield make_case("RESIZE_BILINEAR", [gradient, 6, 1], make_image([0, 2, 4, 6, 8, 8]))
    yield make_case("RESIZE_BILINEAR", [gradient, 5, 1, False, True], make_image([0, 2, 4, 6, 8]))
    yield make_case("RESIZE_BILINEAR", [gradient, 2.0, 1.0, False, False, True], make_image([0, 1, 3, 5, 7, 8]))
    yield make_case("RESIZE_NEAREST_NEIGHBOR", [gradient, 2, 2, False], make_image([0, 4], [0, 4]))
    yield make_case("RESIZE_NEAREST_NEIGHBOR", [gradient, 0.7, 1.0, False, False, True], make_image([0, 8]))
    square, blocks = make_image([1, 2, 5, 6], [3, 4, 7, 8]), np.arange(1.0, 9).reshape(1, 1, 2, 4)
    yield make_case("SPACE_TO_DEPTH", [square, 2], blocks)
    yield make_case("DEPTH_TO_SPACE", [to_nchw(blocks), 2, True], to_nchw(square))
    yield make_case("BATCH_TO_SPACE_ND", [blocks.transpose(3, 1, 2, 0), [2, 2]], square)
    yield make_case(
        "SPACE_TO_BATCH_ND",
        [gradient, [1, 2], [[0, 0], [0, 1]]],
        np.concatenate([make_image([0, 8]), make_image([4, 0])]),
    )


def generate_detection_cases():
    feature_map = np.add.outer(np.arange(6) * 10.0, np.arange(6))[None, :, :, None]  # 10 y + x
    box = np.array([[2.0, 0, 10, 4]])
    yield make_case("ROI_ALIGN", [feature_map, box, [0], 1, 2, 1.0, 2.0, 0, 3, False], np.array([[[[22.0], [24]]]]))
    yield make_case(
        "ROI_ALIGN", [feature_map, np.full((1, 4), 6.0), [0], 1, 1, 1.0, 1.0, 0, 0, False], np.array([[[[55.0]]]])
    )
    yield make_case("ROI_POOLING", [feature_map, box, [0], 1, 2, 1.0, 2.0, False], np.array([[[[43.0], [45]]]]))
    rows, columns = np.mgrid[:4, :4]
    heatmap = 9 - (columns - 1.25) ** 2 - 2 * (rows - 1.75) ** 2 + (columns - 1.25) * (rows - 1.75) / 2
    yield make_case(
        "HEATMAP_MAX_KEYPOINT", [heatmap[None, None], box, True], np.array([[9.0]]), np.array([[[5.5, 2.25]]])
    )
    deltas, sizes = np.array([[0.25, 0, 0, np.log(2), 0, 0, 0, 0]]), np.array([[1.0, 1], [20, 11]])
    yield make_case("AXIS_ALIGNED_BBOX_TRANSFORM", [box, deltas, [1], sizes], np.array([[4.0, 0, 11, 6, 2, 0, 10, 4]]))

    boxes = np.array([[0.0, 0, 4, 4], [0, 0, 4, 3], [10, 10, 12, 12], [0, 0, 4, 3]])  # The first two overlap by 3/4.
    scores = np.array([[0.9, 0.8], [0.9, 0.6], [0.9, 0.4], [0.9, 0.5]])
    inputs = [scores, np.tile(boxes, 2), [0, 0, 0, 3], 0.2, -1]
    for kernel, decayed in enumerate([[], [0.6 / 4], [0.6 * np.exp(-0.5625 / 0.5)]]):
        selected = [0, 2, *[1] * len(decayed), 3]
        reference = (
            np.array([0.8, 0.4, *decayed, 0.5]),
            boxes[selected],
            [1] * len(selected),
            [3 * (row == 3) for row in selected],
        )
        yield make_case("BOX_WITH_NMS_LIMIT", [*inputs, kernel, 0.5, 0.5, 0.1], *reference)
    yield make_case(
        "GENERATE_PROPOSALS",
        [np.array([[[[0.5, 0.9], [0.7, 0.2]]]]), np.zeros((1, 1, 2, 8)), boxes[:2], np.array([[20.0, 13]]),
         1.0, 10.0, 3, -1, 0.5, 1.0, False],
        np.array([0.9, 0.7]), np.array([[0.0, 0, 4, 3], [10, 0, 13, 4]]), [0, 0],
    )  # fmt: skip
    anchors = np.concatenate([(boxes[:3, :2] + boxes[:3, 2:]) / 2, boxes[:3, 2:] - boxes[:3, :2]], 1)
    inputs = [np.array([[[1, 0.8, 0.1], [1, 0.6, 0.7], [1, 0.1, 0.4]]]), np.zeros((1, 3, 4)), anchors, *[1.0] * 4]
    for regular, reference, selected, labels in (
        (True, [0.8, 0.7, 0.4, 0], [0, 1, 2, 4], [0, 1, 1, 0]),
        (False, [0.8, 0.4, 0, 0], [0, 2, 4, 4], [0, 1, 0, 0]),
    ):
        expected = np.array([reference]), np.pad(boxes, ((0, 1), (0, 0)))[None, selected], [labels], [2 + regular]
        yield make_case("DETECTION_POSTPROCESSING", [*inputs, regular, 4, 1, 2, 0.2, 0.5, False], *expected)


class ReferenceLstm:
    """A reference LSTM in NumPy, with random weights in NNAPI's operand order."""

    def __init__(self, size, units=4, outputs=4, coupled=False, all_features=False):
        def generate_gate_weights(*shape, present=True):
            return [generate_normal(*shape) / 2 if present and (gate or not coupled) else None for gate in range(4)]

        self.weights, self.recurrent, self.biases = (
            generate_gate_weights(units, size),
            generate_gate_weights(units, outputs),
            generate_gate_weights(units),
        )
        self.peepholes, self.norms = (
            generate_gate_weights(units, present=all_features),
            generate_gate_weights(units, present=all_features),
        )
        self.projection = [generate_normal(outputs, units), generate_normal(outputs)] if all_features else [None, None]
        self.states = [generate_normal(2, outputs).clip(-0.9, 0.9), generate_normal(2, units)]

    def list_operands(self):
        peepholes = [self.peepholes[gate] for gate in (0, 1, 3)]
        return [*self.weights, *self.recurrent, *peepholes, *self.biases, *self.projection]

    def compute_gate(self, gate, x, hidden, cell):
        preactivation = x @ self.weights[gate].T + hidden @ self.recurrent[gate].T
        if self.norms[gate] is not None:
            preactivation = preactivation + (gate != 2) * self.peepholes[gate] * cell
            preactivation = (
                (preactivation - preactivation.mean(1, keepdims=True))
                / preactivation.std(1, keepdims=True)
                * self.norms[gate]
            )
        return (np.tanh if gate == 2 else sigmoid)(preactivation + self.biases[gate])

    def compute_outputs(self, sequence, clip=np.inf):
        (hidden, cell), outputs = self.states, []
        for x in sequence.astype("f8"):
            forget_gate = self.compute_gate(1, x, hidden, cell)
            input_gate = 1 - forget_gate if self.weights[0] is None else self.compute_gate(0, x, hidden, cell)
            cell = (forget_gate * cell + input_gate * self.compute_gate(2, x, hidden, cell)).clip(-clip, clip)
            hidden = self.compute_gate(3, x, hidden, cell) * np.tanh(cell)
            if self.projection[0] is not None:
                hidden = hidden @ self.projection[0].T + self.projection[1]
            outputs.append(hidden)
        return np.array(outputs), hidden, cell


def compute_rnn(sequence, weights, recurrent, bias, hidden):
    outputs = []
    for x in sequence:
        outputs.append(hidden := np.tanh(x @ weights.T + hidden @ recurrent.T + bias))
    return np.array(outputs)


def generate_recurrent_cases():
    x, auxiliary, tanh = generate_normal(3, 2, 5), generate_normal(3, 2, 1), 4
    forward, backward = (
        [generate_normal(n, 5), generate_normal(n, n), generate_normal(n), generate_normal(2, n)] for n in (4, 3)
    )
    outputs = compute_rnn(x, *forward)
    yield make_case("RNN", [x[0], *forward, tanh], outputs[0], outputs[0])
    yield make_case(
        "UNIDIRECTIONAL_SEQUENCE_RNN", [x.swapaxes(0, 1), *forward, tanh, 0], outputs.swapaxes(0, 1), outputs[-1]
    )
    auxiliary_weights = [generate_normal(4, 1), generate_normal(3, 1)]
    forward_outputs, backward_outputs = (
        compute_rnn(np.concatenate([x, auxiliary], 2)[::step], np.hstack([cell[0], extra_weights]), *cell[1:])[::step]
        for cell, extra_weights, step in zip((forward, backward), auxiliary_weights, (1, -1), strict=True)
    )
    inputs = [x, *forward, *backward, auxiliary, *auxiliary_weights, tanh, True, True]
    yield make_case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        inputs,
        np.concatenate([forward_outputs, backward_outputs], 2),
        forward_outputs[-1],
        backward_outputs[0],
    )

    full, coupled, single_feature = (
        ReferenceLstm(5, outputs=3, all_features=True),
        ReferenceLstm(5, coupled=True),
        ReferenceLstm(1),
    )
    _, hidden, cell = coupled.compute_outputs(x[:1], 0.5)
    yield make_case(
        "LSTM",
        [x[0], *coupled.list_operands(), *coupled.states, tanh, 0.5, 0.0],
        np.zeros((2, 12)),
        hidden,
        cell,
        hidden,
    )
    inputs = [x, *full.list_operands(), *full.states, tanh, 0.0, 0.0, True, *full.norms]
    yield make_case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, *full.compute_outputs(x), tolerance=1e-4)
    (forward_outputs, *forward_states), (backward_outputs, *backward_states) = (
        coupled.compute_outputs(x),
        single_feature.compute_outputs(auxiliary[::-1]),
    )
    inputs = [
        x,
        *coupled.list_operands(),
        *single_feature.list_operands(),
        *coupled.states,
        *single_feature.states,
        auxiliary,
        *[None] * 8,
    ]
    inputs += [tanh, 0.0, 0.0, False, True, *[None] * 8]
    yield make_case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        inputs,
        forward_outputs,
        backward_outputs[::-1],
        *forward_states,
        *backward_states,
    )

    features, times, bias, state = (
        generate_normal(4, 5),
        generate_normal(4, 3),
        generate_normal(2),
        generate_normal(2, 4, 3),
    )
    history = np.concatenate([state[..., :2], (x[0] @ features.T)[..., None]], 2)
    output = ((history * times).reshape(2, 2, 6).sum(2) + bias).clip(0)
    next_state = np.pad(history[..., 1:], ((0, 0), (0, 0), (0, 1))).reshape(2, 12)
    yield make_case("SVDF", [x[0], features, times, bias, state.reshape(2, 12), 2, 1], next_state, output)


def generate_quantized_recurrent_cases():
    """The integer LSTMs match the float reference to within 3 quantization steps."""
    cell, x = ReferenceLstm(4), generate_normal(2, 4).clip(-0.9, 0.9)
    cell.weights, cell.recurrent = (
        [np.rint(w * 64) / 64 for w in matrices] for matrices in (cell.weights, cell.recurrent)
    )
    x, cell.states[0] = np.rint(x * 128) / 128, np.rint(cell.states[0] * 128) / 128
    biases = [OperandValue("TENSOR_INT32", np.rint(bias * 8192).astype("i4"), 1 / 8192) for bias in cell.biases]
    state = make_quantized(cell.states[1], 2**-11, 0, "i2")
    _, hidden, next_state = cell.compute_outputs(x[None])

    def quantize_int8(real):
        return make_quantized(real, 1 / 128, 0, "i1")

    weights = [make_quantized(w, 1 / 64, 0, "i1", "TENSOR_QUANT8_SYMM") for w in cell.weights + cell.recurrent]
    omitted = OperandValue("TENSOR_QUANT16_SYMM", None, 1.0)
    inputs = [
        quantize_int8(x),
        *weights,
        *[omitted] * 3,
        *biases,
        replace(weights[0], data=None),
        OperandValue("TENSOR_INT32", None),
    ]
    inputs += [quantize_int8(cell.states[0]), state, *[omitted] * 4, 0.0, 0.0, *[2**-12] * 4, 0, 1 / 128]
    next_state = make_quantized(next_state, 2**-11, 0, "i2")
    yield make_case("QUANTIZED_LSTM", inputs, quantize_int8(hidden), next_state, quantize_int8(hidden), tolerance=3)

    # Android applies this cell's recurrent weights to its input, and the reverse.
    weights = [make_quantized(w, 1 / 64, 128) for w in cell.recurrent + cell.weights]
    inputs = [make_quantized(x, 1 / 128, 128), *weights, *biases, state, make_quantized(cell.states[0], 1 / 128, 128)]
    yield make_case("QUANTIZED_16BIT_LSTM", inputs, next_state, make_quantized(hidden, 1 / 128, 128), tolerance=3)


def generate_quantized_cases():
    for dtype, midpoint in (("u1", 128), ("i1", 0)):

        def quantize_values(real, scale, offset=0, dtype=dtype, midpoint=midpoint):
            return make_quantized(real, scale, midpoint + offset, dtype)

        real = generate_normal(1, 4, 4, 2)
        x, y = quantize_values(real, 0.03, 5), quantize_values(generate_normal(1, 4, 4, 2), 0.02, -9)
        yield make_case("QUANTIZE", [real], x)
        yield make_case("DEQUANTIZE", [x], x.real)
        yield make_case("ADD", [x, y, 1], quantize_values((x.real + y.real).clip(0), 0.05, -20))
        yield make_case("LESS", [x, y], x.real < y.real)
        yield make_case("MAXIMUM", [x, y], quantize_values(np.maximum(x.real, y.real), 0.03, 5))
        yield make_case("CONCATENATION", [x, y, 3], quantize_values(np.concatenate([x.real, y.real], 3), 0.02, -9))
        yield make_case("SOFTMAX", [x, 1.0], quantize_values(softmax(x.real), 1 / 256, -128))
        yield make_case("TANH", [x], quantize_values(np.tanh(x.real), 1 / 128))
        yield make_case("PAD", [x, [[0, 1]] * 4], quantize_values(np.pad(x.real, (0, 1)), 0.03, 5))
        yield make_case(
            "MAX_POOL_2D",
            [x, 2, 1, 1, 2, 2, 2],
            quantize_values(extract_windows(x.real, (2, 2)).max((4, 5)).clip(-1, 1), 0.03, 5),
        )

        filters, bias = quantize_values(generate_normal(3, 2, 2, 2), 0.02, 3), np.array([500, -900, 0], "i4")
        expected = quantize_values(compute_conv(x.real, filters.real, bias * 0.0006).clip(0, 6), 0.1)
        yield make_case("CONV_2D", [x, filters, OperandValue("TENSOR_INT32", bias, 0.0006), 2, 1, 1, 3], expected)
        scales = np.array([0.01, 0.02, 0.005])
        weights = rng.integers(-127, 128, (3, 2, 2, 2), "i1")
        filters = OperandValue("TENSOR_QUANT8_SYMM_PER_CHANNEL", weights, channel_scales=tuple(scales), channel_dim=0)
        real_filters = weights * scales[:, None, None, None]
        yield make_case(
            "CONV_2D",
            [x, filters, bias, 2, 1, 1, 0],
            quantize_values(compute_conv(x.real, real_filters, bias * 0.03 * scales), 0.1),
        )
    yield make_case("DEQUANTIZE", [filters], real_filters)


CASE_GENERATORS = (
    generate_arithmetic_cases,
    generate_axis_cases,
    generate_movement_cases,
    generate_image_cases,
    generate_detection_cases,
    generate_recurrent_cases,
    generate_quantized_recurrent_cases,
    generate_quantized_cases,
)
CASES = [case for generate_cases in CASE_GENERATORS for case in generate_cases()]
