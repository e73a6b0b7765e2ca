"""Validation and broadcasting of scales and zero points, and rounding to a quantized dtype."""

import numpy as np

from qrun.dtype_limits import get_float_limits
from qrun.errors import KernelError
from qrun.graph.dtypes import is_integer
from qrun.kernels.common.validation import as_scalar, normalize_axis, require_8bit, require_same_type
from qrun.numerics.dispatch import clamp
from qrun.numerics.quantization import quantize_ratio
from qrun.numerics.tensor_like import TensorLike


def to_float32(scale: TensorLike) -> TensorLike:
    return scale if scale.dtype == np.float32 else scale.astype(np.float32)


def resolve_zero_point(quantized: TensorLike, zero_point: TensorLike | None, name: str) -> TensorLike:
    """Validate the 8-bit input `name` and its zero point, and return the zero point, which defaults to 0."""
    require_8bit(**{name: quantized})
    require_same_type(**{name: quantized, f"{name}_zero_point": zero_point})
    return np.zeros((), quantized.dtype) if zero_point is None else zero_point


def resolve_per_tensor_input(
    quantized: TensorLike, scale: TensorLike, zero_point: TensorLike | None, name: str
) -> tuple[TensorLike, TensorLike, TensorLike]:
    """Return the 8-bit input `name`, its scale as a float32 scalar, and its zero point as a scalar."""
    zero_point = resolve_zero_point(quantized, zero_point, name)
    return (
        quantized,
        to_float32(as_scalar(scale, f"{name}_scale")),
        as_scalar(zero_point, f"{name}_zero_point"),
    )


def resolve_output_quant_params(
    scale: TensorLike, zero_point: TensorLike | None, default_dtype: np.dtype
) -> tuple[TensorLike, TensorLike]:
    """Return the scalar scale and zero point of an 8-bit output.

    An omitted `zero_point` is 0 of `default_dtype`.
    """
    zero_point = np.zeros((), default_dtype) if zero_point is None else zero_point
    require_8bit(y_zero_point=zero_point)
    return to_float32(as_scalar(scale, "y_scale")), as_scalar(zero_point, "y_zero_point")


def broadcast_quant_param(
    parameter: TensorLike, name: str, shape: tuple[int, ...], axis: int, block_size: int
) -> TensorLike:
    """Return a per-tensor, per-axis or blocked `parameter` in a shape that broadcasts against `shape`."""
    if block_size < 0:
        raise KernelError(f"block_size is {block_size}.", "Set it to a positive size, or to 0 for no blocks.")
    if parameter.size == 1 and not (block_size and parameter.ndim == len(shape) > 0):
        return parameter.reshape(())
    axis = normalize_axis(axis, len(shape))
    if not block_size:
        if parameter.ndim != 1 or parameter.size != shape[axis]:
            raise KernelError(
                f"{name} has shape {list(parameter.shape)}, but axis {axis} of x has {shape[axis]} values.",
                f"Give {name} 1 or {shape[axis]} values, or set axis to the dimension that was quantized.",
            )
        return parameter.reshape([-1 if index == axis else 1 for index in range(len(shape))])
    expected_shape = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    if parameter.shape != expected_shape:
        raise KernelError(
            f"{name} has shape {list(parameter.shape)}, but x of shape {list(shape)} in blocks of "
            f"{block_size} along axis {axis} needs {list(expected_shape)}.",
            f"Correct block_size or axis, or give {name} one value for each block.",
        )
    return np.take(parameter, np.arange(shape[axis]) // block_size, axis)


def quantize_scaled_value(ratio: TensorLike, zero_point: TensorLike, saturate: int = 1) -> TensorLike:
    """Quantize `ratio`, a value already divided by its scale, to the dtype of `zero_point`.

    A floating-point `zero_point` only selects the dtype; its value is ignored.
    """
    dtype = zero_point.dtype
    if is_integer(dtype):
        return quantize_ratio(ratio, zero_point)
    limits = get_float_limits(dtype)
    if not saturate or limits.bits < 8:  # Types under 8 bits have no NaN or infinity: the cast saturates.
        return ratio.astype(dtype)
    return clamp(ratio, -float(limits.max), float(limits.max)).astype(dtype)
