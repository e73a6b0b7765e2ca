"""The arithmetic of other runtimes, each described by how it differs from qrun's exact arithmetic."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from qrun.numerics.fixed_point import (
    scale_in_float64,
    scale_rounding_once,
    scale_rounding_twice,
    scale_rounding_twice_up,
)
from qrun.numerics.quantization import QuantizedTensor, quantize_ratio
from qrun.numerics.tensor_like import Array, TensorLike

type RescaleFunction = Callable[[TensorLike, Array], TensorLike]
"""One of the `scale_*` functions of `fixed_point`, which multiply int32 values by a float64 multiplier."""

ADD_FRACTION_BITS = 20
"""The left shift that TFLite and CMSIS-NN apply to the 8-bit operands of an addition."""


class TargetArithmetic(NamedTuple):
    """The requantization function of each operator class in a target runtime. None means exact arithmetic."""

    convolution: RescaleFunction | None = None
    matmul: RescaleFunction | None = None
    elementwise: RescaleFunction | None = None
    rounds_ties_away: bool = False
    """Whether QuantizeLinear rounds ties away from zero instead of to even."""
    saturates_pairs: bool = False
    """Whether the sum of each pair of uint8-by-int8 products saturates to int16, as in `vpmaddubsw`."""
    has_integer_reductions: bool = False
    """Whether average pooling and Softmax are those of `qrun.numerics.fixed_point_reductions`."""
    has_mean: bool = False
    """Whether it has TFLite's Mean, which can rescale. GlobalAveragePool is then a Mean, and not a pool."""


EXACT_ARITHMETIC = TargetArithmetic()
TARGETS = {
    "ort-avx2": TargetArithmetic(saturates_pairs=True),
    "tflite": TargetArithmetic(
        convolution=scale_rounding_twice,
        matmul=scale_in_float64,
        elementwise=scale_rounding_twice,
        rounds_ties_away=True,
        has_integer_reductions=True,
        has_mean=True,
    ),
    "tflite-ruy": TargetArithmetic(
        convolution=scale_rounding_twice_up,
        matmul=scale_rounding_twice_up,
        elementwise=scale_rounding_twice,
    ),
    "cmsis-nn": TargetArithmetic(
        convolution=scale_rounding_twice,
        matmul=scale_rounding_twice,
        elementwise=scale_rounding_twice,
        rounds_ties_away=True,
        has_integer_reductions=True,
    ),
    "cmsis-nn-single": TargetArithmetic(
        convolution=scale_rounding_once,
        matmul=scale_rounding_once,
        elementwise=scale_rounding_once,
        rounds_ties_away=True,
        has_integer_reductions=True,
    ),
}


def compute_real_multiplier(a_scale: TensorLike, b_scale: TensorLike, y_scale: TensorLike) -> Array:
    """Return `a_scale * b_scale / y_scale` in float64. float32 would give other fixed-point multipliers."""
    a, b, y = (np.asarray(scale, np.float64) for scale in (a_scale, b_scale, y_scale))
    return np.asarray(a * b / y)


def compute_add_multipliers(a_scale: TensorLike, b_scale: TensorLike, y_scale: TensorLike) -> list[Array]:
    """Return the float64 multipliers of an addition: one for each shifted operand, and one for the sum."""
    a, b, y = (np.asarray(scale, np.float64) for scale in (a_scale, b_scale, y_scale))
    common_scale = 2 * np.maximum(a, b)
    ratios = a / common_scale, b / common_scale, common_scale / (2.0**ADD_FRACTION_BITS * y)
    return [np.asarray(ratio) for ratio in ratios]


def add_zero_point_and_saturate[Tensor: TensorLike](rounded: Tensor, zero_point: TensorLike) -> Tensor:
    """Add `zero_point` to the integer-valued `rounded`, and saturate the sum to the dtype of `zero_point`."""
    # The conversion to float32 is exact wherever the result does not saturate.
    return cast(Tensor, quantize_ratio(rounded.astype(np.float32), zero_point))


def subtract_zero_point[Tensor: TensorLike](quantized: Tensor, zero_point: TensorLike) -> Tensor:
    """Return `quantized - zero_point` in int32."""
    return cast(Tensor, quantized.astype(np.int32) - zero_point.astype(np.int32))


def add_in_fixed_point(
    rescale: RescaleFunction,
    a: QuantizedTensor,
    b: QuantizedTensor,
    y_scale: TensorLike,
    y_zero_point: TensorLike,
) -> TensorLike:
    """Return the quantized sum of `a` and `b`, after a left shift and a conversion to a common scale."""
    *operand_multipliers, sum_multiplier = compute_add_multipliers(a[1], b[1], y_scale)
    a_term, b_term = (
        rescale(subtract_zero_point(quantized, zero_point) << ADD_FRACTION_BITS, multiplier)
        for (quantized, _, zero_point), multiplier in zip((a, b), operand_multipliers, strict=True)
    )
    return add_zero_point_and_saturate(rescale(a_term + b_term, sum_multiplier), y_zero_point)


def multiply_in_fixed_point(
    rescale: RescaleFunction,
    a: QuantizedTensor,
    b: QuantizedTensor,
    y_scale: TensorLike,
    y_zero_point: TensorLike,
) -> TensorLike:
    """Return the quantized product of `a` and `b`, with the int32 product requantized by `rescale`."""
    a_quantized, a_scale, a_zero_point = a
    b_quantized, b_scale, b_zero_point = b
    product = subtract_zero_point(a_quantized, a_zero_point) * subtract_zero_point(b_quantized, b_zero_point)
    return add_zero_point_and_saturate(
        rescale(product, compute_real_multiplier(a_scale, b_scale, y_scale)), y_zero_point
    )
