"""Activation functions, gated linear units, Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Node
from qrun.kernels.common.arguments import require_broadcast_to
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, widen_narrow_float
from qrun.kernels.common.validation import normalize_axis, require_same_type, validate_choice
from qrun.kernels.registry import kernel
from qrun.numerics import elementary
from qrun.numerics.dispatch import clamp, clamp_max, clamp_min, elementwise_primitive
from qrun.numerics.elementary import exp, log1p
from qrun.numerics.gelu import erf_gelu
from qrun.numerics.reductions import reduce_max, reduce_sum
from qrun.numerics.tensor_like import Array, TensorLike

_GELU_CUBIC_COEFFICIENT = 0.044715
"""The coefficient of x**3 in the specification's tanh approximation of Gelu."""
_MISH_EXPONENT_LIMIT = 20.0
"""From this x on, tanh(softplus(x)) rounds to 1. Clamping x to it keeps exp(x)**2 finite in float32."""


@kernel("Relu", opsets=(6, None), traceable=True)
def relu(x: TensorLike, /) -> TensorLike:
    return convert_dtype(clamp_min(widen_narrow_float(x), 0), x.dtype)


@kernel("LeakyRelu", opsets=(6, None), traceable=True)
def leaky_relu(x: TensorLike, /, *, alpha: float = float(np.float32(0.01))) -> TensorLike:
    return apply_in_float(lambda x: np.where(x < 0, x * alpha, x), x)


@kernel("PRelu", opsets=(7, None), traceable=True)
def prelu(x: TensorLike, slope: TensorLike, /) -> TensorLike:
    require_same_type(X=x, slope=slope)
    require_broadcast_to(x.shape, slope=slope)
    promoted = widen_narrow_float(x)
    return convert_dtype(np.where(promoted < 0, promoted * widen_narrow_float(slope), promoted), x.dtype)


@kernel("ThresholdedRelu", opsets=(10, None), traceable=True)
def thresholded_relu(x: TensorLike, /, *, alpha: float = 1.0) -> TensorLike:
    return apply_in_float(lambda x: np.where(x > alpha, x, 0.0), x)


@kernel("Sigmoid", opsets=(6, None), traceable=True)
def sigmoid(x: TensorLike, /) -> TensorLike:
    return apply_in_float(elementary.sigmoid, x)


@kernel("Tanh", opsets=(6, None), traceable=True)
def tanh(x: TensorLike, /) -> TensorLike:
    return apply_in_float(elementary.tanh, x)


@kernel("HardSigmoid", opsets=(6, None), traceable=True)
def hard_sigmoid(x: TensorLike, /, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5) -> TensorLike:
    return apply_in_float(lambda x: clamp(x * alpha + beta, 0.0, 1.0), x)


@kernel("HardSwish", opsets=(14, None), traceable=True)
def hard_swish(x: TensorLike, /) -> TensorLike:
    return apply_in_float(lambda x: x * hard_sigmoid(x, alpha=1 / 6), x)


@kernel("Gelu", opsets=(20, None), traceable=True)
def gelu(x: TensorLike, /, *, approximate: str = "none") -> TensorLike:
    if validate_choice(approximate, "approximate", ("none", "tanh")) == "none":
        return apply_in_float(erf_gelu, x)
    slope = math.sqrt(2 / math.pi)

    def compute_tanh_gelu(x: TensorLike) -> TensorLike:
        square = x * x
        factor = square * (_GELU_CUBIC_COEFFICIENT * slope) + slope
        gate = elementary.tanh(x * factor) + 1.0
        return x * 0.5 * gate

    return apply_in_float(compute_tanh_gelu, x)


@kernel("Swish", opsets=(24, None), traceable=True)
def swish(x: TensorLike, /, *, alpha: float = 1.0) -> TensorLike:
    return apply_in_float(lambda x: x * elementary.sigmoid(x if alpha == 1 else x * alpha), x)


@kernel("Elu", opsets=(6, None), traceable=True)
def elu(x: TensorLike, /, *, alpha: float = 1.0) -> TensorLike:
    return apply_in_float(lambda x: np.where(x < 0, (exp(x) - 1.0) * alpha, x), x)


@kernel("Selu", opsets=(6, None), traceable=True)
def selu(
    x: TensorLike, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> TensorLike:
    return apply_in_float(lambda x: elu(x, alpha=alpha) * gamma, x)


@kernel("Celu", opsets=(12, None), traceable=True)
def celu(x: TensorLike, /, *, alpha: float = 1.0) -> TensorLike:
    if alpha == 0:
        raise KernelError("alpha is 0, and the formula divides by it.", "Set a nonzero alpha, or use Relu.")
    return apply_in_float(lambda x: np.where(x < 0, (exp(x / alpha) - 1.0) * alpha, x), x)


@kernel("Softsign", traceable=True)
def softsign(x: TensorLike, /) -> TensorLike:
    return apply_in_float(lambda x: x / (np.abs(x) + 1.0), x)


@kernel("Mish", opsets=(18, None), traceable=True)
def mish(x: TensorLike, /) -> TensorLike:
    def compute_mish(x: TensorLike) -> TensorLike:
        exp_x = exp(clamp_max(x, _MISH_EXPONENT_LIMIT))
        # tanh(log(1 + exp_x)) equals numerator / (numerator + 2).
        numerator = exp_x * (exp_x + 2.0)
        return x * (numerator / (numerator + 2.0))

    return apply_in_float(compute_mish, x)


@kernel("Shrink", opsets=(9, None), traceable=True)
def shrink(x: TensorLike, /, *, bias: float = 0.0, lambd: float = 0.5) -> TensorLike:
    return apply_in_float(lambda x: np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0.0)), x)


def _apply_gate(gate: Callable[[TensorLike], TensorLike], a: TensorLike, b: TensorLike) -> TensorLike:
    """Return `gate(a) * b`, rounded once to the dtype of `a`."""
    require_same_type(A=a, B=b)
    if a.shape != b.shape:
        raise KernelError(f"A has shape {list(a.shape)} and B {list(b.shape)}.", "Give both the same shape.")
    return apply_in_float(lambda a: gate(a) * widen_narrow_float(b), a)


@kernel("GeGLU", opsets=(29, None), traceable=True)
def geglu(a: TensorLike, b: TensorLike, /, *, approximate: str = "none") -> TensorLike:
    return _apply_gate(lambda a: gelu(a, approximate=approximate), a, b)


@kernel("SwiGLU", opsets=(28, None), traceable=True)
def swiglu(a: TensorLike, b: TensorLike, /, *, alpha: float = 1.0) -> TensorLike:
    return _apply_gate(lambda a: swish(a, alpha=alpha), a, b)


def softmax(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the softmax of float32 or float64 `x` over sorted, non-negative `axes`."""
    exponentials = exp(x - reduce_max(x, axes))
    return exponentials * (1.0 / reduce_sum(exponentials, axes))


def log_softmax(x: TensorLike, axes: tuple[int, ...]) -> TensorLike:
    """Return the log-softmax of float32 or float64 `x` over sorted, non-negative `axes`."""
    maximum = reduce_max(x, axes)
    # The maximum's term, exp(0) = 1, is left to log1p: adding it to the sum would round off small terms.
    maximum_count = reduce_sum(_flag_maximum(x, maximum), axes)
    remaining_sum = reduce_sum(_compute_remaining_term(x, maximum), axes) + (maximum_count - 1)
    return x - maximum - log1p(remaining_sum)


# As primitives, these two recompute `x - maximum`, which the compiler would otherwise store.
@elementwise_primitive
def _flag_maximum(x: TensorLike, maximum: TensorLike) -> TensorLike:
    return np.where(x - maximum == 0, x.dtype.type(1), x.dtype.type(0))


@elementwise_primitive
def _compute_remaining_term(x: TensorLike, maximum: TensorLike) -> TensorLike:
    return exp(x - maximum) - _flag_maximum(x, maximum)


def _compute_hardmax(x: TensorLike, axes: tuple[int, ...]) -> Array:
    """Return a mask that is true at the first maximum of `x` over the adjacent `axes`."""
    x = np.asarray(x)
    if not x.size:
        return x
    rows = x.reshape(math.prod(x.shape[: axes[0]]), -1, math.prod(x.shape[axes[-1] + 1 :]))
    return (np.arange(rows.shape[1])[:, None] == rows.argmax(1, keepdims=True)).reshape(x.shape)


def _make_softmax_kernel(
    formula: Callable[[TensorLike, tuple[int, ...]], TensorLike],
) -> Callable[..., TensorLike]:
    """Return a kernel that calls `formula(x, axes)` with the axes that `axis` selects in the node's opset."""

    def run_kernel(x: TensorLike, /, *, node: Node, axis: int | None = None) -> TensorLike:
        if node.opset >= 13:
            axes: tuple[int, ...] = (normalize_axis(-1 if axis is None else axis, x.ndim),)
        else:  # Before opset 13, all axes from `axis` on are reduced together.
            axes = tuple(range(normalize_axis(1 if axis is None else axis, x.ndim), x.ndim))
        return apply_in_float(lambda x: formula(x, axes), x)

    return run_kernel


kernel("Softmax", traceable=True)(_make_softmax_kernel(softmax))
kernel("LogSoftmax", traceable=True)(_make_softmax_kernel(log_softmax))
kernel("Hardmax")(_make_softmax_kernel(_compute_hardmax))
