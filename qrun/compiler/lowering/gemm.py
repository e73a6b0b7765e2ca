"""Record a `Gemm`: select its microkernel and tile shape, and pack its weights."""

from collections.abc import Sequence

import numpy as np

from qrun.compiler.codegen.gemv import plan_gemv
from qrun.compiler.codegen.loops import may_have_tail
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.contractions import Gemm
from qrun.compiler.ir.layout import make_axis_order
from qrun.compiler.ir.microkernels import LANE_BYTES, PACKING_LOAD_BYTES, GemmMicrokernel
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, get_size_hint
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.compiler.lowering.loop_nest import record_loop_nest
from qrun.compiler.packing.byte_panels import pack_byte_panels
from qrun.compiler.packing.native_loop import PackingTarget
from qrun.compiler.packing.sparse_panels import pack_sparse_panels
from qrun.compiler.packing.weights import pack_panels
from qrun.memory.constant_cache import get_cached_transform
from qrun.numerics.tensor_like import TensorLike

INT8: np.dtype = np.dtype(np.int8)
INT16: np.dtype = np.dtype(np.int16)
INT32: np.dtype = np.dtype(np.int32)
FLOAT32: np.dtype = np.dtype(np.float32)
_MIN_PACKING_ROWS = 128
_MIN_PACKING_ELEMENTS = 256 * 256
"""Float weights that vary are packed from this size on, as the rows of a panel can alias in the cache."""


def require_contiguous(
    x: TracedTensor, axis: int = -1, *, dense: bool = False, allow_overread: bool = False
) -> TracedTensor:
    """Return `x` with `axis` contiguous in memory. See `RequireLayout` for the options."""
    order = make_axis_order(x.ndim, axis % x.ndim)
    result = TracedTensor(x.trace, op.RequireLayout(order, dense, allow_overread), (x,), x.shape, x.dtype)
    return x.trace.deduplicate_tensor(result, order, dense, allow_overread)


def is_scalar_shape(shape: Sequence[IntLike]) -> bool:
    """Return whether every size of `shape` is the constant 1."""
    return all(not isinstance(size, SymInt) and size == 1 for size in shape)


def get_accumulator_dtype(weight_dtype: np.dtype) -> np.dtype:
    return FLOAT32 if weight_dtype == FLOAT32 else INT32


def _should_pack(a: TracedTensor, w: TracedTensor) -> bool:
    """Return whether the float matmul of `a` [..., M, 1, K] reuses `w` enough to pack it in every run."""
    element_count = get_size_hint(w.shape[-2]) * get_size_hint(w.shape[-1])
    return get_size_hint(a.shape[-3]) >= _MIN_PACKING_ROWS and element_count >= _MIN_PACKING_ELEMENTS


def build_gemm(
    a: TracedTensor,
    a_zero_point: TensorLike | None,
    w: TensorLike,
    w_zero_point: TensorLike | None,
    *,
    shape: Sequence[IntLike],
    vector_axis: int,
    microkernel: GemmMicrokernel,
    skips_zeros: bool = False,
) -> TracedTensor:
    """Return a `Gemm` of result `shape`, with `w` packed for `microkernel`.

    `a` has the axes that `Gemm` specifies. `w` is [..., *K, N], with leading axes that align with `shape`.
    `a_zero_point` is subtracted only if `microkernel` does that, and `w_zero_point` only from int16 weights.
    """
    trace = a.trace
    column_count = w.shape[-1]
    is_single_row = is_scalar_shape([size for axis, size in enumerate(shape) if axis != vector_axis])
    tile_shape = microkernel.select_tile_shape(trace.isa, column_count, is_single_row)
    nr = tile_shape.panel_registers * trace.isa.lanes
    k_rank = w.ndim - len(shape) - 1
    has_tail = may_have_tail(column_count, nr)
    overlaps_last_panel = (
        isinstance(w, np.ndarray) and has_tail and column_count > nr and not trace.isa.has_mask_registers
    )
    options = {"nr": nr, "k_rank": k_rank, "overlaps_last_panel": overlaps_last_panel}
    target = PackingTarget(trace.isa, trace.thread_count)
    packed: TensorLike
    if isinstance(w, TracedTensor) and w.dtype == FLOAT32 and k_rank == 1 and not _should_pack(a, w):
        packed = require_contiguous(w, -1, allow_overread=has_tail)
    elif microkernel.is_sparse:
        packed = get_cached_transform(pack_sparse_panels, w, target=target, k_rank=k_rank)
    elif isinstance(w, np.ndarray) and microkernel.weight_dtype.itemsize == 1:
        packed = get_cached_transform(pack_byte_panels, w, target=target, microkernel=microkernel, **options)
    else:
        packed = get_cached_transform(
            pack_panels,
            w,
            w_zero_point,
            dtype=microkernel.weight_dtype,
            thread_count=trace.thread_count,
            **options,
        )
        if isinstance(packed, TracedTensor):
            packed = require_contiguous(packed, -1, dense=True)
    operands = [a, trace.as_tensor(packed)]
    if microkernel.subtracts_zero_point:
        assert a_zero_point is not None
        operands.append(trace.as_tensor(a_zero_point))
    if microkernel.is_bounded and is_single_row and is_scalar_shape(a.shape[:-1]):
        operands[:2] = a.reshape(a.shape[-1]), trace.as_tensor(packed.reshape(packed.shape[-3:]))
        operands[2:] = [x.reshape(()) for x in operands[2:]]
        result_type = op.ResultType((column_count,), INT32, dense=True)
        return record_loop_nest(trace, plan_gemv, operands, [result_type])[0].reshape(*shape)
    gemm = Gemm(
        vector_axis=vector_axis,
        microkernel=microkernel,
        tile_shape=tile_shape,
        k_rank=k_rank,
        thread_count=trace.thread_count,
        overlaps_last_panel=overlaps_last_panel,
        skips_zeros=skips_zeros,
    )
    return TracedTensor(trace, gemm, tuple(operands), shape, get_accumulator_dtype(microkernel.weight_dtype))


def has_k_tail(k_size: IntLike, microkernel: GemmMicrokernel) -> bool:
    """Return whether `microkernel` may load past the end of `k_size` contiguous activations."""
    load_bytes = PACKING_LOAD_BYTES if microkernel.is_bounded else LANE_BYTES
    load_size = load_bytes // microkernel.activation_dtype.itemsize
    return load_size > 1 and may_have_tail(k_size, load_size)
