"""The QONNX fake-quantization operators that Brevitas and FINN export. Inputs and outputs are float."""

from collections.abc import Callable

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.quantization import to_float32
from qrun.kernels.common.validation import validate_choice
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import clamp, clamp_max, clamp_min
from qrun.numerics.elementary import evaluate_in_float64
from qrun.numerics.shape_ops import broadcast_shapes, take
from qrun.numerics.tensor_like import Array, TensorLike

DOMAINS = ("qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general")
_MAX_LINEAR_SEARCH_THRESHOLDS = 15
"""Up to 4 bits, comparing with each threshold is one fused loop. A binary search needs a gather per bit."""


def _apply_sign(x: TensorLike, magnitude: TensorLike) -> TensorLike:
    return np.where(x < 0.0, -magnitude, np.where(x == 0.0, 0.0, magnitude))


_ROUNDING_FUNCTIONS: dict[str, Callable[[TensorLike], TensorLike]] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "DOWN": np.trunc,
    "UP": lambda x: _apply_sign(x, np.ceil(np.abs(x))),
    "HALF_UP": lambda x: _apply_sign(x, np.floor(np.abs(x) + 0.5)),
    "HALF_DOWN": lambda x: _apply_sign(x, np.ceil(np.abs(x) - 0.5)),
}


def _qonnx_kernel[F: Callable[..., TensorLike]](op_type: str, *, traceable: bool = True) -> Callable[[F], F]:
    """Return a decorator that registers a kernel for `op_type` in each of the QONNX `DOMAINS`."""

    def register_kernel(function: F) -> F:
        for domain in DOMAINS:
            kernel(op_type, domain=domain, traceable=traceable)(function)
        return function

    return register_kernel


def _get_rounding_function(mode: str) -> Callable[[TensorLike], TensorLike]:
    return _ROUNDING_FUNCTIONS[validate_choice(mode.upper(), "rounding_mode", _ROUNDING_FUNCTIONS)]


def _convert_operands(*tensors: TensorLike) -> list[TensorLike]:
    """Return `tensors` as float32, after checking their broadcast shape against the tensor size limit."""
    check_tensor_size(broadcast_shapes(*(tensor.shape for tensor in tensors)), 4)
    return [to_float32(tensor) for tensor in tensors]


def _exp2(exponent: TensorLike) -> Array:
    """Return `2 ** exponent`, which is exact for integer exponents."""
    return evaluate_in_float64(lambda x: np.power(2.0, x), np.asarray(exponent))


def _log2(x: TensorLike) -> Array:
    """Return log2(x) rounded to float32 as in QONNX, so values just below 2**n yield exactly n."""
    return evaluate_in_float64(np.log2, np.asarray(x))


def _compute_quantized_range(bits: TensorLike, signed: int, narrow: int) -> tuple[Array, Array]:
    """Return the minimum and maximum quantized values. `narrow` excludes one extreme value."""
    if not np.all(bits >= 1):
        raise KernelError(f"the bit width is {np.min(bits):g}.", "Set it to 1 or more.")
    if signed:
        return bool(narrow) - _exp2(bits - 1), _exp2(bits - 1) - 1
    return np.zeros((), np.float32), _exp2(bits) - 1 - bool(narrow)


@_qonnx_kernel("Quant")
@_qonnx_kernel("IntQuant")
def int_quant(
    x: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike,
    bit_width: TensorLike,
    /,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> TensorLike:
    x, scale, zero_point, bit_width = _convert_operands(x, scale, zero_point, bit_width)
    # Unlike in QuantizeLinear, the zero point is added before rounding.
    shifted = x / scale + zero_point
    quantized = _get_rounding_function(rounding_mode)(
        clamp(shifted, *_compute_quantized_range(bit_width, signed, narrow))
    )
    if signed and np.any(bit_width == 1):
        quantized = np.where(
            bit_width == 1, np.where(shifted >= 0.0, np.float32(1), np.float32(-1)), quantized
        )
    return (quantized - zero_point) * scale


@_qonnx_kernel("BipolarQuant")
def bipolar_quant(x: TensorLike, scale: TensorLike, /) -> TensorLike:
    x, scale = _convert_operands(x, scale)
    return np.where(x >= 0.0, scale, -scale)


@_qonnx_kernel("Trunc")
def trunc(
    x: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike,
    in_bit_width: TensorLike,
    /,
    *output_inputs: TensorLike,
    rounding_mode: str = "FLOOR",
    signed: int = 1,
    narrow: int = 0,
) -> TensorLike:
    """Reduce the bit width of `x`.

    `output_inputs` is the output bit width in version 1, and the output scale and bit width in version 2. The
    input count identifies the version, since exporters often declare version 1 for both.
    """
    if len(output_inputs) not in (1, 2):
        raise KernelError(
            f"the node has {4 + len(output_inputs)} inputs.", "Give it 5 for version 1, or 6 for version 2."
        )
    x, scale, zero_point, in_bits, *out_scale, out_bits = _convert_operands(
        x, scale, zero_point, in_bit_width, *output_inputs
    )
    quantized = np.rint(x / scale + zero_point)
    round_values = _get_rounding_function(rounding_mode)
    if not out_scale:
        return (round_values(quantized / _exp2(in_bits - out_bits)) - zero_point) * scale
    divisor = _exp2(np.rint(_log2(out_scale[0] / scale)))
    quantized = round_values(clamp(quantized / divisor, *_compute_quantized_range(out_bits, signed, narrow)))
    return (quantized - zero_point / divisor) * out_scale[0]


@_qonnx_kernel("FloatQuant", traceable=False)
def float_quant(
    x: TensorLike,
    scale: TensorLike,
    exponent_bit_width: TensorLike,
    mantissa_bit_width: TensorLike,
    exponent_bias: TensorLike,
    max_val: TensorLike,
    /,
    *,
    rounding_mode: str = "ROUND",
    saturation: int = 1,
    has_inf: int = 0,
    has_nan: int = 0,
    has_subnormal: int = 1,
) -> TensorLike:
    if not (saturation or has_inf or has_nan):
        raise KernelError(
            "saturation, has_inf and has_nan are all 0, so overflow has no defined result.",
            "Set one of them to 1.",
        )
    x, scale, exponent_bits, mantissa_bits, bias, max_val = _convert_operands(
        x, scale, exponent_bit_width, mantissa_bit_width, exponent_bias, max_val
    )
    scaled = x / scale
    exponent = np.floor(_log2(np.abs(scaled) + np.finfo(np.float32).tiny))
    ulp = _exp2(clamp_min(exponent, 1 - bias) - mantissa_bits)
    rounded = ulp * _get_rounding_function(rounding_mode)(scaled / ulp)
    format_max = (2 - _exp2(-mantissa_bits)) * _exp2(_exp2(exponent_bits) - 1 - bias)
    limit = clamp_max(max_val, format_max)
    if saturation:
        return clamp(rounded, -limit, limit) * scale
    overflow = rounded * np.float32(np.inf if has_inf else np.nan)
    return np.where(np.abs(rounded) > limit, overflow, rounded) * scale


@_qonnx_kernel("MultiThreshold")
def multi_threshold(
    x: TensorLike,
    thresholds: TensorLike,
    /,
    *,
    out_dtype: str = "",
    out_scale: float = 1.0,
    out_bias: float = 0.0,
    data_layout: str = "",
) -> TensorLike:
    """Return `out_scale * n + out_bias`, where `n` counts the channel's thresholds that are at most `x`.

    `out_dtype` only annotates the range of the result, which is float32.
    """
    if thresholds.ndim != 2:
        raise KernelError(
            f"thresholds has shape {list(thresholds.shape)}.", "Give it the shape [channels, thresholds]."
        )
    channel_count = thresholds.shape[0]
    channel_shape = [1] * x.ndim
    if channel_count != 1:
        axis = _find_channel_axis(data_layout, x.ndim)
        if not 0 <= axis < x.ndim or x.shape[axis] != channel_count:
            raise KernelError(
                f"thresholds has {channel_count} rows, but x has shape {list(x.shape)} "
                f"with its channels on axis {axis}.",
                "Give thresholds one row, or one per channel, or correct data_layout.",
            )
        channel_shape[axis] = channel_count
    dtype = np.float32 if x.dtype == thresholds.dtype == np.float32 else np.float64
    count = _count_thresholds(x.astype(dtype), np.asarray(thresholds, dtype), channel_shape)
    return count.astype(np.float32) * np.float32(out_scale) + np.float32(out_bias)


def _find_channel_axis(data_layout: str, rank: int) -> int:
    """Return the axis that `data_layout` marks as C. QONNX assumes NWC for rank 3 without a layout."""
    if data_layout.endswith("C") or (not data_layout and rank == 3):
        return rank - 1
    return data_layout.index("C") if "C" in data_layout else 1


def _count_thresholds(x: TensorLike, thresholds: Array, channel_shape: list[int]) -> TensorLike:
    """Return, as int32, how many elements of its channel's row of `thresholds` each `x` reaches."""
    channel_count, threshold_count = thresholds.shape
    bit_count = max(threshold_count.bit_length(), 1)
    # No value reaches NaN, so it serves as padding, and it sorts last.
    table = np.full((channel_count, 2**bit_count), np.nan, thresholds.dtype)
    table[:, :threshold_count] = np.sort(thresholds)
    if threshold_count <= _MAX_LINEAR_SEARCH_THRESHOLDS:
        count: TensorLike = np.zeros((), np.int32)
        for column in table.T[: max(threshold_count, 1)]:
            count = count + (x >= column.reshape(channel_shape).copy()).astype(np.int32)
        return count
    row_starts = (np.arange(channel_count, dtype=np.int32) << bit_count).reshape(channel_shape)
    indices: TensorLike = row_starts
    for bit in reversed(range(bit_count)):
        pivots = take(table.reshape(-1), indices + np.int32(2**bit - 1), 0)
        indices = indices + (x >= pivots).astype(np.int32) * np.int32(2**bit)
    return indices - row_starts
