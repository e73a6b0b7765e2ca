"""The matrix product of attention heads, and the band of keys that a causal or window mask leaves."""

from collections.abc import Callable
from typing import NamedTuple

from qrun.numerics.dispatch import primitive
from qrun.numerics.matmul_conv import matmul
from qrun.numerics.tensor_like import TensorLike


class Band(NamedTuple):
    """The keys j that query i attends to: `i + offset - left <= j <= i + offset + right`.

    A `left` or `right` of -1 leaves that side unbounded. `offset` may be symbolic.
    """

    offset: int
    left: int = -1
    right: int = -1


@primitive
def matmul_grouped_heads(a: TensorLike, b: TensorLike, band: Band | None = None) -> TensorLike:
    """Return `a @ b` for [batch, head, row, column] tensors, where `b` may have fewer heads than `a`.

    `band` does not change the result. It states that `a` is a softmax of scores that are -inf outside the
    band, with zeros for a row that has no other score, so the native backend need not compute those.
    """
    return multiply_stacked_heads(matmul, a, b)


def multiply_stacked_heads(
    multiply: Callable[[TensorLike, TensorLike], TensorLike], a: TensorLike, b: TensorLike
) -> TensorLike:
    """Call `multiply` with the heads of `a` that share a head of `b` stacked as rows, to read `b` once."""
    batch_size, head_count, row_count, k = a.shape
    kv_head_count = b.shape[1]
    if kv_head_count == head_count:
        return multiply(a, b)
    y = multiply(a.reshape(batch_size, kv_head_count, head_count // kv_head_count * row_count, k), b)
    return y.reshape(batch_size, head_count, row_count, b.shape[3])
