"""Primitive dispatch, and the elementwise primitives shared by NumPy arrays, traced tensors and vectors.

A function written against `TensorLike` has one definition and three uses. On NumPy arrays it computes the
result, on traced tensors it records operations for the native backend, and on `jit` vectors it emits LLVM IR.
"""

import functools
from collections.abc import Callable

import numpy as np

from qrun.numerics.tensor_like import Array, Operand, TensorLike

ROUNDING_CONSTANT = 12582912.0
"""1.5 * 2**23. Adding it rounds a float32 within ±2**22 to an integer, held in the low mantissa bits."""


def primitive[**Parameters, Result](definition: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Mark `definition` as the NumPy implementation of an operation that has its own native lowering.

    A call is forwarded to the first positional operand with an `apply_primitive` method, such as a traced
    tensor. If there is none, `definition` runs.
    """

    @functools.wraps(definition)
    def dispatch_call(*operands: Parameters.args, **options: Parameters.kwargs) -> Result:
        for operand in operands:
            if hasattr(operand, "apply_primitive"):
                return operand.apply_primitive(dispatch_call, operands, options)
        return definition(*operands, **options)

    return dispatch_call


def elementwise_primitive[**Parameters, Result](
    definition: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Mark `definition` as an elementwise function, which a trace records as one operation.

    Positional arguments are arrays that broadcast, or Python numbers. Keyword arguments are hashable and are
    compiled into the machine code. The body may branch on dtypes and keyword arguments, never on values.
    """
    dispatcher = primitive(definition)
    vars(dispatcher)["is_elementwise_primitive"] = True
    return dispatcher


@elementwise_primitive
def fma(a: Operand, b: Operand, c: Operand) -> TensorLike:
    """Return `a * b + c` in float32 with a single rounding."""
    a, b, c = (np.asarray(operand, np.float32) for operand in (a, b, c))
    product = np.multiply(a, b, dtype=np.float64)  # Exact: the product has 48 significant bits.
    float64_sum = np.asarray(product + c)
    result = float64_sum.astype(np.float32)
    # Double rounding changes the result only where the float64 sum is midway between two float32 values.
    # The midpoint has another bit pattern for subnormal results, so all of those are recomputed.
    is_midpoint = float64_sum.view(np.int64) & 0x1FFFFFFF == 0x10000000
    may_round_twice = is_midpoint | (np.abs(result) <= np.float32(2.0**-126))
    if may_round_twice.any():
        left, right = (np.broadcast_to(term, float64_sum.shape)[may_round_twice] for term in (product, c))
        result[may_round_twice] = _add_rounding_to_odd(left, right.astype(np.float64))
    return result


def _add_rounding_to_odd(a: Array, b: Array) -> Array:
    """Return float64 `a + b` with its last bit set if inexact, so that it rounds correctly to float32."""
    rounded_sum = a + b
    b_contribution = rounded_sum - a
    error = (a - (rounded_sum - b_contribution)) + (b - b_contribution)  # Knuth's TwoSum.
    inexact_and_even = (np.abs(error) > 0) & (rounded_sum.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(rounded_sum, np.copysign(np.inf, error)), rounded_sum)


@elementwise_primitive
def clamp_min(x: TensorLike, low: Operand) -> TensorLike:
    """Return `low` where `x < low`, else `x`, which preserves NaN and the sign of zero in `x`.

    `np.maximum` is unsuitable, because it treats signed zeros differently on x86 and ARM.
    """
    return np.where(x < low, low, x)


@elementwise_primitive
def clamp_max(x: TensorLike, high: Operand) -> TensorLike:
    """Return `high` where `x > high`, else `x`, which preserves NaN and the sign of zero in `x`."""
    return np.where(x > high, high, x)


@elementwise_primitive
def clamp(x: TensorLike, low: Operand, high: Operand) -> TensorLike:
    """Limit `x` to [low, high], preserving NaN and the sign of zero. If `low > high`, return `high`."""
    if isinstance(x, np.ndarray) and x.dtype == np.float32:
        # `np.clip` is ten times as fast, and its result differs between CPUs only for signed zeros.
        is_ordered = (np.asarray(low) < np.asarray(high)).all()
        if is_ordered and not (x == 0).any():
            return np.asarray(np.clip(x, low, high))
    return clamp_max(clamp_min(x, low), high)


@elementwise_primitive
def maximum(a: TensorLike, b: TensorLike) -> TensorLike:
    """Return the larger operand, NaN if either is NaN, and `a` if they compare equal."""
    return np.where((a < b) | (b != b), b, a)


@elementwise_primitive
def minimum(a: TensorLike, b: TensorLike) -> TensorLike:
    """Return the smaller operand, NaN if either is NaN, and `a` if they compare equal."""
    return np.where((a > b) | (b != b), b, a)


@elementwise_primitive
def scale_by_power_of_two(x: TensorLike, exponent: TensorLike) -> TensorLike:
    """Return `x * 2**exponent`, rounded once, for `x` near 1 and an integer-valued `exponent` within ±200."""
    # 2**exponent can exceed the float32 range, so it is applied as two factors. The low bits of `biased` are
    # the sum of their biased exponents, and the left shifts discard the bits of `ROUNDING_CONSTANT`.
    biased = (exponent + (ROUNDING_CONSTANT + 2 * 127)).view(np.int32)
    half = biased >> 1
    return x * (half << 23).view(np.float32) * ((biased - half) << 23).view(np.float32)


@primitive
def select_slow_path(
    value: TensorLike, condition: TensorLike, x: TensorLike, *, slow_path: Callable[[TensorLike], TensorLike]
) -> TensorLike:
    """Return `np.where(condition, slow_path(x), value)`, calling `slow_path` only if needed.

    This is valid only in the body of an elementwise primitive.
    """
    return np.where(condition, slow_path(x), value) if np.any(condition) else value


@elementwise_primitive
def truncate_to_integer(x: TensorLike, *, dtype: np.dtype) -> TensorLike:
    """Convert float `x` to a 32-bit or 64-bit integer `dtype`, rounding toward zero and saturating.

    NaN becomes 0. `astype` leaves out-of-range values to the CPU, and x86 and ARM convert them differently.
    """
    limits = np.iinfo(dtype)
    overflows = x >= float(limits.max + 1)
    underflows = x <= float(limits.min)
    in_range = np.where(overflows | underflows | (x != x), 0, x).astype(dtype)
    return np.where(overflows, dtype.type(limits.max), np.where(underflows, dtype.type(limits.min), in_range))


def to_compute_dtype(x: TensorLike) -> TensorLike:
    """Return `x` in the dtype that float operators compute in: float64 for float64, otherwise float32."""
    return x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)
