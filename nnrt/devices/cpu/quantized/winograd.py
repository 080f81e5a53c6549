"""Plans the quantized convolutions that use Winograd's method in int16. See kernels/quantized/winograd.pyx."""

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.quantized.input_layout import QConvInput
from nnrt.devices.cpu.quantized.weight_packing import WeightColumns
from nnrt.executor.memory import round_up
from nnrt.kernels import LANES
from nnrt.kernels.quantized.microkernel import MAX_PANEL_WIDTH, USES_INT16_DOT
from nnrt.kernels.quantized.winograd import CHUNK_CHANNELS, MAX_BLOCK_TILES, POINTS, SCRATCH_HEADER_BYTES, SUM_BITS
from nnrt.passes import settings
from nnrt.target.thresholds import thresholds

_TYPICAL_AXIS_SIZE = 32  # The estimate's assumption for a symbolic height or width.
_MIN_BLOCK_TILES = 16  # With fewer, transforming the weights again costs more than reading inputs from beyond L2.
# Cycles with AVX2, for one channel and one filter.
_DIRECT_PIXEL_CYCLES, _TILE_CYCLES, _WEIGHT_TRANSFORM_CYCLES = 0.25, 1.6, 6.5
_INPUT_TRANSFORM_CYCLES, _OUTPUT_TRANSFORM_CYCLES = 6, 12  # For one tile, and one channel or one filter.


def _is_faster_than_direct(conv_input: QConvInput) -> bool:
    axes = conv_input.window.rows, conv_input.window.columns
    height, width = (axis.output_size if isinstance(axis.output_size, int) else _TYPICAL_AXIS_SIZE for axis in axes)
    tile_count = -(-height // 4) * -(-width // 4)
    channels, filters = conv_input.weights.shape[2:]
    # A narrow last panel takes as long as a full one.
    tile_cycles = _TILE_CYCLES * round_up(filters, MAX_PANEL_WIDTH) / round_up(filters, LANES)
    tile_cycles += _INPUT_TRANSFORM_CYCLES / filters + _OUTPUT_TRANSFORM_CYCLES / channels
    return bool(tile_count * tile_cycles + _WEIGHT_TRANSFORM_CYCLES < height * width * _DIRECT_PIXEL_CYCLES)


def can_use_winograd(conv_input: QConvInput, columns: WeightColumns) -> bool:
    """Return whether Winograd's method is exact for this convolution, and faster than the direct one."""
    (channels, filters), axes = conv_input.weights.shape[2:], (conv_input.window.rows, conv_input.window.columns)
    if (
        not USES_INT16_DOT
        or settings.skipped & {"qconv_winograd", "all"}
        or conv_input.groups > 1
        or any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes)
        or channels % 4
        or min(channels, filters) < thresholds.min_integer_winograd_channel_size
        or not _is_faster_than_direct(conv_input)
    ):
        return False
    return bool(abs(columns.compute_accumulator_bounds() - columns.biases).max() < 1 << SUM_BITS - 1)


def describe_winograd(context: LoweringContext, conv_input: QConvInput) -> Fields:
    """Return the fields of `QWinogradArgs` other than `conv`."""
    channels = conv_input.weights.shape[2]
    tile_bytes = POINTS * (2 * round_up(channels, CHUNK_CHANNELS) + 4 * MAX_PANEL_WIDTH)
    block_tiles = min(
        max(thresholds.integer_winograd_block_bytes // tile_bytes, _MIN_BLOCK_TILES), int(MAX_BLOCK_TILES)
    )
    scratch_bytes = SCRATCH_HEADER_BYTES + (block_tiles | 1) * tile_bytes
    return {
        "image_count": conv_input.window.images,
        "channels": channels,
        "block_tiles": block_tiles,
        "scratch": context.allocate_scratch(context.thread_count * scratch_bytes),
        "scratch_bytes": scratch_bytes,
    }
