"""Lower the matrix multiplication and convolution primitives, by selecting an algorithm for each."""

import math
from collections.abc import Sequence

import numpy as np

from qrun.compiler.codegen.isa_overrides import round_and_saturate_specialized
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.contractions import BlockFormat, Gemm
from qrun.compiler.ir.microkernels import CHUNK_BYTES, PACKING_LOAD_BYTES, GemmMicrokernel, get_microkernels
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor
from qrun.compiler.lowering.convolution import (
    build_depthwise,
    build_implicit_gemm,
    build_winograd,
    can_use_depthwise,
    merge_groups,
)
from qrun.compiler.lowering.gemm import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    build_gemm,
    has_k_tail,
    is_scalar_shape,
    require_contiguous,
)
from qrun.compiler.lowering.zero_points import (
    apply_zero_point_correction,
    convert_activations,
    convert_signedness,
    convert_to_int16,
    get_stored_dtype,
    subtract_zero_point,
    widen_for_sums,
)
from qrun.compiler.packing.blocks import pack_blocks, select_scale_bytes
from qrun.compiler.packing.native_loop import PackingTarget
from qrun.compiler.packing.weights import compute_column_sums, is_constant_zero
from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.matmul_conv import convolve_by_bytes
from qrun.numerics.reductions import reduce_sum
from qrun.numerics.shape_ops import broadcast_shapes, make_size_scalar
from qrun.numerics.tensor_like import Array, TensorLike
from qrun.numerics.windows import Window, extract_windows

_MIN_BOUNDED_SIZE = 32
"""With a smaller K or fewer columns, packing the activations costs more than a bounded microkernel saves."""


_MIN_SPARSE_K = 2048
_MIN_SPARSE_COLUMNS = 256
"""The sparse microkernel pays if under 40% of the activations are nonzero, as in a network's deep layers."""
_MAX_SPARSE_K = 8192
"""The sparse microkernel's 16-bit indices reach this far."""


def _is_rectified(x: TracedTensor) -> bool:
    """Return whether `x`, whose zero point is its minimum, was quantized in this trace, as after a ReLU."""
    pending = [x]
    while pending:
        x = pending.pop()
        if x.is_signedness_toggle or isinstance(x.operation, op.Reshape | op.Transpose | op.Concatenate):
            pending += x.operands
        elif x.elementwise_function is not round_and_saturate_specialized:
            return False
    return True


def _select_int8_microkernel(
    a: TracedTensor,
    a_zero_point: TensorLike,
    w: TensorLike,
    k_shape: Sequence[IntLike],
    column_count: IntLike,
) -> GemmMicrokernel | None:
    """Return the microkernel for 8-bit operands, or None if they should be widened to int16.

    `k_shape` is the channel count, followed by the shape of any convolution kernel.
    """
    table = get_microkernels(a.trace.isa)
    if table.int8 is None or not table.int8.is_bounded:
        return table.int8
    if not (isinstance(w, np.ndarray) and is_scalar_shape(a_zero_point.shape)):
        return None
    # The patches of few channels are slow to gather, so their size counts as that of one pixel.
    k_size = math.prod(k_shape) if k_shape[0] >= CHUNK_BYTES else k_shape[0]
    if k_size < _MIN_BOUNDED_SIZE or column_count < _MIN_BOUNDED_SIZE:
        return None
    if not is_constant_zero(convert_signedness(a_zero_point, np.uint8)):
        return table.centered_int8
    is_sparse = (
        _MIN_SPARSE_K <= k_size <= _MAX_SPARSE_K
        and column_count >= _MIN_SPARSE_COLUMNS
        and k_shape[0] % PACKING_LOAD_BYTES == 0
        and _is_rectified(a)
    )
    return table.sparse_int8 if is_sparse else table.int8


def _build_matmul(
    a: TracedTensor,
    a_zero_point: TensorLike | None,
    b: TensorLike,
    b_zero_point: TensorLike | None,
    microkernel: GemmMicrokernel,
) -> TracedTensor:
    """Return the `Gemm` for `a` [..., M, K] times `b` [..., K, N]."""
    batch_shape = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if a.shape[-1] != b.shape[-2]:
        raise op.UntraceableError(f"a matmul of shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype != FLOAT32:
        k_size = b.shape[-2] if microkernel.is_bounded else a.shape[-1]
        a = require_contiguous(a, -1, allow_overread=has_k_tail(k_size, microkernel))
    new_batch_axes = (None,) * (len(batch_shape) + 2 - b.ndim)
    if b_zero_point is not None and b_zero_point.ndim:
        b_zero_point = b_zero_point[..., None, None, :, :]
    return build_gemm(
        a[..., None, :],
        a_zero_point,
        b[(*new_batch_axes, ..., None, None, slice(None), slice(None))],
        b_zero_point,
        shape=(*batch_shape, a.shape[-2], b.shape[-1]),
        vector_axis=len(batch_shape) + 1,
        microkernel=microkernel,
    )


def lower_matmul(trace: Trace, a: TensorLike, b: TensorLike) -> TracedTensor:
    if not a.dtype == b.dtype == FLOAT32:
        raise op.UntraceableError(f"a matmul of {a.dtype} and {b.dtype}")
    return _build_matmul(trace.as_tensor(a), None, b, None, get_microkernels(trace.isa).float32)


def lower_integer_matmul(
    trace: Trace, a: TensorLike, a_zero_point: TensorLike, b: TensorLike, b_zero_point: TensorLike
) -> TracedTensor:
    """Return the int32 product of `a - a_zero_point` and `b - b_zero_point`.

    If the ISA can multiply 8-bit values, the zero points become corrections in the epilogue. Otherwise they
    are subtracted first, and the GEMM multiplies int16 values.
    """
    a = trace.as_tensor(a)
    if isinstance(b_zero_point, TracedTensor):
        b = trace.as_tensor(b)
    int16_microkernel = get_microkernels(trace.isa).int16
    if a.itemsize == 2:
        a, a_zero_point = convert_to_int16(a, a_zero_point)
        accumulator = _build_matmul(a, None, b, b_zero_point, int16_microkernel)
    else:
        microkernel = _select_int8_microkernel(a, a_zero_point, b, b.shape[-2:-1], b.shape[-1])
        if microkernel is None:
            return _build_matmul(
                subtract_zero_point(a, a_zero_point), None, b, b_zero_point, int16_microkernel
            )
        a, a_zero_point = convert_activations(a, a_zero_point, get_stored_dtype(microkernel))
        signed_b_zero_point = convert_signedness(b_zero_point, INT8)
        row_sums = None
        if not is_constant_zero(signed_b_zero_point):
            row_sums = reduce_sum(widen_for_sums(a, a_zero_point, microkernel), (a.ndim - 1,))
        accumulator = _build_matmul(a, a_zero_point, b, None, microkernel)
        if row_sums is not None:
            accumulator = apply_zero_point_correction(accumulator, signed_b_zero_point, row_sums)
        if microkernel.subtracts_zero_point:
            return accumulator
    if is_constant_zero(a_zero_point):
        return accumulator
    column_sums = get_cached_transform(compute_column_sums, b, b_zero_point, k_axes=(b.ndim - 2,))
    return apply_zero_point_correction(accumulator, a_zero_point, column_sums)


def lower_convolution(trace: Trace, x: TensorLike, w: TensorLike, window: Window, group: int) -> TracedTensor:
    if not x.dtype == w.dtype == FLOAT32:
        raise op.UntraceableError(f"a convolution of {x.dtype} and {w.dtype}")
    zero = np.zeros((), FLOAT32)
    if can_use_depthwise(w, group):
        return build_depthwise(trace.as_tensor(x), zero, w, None, window, FLOAT32)
    microkernel = get_microkernels(trace.isa).float32
    return build_implicit_gemm(trace.as_tensor(x), zero, w, None, window, group, microkernel)


def lower_integer_convolution(
    trace: Trace,
    x: TensorLike,
    x_zero_point: TensorLike,
    w: TensorLike,
    w_zero_point: TensorLike,
    window: Window,
    group: int,
) -> TracedTensor:
    """Return the int32 convolution of `x - x_zero_point` with `w - w_zero_point`.

    The first applicable algorithm is used: Winograd, depthwise, an 8-bit GEMM, or an int16 GEMM.
    """
    x = trace.as_tensor(x)
    isa = trace.isa
    int16_microkernel = get_microkernels(isa).int16
    per_channel_shape = (-1, *[1] * len(window.kernel_shape))
    if isinstance(w_zero_point, TracedTensor):
        w = trace.as_tensor(w)
    w_zero_point = w_zero_point.reshape(*per_channel_shape, 1)
    w, group = merge_groups(isa, w, w_zero_point, group)
    signed_w_zero_point = convert_signedness(w_zero_point, INT8)
    is_symmetric = is_constant_zero(signed_w_zero_point)
    if x.itemsize == 2:
        if can_use_depthwise(w, group):  # The depthwise microkernel reads bytes.
            return trace.as_tensor(convolve_by_bytes(x, x_zero_point, w, w_zero_point, window, group))
        x, x_zero_point = convert_to_int16(x, x_zero_point)
        accumulator = build_implicit_gemm(x, x_zero_point, w, w_zero_point, window, group, int16_microkernel)
    elif group == 1 and (winograd := build_winograd(x, x_zero_point, w, w_zero_point, window)) is not None:
        accumulator = winograd
        x_zero_point = convert_signedness(x_zero_point, np.uint8)
    elif can_use_depthwise(w, group):  # The microkernel widens the activations if the weights are int16.
        x, x_zero_point = convert_activations(x, x_zero_point, np.uint8)
        weight_dtype = INT8 if isa.has_vnni and is_symmetric else INT16
        accumulator = build_depthwise(x, x_zero_point, w, w_zero_point, window, weight_dtype)
    else:
        microkernel = _select_int8_microkernel(x, x_zero_point, w, w.shape[1:], w.shape[0] // group)
        if microkernel is None or (group > 1 and not is_symmetric):
            x = subtract_zero_point(x, x_zero_point)
            zero = np.zeros((), INT16)
            return build_implicit_gemm(x, zero, w, w_zero_point, window, group, int16_microkernel)
        x, x_zero_point = convert_activations(x, x_zero_point, get_stored_dtype(microkernel))
        patch_sums = None if is_symmetric else _compute_patch_sums(x, x_zero_point, window, microkernel)
        accumulator = build_implicit_gemm(x, x_zero_point, w, None, window, group, microkernel)
        if patch_sums is not None:
            signed_w_zero_point = signed_w_zero_point.reshape(per_channel_shape)
            accumulator = apply_zero_point_correction(accumulator, signed_w_zero_point, patch_sums)
        if microkernel.subtracts_zero_point:
            return accumulator
    if is_constant_zero(x_zero_point):
        return accumulator
    filter_sums = get_cached_transform(compute_column_sums, w, w_zero_point, k_axes=tuple(range(1, w.ndim)))
    return apply_zero_point_correction(accumulator, x_zero_point, filter_sums.reshape(per_channel_shape))


def _compute_patch_sums(
    x: TracedTensor, x_zero_point: TensorLike, window: Window, microkernel: GemmMicrokernel
) -> TensorLike:
    """Return the int32 sum over the channels and each window of the values that `microkernel` multiplies."""
    padding_value = np.zeros((), INT32) if microkernel.subtracts_zero_point else x_zero_point.astype(INT32)
    fill = padding_value * make_size_scalar(x.shape[1], INT32)
    patches = extract_windows(reduce_sum(widen_for_sums(x, x_zero_point, microkernel), (1,)), window, fill)
    return reduce_sum(patches, tuple(range(x.ndim, patches.ndim))).reshape(patches.shape[: x.ndim])


def lower_block_matmul(
    trace: Trace,
    a: TensorLike,
    a_scales: TensorLike,
    w: Array,
    w_scales: Array,
    w_zero_points: Array | None,
    bits: int,
) -> TracedTensor:
    """Return the float32 product of int8 `a` [M, blocks, block size] and `w` [N, blocks, packed bytes]."""
    if not all(isinstance(x, np.ndarray | None) for x in (w, w_scales, w_zero_points)):
        raise op.UntraceableError("block-quantized weights that are not constant")
    if (
        a.shape[1:] != (w.shape[1], w.shape[2] * 8 // bits)
        or a.shape[2] % 16
        or w_scales.shape != w.shape[:2]
    ):
        raise op.UntraceableError(f"a block matmul of shapes {list(a.shape)} and {list(w.shape)}")
    table = get_microkernels(trace.isa)
    microkernel = table.block_int8 if bits == 8 else table.block_int4
    tile_shape = microkernel.select_tile_shape(trace.isa, w.shape[0])
    scale_bytes = get_cached_transform(select_scale_bytes, w_scales)
    packed = get_cached_transform(
        pack_blocks,
        w,
        w_scales,
        w_zero_points,
        target=PackingTarget(trace.isa, trace.thread_count),
        bits=bits,
        nr=tile_shape.panel_registers * trace.isa.lanes,
        scale_bytes=scale_bytes,
        activation_bytes=microkernel.activation_dtype.itemsize,
    )
    # The microkernel multiplies these by each block's zero point. The default zero point is folded in here.
    negated_sums = reduce_sum(a.astype(INT32), (2,)) * (-(2 ** (bits - 1)) if w_zero_points is None else -1)
    activations, scales, sums = (
        require_contiguous(trace.as_tensor(x), -1, dense=True)[:, None]
        for x in (a.astype(microkernel.activation_dtype), a_scales, negated_sums)
    )
    block_format = BlockFormat(
        size=a.shape[2], bits=max(4, bits), scale_bytes=scale_bytes, has_zero_points=w_zero_points is not None
    )
    gemm = Gemm(
        vector_axis=1,
        microkernel=microkernel,
        tile_shape=tile_shape,
        k_rank=2,
        thread_count=trace.thread_count,
        block_format=block_format,
    )
    operands = (activations, trace.as_tensor(packed[None, None]), scales, sums)
    return TracedTensor(trace, gemm, operands, (a.shape[0], w.shape[0]), FLOAT32)
