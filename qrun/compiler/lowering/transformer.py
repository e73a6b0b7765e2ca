"""The lowerings of a transformer's primitives."""

from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import replace_item
from qrun.compiler.ir.symbolic_shapes import IntLike, guard_equal_or_false
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor
from qrun.compiler.lowering.attention import lower_grouped_matmul, lower_integer_matmul, lower_matmul
from qrun.numerics import attention, cache_buffer, matmul_conv
from qrun.numerics.tensor_like import TensorLike


def _lower_read_cache(trace: Trace, buffer: TracedTensor, length: IntLike) -> TracedTensor:
    axis = buffer.ndim - 2
    view = op.CachePrefix(lambda layout: layout.slice_axis(axis, 0, length))
    return TracedTensor(trace, view, (buffer,), replace_item(buffer.shape, axis, length), buffer.dtype)


def _lower_write_cache(
    trace: Trace, buffer: TracedTensor, present: TensorLike, length: IntLike, token: TensorLike
) -> TracedTensor:
    if not isinstance(buffer.operation, op.InputBuffer):
        raise op.UntraceableError("a cache that is not an input")
    present = trace.as_tensor(present)
    token = trace.as_tensor(token)
    extends_buffer = (
        isinstance(present.operation, op.Concatenate)
        and present.operation.axis == buffer.ndim - 2
        and isinstance((past := present.operands[0]).operation, op.CachePrefix)
        and past.operands[0] is buffer
        and guard_equal_or_false(past.shape[-2], length)
    )
    target = buffer.operation.layout.slice_axis(buffer.ndim - 2, 0, present.shape[-2])
    store = TracedTensor(trace, op.CacheStore(target, length, extends_buffer), (present,), (), token.dtype)
    return TracedTensor(trace, op.View(lambda layout: layout), (token, store), token.shape, token.dtype)


LOWERINGS: dict[object, op.ArrayFunction] = {
    matmul_conv.matmul: lower_matmul,
    matmul_conv.integer_matmul: lower_integer_matmul,
    attention.matmul_grouped_heads: lower_grouped_matmul,
    cache_buffer.read_cache: _lower_read_cache,
    cache_buffer.write_cache: _lower_write_cache,
}
