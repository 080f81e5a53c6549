"""Operations on traced tensors: the Python array API standard's names, and those of neural networks."""

import sys

from numpy import (
    bool,
    e,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    isdtype,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)

from nnrt.ops.activations import elu, gelu, hard_sigmoid, hard_swish, leaky_relu, relu, silu, softplus
from nnrt.ir.operations.creation import arange, full, full_like, ones, ones_like, zeros, zeros_like
from nnrt.ir.operations.elementwise import (
    acos,
    acosh,
    asin,
    asinh,
    astype,
    atan,
    atan2,
    atanh,
    bitcast,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    cosh,
    equal,
    erf,
    expm1,
    floor,
    floor_divide,
    fmod,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    not_equal,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
    truncate_divide,
    where,
)
from nnrt.ir.operations.fourier import dft
from nnrt.ir.operations.indexing import gather_nd, index, put_along_axis, scatter, scatter_nd, take
from nnrt.ir.operations.movement import (
    broadcast_to,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    slice_axis,
    split,
    squeeze,
    stack,
    tile,
    unstack,
    update_slice,
    window,
)
from nnrt.ir.operations.quantization import dequantize, quantize
from nnrt.ir.operations.random import random_normal, random_uniform
from nnrt.ir.operations.reduction import all, any, argmax, argmin, layer_norm, log_softmax, max, mean, min, softmax
from nnrt.ir.operations.searching import flatnonzero, nonzero, top_k
from nnrt.ir.operations.spatial import average_pool, conv, conv_transpose, max_pool, resample
from nnrt.ir.tensor import Tensor
from nnrt.ops.complex_tensor import (
    ComplexTensor,
    abs,
    add,
    angle,
    conj,
    divide,
    exp,
    imag,
    matmul,
    multiply,
    negative,
    real,
    subtract,
)
from nnrt.ops.numerics import (
    copysign,
    count_nonzero,
    diff,
    hypot,
    log2,
    log10,
    logaddexp,
    nextafter,
    outer,
    positive,
    signbit,
    std,
    tensordot,
    var,
    vecdot,
)
from nnrt.ops.patterns import broadcast_arrays, eye, linspace, meshgrid, repeat, roll, swapaxes, tril, triu
from nnrt.ops.sets import isin, searchsorted, unique_all, unique_counts, unique_inverse, unique_values
from nnrt.ir.shapes import broadcast_shapes
from nnrt.ops.array_api import (
    argsort,
    asarray,
    can_cast,
    concat,
    cumulative_prod,
    cumulative_sum,
    finfo,
    iinfo,
    pad,
    prod,
    result_type,
    sort,
    sum,
    take_along_axis,
)
from nnrt.ops.contraction import einsum
from nnrt.ops.rearrange import depth_to_space, one_hot, space_to_depth
from nnrt.ops.resizing import resize
from nnrt.ops import fft, updates

Tensor.namespace = sys.modules[__name__]
empty, empty_like = zeros, zeros_like

__all__ = [
    "fft",
    *(name for name, value in dict(globals()).items() if name[0] != "_" and not isinstance(value, type(fft))),
]
