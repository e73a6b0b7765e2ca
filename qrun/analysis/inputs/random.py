"""Generate random inputs that a model accepts: in-range indices, all-ones masks and consistent sizes."""

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.errors import InputError
from qrun.graph.dtypes import is_integer
from qrun.graph.index_limits import find_index_limit
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array

# Default sizes of dynamic dimensions.
_DEFAULT_SEQUENCE_LENGTH = 16  # A short prompt.
_DEFAULT_IMAGE_SIZE = 224  # The height and width that ImageNet models use.
_DEFAULT_AUDIO_SAMPLE_COUNT = 16_000  # One second at 16 kHz.


def get_dimension_names(info: ValueInfo) -> list[str]:
    """Return the `--dim` name of each axis: its declared name, else `INPUT:AXIS`, or "" if it is static."""
    return [
        "" if isinstance(size, int) else size or f"{info.name}:{axis}"
        for axis, size in enumerate(info.shape or ())
    ]


def generate_random_inputs(
    graph: Graph,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    provided: Mapping[str, Value] | None = None,
    warn: Callable[[str], None] = lambda text: None,
) -> dict[str, Value]:
    """Return a random value for each required input that is not in `provided`.

    A dynamic dimension takes its size from `provided`, else from `dims`, else from a default.
    """
    provided = provided or {}
    sizes = dict(dims or {})
    for info in graph.inputs:
        if isinstance(array := provided.get(info.name), np.ndarray):
            # The rank is validated later, so the lengths can differ.
            sizes.update(zip(get_dimension_names(info), array.shape, strict=False))
    missing_inputs = [info for info in graph.required_inputs if info.name not in provided]
    if default_sizes := _select_default_sizes(graph, missing_inputs, sizes):
        warn(f"random inputs use --dim {' '.join(f'{name}={size}' for name, size in default_sizes.items())}")
    sizes |= default_sizes
    sequence_length = _infer_sequence_length(graph, sizes)
    feeds: dict[str, Value] = {}
    for info in missing_inputs:
        if info.dtype is None or (info.shape is None and info.kind == "tensor") or info.kind == "map":
            raise InputError(
                f"input {info.name!r} declares no dtype or no shape, so --random cannot generate it.",
                "Provide a file with --inputs NAME=FILE.",
            )
        shape = [
            size if isinstance(size, int) else sizes[name]
            for size, name in zip(info.shape or (), get_dimension_names(info), strict=True)
        ]
        check_tensor_size(shape, info.dtype.itemsize)
        # Each input has its own generator, so providing a file for one does not change the others.
        generator = np.random.default_rng([seed, zlib.crc32(info.name.encode())])
        value = np.asarray(
            _generate_values(graph, info.name, info.dtype, shape, sequence_length, generator)
        ).astype(info.dtype)
        feeds[info.name] = [value] if info.kind == "sequence" else value
    return feeds


def _infer_sequence_length(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Return the size of axis 1 of the first required input that has one, or 1."""
    for info in graph.required_inputs:
        if info.shape is not None and len(info.shape) > 1:
            size = info.shape[1]
            return size if isinstance(size, int) else sizes.get(get_dimension_names(info)[1], 1)
    return 1


def _select_default_sizes(
    graph: Graph, inputs: list[ValueInfo], known_sizes: Mapping[str, int]
) -> dict[str, int]:
    """Return a size for each dynamic dimension of `inputs` that is not in `known_sizes`."""
    default_sizes: dict[str, int] = {}
    for info in inputs:
        for axis, name in enumerate(get_dimension_names(info)):
            if name and name not in known_sizes:
                head_size = infer_head_size(graph, info.name) if axis == 3 else None
                default_sizes.setdefault(name, head_size or _select_default_size(info, axis, name.lower()))
    # A language model's attention mask covers the KV cache and the new tokens.
    sizes = {**known_sizes, **default_sizes}
    total_length_names = [
        name for name in sizes if "total" in name.lower() or ("past" in name.lower() and "+" in name)
    ]
    past_length = next(
        (size for name, size in sizes.items() if "past" in name.lower() and name not in total_length_names), 0
    )
    new_token_count = next(
        (size for name, size in sizes.items() if name.lower().startswith("seq")), _DEFAULT_SEQUENCE_LENGTH
    )
    return default_sizes | {
        name: past_length + new_token_count for name in total_length_names if name in default_sizes
    }


def infer_head_size(graph: Graph, name: str) -> int | None:
    """Return the head size of the KV cache input `name`, or None if it cannot be inferred.

    Exporters declare it as a dynamic dimension, although the query projection weights determine it.
    """
    for attention in graph.consumers.get(name, ()):
        head_count = attention.attributes.get("num_heads")
        if attention.op_type != "GroupQueryAttention" or not head_count:
            continue
        if not attention.inputs[1]:  # The query input holds packed Q, K and V.
            head_count += 2 * attention.attributes.get("kv_num_heads", 0)
        node = graph.producers.get(attention.inputs[0])
        while node and node.inputs and node.op_type not in ("MatMul", "MatMulNBits"):
            node = graph.producers.get(node.inputs[0])
        if node and node.op_type == "MatMulNBits":
            return node.attributes.get("N", 0) // head_count
        if node and node.inputs and node.inputs[-1] in graph.constants:
            return graph.constants[node.inputs[-1]].shape[-1] // head_count
    return None


def _select_default_size(info: ValueInfo, axis: int, name: str) -> int:
    """Return a typical size for the dynamic dimension `axis` of `info`. `name` is its lowercase name."""
    shape = info.shape or ()
    if "batch" in name or (axis == 0 and len(shape) > 1):
        return 1
    if "past" in name:
        return 0
    if len(shape) == 4 and "seq" not in name:
        return 3 if "chan" in name or (axis == 1 and shape[3] not in (1, 3)) else _DEFAULT_IMAGE_SIZE
    return (
        _DEFAULT_AUDIO_SAMPLE_COUNT
        if "sample" in name
        else _DEFAULT_SEQUENCE_LENGTH
        if len(shape) > 1 or "seq" in name
        else 1
    )


def _generate_values(
    graph: Graph,
    name: str,
    dtype: np.dtype,
    shape: list[int],
    sequence_length: int,
    generator: np.random.Generator,
) -> Array:
    """Return values for the input `name`, from a distribution that suits its name, dtype and consumers."""
    lowercase_name = name.lower()
    if "mask" in lowercase_name:
        return np.ones(shape)
    if dtype.kind == "O":
        return generator.integers(0, 10, shape).astype(str)
    if dtype.kind == "b":
        return generator.integers(0, 2, shape) if math.prod(shape) > 1 else np.zeros(shape)
    if not is_integer(dtype):
        if "scale" in lowercase_name or math.prod(shape) == 1:  # Scales and speeds must be positive.
            return generator.uniform(0.5, 1.5, shape)
        return generator.standard_normal(shape, np.float32)
    limits = get_integer_limits(dtype)
    index_limit = find_index_limit(graph, name)
    if "position" in lowercase_name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (index_limit or shape[-1] or 1), shape)
    if index_limit is not None:
        return generator.integers(0, min(index_limit, limits.max + 1), shape)
    if limits.bits <= 16:
        return generator.integers(limits.min, limits.max + 1, shape)
    if "len" in lowercase_name:
        return np.full(shape, sequence_length)
    return generator.integers(1, 10 if math.prod(shape) > 1 else 2, shape)
