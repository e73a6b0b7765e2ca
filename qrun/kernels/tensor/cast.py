"""Cast and CastLike, and the operators that pass their input through at inference: Identity and Dropout."""

import numpy as np

from qrun.dtype_limits import get_float_limits
from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float, is_integer
from qrun.graph.ir import Node, Value
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, to_float, widen_narrow_float
from qrun.kernels.common.iteration import create_random_state, is_inside_loop
from qrun.kernels.common.number_parsing import parse_numbers
from qrun.kernels.common.validation import as_scalar, validate_choice
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp
from qrun.numerics.shape_ops import broadcast_to
from qrun.numerics.tensor_like import Array, TensorLike

_FLOAT8E8M0 = 24
"""Its number in `TensorProto.DataType`."""


@kernel("Cast", opsets=(6, None), traceable=True)
def cast(x: TensorLike, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> TensorLike:
    return cast_to(x, get_numpy_dtype(to), saturate, round_mode)


@kernel("CastLike", opsets=(15, None), traceable=True)
def cast_like(
    x: TensorLike, target: TensorLike, /, *, saturate: int = 1, round_mode: str = "up"
) -> TensorLike:
    return cast_to(x, target.dtype, saturate, round_mode)


def cast_to(x: TensorLike, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> TensorLike:
    """Convert `x` to `dtype` by the rules of the Cast operator."""
    if x.dtype == dtype:
        return x
    if "c" in (x.dtype.kind, dtype.kind):
        raise KernelError(f"there is no cast from {x.dtype} to {dtype}.", "Use real types.")
    if x.dtype.kind in "OU":
        x = parse_numbers(np.asarray(x), dtype)
    x = x.astype(np.int8) if x.dtype.kind == "V" and is_integer(x.dtype) else widen_narrow_float(x)
    if dtype.kind == "O":
        return _format_numbers(np.asarray(x))
    if dtype.kind == "b":
        return x != 0
    if not is_float(dtype) or dtype.itemsize > 2:
        return convert_dtype(x, dtype)
    if dtype.type.__name__ == "float8_e8m0fnu":
        return _cast_to_e8m0(x.astype(np.float64), saturate, round_mode)
    if x.dtype != np.float32:
        x = _round_to_odd_float32(x.astype(np.float64))
    if dtype.itemsize == 1 and saturate:
        max_value = float(get_float_limits(dtype).max)
        x = clamp(x, -max_value, max_value)
    return x.astype(dtype)


def _round_to_odd_float32(x: TensorLike) -> Array:
    """Convert float64 `x` to float32, rounding to odd.

    ml_dtypes converts to narrow floats through float32. Setting the last bit of an inexact value keeps that
    second rounding from treating it as a tie.
    """
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.int32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(toward_zero | (nearest != x)).view(np.float32)


def _cast_to_e8m0(x: TensorLike, saturate: int, round_mode: str) -> Array:
    """Convert `x` to the unsigned float8e8m0, where 0 to 254 encode 2**-127 to 2**127 and 255 is NaN."""
    validate_choice(round_mode, "round_mode", ("up", "down", "nearest"))
    magnitude = np.abs(x)
    clamped = clamp(magnitude, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(clamped)
    round_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    biased_exponent = np.where(x != x if saturate else clamped != magnitude, 255, exponent + 126 + round_up)
    return biased_exponent.astype(np.uint8).view(get_numpy_dtype(_FLOAT8E8M0))


def _format_numbers(x: Array) -> Array:
    """Format the numbers in `x` as strings. Floats get eight significant digits, as in ONNX Runtime."""
    if not is_float(x.dtype):
        return np.asarray(np.char.mod("%d", x), object)
    special = np.where(np.isnan(x), "NaN", np.where(x > 0, "INF", "-INF"))
    return np.where(np.isfinite(x), np.char.mod("%.8g", x), special).astype(object)


@kernel("Identity", traceable=True)
def identity[Input: Value | TensorLike](x: Input, /) -> Input:
    return x


@kernel("Dropout", opsets=(7, 11), traceable=True)
def dropout_by_attribute(
    x: TensorLike, /, *, node: Node, ratio: float = 0.5
) -> TensorLike | tuple[TensorLike, TensorLike]:
    if not any(node.outputs[1:]):
        return x
    return x, broadcast_to(np.ones((), bool if node.opset >= 10 else x.dtype), x.shape)


@kernel("Dropout", opsets=(12, None), traceable=True)
def dropout(
    x: TensorLike,
    ratio: TensorLike | None = None,
    training_mode: TensorLike | None = None,
    /,
    *,
    node: Node,
    seed: int = 0,
) -> TensorLike | tuple[TensorLike, TensorLike]:
    """Apply Dropout. In training mode, the mask depends only on `seed`, the shape and the loop iteration."""
    if training_mode is None or not as_scalar(training_mode, "training_mode").item():
        return dropout_by_attribute(x, node=node)
    drop_ratio = 0.5 if ratio is None else to_float(as_scalar(ratio, "ratio")).item()
    if not 0 <= drop_ratio < 1:
        raise KernelError(f"ratio is {drop_ratio}.", "Set it to 0 or more, and below 1.")
    if is_inside_loop():
        x = np.asarray(x)  # Stops tracing, which would compile the mask of one iteration in as a constant.
    mask = create_random_state(seed).random_sample(x.shape) >= drop_ratio
    return apply_in_float(lambda x: x * mask * (1 / (1 - drop_ratio)), x), mask
