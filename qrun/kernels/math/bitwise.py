"""Bitwise logic, BitShift and BitCast."""

import numpy as np

from qrun.dtype_limits import get_float_limits, get_integer_limits
from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float, is_integer
from qrun.kernels.common.validation import require_same_type, validate_choice
from qrun.kernels.math.arithmetic import require_broadcast
from qrun.kernels.registry import kernel
from qrun.numerics.tensor_like import Array, TensorLike


def _validate_operands(*operands: TensorLike) -> None:
    """Raise KernelError unless `operands` share an integer dtype and broadcast."""
    require_same_type(**dict(zip("AB", operands, strict=False)))
    if operands[0].dtype.kind not in "iu":
        raise KernelError(f"the input is {operands[0].dtype}.", "Cast it to an integer type.")
    require_broadcast(*operands)


@kernel("BitwiseAnd", opsets=(18, None), traceable=True)
def bitwise_and(a: TensorLike, b: TensorLike, /) -> TensorLike:
    _validate_operands(a, b)
    return a & b


@kernel("BitwiseOr", opsets=(18, None), traceable=True)
def bitwise_or(a: TensorLike, b: TensorLike, /) -> TensorLike:
    _validate_operands(a, b)
    return a | b


@kernel("BitwiseXor", opsets=(18, None), traceable=True)
def bitwise_xor(a: TensorLike, b: TensorLike, /) -> TensorLike:
    _validate_operands(a, b)
    return a ^ b


@kernel("BitwiseNot", opsets=(18, None), traceable=True)
def bitwise_not(x: TensorLike, /) -> TensorLike:
    _validate_operands(x)
    return ~x


@kernel("BitShift", opsets=(11, None), traceable=True)
def bit_shift(x: TensorLike, y: TensorLike, /, *, direction: str) -> TensorLike:
    _validate_operands(x, y)
    max_shift = 8 * x.dtype.itemsize - 1
    in_range = (y >= 0) & (y <= max_shift)  # CPUs differ on shift counts outside this range.
    shift = np.where(in_range, y, max_shift)
    if validate_choice(direction, "direction", ("LEFT", "RIGHT")) == "LEFT":
        return np.where(in_range, x << shift, 0)
    return x >> shift if x.dtype.kind == "i" else np.where(in_range, x >> shift, 0)


def _get_bit_width(dtype: np.dtype) -> int:
    if is_float(dtype):
        return int(get_float_limits(dtype).bits)
    return int(get_integer_limits(dtype).bits) if is_integer(dtype) else 8 * dtype.itemsize


@kernel("BitCast", opsets=(26, None))
def bit_cast(x: Array, /, *, to: int) -> Array:
    dtype = get_numpy_dtype(to)
    if "O" in (x.dtype.kind, dtype.kind) or _get_bit_width(x.dtype) != _get_bit_width(dtype):
        raise KernelError(
            f"{x.dtype} cannot be reinterpreted as {dtype}.", "Choose a numeric type of the same width."
        )
    if dtype.kind == "b":
        return np.asarray(x.view(np.uint8) != 0)
    if _get_bit_width(dtype) < 8:  # The unused bits of each byte are unspecified.
        x = np.asarray(x.view(np.uint8) & (2 ** _get_bit_width(dtype) - 1))
    return x.view(dtype)
