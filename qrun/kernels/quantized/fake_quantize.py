"""OpenVINO's FakeQuantize, which NNCF exports. Its input and output are float."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.registry import kernel
from qrun.limits import check_tensor_size
from qrun.numerics.dispatch import maximum, minimum, to_compute_dtype
from qrun.numerics.shape_ops import broadcast_shapes
from qrun.numerics.tensor_like import TensorLike

OPENVINO_DOMAIN = "org.openvinotoolkit"


@kernel("FakeQuantize", domain=OPENVINO_DOMAIN, traceable=True)
def fake_quantize(
    x: TensorLike,
    input_low: TensorLike,
    input_high: TensorLike,
    output_low: TensorLike,
    output_high: TensorLike,
    /,
    *,
    levels: int,
) -> TensorLike:
    """Map `x` to `levels` evenly spaced values, in the operation order of OpenVINO's reference."""
    if not isinstance(levels, int) or levels < 2:
        raise KernelError(f"levels is {levels!r}.", "Set it to an integer of 2 or more.")
    dtype = x.dtype
    if not is_float(dtype):
        raise KernelError(f"x is {dtype}.", "Cast x to a float type.")
    require_same_type(
        x=x, input_low=input_low, input_high=input_high, output_low=output_low, output_high=output_high
    )
    operands = [to_compute_dtype(value) for value in (x, input_low, input_high, output_low, output_high)]
    x, input_low, input_high, output_low, output_high = operands
    check_tensor_size(broadcast_shapes(*(operand.shape for operand in operands)), x.dtype.itemsize)
    step_count = float(levels - 1)
    fraction: TensorLike = (x - input_low) / (input_high - input_low)
    rounded: TensorLike = np.rint(fraction * step_count) / step_count
    y: TensorLike = rounded * (output_high - output_low) + output_low
    y = np.where(x > maximum(input_low, input_high), output_high, y)
    y = np.where(x <= minimum(input_low, input_high), output_low, y)
    return y.astype(dtype)
