"""GroupedMatMul, which multiplies each row by the weight matrices of the groups (experts) selected for it."""

import numpy as np

from qrun.errors import KernelError
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.tensor_like import Array


@kernel("GroupedMatMul", opsets=(29, None))
def grouped_matmul(
    x: Array, weights: Array, group_indices: Array, bias: Array | None = None, /, *, transB: int = 0
) -> Array:
    require_same_type(input=x, weights=weights, bias=bias)
    input_shapes = [list(tensor.shape) for tensor in (x, weights, group_indices, bias) if tensor is not None]
    weights = weights.swapaxes(-1, -2) if transB else weights
    if (
        (x.ndim, weights.ndim, group_indices.ndim) != (2, 3, 2)
        or x.shape != (len(group_indices), weights.shape[1])
        or (bias is not None and bias.shape != weights.shape[::2])
    ):
        raise KernelError(
            f"the inputs have shapes {input_shapes}.",
            "Give input [M, K], weights [G, K, N] or with transB [G, N, K], "
            "group_indices [M, S] and bias [G, N].",
        )
    check_tensor_size(shape := (*group_indices.shape, weights.shape[2]), 4)
    y = np.empty(shape, x.dtype)
    for group in np.unique(group_indices):
        if not 0 <= group < len(weights):
            raise KernelError(
                f"group_indices contains {group}.", f"Keep them between 0 and {len(weights) - 1}."
            )
        rows, slots = np.nonzero(group_indices == group)
        product = matmul(to_compute_dtype(x[rows]), to_compute_dtype(weights[group]))
        y[rows, slots] = product if bias is None else product + to_compute_dtype(bias[group])
    return y
