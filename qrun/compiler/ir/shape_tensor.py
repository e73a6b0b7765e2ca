"""Small integer tensors of symbolic sizes, which evaluate a model's shape arithmetic during tracing."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from qrun.compiler.ir.layout import Layout, make_slot_address
from qrun.compiler.ir.ops import ArrayFunction, InputBuffer, UntraceableError
from qrun.compiler.ir.symbolic_shapes import SLOT_BYTES, IntLike, SymInt
from qrun.compiler.ir.traced_tensor import ArrayProxy, Trace, TracedTensor
from qrun.numerics import shape_ops
from qrun.numerics.tensor_like import Array, SymbolicTensor

_SYMBOLIC_FUNCTIONS = frozenset(
    (np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.negative, np.absolute)
    + (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
    + (np.concatenate, np.stack, np.where, np.broadcast_to, np.take)
)
"""The NumPy functions that are evaluated on the symbols themselves, and so produce no IR."""


class ShapeTensor(ArrayProxy):
    """An integer tensor whose elements, `sizes`, are an object array of `IntLike`.

    Integer arithmetic and indexing are evaluated symbolically. Any other operation first converts it to a
    `TracedTensor` that loads the elements at run time from their slots in the trace's table of sizes.
    """

    def __init__(self, trace: Trace, sizes: Array, dtype: np.dtype) -> None:
        self.trace = trace
        self.sizes = sizes
        self.dtype = dtype
        self.shape: tuple[int, ...] = sizes.shape
        self.ndim = sizes.ndim
        self.size = sizes.size
        self.itemsize = dtype.itemsize

    def __len__(self) -> int:
        return len(self.sizes)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __getitem__(self, key: Any) -> SymbolicTensor:
        return make_shape_tensor(self.trace, self.sizes[key], self.dtype)

    def get_known_values(self) -> Array:
        return self.sizes

    def reshape(self, *shape: Any) -> SymbolicTensor:
        return make_shape_tensor(self.trace, self.sizes.reshape(*shape), self.dtype)

    def ravel(self) -> SymbolicTensor:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> SymbolicTensor:
        return make_shape_tensor(self.trace, self.sizes.transpose(*axes), self.dtype)

    def astype(self, dtype: npt.DTypeLike, copy: bool = True) -> SymbolicTensor:
        if dtype in (np.int32, np.int64):
            return make_shape_tensor(self.trace, self.sizes, np.dtype(dtype))
        return self.to_traced_tensor().astype(dtype)

    def to_traced_tensor(self) -> TracedTensor:
        elements = []
        for size in self.sizes.flat:
            layout = Layout(make_slot_address(self.trace.shape_env.get_slot(size)), (1,), (SLOT_BYTES,))
            elements.append(TracedTensor(self.trace, InputBuffer(layout), (), (1,), np.dtype(np.int64)))
        return (
            self.trace.dispatch_call(np.concatenate, (elements,), {}).reshape(self.shape).astype(self.dtype)
        )

    def apply_primitive(
        self, primitive: ArrayFunction, operands: Sequence[object], options: Mapping[str, object]
    ) -> object:
        if primitive in shape_ops.INDEXING_PRIMITIVES and operands[0] is self:
            sizes = inspect.unwrap(primitive)(self.sizes, *operands[1:])
            return make_shape_tensor(self.trace, sizes, self.dtype)
        return self.trace.dispatch_call(primitive, operands, options)

    def __array_function__(
        self, function: ArrayFunction, types: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return self._apply_function(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        if method != "__call__" or kwargs:
            raise UntraceableError(f"{ufunc.__name__}.{method}")
        return self._apply_function(ufunc, inputs, {})

    def _apply_function(
        self, function: ArrayFunction, args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> object:
        """Evaluate `function` on the symbols if it is integer arithmetic, and trace it otherwise."""
        operands = args[0] if function in (np.concatenate, np.stack) else args
        dtypes = [operand.dtype for operand in operands if hasattr(operand, "dtype")]
        if (
            function not in _SYMBOLIC_FUNCTIONS
            or any(isinstance(operand, TracedTensor | float) for operand in operands)
            or any(dtype.kind not in "ib" for dtype in dtypes)
        ):
            return self.trace.dispatch_call(function, args, kwargs)
        arrays = list(map(_to_object_array, operands))
        result = function(*(arrays if operands is args else (arrays, *args[1:])), **kwargs)
        if isinstance(result, bool) or getattr(result, "dtype", None) == np.bool_:
            return np.asarray(result)
        dtype = self.dtype if function is np.take else np.result_type(*dtypes)
        return make_shape_tensor(self.trace, result, dtype)


def _to_object_array(operand: object) -> object:
    """Return symbolic sizes as an object array, so that NumPy applies the operators of `SymInt`."""
    if isinstance(operand, SymInt):
        return np.array(operand, object)
    return operand.sizes if isinstance(operand, ShapeTensor) else operand


def make_shape_tensor(
    trace: Trace, values: Array | IntLike | Sequence[IntLike], dtype: np.dtype
) -> SymbolicTensor:
    """Return `values` as a `ShapeTensor`, or as a NumPy array if none of them is symbolic.

    Symbolic arithmetic does not wrap around, so symbolic values are guarded to fit `dtype`.
    """
    sizes = np.array(values, object)
    limits = np.iinfo(dtype)
    if not any(isinstance(size, SymInt) for size in sizes.flat):
        # An array has all of the protocol's members, but NumPy's overloaded stubs do not match them.
        return cast(SymbolicTensor, sizes.astype(dtype))
    if not all(limits.min <= size <= limits.max for size in sizes.flat):
        raise UntraceableError(f"a size that overflows {dtype}")
    return ShapeTensor(trace, sizes, dtype)
