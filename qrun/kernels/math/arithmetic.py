"""Elementwise arithmetic, comparisons and logic."""

import functools
import operator
from collections.abc import Callable
from typing import cast

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, to_float, widen_narrow_float
from qrun.kernels.common.validation import as_scalar, require_same_type
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import clamp_max, clamp_min, maximum, minimum
from qrun.numerics.elementary import cos, erf, exp, sin
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike

type Unary = Callable[[TensorLike], TensorLike]
type Binary = Callable[[TensorLike, TensorLike], TensorLike]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_RANK = 64
"""NumPy's limit on the rank. An integer tensor of at most this many elements may hold a shape."""


def require_broadcast(*tensors: TensorLike) -> None:
    """Raise KernelError unless `tensors` broadcast together to a shape within the tensor size limit."""
    shapes = [tensor.shape for tensor in tensors if tensor.ndim]
    if len(shapes) > 1 and (shape := broadcast_shapes(*shapes)) not in shapes:
        check_tensor_size(shape, tensors[-1].dtype.itemsize)


def _prepare_operands(*tensors: TensorLike) -> list[TensorLike]:
    """Check that `tensors` share a dtype and broadcast, and return them in their compute dtype."""
    require_same_type(**{f"input {index}": tensor for index, tensor in enumerate(tensors)})
    require_broadcast(*tensors)
    return [widen_narrow_float(tensor) for tensor in tensors]


def _require_nonzero_divisor(divisor: TensorLike) -> None:
    # `tolist` is traceable on tensors that hold shapes, so shape arithmetic does not fall back to NumPy.
    if 0 in divisor.reshape(-1).tolist() if divisor.size <= _MAX_RANK else not np.asarray(divisor).all():
        raise KernelError(
            "it divides an integer by zero.", "Remove the zeros from the divisor, or use floats."
        )


def _divide_elements(a: TensorLike, b: TensorLike) -> TensorLike:
    """Return `a / b`. Integer division truncates toward zero."""
    if is_float(a.dtype):
        return a / b
    _require_nonzero_divisor(b)
    floor = a // b
    return np.where((floor < 0) & (a % b != 0), floor + 1, floor)


def _compute_sign(x: TensorLike) -> TensorLike:
    one = x.dtype.type(1)
    return np.where(x > 0, one, x if x.dtype.kind == "u" else np.where(x < 0, -one, x))


def _skip_integers(round_floats: Unary) -> Unary:
    """Return a function that applies `round_floats` to floats and leaves integers unchanged."""
    return lambda x: round_floats(x) if is_float(x.dtype) else x


def _make_unary_kernel(operation: Unary) -> Unary:
    """Return a kernel that applies `operation` in the compute dtype and converts back to the input dtype."""
    return lambda x, /: convert_dtype(operation(widen_narrow_float(x)), x.dtype)


def _make_float_kernel(operation: Unary) -> Unary:
    """Return a kernel that applies `operation` in floating point, also for an integer input."""
    return lambda x, /: apply_in_float(operation, x)


def _make_binary_kernel(operation: Binary) -> Binary:
    return lambda a, b, /: convert_dtype(operation(*_prepare_operands(a, b)), a.dtype)


def _make_predicate_kernel(operation: Binary) -> Binary:
    return lambda a, b, /: operation(*_prepare_operands(a, b))


def _make_variadic_kernel(operation: Binary) -> Callable[..., TensorLike]:
    """Return a kernel that combines one or more inputs with `operation`, from left to right."""
    return lambda first, /, *rest: convert_dtype(
        functools.reduce(operation, _prepare_operands(first, *rest)), first.dtype
    )


_OPERATORS: dict[str, tuple[int, Callable[..., TensorLike]]] = {
    "Abs": (6, _make_unary_kernel(np.abs)),
    "Neg": (6, _make_unary_kernel(np.negative)),
    "Sign": (9, _make_unary_kernel(_compute_sign)),
    "Floor": (6, _make_unary_kernel(_skip_integers(np.floor))),
    "Ceil": (6, _make_unary_kernel(_skip_integers(np.ceil))),
    "Round": (11, _make_unary_kernel(_skip_integers(np.rint))),
    "Not": (1, _make_unary_kernel(cast(Unary, np.logical_not))),
    "Sqrt": (6, _make_float_kernel(np.sqrt)),
    "Reciprocal": (6, _make_float_kernel(lambda x: 1.0 / x)),
    "Exp": (6, _make_float_kernel(exp)),
    "Erf": (9, _make_float_kernel(erf)),
    "Sin": (7, _make_float_kernel(sin)),
    "Cos": (7, _make_float_kernel(cos)),
    "Add": (7, _make_binary_kernel(operator.add)),
    "Sub": (7, _make_binary_kernel(operator.sub)),
    "Mul": (7, _make_binary_kernel(operator.mul)),
    "Div": (7, _make_binary_kernel(_divide_elements)),
    "Equal": (7, _make_predicate_kernel(operator.eq)),
    "Less": (7, _make_predicate_kernel(operator.lt)),
    "Greater": (7, _make_predicate_kernel(operator.gt)),
    "LessOrEqual": (12, _make_predicate_kernel(operator.le)),
    "GreaterOrEqual": (12, _make_predicate_kernel(operator.ge)),
    "And": (7, _make_predicate_kernel(np.logical_and)),
    "Or": (7, _make_predicate_kernel(np.logical_or)),
    "Xor": (7, _make_predicate_kernel(np.logical_xor)),
    "Min": (6, _make_variadic_kernel(minimum)),
    "Max": (6, _make_variadic_kernel(maximum)),
    "Sum": (6, _make_variadic_kernel(operator.add)),
}
"""The first opset and the kernel of each operator without attributes."""

for _op_type, (_first_opset, _function) in _OPERATORS.items():
    kernel(_op_type, opsets=(_first_opset, None), traceable=True)(_function)


@kernel("Mean", opsets=(6, None), traceable=True)
def mean(first: TensorLike, /, *rest: TensorLike) -> TensorLike:
    return convert_dtype(
        functools.reduce(operator.add, _prepare_operands(first, *rest)) / (1 + len(rest)), first.dtype
    )


@kernel("IsNaN", opsets=(9, None), traceable=True)
def is_nan(x: TensorLike, /) -> TensorLike:
    x = to_float(x)
    return x != x


@kernel("IsInf", opsets=(10, None), traceable=True)
def is_inf(x: TensorLike, /, *, detect_negative: int = 1, detect_positive: int = 1) -> TensorLike:
    x = to_float(x)
    return (x == (-np.inf if detect_negative else np.nan)) | (x == (np.inf if detect_positive else np.nan))


@kernel("Mod", opsets=(10, None), traceable=True)
def mod(a: TensorLike, b: TensorLike, /, *, fmod: int = 0) -> TensorLike:
    dividend, divisor = _prepare_operands(a, b)
    if not is_float(a.dtype):
        _require_nonzero_divisor(divisor)
    return convert_dtype(np.fmod(dividend, divisor) if fmod else dividend % divisor, a.dtype)


@kernel("Where", opsets=(9, None), traceable=True)
def where(condition: TensorLike, x: TensorLike, y: TensorLike, /) -> TensorLike:
    if condition.dtype != np.bool_:
        raise KernelError(f"condition is {condition.dtype}.", "Cast it to bool.")
    require_same_type(X=x, Y=y)
    require_broadcast(condition, x, y)
    return np.where(condition, x, y)


@kernel("Pow", opsets=(7, None), traceable=True)
def pow_(x: TensorLike, y: TensorLike, /) -> TensorLike:
    require_broadcast(x, y)
    if y.size == 1 and (exponent := y.item()) in (2, 3):
        base = widen_narrow_float(x if y.ndim <= x.ndim else x[(None,) * (y.ndim - x.ndim)])
        return convert_dtype(base * base if exponent == 2 else base * base * base, x.dtype)
    if is_float(x.dtype) or is_float(y.dtype):
        return convert_dtype(np.power(x.astype(np.float64), y.astype(np.float64)), x.dtype)
    return _compute_integer_power(x, y)


def _compute_integer_power(x: TensorLike, y: TensorLike) -> TensorLike:
    """Return `x ** y` with wraparound. A negative exponent truncates to 0 unless the base is ±1."""
    wrapped = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where((y < 0) & (np.abs(x) != 1), 0, wrapped)


@kernel("Clip", opsets=(11, None), traceable=True)
def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None, /) -> TensorLike:
    require_same_type(input=x, min=low, max=high)
    y = widen_narrow_float(x)
    if low is not None:
        y = clamp_min(y, widen_narrow_float(as_scalar(low, "min")))
    if high is not None:
        y = clamp_max(y, widen_narrow_float(as_scalar(high, "max")))
    return convert_dtype(y, x.dtype)


@kernel("Clip", opsets=(6, 10), traceable=True)
def clip_by_attributes(
    x: TensorLike, /, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX
) -> TensorLike:
    return apply_in_float(lambda x: clamp_max(clamp_min(x, min), max), x)
