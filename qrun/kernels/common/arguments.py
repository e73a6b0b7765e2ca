"""Parsing and validation of shapes and axes that reach a kernel as small tensors or as attributes."""

from collections.abc import Sequence

from qrun.errors import KernelError
from qrun.kernels.common.validation import normalize_axis
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike


def to_int_list(values: TensorLike | Sequence[int] | None, name: str) -> list[int]:
    """Return an attribute or an integer tensor as a list, which is empty if `values` is None."""
    if values is None or isinstance(values, Sequence):
        return list(values or ())
    if values.dtype.kind not in "iu" or values.ndim > 1:
        raise KernelError(
            f"{name} is {values.dtype} of shape {list(values.shape)}.", f"Give {name} as an int64 vector."
        )
    return list(values.tolist()) if values.ndim else [values.item()]


def to_size_list(values: TensorLike | Sequence[int], name: str) -> list[int]:
    """Return `values` as a list of integers, and reject negative ones."""
    result = to_int_list(values, name)
    if any(size < 0 for size in result):
        raise KernelError(f"{name} is {result}.", f"Give {name} values of 0 or more.")
    return result


def normalize_axes(values: TensorLike | Sequence[int] | None, rank: int, name: str = "axes") -> list[int]:
    """Return `values` as non-negative axes in their original order, and reject duplicates."""
    requested = to_int_list(values, name)
    axes = [normalize_axis(int(axis), rank, name) for axis in requested]
    if len(set(axes)) < len(axes):
        raise KernelError(f"{name} is {requested}, which repeats an axis.", "Name each axis once.")
    return axes


def require_broadcast_to(shape: Sequence[int], **tensors: TensorLike | None) -> None:
    """Raise KernelError unless each tensor broadcasts unidirectionally to `shape`. None is skipped."""
    for name, tensor in tensors.items():
        if tensor is not None and broadcast_shapes(shape, tensor.shape) != tuple(shape):
            raise KernelError(
                f"{name} has shape {list(tensor.shape)}, which would enlarge the input's {list(shape)}.",
                f"Give {name} dimensions that are 1 or equal the input's trailing dimensions.",
            )
