"""Random operators, which give the same numbers on every run.

A node draws from NumPy's frozen `RandomState` stream, seeded with `seed`. Without one, the seed is a
checksum of its output's name, so that different nodes still draw different numbers. In a loop body,
the iteration indices are part of the seed.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from qrun.errors import KernelError
from qrun.graph.dtypes import get_numpy_dtype, is_float
from qrun.graph.ir import Node
from qrun.kernels.common.iteration import create_random_state
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array


def _create_node_random_state(node: Node, seed: float | None, shape: Sequence[int]) -> np.random.RandomState:
    """Validate the output `shape`, and return the random state of `node`."""
    if min(shape, default=0) < 0:
        raise KernelError(f"the output would have shape {list(shape)}.", "Give dimensions of 0 or more.")
    check_tensor_size(shape, 8)
    if seed is not None and seed.is_integer():
        return create_random_state(int(seed))
    return create_random_state(zlib.crc32((node.outputs[0] if seed is None else seed.hex()).encode()))


def _resolve_float_dtype(onnx_type: int, default: npt.DTypeLike = np.float32) -> np.dtype:
    """Return the float dtype that `onnx_type` names, or `default` if it is 0."""
    dtype = get_numpy_dtype(onnx_type) if onnx_type else np.dtype(default)
    if not is_float(dtype):
        raise KernelError(f"the output would be {dtype}.", "Set dtype to a float type.")
    return dtype


def _sample_uniform(
    shape: Sequence[int], dtype: np.dtype, node: Node, low: float, high: float, seed: float | None
) -> Array:
    return np.asarray(
        _create_node_random_state(node, seed, shape).random_sample(shape) * (high - low) + low
    ).astype(dtype)


def _sample_normal(
    shape: Sequence[int], dtype: np.dtype, node: Node, mean: float, scale: float, seed: float | None
) -> Array:
    return np.asarray(
        _create_node_random_state(node, seed, shape).standard_normal(shape) * scale + mean
    ).astype(dtype)


@kernel("RandomUniform")
def random_uniform(
    *,
    node: Node,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _sample_uniform(shape, _resolve_float_dtype(dtype), node, low, high, seed)


@kernel("RandomUniformLike")
def random_uniform_like(
    x: Array, /, *, node: Node, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    return _sample_uniform(x.shape, _resolve_float_dtype(dtype, x.dtype), node, low, high, seed)


@kernel("RandomNormal")
def random_normal(
    *,
    node: Node,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _sample_normal(shape, _resolve_float_dtype(dtype), node, mean, scale, seed)


@kernel("RandomNormalLike")
def random_normal_like(
    x: Array,
    /,
    *,
    node: Node,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _sample_normal(x.shape, _resolve_float_dtype(dtype, x.dtype), node, mean, scale, seed)


@kernel("Bernoulli", opsets=(15, None))
def bernoulli(x: Array, /, *, node: Node, dtype: int = 0, seed: float | None = None) -> Array:
    draws = _create_node_random_state(node, seed, x.shape).random_sample(x.shape)
    return np.asarray(draws < x.astype(np.float64)).astype(get_numpy_dtype(dtype) if dtype else x.dtype)


@kernel("Multinomial", opsets=(7, None))
def multinomial(
    x: Array, /, *, node: Node, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Array:
    if x.ndim != 2 or x.shape[1] == 0:
        raise KernelError(f"the input has shape {list(x.shape)}.", "Give it shape [batch, classes].")
    shape = (len(x), sample_size)
    logits = x.astype(np.float64)
    cumulative_weights = np.cumsum(np.exp(logits - logits.max(1, keepdims=True)), 1)
    draws = _create_node_random_state(node, seed, shape).random_sample(shape) * cumulative_weights[:, -1:]
    samples = [
        np.searchsorted(row[:-1], row_draws, "right")
        for row, row_draws in zip(cumulative_weights, draws, strict=True)
    ]
    return np.array(samples, get_numpy_dtype(dtype)).reshape(shape)
