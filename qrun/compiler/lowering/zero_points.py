"""Convert quantized operands to the dtypes of a microkernel, and correct for their zero points."""

import numpy as np
import numpy.typing as npt

from qrun.compiler.ir.microkernels import GemmMicrokernel
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.compiler.lowering.gemm import (
    INT16,
    INT32,
)
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.tensor_like import TensorLike


def subtract_zero_point(x: TracedTensor, zero_point: TensorLike) -> TracedTensor:
    """Return `x - zero_point` in int16."""
    return x.astype(INT16) - zero_point.astype(INT16)


def convert_signedness(x: TensorLike, dtype: npt.DTypeLike) -> TensorLike:
    """Return the 8-bit tensor `x` as the 8-bit `dtype`, shifted by 128 if their signedness differs."""
    return x if x.dtype == dtype else toggle_signedness(x)


def convert_activations(
    x: TracedTensor, zero_point: TensorLike, dtype: npt.DTypeLike
) -> tuple[TracedTensor, TensorLike]:
    """Return 8-bit `x` and its `zero_point` as `dtype`. Their difference is unchanged."""
    return x if x.dtype == dtype else x.toggle_signedness(), convert_signedness(zero_point, dtype)


def convert_to_int16(x: TracedTensor, zero_point: TensorLike) -> tuple[TracedTensor, TensorLike]:
    """Return 16-bit `x` and its `zero_point` as int16. Their difference is unchanged."""
    if x.dtype == INT16:
        return x, zero_point
    return (x ^ 0x8000).view(INT16), np.asarray(zero_point ^ 0x8000).view(INT16)


def get_stored_dtype(microkernel: GemmMicrokernel) -> npt.DTypeLike:
    """Return the dtype in which the 8-bit `microkernel` takes its activations from memory."""
    return np.uint8 if microkernel.is_bounded else microkernel.activation_dtype


def widen_for_sums(x: TracedTensor, zero_point: TensorLike, microkernel: GemmMicrokernel) -> TracedTensor:
    """Return the int32 values of the activations `x` that `microkernel` multiplies."""
    return x.astype(INT32) - zero_point.astype(INT32) if microkernel.subtracts_zero_point else x.astype(INT32)


def apply_zero_point_correction(
    accumulator: TracedTensor, zero_point: TensorLike, other_operand_sums: TensorLike
) -> TracedTensor:
    """Return `accumulator - zero_point * other_operand_sums` in int32."""
    # An addition, so that constant folding can merge the correction with the bias.
    return accumulator + (0 - zero_point.astype(INT32)) * other_operand_sums
