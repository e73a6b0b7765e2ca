"""What a region assumes about its input arrays, and the check of those assumptions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.compiler.ir.layout import AxisOrder
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt
from qrun.numerics.tensor_like import Array


def find_dense_order(array: Array) -> AxisOrder | None:
    """Return the axis order in which `array` is contiguous, or None if there is none."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    order = tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return order if array.transpose(order).flags.c_contiguous else None


@dataclass(kw_only=True)
class RegionInput:
    """What a program assumes about an input array. An int must match it, and a `SymInt` is bound to it.

    `values` lists the elements of a small integer input, if tracing read them.
    """

    name: str
    dtype: np.dtype
    order: AxisOrder
    shape: tuple[IntLike, ...]
    address_symbol: SymInt
    values: list[IntLike] | None = None


class InputGuards:
    """The assumptions of `inputs` as flat lists, since a decoder checks dozens of inputs for every token."""

    def __init__(self, inputs: Sequence[RegionInput]) -> None:
        self.value_input_indices = [index for index, x in enumerate(inputs) if x.values is not None]
        self._dtypes = [x.dtype for x in inputs]
        self._orders = [x.order for x in inputs]
        self._ranks = [len(x.shape) for x in inputs]
        self._is_c_ordered = all(x.order == tuple(range(len(x.order))) for x in inputs)
        sizes = [size for x in inputs for size in x.shape] + [size for x in inputs for size in x.values or ()]
        self._size_count = len(sizes)
        self._static_sizes = [(index, x) for index, x in enumerate(sizes) if not isinstance(x, SymInt)]
        self._symbol_slots = [(index, x.slot) for index, x in enumerate(sizes) if isinstance(x, SymInt)]

    def bind_symbols(self, arrays: Sequence[Array], is_c_ordered: bool) -> dict[int, int] | None:
        """Return the value for each symbol's slot, or None if the dense `arrays` violate an assumption."""
        if [x.dtype for x in arrays] != self._dtypes or [x.ndim for x in arrays] != self._ranks:
            return None
        if not (self._is_c_ordered if is_c_ordered else list(map(find_dense_order, arrays)) == self._orders):
            return None
        sizes = [size for array in arrays for size in array.shape]
        for index in self.value_input_indices:
            sizes += arrays[index].ravel().tolist()
        if len(sizes) != self._size_count or any([sizes[index] != x for index, x in self._static_sizes]):
            return None
        bindings = {(slot, sizes[index]) for index, slot in self._symbol_slots}
        symbol_values = dict(bindings)
        return symbol_values if len(symbol_values) == len(bindings) else None
