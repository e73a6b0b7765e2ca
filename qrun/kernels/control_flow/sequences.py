"""Operators on sequences (Python lists) and optionals (a value or None)."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Value
from qrun.kernels.common.iteration import run_iteration
from qrun.kernels.common.validation import as_scalar, normalize_axis, require_same_type
from qrun.kernels.control_flow.subgraphs import require_arity
from qrun.kernels.registry import Body, kernel
from qrun.limits import check_tensor_size
from qrun.numerics.tensor_like import Array


def _get_length(sequence: Value) -> int:
    if not isinstance(sequence, list):
        raise KernelError("the first input is not a sequence.", "Build one with SequenceConstruct.")
    return len(sequence)


def _resolve_position(sequence: list[Array], position: Array | None, extra_positions: int = 0) -> int:
    """Return `position` as a non-negative index, which defaults to the last valid one.

    `extra_positions` is 1 for an insertion, where `len(sequence)` is also valid.
    """
    length = _get_length(sequence)
    index = length - 1 + extra_positions if position is None else int(as_scalar(position, "position"))
    if not -length <= index < length + extra_positions:
        raise KernelError(
            f"position {index} is out of range for a sequence of {length} tensors.",
            f"Keep it between {-length} and {length - 1 + extra_positions}."
            if length + extra_positions
            else "Insert a tensor first.",
        )
    return index + length if index < 0 else index


@kernel("SequenceEmpty", opsets=(11, None))
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@kernel("SequenceConstruct", opsets=(11, None))
def sequence_construct(*tensors: Array) -> list[Array]:
    require_same_type(**{f"input {index}": tensor for index, tensor in enumerate(tensors)})
    return list(tensors)


@kernel("SequenceLength", opsets=(11, None))
def sequence_length(sequence: list[Array], /) -> Array:
    return np.array(_get_length(sequence), np.int64)


@kernel("SequenceAt", opsets=(11, None))
def sequence_at(sequence: list[Array], position: Array, /) -> Array:
    return sequence[_resolve_position(sequence, position)]


@kernel("SequenceInsert", opsets=(11, None))
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None, /) -> list[Array]:
    index = _resolve_position(sequence, position, extra_positions=1)
    require_same_type(input_sequence=sequence[0] if sequence else None, tensor=tensor)
    return [*sequence[:index], tensor, *sequence[index:]]


@kernel("SequenceErase", opsets=(11, None))
def sequence_erase(sequence: list[Array], position: Array | None = None, /) -> list[Array]:
    index = _resolve_position(sequence, position)
    return sequence[:index] + sequence[index + 1 :]


@kernel("SplitToSequence", opsets=(11, None))
def split_to_sequence(
    x: Array, split: Array | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    leading_slices = (slice(None),) * axis
    if split is None and not keepdims:
        return [np.moveaxis(x, axis, 0)[index, ...] for index in range(size)]
    if split is None or (split.ndim == 0 and split > 0):
        chunk_size = 1 if split is None else int(split)
        return [
            x[(*leading_slices, slice(start, start + chunk_size))] for start in range(0, size, chunk_size)
        ]
    if split.ndim != 1 or np.any(split < 0) or sum(split.tolist()) != size:
        raise KernelError(
            f"split is {split.tolist()}, but axis {axis} has size {size}.",
            "Give one positive length, or lengths that add up to that size.",
        )
    return np.split(x, np.cumsum(split), axis)[:-1]


@kernel("ConcatFromSequence", opsets=(11, None))
def concat_from_sequence(sequence: list[Array], /, *, axis: int, new_axis: int = 0) -> Array:
    if not _get_length(sequence):
        raise KernelError("the sequence is empty.", "Give it at least one tensor.")
    check_tensor_size((sum(x.size for x in sequence),), sequence[0].itemsize)
    axis = normalize_axis(axis, sequence[0].ndim + bool(new_axis))
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@kernel("SequenceMap", opsets=(17, None))
def sequence_map(
    sequence: list[Array], /, *others: Array | list[Array], body: Body
) -> tuple[list[Array], ...]:
    length = _get_length(sequence)
    require_arity(body, 1 + len(others), 1)
    columns = [sequence, *(other if isinstance(other, list) else [other] * length for other in others)]
    if any(len(column) != length for column in columns):
        raise KernelError(f"the sequences have lengths {list(map(len, columns))}.", "Make them equal.")
    results = [run_iteration(index, body, *row) for index, row in enumerate(zip(*columns, strict=True))]
    return tuple([row[index] for row in results] for index in range(len(body.graph.outputs)))


@kernel("Optional", opsets=(15, None))
def optional(value: Value = None, /, *, type: object = None) -> Value:
    return value


@kernel("OptionalHasElement", opsets=(15, None))
def optional_has_element(value: Value = None, /) -> Array:
    return np.array(value is not None)


@kernel("OptionalGetElement", opsets=(15, None))
def optional_get_element(value: Value, /) -> Value:
    if value is None:
        raise KernelError("the optional is empty.", "Give it a value, or test it with OptionalHasElement.")
    return value
