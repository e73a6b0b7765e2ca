"""Normalization over layers, instances, groups and batches."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype
from qrun.graph.ir import Node
from qrun.kernels.common.arguments import normalize_axes, require_broadcast_to
from qrun.kernels.common.dtype_promotion import convert_dtype, to_float
from qrun.kernels.common.validation import normalize_axis
from qrun.kernels.registry import kernel
from qrun.numerics.elementary import evaluate_in_float64
from qrun.numerics.reductions import reduce_max, reduce_mean, reduce_sum
from qrun.numerics.tensor_like import Array, TensorLike

DEFAULT_EPSILON = float(np.float32(1e-5))
"""The specification's default for the `epsilon` attribute, which is stored as float32."""


def layer_norm(
    x: TensorLike, scale: TensorLike, bias: TensorLike | None, axes: tuple[int, ...], epsilon: float
) -> tuple[TensorLike, TensorLike, TensorLike]:
    """Return the normalized `x`, its mean and its inverse standard deviation, in float32 or float64."""
    x = to_float(x)
    mean = reduce_mean(x, axes)
    y, inv_std_dev = rms_norm(x - mean, scale, axes, epsilon)
    require_broadcast_to(x.shape, bias=bias)
    return y if bias is None else y + convert_dtype(bias, y.dtype), mean, inv_std_dev


def rms_norm(
    x: TensorLike, scale: TensorLike, axes: tuple[int, ...], epsilon: float
) -> tuple[TensorLike, TensorLike]:
    """Return the normalized `x` and its inverse root mean square, in float32 or float64."""
    require_broadcast_to(x.shape, scale=scale)
    x = to_float(x)
    inverse_rms = 1.0 / np.sqrt(reduce_mean(x * x, axes) + epsilon)
    return x * inverse_rms * convert_dtype(scale, x.dtype), inverse_rms


def get_trailing_axes(axis: int, rank: int) -> tuple[int, ...]:
    """Return the axes from `axis` to the last, as non-negative indices."""
    return tuple(range(normalize_axis(axis, rank), rank))


def _cast_to_stash_type(x: TensorLike, stash_type: int) -> TensorLike:
    """Convert `x` to float64 if `stash_type` requests it. Statistics never use less than float32."""
    return convert_dtype(x, np.dtype(np.float64)) if get_numpy_dtype(stash_type) == np.float64 else x


# ONNX Runtime's optimizer writes this operator into models of any opset.
@kernel("LayerNormalization", traceable=True)
def layer_normalization(
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = 1,
) -> tuple[TensorLike, ...]:
    y, *statistics = layer_norm(
        _cast_to_stash_type(x, stash_type), scale, bias, get_trailing_axes(axis, x.ndim), epsilon
    )
    return convert_dtype(y, x.dtype), *(
        convert_dtype(value, get_numpy_dtype(stash_type)) for value in statistics
    )


@kernel("RMSNormalization", opsets=(23, None), traceable=True)
def rms_normalization(
    x: TensorLike,
    scale: TensorLike,
    /,
    *,
    axis: int = -1,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = 1,
) -> TensorLike:
    y, _ = rms_norm(_cast_to_stash_type(x, stash_type), scale, get_trailing_axes(axis, x.ndim), epsilon)
    return convert_dtype(y, scale.dtype)


def _get_channel_count(x: TensorLike) -> int:
    if x.ndim < 2:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give it batch and channel axes.")
    return x.shape[1]


def _require_shape(shape: tuple[int, ...], **parameters: TensorLike) -> None:
    for name, parameter in parameters.items():
        if parameter.shape != shape:
            raise KernelError(
                f"{name} has shape {list(parameter.shape)}, which does not match the input's channels.",
                f"Give {name} the shape {list(shape)}.",
            )


@kernel("InstanceNormalization", opsets=(6, None), traceable=True)
def instance_normalization(
    x: TensorLike, scale: TensorLike, bias: TensorLike, /, *, epsilon: float = DEFAULT_EPSILON
) -> TensorLike:
    _require_shape((_get_channel_count(x),), scale=scale, B=bias)
    parameter_shape = (-1, *[1] * (x.ndim - 2))
    y, _, _ = layer_norm(
        x,
        scale.reshape(parameter_shape),
        bias.reshape(parameter_shape),
        get_trailing_axes(2, x.ndim),
        epsilon,
    )
    return convert_dtype(y, x.dtype)


@kernel("GroupNormalization", opsets=(18, None), traceable=True)
def group_normalization(
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    /,
    *,
    node: Node,
    num_groups: int,
    epsilon: float = DEFAULT_EPSILON,
    stash_type: int = 1,
) -> TensorLike:
    channel_count = _get_channel_count(x)
    if num_groups < 1 or channel_count % num_groups != 0:
        raise KernelError(
            f"num_groups is {num_groups}.", f"Set it to a divisor of the {channel_count} channels."
        )
    _require_shape((channel_count if node.opset >= 21 else num_groups,), scale=scale, bias=bias)
    groups = x.reshape((x.shape[0], num_groups, channel_count // num_groups, math.prod(x.shape[2:])))
    scale, bias = (parameter.reshape((num_groups, -1, 1)) for parameter in (scale, bias))
    y, _, _ = layer_norm(_cast_to_stash_type(groups, stash_type), scale, bias, (2, 3), epsilon)
    return convert_dtype(y, x.dtype).reshape(x.shape)


@kernel("BatchNormalization", opsets=(7, None), traceable=True)
def batch_normalization(
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    input_mean: TensorLike,
    input_var: TensorLike,
    /,
    *,
    node: Node,
    epsilon: float = DEFAULT_EPSILON,
    momentum: float = float(np.float32(0.9)),
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[TensorLike, ...]:
    promoted = to_float(x if x.ndim != 1 else x[:, None])
    shape = (_get_channel_count(promoted),) if spatial else promoted.shape[1:]
    _require_shape(shape, scale=scale, B=bias, mean=input_mean, var=input_var)
    scale, bias, mean, variance = (
        convert_dtype(parameter, promoted.dtype).reshape((*shape, *[1] * (promoted.ndim - 1 - len(shape))))
        for parameter in (scale, bias, input_mean, input_var)
    )
    statistics = []
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        axes = (0, *range(1 + len(shape), promoted.ndim))
        input_statistics = (mean, variance)
        mean = reduce_mean(promoted, axes)
        deviation = promoted - mean
        variance = reduce_mean(deviation * deviation, axes)
        running_statistics = (
            old * momentum + new * (1 - momentum)
            for old, new in zip(input_statistics, (mean, variance), strict=True)
        )
        statistics = [
            convert_dtype(value, input_mean.dtype).reshape(shape)
            for value in (*running_statistics, mean, variance)
        ]
    # One factor and one offset for each channel, as in ONNX Runtime.
    factor = 1.0 / np.sqrt(variance + epsilon) * scale
    y = convert_dtype(promoted * factor + (bias - mean * factor), x.dtype)
    return y if x.ndim != 1 else y[:, 0], *statistics


@kernel("MeanVarianceNormalization", opsets=(9, None), traceable=True)
def mean_variance_normalization(
    x: TensorLike, /, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = float(np.float32(1e-9))
) -> TensorLike:
    reduced_axes = tuple(sorted(normalize_axes(axes or range(x.ndim), x.ndim)))
    promoted = to_float(x)
    deviation = promoted - reduce_mean(promoted, reduced_axes)
    return convert_dtype(
        deviation / (np.sqrt(reduce_mean(deviation * deviation, reduced_axes)) + epsilon), x.dtype
    )


@kernel("LpNormalization", traceable=True)
def lp_normalization(x: TensorLike, /, *, axis: int = -1, p: int = 2) -> TensorLike:
    if p not in (1, 2):
        raise KernelError(f"p is {p}.", "Set it to 1 or 2.")
    axes = (normalize_axis(axis, x.ndim),)
    promoted = to_float(x)
    max_magnitude = reduce_max(np.abs(promoted), axes)
    # Dividing by the largest magnitude keeps the sum from overflowing or underflowing.
    scaled = promoted / np.where((max_magnitude == 0.0) | (max_magnitude == np.inf), 1.0, max_magnitude)
    norm = reduce_sum(np.abs(scaled), axes) if p == 1 else np.sqrt(reduce_sum(scaled * scaled, axes))
    return convert_dtype(scaled / np.where(norm == 0.0, 1.0, norm), x.dtype)


@kernel("LRN")
def lrn(
    x: Array,
    /,
    *,
    size: int,
    alpha: float = float(np.float32(1e-4)),
    beta: float = 0.75,
    bias: float = 1.0,
) -> TensorLike:
    if size < 1:
        raise KernelError(f"size is {size}.", "Set it to 1 or more.")
    channel_count = _get_channel_count(x)
    promoted = to_float(x)
    squares = promoted * promoted
    square_sum = np.zeros_like(promoted)
    for shift in range(-min((size - 1) // 2, channel_count), min(size // 2, channel_count) + 1):
        start = max(0, -shift)
        stop = min(channel_count, channel_count - shift)
        square_sum[:, start:stop] += squares[:, start + shift : stop + shift]
    return convert_dtype(
        promoted / evaluate_in_float64(lambda base: base**beta, square_sum * (alpha / size) + bias), x.dtype
    )
