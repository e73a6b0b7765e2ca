"""Logarithms and Softplus, and the trigonometric and hyperbolic operators that compute in float64."""

from collections.abc import Callable

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_float
from qrun.kernels.common.dtype_promotion import apply_in_float
from qrun.kernels.registry import kernel
from qrun.numerics.dispatch import clamp_min
from qrun.numerics.elementary import evaluate_in_float64, exp, log, log1p
from qrun.numerics.tensor_like import Array, TensorLike

_FLOAT64_OPERATORS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "Acos": (7, np.arccos),
    "Acosh": (9, np.arccosh),
    "Asin": (7, np.arcsin),
    "Asinh": (9, np.arcsinh),
    "Atan": (7, np.arctan),
    "Atanh": (9, np.arctanh),
    "Cosh": (9, np.cosh),
    "Expm1": (29, np.expm1),
    "Sinh": (9, np.sinh),
    "Tan": (7, np.tan),
}
"""The first opset and the NumPy function of each operator."""


def _register_float64_kernel(op_type: str, first_opset: int, function: Callable[[Array], Array]) -> None:
    @kernel(op_type, opsets=(first_opset, None))
    def apply_function(x: Array, /) -> Array:
        if not is_float(x.dtype):
            raise KernelError(f"the input is {x.dtype}.", "Cast it to a float type.")
        return evaluate_in_float64(function, x)


for _op_type, _entry in _FLOAT64_OPERATORS.items():
    _register_float64_kernel(_op_type, *_entry)


@kernel("Log", opsets=(6, None), traceable=True)
def log_(x: TensorLike, /) -> TensorLike:
    return apply_in_float(log, x)


@kernel("Log1p", opsets=(29, None), traceable=True)
def log1p_(x: TensorLike, /) -> TensorLike:
    return apply_in_float(log1p, x)


@kernel("Softplus", traceable=True)
def softplus(x: TensorLike, /) -> TensorLike:
    return apply_in_float(lambda x: clamp_min(x, 0.0) + log1p(exp(-np.abs(x))), x)
