"""MatMul and Gemm, and the operand handling that their quantized variants share."""

from collections.abc import Callable

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics import matmul_conv
from qrun.numerics.dispatch import to_compute_dtype
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike


def promote_to_matrices(
    a: TensorLike, b: TensorLike
) -> tuple[TensorLike, TensorLike, Callable[[TensorLike], TensorLike]]:
    """Validate matmul operands, and promote vectors to matrices.

    Return both operands with rank 2 or more, and a function that removes the added axes from their product.
    """
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise KernelError(
            f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied.",
            "The last size of the left operand must equal the second to last of the right one.",
        )
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    check_tensor_size(shape, 4)
    if rows and columns:
        return a, b, lambda y: y
    return a if rows else a[None], b if columns else b[:, None], lambda y: y.reshape(shape)


def _multiply_matrices(a: TensorLike, b: TensorLike) -> TensorLike:
    """Return `a @ b`: for floats in the compute dtype, and for integers with wraparound, on NumPy only."""
    if is_float(a.dtype):
        return matmul_conv.matmul(to_compute_dtype(a), to_compute_dtype(b))
    return matmul_conv.wrapping_matmul(np.asarray(a), np.asarray(b))


def transpose_operands(
    a: TensorLike, b: TensorLike, transpose_a: int, transpose_b: int
) -> tuple[TensorLike, TensorLike]:
    """Return the rank-2 operands of a Gemm, each transposed if its flag is set."""
    if a.ndim != 2 or b.ndim != 2:
        raise KernelError(f"A has shape {list(a.shape)} and B {list(b.shape)}.", "Give both rank 2.")
    return promote_to_matrices(a.T if transpose_a else a, b.T if transpose_b else b)[:2]


def add_bias(y: TensorLike, bias: TensorLike) -> TensorLike:
    """Return `y + bias`, where `bias` must broadcast unidirectionally to the shape of `y`."""
    if broadcast_shapes(y.shape, bias.shape) != y.shape:
        raise KernelError(
            f"the bias has shape {list(bias.shape)}, but the product has {list(y.shape)}.",
            "Give the bias a shape that broadcasts to the product's.",
        )
    return y + bias


@kernel("MatMul", traceable=True)
def matmul(a: TensorLike, b: TensorLike, /) -> TensorLike:
    require_same_type(A=a, B=b)
    a, b, remove_added_axes = promote_to_matrices(a, b)
    y = _multiply_matrices(a, b)
    return remove_added_axes(y if y.dtype == a.dtype else y.astype(a.dtype))


@kernel("Gemm", traceable=True)
def gemm(
    a: TensorLike,
    b: TensorLike,
    c: TensorLike | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> TensorLike:
    require_same_type(A=a, B=b, C=c)
    if b.ndim != 2:
        raise KernelError(f"B has shape {list(b.shape)}.", "Give it rank 2.")
    a, b, remove_added_axes = promote_to_matrices(
        a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b
    )
    y = remove_added_axes(_multiply_matrices(a, b))
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        c = to_compute_dtype(c) if is_float(c.dtype) else c
        y = add_bias(y, c if beta == 1 else c * beta)
    return y if y.dtype == a.dtype else y.astype(a.dtype)
