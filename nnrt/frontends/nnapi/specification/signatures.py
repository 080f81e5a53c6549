"""The signature of every operation but IF and WHILE. Validation enforces it, and lowering uses its names.

A parameter is `name:type`, then an optional shape and modifiers. The types are in `parameters.TYPE_CONSTRAINTS`.

    [n,4,_]   a rank, and sizes: a name is one size throughout, `rank` is that of `x`, and _ is any
    [image]   rank 4, channels first if the parameter `nchw` is true and last otherwise
    {2-4}     a range of ranks
    =         the same shape as the others so marked
    ?         its value may be omitted
    *         one or more operands
    |         the list may end here
"""

from nnrt.frontends.nnapi.specification.enumerations import OperandType, OperationType
from nnrt.frontends.nnapi.specification.parameters import Signature

_FLOAT = (OperandType.TENSOR_FLOAT32, OperandType.TENSOR_FLOAT16)
_INT, _BOOL = (OperandType.TENSOR_INT32,), (OperandType.TENSOR_BOOL8,)
_UINT8, _INT8 = (OperandType.TENSOR_QUANT8_ASYMM,), (OperandType.TENSOR_QUANT8_ASYMM_SIGNED,)
_SYMMETRIC8 = (OperandType.TENSOR_QUANT8_SYMM, OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL)
_TENSORS = tuple(kind for kind in OperandType if kind.name.startswith("TENSOR_"))
_REAL = _FLOAT + _UINT8 + _INT8
_NUMBER = _REAL + _INT
_CONVERTIBLE = _FLOAT + _INT + _UINT8
_IDENTITY_CAST_TYPES = tuple(kind for kind in _TENSORS if kind not in (*_CONVERTIBLE, _SYMMETRIC8[1]))

SIGNATURES: dict[str, list[Signature]] = {}
"""The overloads of each operation."""


def _add_signature(
    names: str, types: tuple[OperandType, ...], inputs: str, outputs: str, secondary_types: tuple[OperandType, ...] = ()
) -> None:
    for name in names.split():
        SIGNATURES.setdefault(OperationType[name].name, []).append(
            Signature.from_notation(types, secondary_types, inputs, outputs)
        )


# Arithmetic
_add_signature("ADD SUB MUL", _NUMBER, "x:T{-4} y:T{-4} fuse:int", "T")
_add_signature("DIV", _FLOAT + _INT, "x:T{-4} y:T{-4} fuse:int", "T")
_add_signature("MAXIMUM MINIMUM", _NUMBER, "x:T y:T", "T")
_add_signature("POW", _FLOAT, "x:T y:T", "T")
_add_signature("PRELU", _REAL, "x:T y:T", "T")
_add_signature("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL", _NUMBER + _BOOL, "x:T y:T", "bools")
_add_signature("LOGICAL_AND LOGICAL_OR", _BOOL, "x:T y:T", "T")
_add_signature("LOGICAL_NOT", _BOOL, "x:T=", "T=")
_add_signature("SELECT", _NUMBER, "condition:bools= x:T= y:T=", "T=")
_add_signature("ABS NEG", _FLOAT + _INT, "x:T=", "T=")
_add_signature("EXP LOG SIN SQRT", _FLOAT, "x:T=", "T=")
_add_signature("FLOOR", _FLOAT, "x:T{-4}=", "T=")
_add_signature("RSQRT HARD_SWISH", _REAL, "x:T=", "T=")
_add_signature("RELU RELU1 RELU6", _REAL, "x:S{-4}=", "S=")
_add_signature("LOGISTIC", _REAL, "x:T{-4}=", "probability=")
_add_signature("TANH", _REAL, "x:T{-4}=", "unit=")
_add_signature("ELU", _FLOAT, "x:T= alpha:real", "T=")
_add_signature("CAST", _CONVERTIBLE, "x:T=", "U=", _CONVERTIBLE)
_add_signature("CAST", _IDENTITY_CAST_TYPES, "x:T=", "T=")
_add_signature("QUANTIZE", _FLOAT, "x:T=", "U=", _UINT8 + _INT8)
_add_signature("DEQUANTIZE", _UINT8 + _INT8 + _SYMMETRIC8, "x:T{-4}=", "U=", _FLOAT)
_add_signature("FULLY_CONNECTED", _REAL, "x:T{2-4} filters:T[units,_] bias:bias[units] fuse:int", "T[_,units]")
_add_signature("BATCH_MATMUL", _FLOAT + _INT + _INT8, "x:T{2-4} y:T{2-4} adjoint_x:bool? adjoint_y:bool?", "T{2-4}")

# Reductions and other operations along axes
_REDUCTION = "axes:ints[_] keep_dims:bool"
_add_signature("REDUCE_ALL REDUCE_ANY", _BOOL, f"x:T{{-4}} {_REDUCTION}", "T")
_add_signature("REDUCE_MAX REDUCE_MIN", _REAL, f"x:S{{-4}} {_REDUCTION}", "S")
_add_signature("REDUCE_PROD REDUCE_SUM", _FLOAT, f"x:T{{-4}} {_REDUCTION}", "T")
_add_signature("MEAN", _REAL, "x:S{-4} axes:ints[_] keep_dims:int", "S")
_add_signature("ARGMAX ARGMIN", _NUMBER, "x:T axis:int", "ints")
_add_signature("TOPK_V2", _NUMBER, "x:S{1-} count:int", "values:S= indices:ints=")
_add_signature("SOFTMAX", _REAL, "x:T{-4}= beta:real | axis:int", "probability=")
_add_signature("LOG_SOFTMAX", _FLOAT, "x:T= beta:real axis:int", "T=")
_add_signature("L2_NORMALIZATION", _REAL, "x:T{-4}= | axis:int", "unit=")
_add_signature(
    "LOCAL_RESPONSE_NORMALIZATION", _FLOAT, "x:T{-4}= radius:int bias:real alpha:real beta:real | axis:int", "T="
)
_add_signature("RANDOM_MULTINOMIAL", _FLOAT, "x:T[batch,_] count:int seeds:ints[2]", "ints[batch,_]")

# Data movement
_MASKS = "begin_mask:int end_mask:int shrink_axis_mask:int"
_add_signature("RESHAPE", _NUMBER, "x:S{-4} shape:ints[_]", "S")
_add_signature("SQUEEZE TRANSPOSE", _REAL, "x:S{-4} axes:ints[_]?", "S")
_add_signature("EXPAND_DIMS", _NUMBER, "x:S axis:int", "S")
_add_signature("CONCATENATION", _REAL, "parts:T{-4}* axis:int", "T")
_add_signature("PACK", _NUMBER, "axis:int parts:S=*", "S")
_add_signature("SPLIT", _NUMBER, "x:S axis:int count:int", "S=*")
_add_signature("SLICE", _NUMBER, "x:S begin:ints[rank] size:ints[rank]", "S")
_add_signature("STRIDED_SLICE", _REAL, f"x:S{{-4}} begin:ints[rank] end:ints[rank] strides:ints[rank] {_MASKS}", "S")
_add_signature("REVERSE", _NUMBER, "x:S{-8}= axis:ints[1]", "S=")
_add_signature("TILE", _NUMBER, "x:S multiples:ints[rank]", "S")
_add_signature("PAD", _REAL, "x:S{-4} pads:ints[rank,2]", "S")
_add_signature("PAD_V2", _REAL, "x:S{-4} pads:ints[rank,2] value:element", "S")
_add_signature("MIRROR_PAD", _NUMBER, "x:S pads:ints[rank,2] mode:int", "S")
_add_signature("CHANNEL_SHUFFLE", _REAL, "x:S{-4}= groups:int axis:int", "S=")
_add_signature("FILL", _FLOAT + _INT, "shape:ints[_] value:element", "T")
_add_signature("RANK", _TENSORS, "x:T", "int")

# Lookups
_add_signature("GATHER", _NUMBER, "x:S axis:int indices:ints", "S")
_add_signature("EMBEDDING_LOOKUP", _NUMBER, "indices:ints[_] x:S{2-}", "S")
_add_signature(
    "HASHTABLE_LOOKUP", (_FLOAT[0], *_INT, *_UINT8), "lookups:ints[n] keys:ints[_] x:S{1-}", "S hits:U[n]", _UINT8
)
_add_signature("LSH_PROJECTION", _FLOAT, "seeds:T[_,_] x:U{1-} weights:T[_]? kind:int", "ints[_]", _CONVERTIBLE)

# Images
_FILTERS = "x:T[image] filters:filters[depth,_,_,_] bias:bias[depth]"
_DEPTHWISE = "x:T[image] filters:depthwise[1,_,_,depth] bias:bias[depth]"
_STRIDES, _DILATIONS = "stride_width:int stride_height:int", "dilation_width:int dilation_height:int"
for _padding, _output_shape in (("left:int right:int top:int bottom:int", ""), ("padding:int", "shape:ints[4]")):
    _window_parameters = f"{_padding} {_STRIDES}"
    _pooling = f"x:S[image] {_window_parameters} window_width:int window_height:int fuse:int | nchw:bool"
    _add_signature("AVERAGE_POOL_2D MAX_POOL_2D", _REAL, _pooling, "S[image]")
    _add_signature("L2_POOL_2D", _FLOAT, _pooling, "S[image]")
    _trailing_parameters = f"fuse:int | nchw:bool | {_DILATIONS}"
    _add_signature("CONV_2D", _REAL, f"{_FILTERS} {_window_parameters} {_trailing_parameters}", "T[image]")
    _add_signature(
        "DEPTHWISE_CONV_2D",
        _REAL,
        f"{_DEPTHWISE} {_window_parameters} multiplier:int {_trailing_parameters}",
        "T[image]",
    )
    _add_signature(
        "GROUPED_CONV_2D", _REAL, f"{_FILTERS} {_window_parameters} groups:int fuse:int nchw:bool", "T[image]"
    )
    _add_signature(
        "TRANSPOSE_CONV_2D", _REAL, f"{_FILTERS} {_output_shape} {_window_parameters} fuse:int nchw:bool", "T[image]"
    )
for _size in ("width:int height:int", "width_scale:real height_scale:real"):
    _sampling = "nchw:bool | align_corners:bool? | half_pixel_centers:bool?"
    _add_signature("RESIZE_BILINEAR", _REAL, f"x:S[image] {_size} | {_sampling}", "S[image]")
    _add_signature("RESIZE_NEAREST_NEIGHBOR", _REAL, f"x:S[image] {_size} {_sampling}", "S[image]")
_add_signature("DEPTH_TO_SPACE SPACE_TO_DEPTH", _REAL, "x:S[image] block:int | nchw:bool", "S[image]")
_add_signature("BATCH_TO_SPACE_ND", _REAL, "x:S[image] block:ints[2] | nchw:bool", "S[image]")
_add_signature("SPACE_TO_BATCH_ND", _REAL, "x:S[image] block:ints[2] pads:ints[2,2] | nchw:bool", "S[image]")
_add_signature("INSTANCE_NORMALIZATION", _FLOAT, "x:T[image]= gamma:real beta:real epsilon:real nchw:bool", "T[image]=")

# Detection
_REGIONS = "boxes:boxes[n,4] batches:ints[n] height:int width:int stride_height:real stride_width:real"
_add_signature("ROI_ALIGN", _REAL, f"x:T[image] {_REGIONS} samples_height:int samples_width:int nchw:bool", "T[image]")
_add_signature("ROI_POOLING", _REAL, f"x:S[image] {_REGIONS} nchw:bool", "S[image]")
_add_signature(
    "HEATMAP_MAX_KEYPOINT", _REAL, "x:T[image] boxes:boxes[n,4] nchw:bool", "scores:T[n,k] points:boxes[n,k,2]"
)
_add_signature(
    "AXIS_ALIGNED_BBOX_TRANSFORM",
    _REAL,
    "boxes:boxes[n,4] deltas:T[n,coordinates] batches:ints[n] image_sizes:boxes[_,2]",
    "boxes[n,coordinates]",
)
_add_signature(
    "BOX_WITH_NMS_LIMIT",
    _REAL,
    "scores:S[n,_] boxes:boxes[n,_] batches:ints[n] score_threshold:real limit:int kernel:int"
    " iou_threshold:real sigma:real nms_score_threshold:real",
    "scores:S[selected] boxes:boxes[selected,4] classes:ints[selected] batches:ints[selected]",
)
_add_signature(
    "GENERATE_PROPOSALS",
    _REAL,
    "scores:S[image] deltas:T[image] anchors:anchors[_,4] image_sizes:boxes[_,2] stride_height:real stride_width:real"
    " limit_before:int limit_after:int iou_threshold:real min_size:real nchw:bool",
    "scores:S[selected] boxes:boxes[selected,4] batches:ints[selected]",
)
_add_signature(
    "DETECTION_POSTPROCESSING",
    _FLOAT,
    "scores:T[batch,n,_] deltas:T[batch,n,_] anchors:T[n,4] scale_y:real scale_x:real scale_height:real"
    " scale_width:real regular:bool limit:int classes_per_detection:int detections_per_class:int"
    " score_threshold:real iou_threshold:real background_in_labels:bool",
    "scores:T[batch,selected] boxes:T[batch,selected,4] classes:ints[batch,selected] counts:ints[batch]",
)

# Recurrent layers. In a bidirectional one, "fw_" or "bw_" starts the names of each direction's parameters.
GATES = ("input", "forget", "cell", "output")


def _format_gates(name: str, type_notation: str, input_gate: str = "?") -> str:
    return " ".join(f"{name}_{gate}:{type_notation}{input_gate * (gate == 'input')}" for gate in GATES)


def _format_lstm(prefix: str = "", matrix: str = "T", vector: str = "T", bias: str = "T") -> str:
    units, outputs = f"{prefix}units", f"{prefix}outputs"
    return (
        f"{_format_gates(f'{prefix}weights', f'{matrix}[{units},{prefix}size]')}"
        f" {_format_gates(f'{prefix}recurrent', f'{matrix}[{units},{outputs}]')}"
        f" {' '.join(f'{prefix}peephole_{gate}:{vector}[{units}]?' for gate in GATES if gate != 'cell')}"
        f" {_format_gates(f'{prefix}bias', f'{bias}[{units}]')}"
        f" {prefix}projection:{matrix}[{outputs},{units}]? {prefix}projection_bias:{bias}[{outputs}]?"
    )


def _format_states(prefix: str = "", cell: str = "T") -> str:
    return f"{prefix}hidden:T[batch,{prefix}outputs] {prefix}cell:{cell}[batch,{prefix}units]"


def _format_norms(prefix: str = "", vector: str = "T") -> str:
    return _format_gates(f"{prefix}norm", f"{vector}[{prefix}units]?", "")


def _format_rnn(prefix: str = "") -> str:
    units = f"{prefix}units"
    weights = f"{prefix}weights:T[{units},{prefix}size] {prefix}recurrent:T[{units},{units}]"
    return f"{weights} {prefix}bias:T[{units}] {prefix}hidden:T[batch,{units}]"


_CELL = "activation:int cell_clip:real projection_clip:real"
_AUXILIARY = " ".join(_format_gates(f"{prefix}auxiliary", f"T[{prefix}units,extra]?", "") for prefix in ("fw_", "bw_"))
_SEQUENCE = "T[_,_,_]"
_add_signature("RNN", _FLOAT, f"x:T[batch,size] {_format_rnn()} activation:int", "hidden:T[batch,units] T[batch,units]")
_add_signature(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    _FLOAT,
    f"x:T[_,_,size] {_format_rnn()} activation:int time_major:int",
    "T[_,_,units] | hidden:T[batch,units]",
)
_add_signature(
    "LSTM",
    _FLOAT,
    f"x:T[batch,size] {_format_lstm()} {_format_states()} {_CELL} | {_format_norms()}",
    f"scratch:T[batch,_] {_format_states()} T[batch,outputs]",
)
_add_signature(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    _FLOAT,
    f"x:T[_,_,size] {_format_lstm()} {_format_states()} {_CELL} time_major:bool {_format_norms()}",
    f"T[_,_,outputs] | {_format_states()}",
)
for _outputs in (_SEQUENCE, f"{_SEQUENCE} backward:{_SEQUENCE}"):
    _add_signature(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        _FLOAT,
        f"x:T[_,_,fw_size] {_format_rnn('fw_')} {_format_rnn('bw_')} auxiliary:T[_,_,extra]?"
        " fw_auxiliary:T[fw_units,extra]? bw_auxiliary:T[bw_units,extra]?"
        " activation:int time_major:bool merge_outputs:bool",
        f"{_outputs} | fw_hidden:T[batch,fw_units] bw_hidden:T[batch,bw_units]",
    )
    _add_signature(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        _FLOAT,
        f"x:T[_,_,fw_size] {_format_lstm('fw_')} {_format_lstm('bw_')}"
        f" {_format_states('fw_')} {_format_states('bw_')} auxiliary:T[_,_,extra]?"
        f" {_AUXILIARY} {_CELL} merge_outputs:bool time_major:bool {_format_norms('fw_')} {_format_norms('bw_')}",
        f"{_outputs} | {_format_states('fw_')} {_format_states('bw_')}",
    )
_add_signature(
    "SVDF",
    _FLOAT,
    "x:T[batch,size] features:T[filters,size] times:T[filters,_] bias:T[units]? state:T[batch,memory]"
    " rank:int activation:int",
    "state:T[batch,memory] T[batch,units]",
)
_add_signature(
    "QUANTIZED_LSTM",
    _INT8,
    f"x:T[batch,size] {_format_lstm('', 'U', 'symmetric16', 'ints')}"
    f" {_format_states('', 'symmetric16')} {_format_norms('', 'symmetric16')}"
    f" cell_clip:real? projection_clip:real? {_format_gates('scale', 'real', '')}"
    " hidden_zero_point:int hidden_scale:real",
    f"{_format_states('', 'symmetric16')} T[batch,outputs]",
    _SYMMETRIC8[:1],
)
_add_signature(
    "QUANTIZED_16BIT_LSTM",
    _UINT8,
    f"x:unit[batch,size] {_format_gates('weights', 'S[units,size]', '')}"
    f" {_format_gates('recurrent', 'S[units,units]', '')}"
    f" {_format_gates('bias', 'ints[units]', '')} cell:cell16[batch,units] hidden:unit[batch,units]",
    "cell:cell16[batch,units] unit[batch,units]",
)
