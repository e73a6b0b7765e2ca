"""Typed LLVM values with NumPy's elementwise semantics, so that running array code on them emits LLVM IR.

Fast-math flags are never set: each float operation is the IEEE one that NumPy performs.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import NotImplementedType
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from qrun.jit.vector_constants import make_shuffle_mask, make_splat_constant

if TYPE_CHECKING:
    from qrun.jit.function_builder import FunctionBuilder

type VectorOperand = Vector | np.ndarray | np.generic | float
"""A `Vector`, or a value that is converted to a constant one."""

INDEX = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)
_INT64_OFFSET = np.float64(1.5 * 2**52)
"""Adding an integer within ±2**51 to the bits of this number adds the same to its value."""

_BINARY_INSTRUCTIONS: dict[np.ufunc, tuple[str, str]] = {  # The `IRBuilder` methods for floats and integers.
    np.add: ("fadd", "add"),
    np.subtract: ("fsub", "sub"),
    np.multiply: ("fmul", "mul"),
    np.divide: ("fdiv", ""),
    np.bitwise_and: ("", "and_"),
    np.bitwise_or: ("", "or_"),
    np.bitwise_xor: ("", "xor"),
}
_LOGICAL_TO_BITWISE: dict[np.ufunc, np.ufunc] = {
    np.logical_and: np.bitwise_and,
    np.logical_or: np.bitwise_or,
    np.logical_xor: np.bitwise_xor,
}
_COMPARISON_PREDICATES: dict[np.ufunc, str] = {
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}
_FLOAT_INTRINSICS: dict[np.ufunc, str] = {
    np.absolute: "fabs",
    np.sqrt: "sqrt",
    np.rint: "rint",
    np.floor: "floor",
    np.ceil: "ceil",
    np.trunc: "trunc",
}
SUPPORTED_UFUNCS = frozenset(
    (*_BINARY_INSTRUCTIONS, *_LOGICAL_TO_BITWISE, *_COMPARISON_PREDICATES, *_FLOAT_INTRINSICS)
) | {
    np.negative,
    np.invert,
    np.logical_not,
    np.isnan,
    np.left_shift,
    np.right_shift,
}
"""The ufuncs that a `Vector` implements with results that are bit-identical to NumPy's."""


def get_llvm_type(dtype: np.dtype, lanes: int) -> ir.Type:
    """Return the LLVM type of `lanes` values of `dtype`, or the scalar type if `lanes` is 0.

    float16 is represented as i16, because it is only loaded, stored and converted.
    """
    if dtype.kind == "f" and dtype != np.float16:
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


class Vector(np.lib.mixins.NDArrayOperatorsMixin):
    """An LLVM vector of `lanes` values of `dtype`. If `lanes` is 0, it is a scalar, which broadcasts."""

    __slots__ = ("emit_as_float", "dtype", "fn", "lanes", "value")

    def __init__(self, fn: FunctionBuilder, value: ir.Value, dtype: npt.DTypeLike) -> None:
        self.fn = fn
        self.value = value
        self.dtype = np.dtype(dtype)
        self.emit_as_float: Callable[[int], Vector] | None = None
        """If set, emits these integers plus an offset as float32, more cheaply than a conversion would."""
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0

    def __bool__(self) -> bool:
        raise TypeError("a Vector has no truth value, because its content is known only at run time")

    def __iadd__(self, other: Any) -> Vector:
        return self + other

    @property
    def intrinsic_suffix(self) -> str:
        """The type suffix of overloaded LLVM intrinsics, such as `v8f32`."""
        element = f"{'f' if self.dtype in (np.float32, np.float64) else 'i'}{8 * self.dtype.itemsize}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def apply_primitive(
        self, primitive: Callable[..., object], operands: Sequence[object], options: Mapping[str, object]
    ) -> object:
        """Emit `primitive` with its registered emitter, or by running its NumPy definition on vectors."""
        emit = self.fn.primitive_emitters.get(primitive) or inspect.unwrap(primitive)
        return emit(*operands, **options)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: Sequence[VectorOperand], kwargs: object
    ) -> Vector | NotImplementedType:
        return self.fn.select(*args) if function is np.where else NotImplemented

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: VectorOperand, **kwargs: object) -> Any:
        if method != "__call__" or kwargs:
            return NotImplemented
        if ufunc in _LOGICAL_TO_BITWISE:
            left, right = self.fn.unify_operands(inputs, (BOOL, BOOL))
            return left._emit_binary(_LOGICAL_TO_BITWISE[ufunc], right)
        first, *others = self.fn.unify_operands(inputs, resolve_ufunc_dtypes(ufunc, inputs)[:-1])
        return first._emit_binary(ufunc, *others) if others else first._emit_unary(ufunc)

    def _emit_unary(self, ufunc: np.ufunc) -> Vector:
        builder = self.fn.builder
        is_float = self.dtype.kind == "f"
        if ufunc is np.negative:
            return Vector(self.fn, builder.fneg(self.value), self.dtype) if is_float else 0 - self
        if ufunc is np.invert:
            return self ^ ~np.zeros((), self.dtype)
        if ufunc is np.logical_not:
            return ~self.astype(BOOL)
        if ufunc is np.isnan:
            return self != self
        if is_float:
            return self.fn.call_function(
                f"llvm.{_FLOAT_INTRINSICS[ufunc]}.{self.intrinsic_suffix}", self.dtype, self.lanes, self
            )
        return (
            self.fn.select(self < 0, -self, self) if ufunc is np.absolute and self.dtype.kind == "i" else self
        )

    def _emit_binary(self, ufunc: np.ufunc, other: Vector) -> Vector:
        builder = self.fn.builder
        kind = self.dtype.kind
        if ufunc in _COMPARISON_PREDICATES:
            if kind == "f":
                compare = builder.fcmp_unordered if ufunc is np.not_equal else builder.fcmp_ordered
            else:
                compare = builder.icmp_signed if kind == "i" else builder.icmp_unsigned
            return Vector(self.fn, compare(_COMPARISON_PREDICATES[ufunc], self.value, other.value), BOOL)
        # These two are not in `SUPPORTED_UFUNCS`, because NumPy leaves the sign of a zero result unspecified.
        if ufunc in (np.fmax, np.fmin):
            selects_self = self > other if ufunc is np.fmax else self < other
            return self.fn.select(selects_self | (other != other), self, other)
        if ufunc in (np.left_shift, np.right_shift):
            # For a shift count of at least the bit width, NumPy shifts out all bits, but LLVM returns poison.
            bit_width = 8 * self.dtype.itemsize
            shift_count = other.view(f"u{self.dtype.itemsize}")
            if ufunc is np.right_shift and kind == "i":
                return Vector(
                    self.fn, builder.ashr(self.value, shift_count.min(bit_width - 1).value), self.dtype
                )
            shift = builder.shl if ufunc is np.left_shift else builder.lshr
            return self.fn.select(
                shift_count < bit_width, Vector(self.fn, shift(self.value, other.value), self.dtype), 0
            )
        return Vector(
            self.fn,
            getattr(builder, _BINARY_INSTRUCTIONS[ufunc][kind != "f"])(self.value, other.value),
            self.dtype,
        )

    def __divmod__(self, other: VectorOperand) -> tuple[Vector, Vector]:
        """Emit an unsigned 64-bit division. Both operands must be non-negative, as sizes are."""
        a, b = self.fn.unify_operands((self, other), (INDEX, INDEX))
        quotient = Vector(self.fn, self.fn.builder.udiv(a.value, b.value), INDEX)
        return quotient, a - quotient * b

    def min(self, other: VectorOperand) -> Vector:
        """Return `other` where it is less than `self`, else `self`. A NaN in `other` is therefore ignored."""
        return self.fn.select(other < self, other, self)

    def max(self, other: VectorOperand) -> Vector:
        """Return `other` where it is greater than `self`, else `self`."""
        return self.fn.select(other > self, other, self)

    def astype(self, dtype: npt.DTypeLike) -> Vector:
        """Convert to `dtype`. A float that is converted to an integer must be in the range of `dtype`."""
        source = self.dtype
        target = np.dtype(dtype)
        builder = self.fn.builder
        if source == target:
            return self
        if self.emit_as_float is not None and target == np.float32:
            return self.emit_as_float(0)
        if target == BOOL:
            return self != 0
        if np.float16 in (source, target):
            half_type = ir.VectorType(ir.HalfType(), self.lanes) if self.lanes else ir.HalfType()
            target_type = get_llvm_type(target, self.lanes)
            if source == np.float16:
                return Vector(
                    self.fn, builder.fpext(builder.bitcast(self.value, half_type), target_type), target
                )
            return Vector(
                self.fn, builder.bitcast(builder.fptrunc(self.value, half_type), target_type), target
            )
        wider = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f" and target.kind == "f":
            convert = builder.fpext if wider else builder.fptrunc
        elif source.kind == "f":
            convert = builder.fptosi if target.kind == "i" else builder.fptoui
        elif target.kind == "f":
            if source.itemsize < 4:
                return self.astype(np.int32).astype(target)
            if source == np.int64 and self.lanes and not self.fn.isa.has_feature("avx512f"):
                return self._convert_int64_to_float(target)
            convert = builder.sitofp if source.kind == "i" else builder.uitofp
        elif wider:
            convert = builder.sext if source.kind == "i" else builder.zext
        else:
            convert = builder.trunc
        return Vector(self.fn, convert(self.value, get_llvm_type(target, self.lanes)), target)

    def _convert_int64_to_float(self, target: np.dtype) -> Vector:
        """Convert through the significand of a float64, since AVX2 converts int64 only one lane at a time."""
        fn = self.fn
        shifted = (self + int(_INT64_OFFSET.view(np.int64))).view(np.float64)
        result = fn.make_variable((shifted - _INT64_OFFSET).astype(target))
        with fn.if_then(fn.reduce_any((self + 2**51).view(np.uint64) >> 52 != 0), likely=False):
            result.value = Vector(
                fn, fn.builder.sitofp(self.value, get_llvm_type(target, self.lanes)), target
            )
        return result.value

    def view(self, dtype: npt.DTypeLike) -> Vector:
        """Reinterpret the bits as `dtype`. The lane count changes so that the total size stays the same."""
        target = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // target.itemsize
        return Vector(self.fn, self.fn.builder.bitcast(self.value, get_llvm_type(target, lanes)), target)

    def splat(self, lanes: int) -> Vector:
        """Broadcast a scalar to `lanes` lanes. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        if isinstance(self.value, ir.Constant):
            return Vector(self.fn, make_splat_constant(self.value, lanes), self.dtype)
        undefined = ir.Constant(get_llvm_type(self.dtype, lanes), ir.Undefined)
        inserted = self.fn.builder.insert_element(undefined, self.value, ir.IntType(32)(0))
        return Vector(self.fn, inserted, self.dtype).shuffle_lanes([0] * lanes)

    def shuffle_lanes(self, indices: Sequence[int], other: Vector | None = None) -> Vector:
        """Return the lanes at `indices` of `self` concatenated with `other`. -1 gives an undefined lane."""
        second = ir.Constant(self.value.type, ir.Undefined) if other is None else other.value
        mask = make_shuffle_mask(indices)
        return Vector(self.fn, self.fn.builder.shuffle_vector(self.value, second, mask), self.dtype)

    def resize_lanes(self, lanes: int) -> Vector:
        """Truncate to `lanes` lanes, or pad to that count with undefined lanes."""
        return (
            self
            if lanes == self.lanes
            else self.shuffle_lanes([i if i < self.lanes else -1 for i in range(lanes)])
        )

    def split_lanes(self, lanes: int) -> list[Vector]:
        """Split into vectors of `lanes` lanes. The last one is padded with undefined lanes."""
        if lanes == self.lanes:
            return [self]
        return [
            self.shuffle_lanes([index if index < self.lanes else -1 for index in range(start, start + lanes)])
            for start in range(0, self.lanes, lanes)
        ]

    def extract_lane(self, index: int) -> Vector:
        return Vector(self.fn, self.fn.builder.extract_element(self.value, ir.IntType(32)(index)), self.dtype)

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Reduce to a scalar by repeatedly combining the two halves. `lanes` must be a power of two."""
        vector = self
        while vector.lanes > 1:
            vector = combine(*vector.split_lanes(vector.lanes // 2))
        return vector.extract_lane(0)


def concatenate_vectors(parts: Sequence[Vector]) -> Vector:
    """Return the concatenation of `parts`."""
    if len(parts) == 1:
        return parts[0]
    low_count = 1 << (len(parts) - 1).bit_length() - 1  # The largest power of two below len(parts).
    low = concatenate_vectors(parts[:low_count])
    high = concatenate_vectors(parts[low_count:])
    return low.shuffle_lanes(range(low.lanes + high.lanes), high.resize_lanes(low.lanes))


def transpose_vectors(vectors: list[Vector]) -> list[Vector]:
    """Return the transpose of the square matrix whose rows are `vectors`."""
    lanes = len(vectors)
    # A perfect shuffle rotates the bits of an element's flat index by one, so log2(lanes) of them transpose.
    half = lanes // 2
    interleave_masks = [
        [lane + lanes * source for lane in range(first, first + half) for source in (0, 1)]
        for first in (0, half)
    ]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle_lanes(mask, b) for a, b in pairs for mask in interleave_masks]
    return vectors


def resolve_ufunc_dtypes(ufunc: np.ufunc, inputs: Sequence[VectorOperand]) -> tuple[np.dtype, ...]:
    """Return the dtypes that NumPy resolves for the operands of `ufunc`, followed by that of the result."""
    return ufunc.resolve_dtypes((*map(_get_promotion_type, inputs), None))


def _get_promotion_type(operand: VectorOperand) -> np.dtype | type[int | float]:
    """Return the dtype of `operand`, or the class of a Python number, which NumPy treats as weakly typed."""
    if isinstance(operand, Vector | np.ndarray | np.generic):
        return operand.dtype
    return BOOL if isinstance(operand, bool) else type(operand)
