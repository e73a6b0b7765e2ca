"""Lower a matrix product whose left operand is a softmax of another product to one attention launch.

Each product of two computed tensors is first lowered on its own, and remembers its `factors`. If the second
product is fused, nothing uses the scores and probabilities, so they are not scheduled.
"""

import functools
from typing import NamedTuple

import numpy as np

from qrun.compiler.codegen.attention import Attention, plan_attention, select_tiling
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.symbolic_shapes import get_size_hint
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor, convert_dtype
from qrun.compiler.lowering import contractions
from qrun.compiler.lowering.attention_chain import ExpressionBuilder, find_score_chain, have_equal_sizes
from qrun.compiler.lowering.gemm import require_contiguous
from qrun.compiler.lowering.loop_nest import record_loop_nest
from qrun.compiler.lowering.zero_points import subtract_zero_point
from qrun.numerics.attention import Band, multiply_stacked_heads
from qrun.numerics.quantization import dequantize
from qrun.numerics.tensor_like import TensorLike

_MAX_HEAD_SIZE = 512
"""Above this, one panel of keys exceeds the level 1 cache, and separate GEMMs are faster."""
_CONVERSIONS = (convert_dtype, dequantize, np.multiply, np.divide)


class _Matrix(NamedTuple):
    """Keys or values: `source` [..., key, feature] after the elementwise `conversions`, in order."""

    source: TracedTensor
    conversions: list[TracedTensor]


def lower_matmul(trace: Trace, a: TensorLike, b: TensorLike) -> TracedTensor:
    if (fused := _fuse_attention(a, b, None)) is not None:
        return fused
    return _record_factors(contractions.lower_matmul(trace, a, b), a, b)


def lower_grouped_matmul(
    trace: Trace, a: TensorLike, b: TensorLike, band: Band | None = None
) -> TracedTensor:
    if (fused := _fuse_attention(a, b, band)) is not None:
        return fused
    product = multiply_stacked_heads(functools.partial(contractions.lower_matmul, trace), a, b)
    return _record_factors(trace.as_tensor(product), a, b)


def lower_integer_matmul(
    trace: Trace, a: TensorLike, a_zero_point: TensorLike, b: TensorLike, b_zero_point: TensorLike
) -> TracedTensor:
    # Attention multiplies int16 values, which takes ARM four times as many instructions as its 8-bit product.
    is_slower = trace.isa.family == "arm" and trace.isa.has_int8_dot_product
    if is_slower or not isinstance(b, TracedTensor) or a.itemsize != 1:
        return contractions.lower_integer_matmul(trace, a, a_zero_point, b, b_zero_point)
    factors = (subtract_zero_point(trace.as_tensor(a), a_zero_point), subtract_zero_point(b, b_zero_point))
    if (fused := _fuse_attention(*factors, None)) is not None:
        return fused
    return _record_factors(
        contractions.lower_integer_matmul(trace, a, a_zero_point, b, b_zero_point), *factors
    )


def _record_factors(product: TracedTensor, a: TensorLike, b: TensorLike) -> TracedTensor:
    if isinstance(b, TracedTensor):  # Constant weights are packed ahead of time, for a faster GEMM.
        product.factors = (product.trace.as_tensor(a), b)
    return product


def _find_source(x: TracedTensor, *, is_transposed: bool) -> _Matrix:
    """Return the stored tensor from which `x` is converted by scalars, so that no copy of it is needed."""
    source = x
    conversions = []
    axes = list(range(x.ndim))
    result = _Matrix(x.swapaxes(-1, -2) if is_transposed else x, [])
    if is_transposed:
        axes[-2:] = axes[:-3:-1]
    while True:
        if isinstance(source.operation, op.Transpose):
            axes = [source.operation.axes[axis] for axis in axes]
        elif (
            source.elementwise_function in _CONVERSIONS
            and all(
                get_size_hint(operand.size) == 1 and operand.ndim < 2 and operand.constant is not None
                for operand in source.operands[1:]
            )
            and source.ndim == source.operands[0].ndim
        ):
            conversions.append(source)
        else:
            break
        source = source.operands[0]
    # The launch that computes an elementwise source applies the conversions at no cost.
    if isinstance(source.operation, op.Elementwise | op.Contraction) or source.dtype == np.bool_:
        return result
    return _Matrix(source.transpose(axes), conversions[::-1])


def _find_shared_heads(x: TracedTensor) -> TracedTensor:
    """Return the tensor whose heads `x` repeats, as exporters write grouped-query attention, or else `x`."""
    if not isinstance(x.operation, op.Reshape) or x.ndim != 4:
        return x
    repeated = x.operands[0]
    if type(repeated.operation) is not op.View or len(repeated.operands) != 1 or repeated.ndim != 5:
        return x
    unsqueezed = repeated.operands[0]
    batch_size, head_count, group_size, *matrix_shape = repeated.shape
    if not (
        have_equal_sizes(unsqueezed.shape, (batch_size, head_count, 1, *matrix_shape))
        and have_equal_sizes(x.shape, (batch_size, head_count * group_size, *matrix_shape))
    ):
        return x
    shared = unsqueezed.operands[0] if isinstance(unsqueezed.operation, op.Reshape) else unsqueezed
    return shared.reshape(batch_size, head_count, *matrix_shape)


def _add_head_axis(x: TracedTensor) -> TracedTensor:
    return x if x.ndim > 2 else x[None]


def _fuse_attention(probabilities: TensorLike, v: TensorLike, band: Band | None) -> TracedTensor | None:
    """Return `probabilities @ v` as the result of an attention launch, or None if it has another form."""
    if not (isinstance(probabilities, TracedTensor) and isinstance(v, TracedTensor)):
        return None
    if probabilities.dtype != v.dtype or v.dtype not in (np.float32, np.int16) or v.ndim > probabilities.ndim:
        return None
    if get_size_hint(v.shape[-1]) > _MAX_HEAD_SIZE or (chain := find_score_chain(probabilities)) is None:
        return None
    assert chain.product.factors is not None
    q, transposed_k = chain.product.factors
    *score_batch, query_count, key_count = chain.product.shape
    if get_size_hint(key_count) == 1 or get_size_hint(q.shape[-1]) > _MAX_HEAD_SIZE:
        return None
    if v.shape[-2] != key_count or (q.dtype == np.int16 and q.shape[-1] % 2):
        return None
    keys = _find_source(transposed_k, is_transposed=True)
    values = _find_source(v, is_transposed=False)
    k = keys.source
    v = values.source
    batch_shape = chain.shape[:-2]
    result_batch = probabilities.shape[:-2]
    if not (have_equal_sizes(score_batch, batch_shape) and have_equal_sizes(result_batch, batch_shape)):
        # The exporter merges the batch and head axes for the products, and splits them for a mask.
        expected_batches = ((q, score_batch), (k, score_batch), (v, result_batch))
        if not all(have_equal_sizes(x.shape[:-2], batch) for x, batch in expected_batches):
            return None
        q, k, v = (x.reshape(*batch_shape, *x.shape[-2:]) for x in (q, k, v))
    q, k, v = map(_add_head_axis, (q, k, v))
    *outer_batch, head_count = batch_shape or (1,)
    shared_k, shared_v = map(_find_shared_heads, (k, v))
    if have_equal_sizes(shared_k.shape[-3:-2], shared_v.shape[-3:-2]):
        k, v = shared_k, shared_v
    # Each axis of v is 1 or that of the scores, as for k, except that a head may serve a group of queries.
    if not have_equal_sizes(k.shape[-3:-2], v.shape[-3:-2]) or not all(
        size == 1 or size == expected
        for size, expected in zip(v.shape[-4::-1], outer_batch[::-1], strict=False)
    ):
        return None
    builder = ExpressionBuilder(chain, [*keys.conversions, *values.conversions])
    if (passes := builder.build_passes()) is None:
        return None
    attention = Attention(
        group_size=1 if head_count == k.shape[-3] else int(head_count // k.shape[-3]),
        passes=passes,
        key_conversion=builder.build_conversion(keys.conversions),
        value_conversion=builder.build_conversion(values.conversions),
    )
    trace = probabilities.trace
    is_integer = probabilities.dtype == np.int16
    tiling = select_tiling(
        trace.isa,
        query_count * attention.group_size,
        pairs_features=q.dtype == np.int16,
        pairs_keys=is_integer,
    )
    if tiling is None:
        return None
    shape = (*outer_batch, head_count, query_count, v.shape[-1])
    (result,) = record_loop_nest(
        trace,
        functools.partial(plan_attention, attention, tiling, band),
        [*map(require_contiguous, (q, k, v)), *builder.side_inputs],
        [op.ResultType(shape, np.dtype(np.int32 if is_integer else np.float32))],
        fused_tensors=chain.tensors,
        prefix_operands=(1, 2) if tiling.is_streamed else (),
    )
    return result.reshape(*result_batch, query_count, v.shape[-1])
