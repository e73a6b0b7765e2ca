"""AMD Quark's extended quantizers, which add 32-bit integers and 16-bit floats to the quantized types."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.quantization import broadcast_quant_param, to_float32
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp
from qrun.numerics.quantization import dequantize, quantize_ratio
from qrun.numerics.tensor_like import TensorLike

QUARK_DOMAIN = "com.amd.quark"
DEFAULT_AXIS = 0
"""Quark's default, which differs from that of QuantizeLinear."""
_QUANTIZED_DTYPE_NAMES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "bfloat16")
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def _broadcast_parameters(
    x: TensorLike, scale: TensorLike, zero_point: TensorLike, axis: int
) -> tuple[TensorLike, TensorLike]:
    """Validate `scale` and `zero_point`, and return them in a shape that broadcasts against `x`."""
    if zero_point.dtype.name not in _QUANTIZED_DTYPE_NAMES:
        raise KernelError(
            f"the quantized type is {zero_point.dtype}.",
            "Use integers of 8, 16 or 32 bits, float16 or bfloat16.",
        )
    if scale.dtype != np.float32:
        raise KernelError(f"scale is {scale.dtype}.", "Store it as float32.")
    return (
        broadcast_quant_param(scale, "scale", x.shape, axis, 0),
        broadcast_quant_param(zero_point, "zero_point", x.shape, axis, 0),
    )


@kernel("ExtendedQuantizeLinear", domain=QUARK_DOMAIN, traceable=True)
def extended_quantize_linear(
    x: TensorLike, scale: TensorLike, zero_point: TensorLike | None = None, /, *, axis: int = DEFAULT_AXIS
) -> TensorLike:
    if x.dtype != np.float32:
        raise KernelError(f"x is {x.dtype}.", "Cast x to float32.")
    if zero_point is None:
        zero_point = np.zeros((), np.uint8)
    scale, zero_point = _broadcast_parameters(x, scale, zero_point, axis)
    dtype = zero_point.dtype
    ratio = x / scale
    if is_float(dtype):
        shifted = ratio + to_float32(zero_point)
        return (clamp(shifted, -_MAX_FLOAT16, _MAX_FLOAT16) if dtype == np.float16 else shifted).astype(dtype)
    if dtype.itemsize <= 2:
        return quantize_ratio(ratio, zero_point)
    # float64 holds every 32-bit integer. NaN becomes the minimum, as in QuantizeLinear.
    rounded = np.rint(np.asarray(ratio, np.float64)) + np.asarray(zero_point, np.float64)
    limits = np.iinfo(dtype)
    return np.fmin(np.fmax(rounded, limits.min), limits.max).astype(dtype)


@kernel("ExtendedDequantizeLinear", domain=QUARK_DOMAIN, traceable=True)
def extended_dequantize_linear(
    x: TensorLike, scale: TensorLike, zero_point: TensorLike | None = None, /, *, axis: int = DEFAULT_AXIS
) -> TensorLike:
    require_same_type(x=x, zero_point=zero_point)
    if zero_point is None:
        zero_point = np.zeros((), x.dtype)
    scale, zero_point = _broadcast_parameters(x, scale, zero_point, axis)
    if is_float(x.dtype):
        return (to_float32(x) - to_float32(zero_point)) * scale
    if x.dtype.itemsize <= 2:
        return dequantize(x, scale, zero_point)
    difference = x.astype(np.int64) - zero_point.astype(np.int64)
    return difference.astype(np.float32) * scale
