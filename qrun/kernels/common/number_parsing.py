"""Convert tensors of strings to numbers."""

import numpy as np

from qrun.errors import KernelError
from qrun.graph.dtypes import is_integer
from qrun.numerics.tensor_like import Array


def parse_numbers(strings: Array, dtype: np.dtype) -> Array:
    """Parse `strings` as float64, or as uint64 for an integer `dtype`, whose values float64 could round."""

    def parse_number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise KernelError(
                f"the text {text!r} is not a number.", "Give numbers such as 12, -3.5, 1e-5, INF or NaN."
            ) from None
        if not is_integer(dtype):
            return value
        if not abs(value) <= 2**64:
            raise KernelError(f"the text {text!r} is not a 64-bit integer.", "Cast it to a float type.")
        from decimal import Decimal  # Few models cast text, and every model with a Cast imports this module.

        return int(Decimal(text)) % 2**64

    return np.vectorize(parse_number, otypes=[np.uint64 if is_integer(dtype) else np.float64])(strings)
