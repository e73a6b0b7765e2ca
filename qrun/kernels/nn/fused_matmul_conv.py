"""The com.microsoft operators that ONNX Runtime's optimizers fuse from MatMul, Gemm, Conv and activations."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import MICROSOFT
from qrun.kernels.common.arguments import require_broadcast_to
from qrun.kernels.common.dtype_promotion import apply_in_float, convert_dtype, to_float
from qrun.kernels.common.validation import require_same_type
from qrun.kernels.math.matmul import gemm, matmul
from qrun.kernels.nn import activation as activations
from qrun.kernels.nn.convolution import ConvAttributes, conv
from qrun.kernels.nn.recurrent_activations import resolve_activations
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp
from qrun.numerics.shape_ops import move_axis
from qrun.numerics.tensor_like import TensorLike


class GemmAttributes(TypedDict, total=False):
    """The attributes that FusedGemm passes to Gemm."""

    alpha: float
    beta: float
    transA: int
    transB: int


def _apply_bias_gelu(x: TensorLike, bias: TensorLike | None, approximate: str) -> TensorLike:
    require_same_type(X=x, bias=bias)
    require_broadcast_to(x.shape, bias=bias)
    return apply_in_float(
        lambda x: activations.gelu(x if bias is None else x + to_float(bias), approximate=approximate), x
    )


@kernel("Gelu", domain=MICROSOFT, traceable=True)
@kernel("BiasGelu", domain=MICROSOFT, traceable=True)
def bias_gelu(x: TensorLike, bias: TensorLike | None = None, /) -> TensorLike:
    return _apply_bias_gelu(x, bias, "none")


@kernel("FastGelu", domain=MICROSOFT, traceable=True)
def fast_gelu(x: TensorLike, bias: TensorLike | None = None, /) -> TensorLike:
    return _apply_bias_gelu(x, bias, "tanh")


@kernel("QuickGelu", domain=MICROSOFT, traceable=True)
def quick_gelu(x: TensorLike, /, *, alpha: float = 1.702) -> TensorLike:
    return activations.swish(x, alpha=alpha)


def _transpose_operand(x: TensorLike, trans: int, trans_batch: int) -> TensorLike:
    """Apply FusedMatMul's `transBatch`, which moves axis 0 to axis -2, and then `trans` to operand `x`."""
    if trans_batch:
        if x.ndim < 3:
            raise KernelError(
                f"an operand has shape {list(x.shape)}.", "With transBatch, give it rank 3 or more."
            )
        x = move_axis(x, 0, -2)
    return x.swapaxes(-1, -2) if trans and x.ndim > 1 else x


@kernel("FusedMatMul", domain=MICROSOFT, traceable=True)
@kernel("TransposeMatMul", domain=MICROSOFT, traceable=True)
def fused_matmul(
    a: TensorLike,
    b: TensorLike,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> TensorLike:
    require_same_type(A=a, B=b)
    y = matmul(
        _transpose_operand(to_float(a), transA, transBatchA),
        _transpose_operand(to_float(b), transB, transBatchB),
    )
    return convert_dtype(y if alpha == 1 else y * alpha, a.dtype)


def _apply_activation(
    y: TensorLike, name: str, alpha: float | None = None, beta: float | None = None, *_: float
) -> TensorLike:
    """Apply the activation `name` to `y`. An empty name is the identity.

    `alpha` and `beta` are the activation's first and second parameters, such as Clip's min and max.
    """
    if name in ("", "HardSwish"):
        return activations.hard_swish(y) if name else y
    if name == "Clip":
        return clamp(y, -np.inf if alpha is None else alpha, np.inf if beta is None else beta)
    if name == "Selu":
        parameters = {key: value for key, value in (("alpha", alpha), ("gamma", beta)) if value is not None}
        return activations.selu(y, **parameters)
    return resolve_activations([name], [] if alpha is None else [alpha], [] if beta is None else [beta])[0](y)


@kernel("FusedGemm", domain=MICROSOFT, traceable=True)
def fused_gemm(
    a: TensorLike,
    b: TensorLike,
    c: TensorLike | None = None,
    /,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Unpack[GemmAttributes],
) -> TensorLike:
    second_parameter = activation_gamma if activation == "Selu" else activation_beta
    y = gemm(a, b, c, **attributes)
    return apply_in_float(lambda y: _apply_activation(y, activation, activation_alpha, second_parameter), y)


@kernel("FusedConv", domain=MICROSOFT, traceable=True)
def fused_conv(
    x: TensorLike,
    w: TensorLike,
    bias: TensorLike | None = None,
    z: TensorLike | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Unpack[ConvAttributes],
) -> TensorLike:
    y = conv(x, w, bias, **attributes)
    require_broadcast_to(y.shape, Z=z)
    return apply_in_float(
        lambda y: _apply_activation(y if z is None else y + to_float(z), activation, *activation_params), y
    )
