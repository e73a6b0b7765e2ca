"""The activation functions that the `activations` attribute of RNN, GRU and LSTM can select."""

import functools
from collections.abc import Callable, Sequence

from qrun.kernels.common.validation import validate_choice
from qrun.kernels.registry import load_all_kernels
from qrun.numerics.elementary import sigmoid, tanh
from qrun.numerics.tensor_like import TensorLike

type Activation = Callable[[TensorLike], TensorLike]

_PARAMETER_COUNTS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}
_CANONICAL_NAMES = {name.lower(): name for name in _PARAMETER_COUNTS}


def _apply_affine(x: TensorLike, alpha: float = 1.0, beta: float = 0.0) -> TensorLike:
    return x * alpha + beta


def _apply_scaled_tanh(x: TensorLike, alpha: float = 1.0, beta: float = 1.0) -> TensorLike:
    return tanh(x * beta) * alpha


_FORMULAS: dict[str, Callable[..., TensorLike]] = {
    "Sigmoid": sigmoid,
    "Tanh": tanh,
    "Affine": _apply_affine,
    "ScaledTanh": _apply_scaled_tanh,
}
"""An activation that is not listed here uses the kernel of the ONNX operator with the same name."""


def resolve_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Return the activations with the case-insensitive `names`, bound to their parameters.

    Each activation that has an alpha or a beta consumes the next of `alphas` or `betas`, or uses its default
    if none remains.
    """
    remaining_parameters = (("alpha", list(alphas)), ("beta", list(betas)))
    functions: list[Activation] = []
    for requested_name in names:
        name = validate_choice(
            _CANONICAL_NAMES.get(requested_name.lower(), requested_name), "an activation", _PARAMETER_COUNTS
        )
        keywords = {
            key: values.pop(0) for key, values in remaining_parameters[: _PARAMETER_COUNTS[name]] if values
        }
        function = _FORMULAS.get(name) or load_all_kernels()["", name][-1].function
        functions.append(functools.partial(function, **keywords))
    return functions
