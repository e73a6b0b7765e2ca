"""Tensors that implement enough of `numpy.ndarray` to run a kernel, and record each operation as IR."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Never, SupportsIndex, cast

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from qrun.compiler.ir.layout import Address, Buffer, Layout, replace_item
from qrun.compiler.ir.ops import (
    SUPPORTED_DTYPES,
    ArrayFunction,
    Elementwise,
    InputBuffer,
    Operation,
    Reshape,
    Transpose,
    UntraceableError,
    View,
)
from qrun.compiler.ir.symbolic_shapes import IntLike, ShapeEnv, SymInt, ceil_divide, guard_equal_or_false
from qrun.graph.ir import Node
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.tensor_like import Array, Operand, SymbolicTensor

_MAX_RANK = 16
"""Each axis adds launch arguments, whose number the dispatcher limits."""


@dataclass(eq=False)
class ScanLoop:
    """A run-time loop. The tensors whose `scan_loop` is this object form its body."""

    iteration_count: IntLike


class LookupTable(NamedTuple):
    """A tensor as a function of the 8-bit tensor `source`.

    `compute_values` returns the function's value for each of the 256 bit patterns. `operation_count` is the
    cost of computing the tensor without the table.
    """

    source: TracedTensor
    compute_values: Callable[[], Array]
    operation_count: int


@dataclass(eq=False)
class Trace:
    """The state that the tensors of one traced region share.

    `lowerings` maps NumPy functions and the primitives of `qrun.numerics` to functions that build their IR.
    Its entry for `Elementwise` handles every other function. Each new tensor copies the current `origin`,
    which attributes timings to graph nodes, and the current `scan_loop`.
    """

    isa: Isa
    thread_count: int
    lowerings: Mapping[object, ArrayFunction]
    shape_env: ShapeEnv = field(default_factory=ShapeEnv)
    origin: Node | None = None
    scan_loop: ScanLoop | None = None
    serial_numbers: itertools.count[int] = field(default_factory=itertools.count)
    _tensors_by_cse_key: dict[Hashable, TracedTensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shape_env.dispatch_call = self.dispatch_call
        self.index_error_flag = self.shape_env.create_symbol(0)
        """Machine code sets this symbol's slot to 1 when an index is out of range."""

    def close(self) -> None:
        """Break the reference cycles through this trace. The shape environment can still be evaluated."""
        del self.shape_env.dispatch_call
        self._tensors_by_cse_key.clear()

    def as_tensor(self, value: Operand) -> TracedTensor:
        """Return `value` as a traced tensor. An array or a number becomes a constant."""
        if isinstance(value, TracedTensor):
            return value
        if isinstance(value, ArrayProxy):
            return value.to_traced_tensor()
        array = np.asarray(value)
        layout = Layout(Address(Buffer("constant", array=array)), array.shape, array.strides)
        return TracedTensor(self, InputBuffer(layout), (), array.shape, array.dtype)

    def deduplicate_tensor(self, tensor: TracedTensor, *cse_key: Hashable) -> TracedTensor:
        """Return an earlier tensor with the same `cse_key` and operands if there is one, else `tensor`.

        This is common subexpression elimination. Scalar constants are compared by value.
        """
        operand_keys = (
            x.serial_number if (value := x.constant) is None or x.ndim else (x.dtype, value.tobytes())
            for x in tensor.operands
        )
        return self._tensors_by_cse_key.setdefault((*cse_key, *operand_keys, self.scan_loop), tensor)

    def dispatch_call(
        self, function: ArrayFunction, arguments: Sequence[object], options: Mapping[str, object]
    ) -> Any:
        """Record `function(*arguments, **options)` and return its traced result."""
        if function in self.lowerings:
            return self.lowerings[function](self, *arguments, **options)
        return self.lowerings[Elementwise](self, function, *arguments, **options)


class ArrayProxy(np.lib.mixins.NDArrayOperatorsMixin):
    """The base of array substitutes. Any `ndarray` member that a subclass lacks raises `UntraceableError`."""

    __slots__ = ()

    def to_traced_tensor(self) -> TracedTensor:
        raise NotImplementedError

    def get_known_values(self) -> Array:
        """Return the elements as an object array of `IntLike`, if they are known at trace time."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.get_known_values().tolist()

    def item(self) -> IntLike:
        return self.get_known_values().item()

    @property
    def T(self) -> SymbolicTensor:  # noqa: N802
        raise UntraceableError("ndarray.T")

    def view(self, dtype: npt.DTypeLike) -> SymbolicTensor:
        raise UntraceableError("ndarray.view")

    def swapaxes(self, first: SupportsIndex, second: SupportsIndex) -> SymbolicTensor:
        raise UntraceableError("ndarray.swapaxes")

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise UntraceableError("a conversion to a NumPy array")

    def __float__(self) -> float:
        raise UntraceableError("a conversion to a Python number")

    def __int__(self) -> int:
        raise UntraceableError("a conversion to a Python number")

    def __setitem__(self, key: object, value: object) -> None:
        raise UntraceableError("an assignment to elements")


def _make_untraceable_property(name: str) -> property:
    def raise_untraceable(self: ArrayProxy) -> Never:
        raise UntraceableError(f"ndarray.{name}")

    return property(raise_untraceable)


# The attributes that subclasses store on instances must not be shadowed by a property.
for _name in set(dir(np.ndarray)) - {
    "dtype",
    "shape",
    "ndim",
    "size",
    "itemsize",
    "trace",
    *vars(ArrayProxy),
}:
    if not _name.startswith("_"):
        setattr(ArrayProxy, _name, _make_untraceable_property(_name))


class TracedTensor(ArrayProxy):
    """A value in the trace IR: the result of `operation` on `operands`.

    Sorting by `serial_number` gives a topological order. `lookup_table` is set if each element is a known
    function of the corresponding element of one 8-bit tensor. `factors` are set for a matrix product that a
    later product may fuse with.
    """

    __slots__ = (
        "dtype",
        "factors",
        "lookup_table",
        "operands",
        "operation",
        "origin",
        "scan_loop",
        "serial_number",
        "shape",
        "trace",
    )
    __hash__ = object.__hash__

    def __init__(
        self,
        trace: Trace,
        operation: Operation,
        operands: Sequence[TracedTensor],
        shape: Sequence[IntLike],
        dtype: np.dtype,
    ) -> None:
        if dtype not in SUPPORTED_DTYPES or len(shape) > _MAX_RANK:
            raise UntraceableError(f"a tensor of dtype {dtype} and rank {len(shape)}")
        if operands and (0 in shape or 0 in operands[0].shape):
            raise UntraceableError("an empty tensor")
        self.trace: Trace = trace
        self.operation: Operation = operation
        self.operands: tuple[TracedTensor, ...] = tuple(operands)
        sizes = tuple(size if type(size) is SymInt else int(size) for size in shape)
        self.shape: tuple[int, ...] = cast("tuple[int, ...]", sizes)
        """Typed as in `SymbolicTensor`, since kernels use a `SymInt` as an int. Any size may be symbolic."""
        self.dtype: np.dtype = dtype
        self.serial_number = next(trace.serial_numbers)
        self.origin = trace.origin
        self.scan_loop = trace.scan_loop
        self.lookup_table: LookupTable | None = None
        self.factors: tuple[TracedTensor, TracedTensor] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> TracedTensor:  # noqa: N802
        return self.transpose()

    @property
    def constant(self) -> Array | None:
        """The tensor's value if it is a constant, else None."""
        return self.operation.layout.address.buffer.array if isinstance(self.operation, InputBuffer) else None

    @property
    def elementwise_function(self) -> ArrayFunction | None:
        """The function that computes the tensor if its operation is `Elementwise`, else None."""
        return self.operation.function if isinstance(self.operation, Elementwise) else None

    @property
    def is_signedness_toggle(self) -> bool:
        return isinstance(self.operation, Elementwise) and self.operation.function is toggle_signedness

    def __len__(self) -> int:
        return int(self.shape[0])

    def __bool__(self) -> bool:
        raise UntraceableError("a branch on a tensor's value")

    def apply_primitive(
        self, primitive: ArrayFunction, operands: Sequence[object], options: Mapping[str, object]
    ) -> object:
        return self.trace.dispatch_call(primitive, operands, options)

    def __array_function__(
        self, function: ArrayFunction, types: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return self.trace.dispatch_call(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        if method != "__call__" or kwargs:
            raise UntraceableError(f"{ufunc.__name__}.{method}")
        return self.trace.dispatch_call(ufunc, inputs, {})

    def astype(self, dtype: npt.DTypeLike, copy: bool = True) -> TracedTensor:
        if self.dtype == dtype:
            return self
        return self.trace.dispatch_call(convert_dtype, (self,), {"dtype": np.dtype(dtype)})

    def view(self, dtype: npt.DTypeLike) -> TracedTensor:
        if np.dtype(dtype).itemsize != self.itemsize or np.bool_ in (dtype, self.dtype):
            raise UntraceableError(f"a view of {self.dtype} as {np.dtype(dtype)}")
        return self.trace.dispatch_call(reinterpret_bits, (self,), {"dtype": np.dtype(dtype)})

    def toggle_signedness(self) -> TracedTensor:
        """Return `qrun.numerics.quantization.toggle_signedness` of this tensor."""
        return self.trace.dispatch_call(toggle_signedness, (self,), {})

    def get_known_values(self) -> Array:
        """Return the elements of a small integer input, or of a reshape of one, as `IntLike` objects."""
        source = self
        while isinstance(source.operation, Reshape):
            source = source.operands[0]
        if not isinstance(source.operation, InputBuffer) or source.operation.read_values is None:
            raise UntraceableError("a value that is not known before the program runs")
        return source.operation.read_values().reshape(self.shape)

    def apply_movement(self, operation: Operation, shape: Sequence[IntLike]) -> TracedTensor:
        """Return the result of `operation`, which only selects and rearranges elements."""
        if self.is_signedness_toggle:  # The toggle stays outermost, where a later toggle can cancel it.
            return self.operands[0].apply_movement(operation, shape).toggle_signedness()
        return TracedTensor(self.trace, operation, (self,), shape, self.dtype)

    def reshape(self, *sizes: Any) -> TracedTensor:
        shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)
        if -1 in shape:
            shape[shape.index(-1)] = self.size // math.prod(size for size in shape if size != -1)
        if math.prod(shape) != self.size or any(size < 0 for size in shape):
            raise UntraceableError(f"a reshape from {list(self.shape)} to {shape}")
        if len(shape) == self.ndim and all(map(guard_equal_or_false, shape, self.shape, strict=True)):
            return self
        result = self.apply_movement(Reshape(), shape)
        if self.is_signedness_toggle:
            return result
        return self.trace.deduplicate_tensor(
            result, Reshape, *map(self.trace.shape_env.get_slot, result.shape)
        )

    def ravel(self) -> TracedTensor:
        return self.reshape(self.size)

    def transpose(self, *axes: Any) -> TracedTensor:
        requested = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        permutation = normalize_axis_tuple(requested or range(self.ndim)[::-1], self.ndim)
        if len(permutation) != self.ndim:
            raise UntraceableError(f"the permutation {permutation} of {self.ndim} axes")
        if permutation == tuple(range(self.ndim)):
            return self
        return self.apply_movement(Transpose(permutation), [self.shape[axis] for axis in permutation])

    def swapaxes(self, first: SupportsIndex, second: SupportsIndex) -> TracedTensor:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def slice_axis(self, axis: int, start: IntLike, count: IntLike, step: int = 1) -> TracedTensor:
        """Return the view of `count` indices along `axis`, which begin at `start` and are `step` apart."""
        axis = normalize_axis_index(axis, self.ndim)
        last = start + (count - 1) * step
        if count <= 0 or not (0 <= start < self.shape[axis] and 0 <= last < self.shape[axis]):
            raise UntraceableError("a slice that is empty or out of bounds")
        if step == 1 and guard_equal_or_false(count, self.shape[axis]):
            return self
        view = View(lambda layout: layout.slice_axis(axis, start, count, step))
        return self.apply_movement(view, replace_item(self.shape, axis, count))

    def __getitem__(self, key: object) -> TracedTensor:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(item is None or item is ... or type(item) in (int, slice, SymInt) for item in items):
            raise UntraceableError("an index that is an array")
        if not any(item is ... for item in items):
            items.append(...)
        ellipsis_index = next(index for index, item in enumerate(items) if item is ...)
        omitted_axis_count = self.ndim + 1 - sum(item is not None for item in items)
        items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * omitted_axis_count
        result = self
        shape = []
        axes = itertools.count()
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis = next(axes)
            if isinstance(item, slice):
                result = result.slice_axis(axis, *_resolve_slice(item, self.shape[axis]))
                shape.append(result.shape[axis])
            else:
                assert isinstance(item, int | SymInt), "an index has at most one ellipsis"
                result = result.slice_axis(axis, item + self.shape[axis] if item < 0 else item, 1)
        return result.reshape(shape)


def _resolve_slice(key: slice, size: IntLike) -> tuple[IntLike, IntLike, int]:
    """Return the (start, count, step) that `key` selects from `size` elements, as `slice.indices` does."""
    step = 1 if key.step is None else int(key.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp_index(index: IntLike | None, default: IntLike) -> IntLike:
        if index is None:
            return default
        return max(low, index + size) if index < 0 else min(high, index)

    start = clamp_index(key.start, low if step > 0 else high)
    stop = clamp_index(key.stop, high if step > 0 else low)
    return start, ceil_divide(stop - start if step > 0 else start - stop, abs(step)), step


def convert_dtype(x: Array | Vector, *, dtype: np.dtype) -> Array | Vector:
    """Return `x.astype(dtype)`. This is the function of the `Elementwise` that `astype` records."""
    return x.astype(dtype)


def reinterpret_bits(x: Array | Vector, *, dtype: np.dtype) -> Array | Vector:
    """Return `x.view(dtype)`. This is the function of the `Elementwise` that `view` records."""
    return x.view(dtype)
