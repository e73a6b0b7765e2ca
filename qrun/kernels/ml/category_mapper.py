"""CategoryMapper, the one ai.onnx.ml operator on tensors that onnx.reference lacks."""

from collections.abc import Sequence

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.registry import kernel
from qrun.numerics.tensor_like import Array


@kernel("CategoryMapper", domain="ai.onnx.ml")
def category_mapper(
    x: Array,
    /,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if len(cats_int64s) != len(cats_strings):
        raise KernelError(
            "cats_int64s and cats_strings differ in length.", "Give one number for each string."
        )
    if x.dtype.kind == "O":
        return _map_elements(x, dict(zip(cats_strings, cats_int64s, strict=True)), default_int64, np.int64)
    return _map_elements(x, dict(zip(cats_int64s, cats_strings, strict=True)), default_string, object)


def _map_elements[Key, Result](x: Array, table: dict[Key, Result], default: Result, dtype: type) -> Array:
    return np.array([table.get(key, default) for key in x.flat], dtype).reshape(x.shape)
