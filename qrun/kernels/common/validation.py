"""Checks of inputs and attributes that many kernels share."""

from collections.abc import Collection

import numpy as np

from qrun.errors import KernelError
from qrun.numerics.tensor_like import Array, TensorLike


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    """Return `axis` in the range [0, rank). `name` identifies it in the error message."""
    if not -rank <= axis < rank:
        remedy = (
            f"Set {name} between {-rank} and {rank - 1}." if rank else "Give the tensor at least one axis."
        )
        raise KernelError(f"{name} {axis} is out of range for a tensor of rank {rank}.", remedy)
    return axis % rank


def require_same_type(**tensors: TensorLike | None) -> None:
    """Raise KernelError unless all `tensors` have the same dtype. None is skipped."""
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    if len(set(dtypes.values())) > 1:
        description = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise KernelError(
            f"the types must be equal, but {description}.", "Store them in one type, or insert a Cast."
        )


def require_8bit(**tensors: TensorLike) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (np.uint8, np.int8):
            raise KernelError(f"{name} is {tensor.dtype}.", f"Quantize {name} to uint8 or int8.")


def as_scalar[Tensor: (Array, TensorLike)](value: Tensor, name: str) -> Tensor:
    """Return the one-element tensor `value` with rank 0. `name` identifies it in the error message."""
    if value.size != 1:
        raise KernelError(f"{name} has shape {list(value.shape)}.", f"Give {name} a single value.")
    return value.reshape(())


def validate_choice(value: str, name: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise KernelError(f"{name} is {value!r}.", f"Set it to one of {', '.join(choices)}.")
    return value
