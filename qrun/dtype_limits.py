"""The ranges of NumPy's dtypes and of those of ml_dtypes, which most models do not need to import."""

from typing import Any

import numpy as np
import numpy.typing as npt


def get_integer_limits(dtype: npt.DTypeLike) -> Any:
    """Return the `iinfo` of the integer `dtype`."""
    if np.dtype(dtype).kind in "iu":
        return np.iinfo(np.dtype(dtype))
    import ml_dtypes

    return ml_dtypes.iinfo(dtype)


def get_float_limits(dtype: npt.DTypeLike) -> Any:
    """Return the `finfo` of the floating-point `dtype`."""
    if issubclass(np.dtype(dtype).type, np.floating):
        return np.finfo(np.dtype(dtype))
    import ml_dtypes

    return ml_dtypes.finfo(dtype)
