"""Symbolic sizes, which let one schedule serve many input shapes.

A `ShapeEnv` records each arithmetic operation on a `SymInt`, and the outcome of each comparison as a guard.
Evaluating it for other input sizes yields every derived size, or fails a guard if tracing would have taken
another branch.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import overload

import numpy as np

type IntLike = int | SymInt
type BinaryOperation = Callable[[int, int], int]

SLOT_BYTES = 8
"""At run time the slots are an int64 array."""
_OPERATOR_UFUNCS = frozenset(
    (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder)
    + (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
)
_COMMUTATIVE_OPERATIONS = (operator.add, operator.mul, max, min)


class ShapeEnv:
    """The symbolic expressions and guards of one trace.

    Every constant, free symbol and intermediate result has a slot: an index into `values`, which holds the
    trace-time values. Slot 0 is the constant 0. Results and guards are keyed by (operation, slot, slot).
    """

    def __init__(self) -> None:
        self.dispatch_call: Callable[..., object]
        """Traces an array function that received a `SymInt`. The owning `Trace` sets it."""
        self.values = [0]
        self.guards: dict[tuple[BinaryOperation, int, int], bool] = {}
        self._constant_slots = {0: 0}
        self._result_slots: dict[tuple[BinaryOperation, int, int], int] = {}

    def create_symbol(self, hint: int) -> SymInt:
        """Return a symbol in a new slot, whose trace-time value is `hint`."""
        self.values.append(hint)
        return SymInt(self, len(self.values) - 1, hint)

    def get_slot(self, size: IntLike) -> int:
        """Return the slot that holds `size`. A constant receives one on first use."""
        if isinstance(size, SymInt):
            return size.slot
        if size not in self._constant_slots:
            self._constant_slots[size] = self.create_symbol(int(size)).slot
        return self._constant_slots[size]

    def record_operation(self, operation: BinaryOperation, a: IntLike, b: IntLike) -> SymInt:
        """Return the symbol for `operation(a, b)`. Equal expressions share a slot."""
        slots = self.get_slot(a), self.get_slot(b)
        left, right = sorted(slots) if operation in _COMMUTATIVE_OPERATIONS else slots
        if (slot := self._result_slots.get((operation, left, right))) is None:
            slot = self.create_symbol(operation(get_size_hint(a), get_size_hint(b))).slot
            self._result_slots[operation, left, right] = slot
        return SymInt(self, slot, self.values[slot])

    def record_guard(self, comparison: BinaryOperation, a: IntLike, b: IntLike) -> bool:
        """Return `comparison(a, b)` at trace time, and require the same outcome of later evaluations."""
        outcome = bool(comparison(get_size_hint(a), get_size_hint(b)))
        if (left := self.get_slot(a)) != (right := self.get_slot(b)):
            self.guards[comparison, left, right] = outcome
        return outcome

    def evaluate_slots(self, symbol_values: Iterable[tuple[int, int]]) -> list[int] | None:
        """Return every slot's value for the (slot, value) pairs of free symbols, or None if a guard fails."""
        values = self.values.copy()
        for slot, value in symbol_values:
            values[slot] = value
        try:
            for (operation, left, right), slot in self._result_slots.items():
                values[slot] = operation(values[left], values[right])
        except ZeroDivisionError:
            return None
        guards_hold = all(
            comparison(values[left], values[right]) == outcome
            for (comparison, left, right), outcome in self.guards.items()
        )
        return values if guards_hold else None


def _make_arithmetic_method(
    operation: BinaryOperation, *, identity: int | None = None, reflected: bool = False
) -> Callable[[SymInt, IntLike], IntLike]:
    """Return the `SymInt` operator for `operation`. An operand equal to `identity` records nothing."""

    def apply_operator(self: SymInt, other: IntLike) -> IntLike:
        if type(other) is int:
            if other == identity:
                return self
            if other == 0 and operation is operator.mul:
                return 0
        elif not isinstance(other, SymInt):
            if hasattr(other, "apply_primitive"):  # A traced tensor records the operation itself.
                return NotImplemented
            return operation(other, int(self)) if reflected else operation(int(self), other)
        if reflected:
            return self.shape_env.record_operation(operation, other, self)
        return self.shape_env.record_operation(operation, self, other)

    return apply_operator


def _make_comparison_method(comparison: Callable[..., bool]) -> Callable[[SymInt, object], bool]:
    """Return the `SymInt` operator for `comparison`, which records a guard."""

    def compare_operands(self: SymInt, other: object) -> bool:
        if isinstance(other, int | SymInt):
            return self.shape_env.record_guard(comparison, self, other)
        if other is None or hasattr(other, "apply_primitive"):
            return NotImplemented
        return comparison(int(self), other)

    return compare_operands


class SymInt:
    """A symbolic integer whose trace-time value is `hint`.

    Converting it to a Python number specializes the trace: a guard then requires it to equal `hint`.
    """

    __slots__ = ("hint", "shape_env", "slot")

    def __init__(self, shape_env: ShapeEnv, slot: int, hint: int) -> None:
        self.shape_env = shape_env
        self.slot = slot
        self.hint = hint

    __add__ = __radd__ = _make_arithmetic_method(operator.add, identity=0)
    __mul__ = __rmul__ = _make_arithmetic_method(operator.mul, identity=1)
    __sub__ = _make_arithmetic_method(operator.sub, identity=0)
    __rsub__ = _make_arithmetic_method(operator.sub, reflected=True)
    __floordiv__ = _make_arithmetic_method(operator.floordiv, identity=1)
    __rfloordiv__ = _make_arithmetic_method(operator.floordiv, reflected=True)
    __mod__ = _make_arithmetic_method(operator.mod)
    __rmod__ = _make_arithmetic_method(operator.mod, reflected=True)
    __lt__ = _make_comparison_method(operator.lt)
    __le__ = _make_comparison_method(operator.le)
    __gt__ = _make_comparison_method(operator.gt)
    __ge__ = _make_comparison_method(operator.ge)
    __eq__ = _make_comparison_method(operator.eq)
    __ne__ = _make_comparison_method(operator.ne)

    def apply_primitive(
        self, primitive: Callable[..., object], operands: Sequence[object], options: Mapping[str, object]
    ) -> object:
        return self.shape_env.dispatch_call(primitive, operands, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        """Specialize the symbol if an operator combines it with an array. Pass other calls to the trace."""
        has_traced_input = any(hasattr(x, "apply_primitive") and not isinstance(x, SymInt) for x in inputs)
        if ufunc not in _OPERATOR_UFUNCS or has_traced_input:
            return self.shape_env.dispatch_call(ufunc, inputs, {})
        return getattr(ufunc, method)(*[int(x) if isinstance(x, SymInt) else x for x in inputs], **kwargs)

    def __index__(self) -> int:
        self.shape_env.record_guard(operator.eq, self, self.hint)
        return self.hint

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return self.shape_env.record_guard(operator.ne, self, 0)

    def __neg__(self) -> SymInt:
        return self.shape_env.record_operation(operator.sub, 0, self)

    def __abs__(self) -> SymInt:
        return self if self.shape_env.record_guard(operator.ge, self, 0) else -self

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __pow__(self, other: float) -> float:
        return int(self) ** other

    def __repr__(self) -> str:
        return repr(self.hint)


def get_size_hint(size: IntLike) -> int:
    """Return the trace-time value of `size` without a guard, for choices that are correct for every size."""
    return size.hint if isinstance(size, SymInt) else size


def guard_equal_or_false(a: IntLike, b: IntLike) -> bool:
    """Return `a == b`, with a guard only if it is true. The code for False must also handle equal sizes."""
    return get_size_hint(a) == get_size_hint(b) and a == b


def sym_max(a: IntLike, b: IntLike) -> IntLike:
    """Return the maximum of `a` and `b` without recording a guard."""
    symbol = a if isinstance(a, SymInt) else b
    if not isinstance(symbol, SymInt):
        return max(a, b)
    shape_env = symbol.shape_env
    return symbol if shape_env.get_slot(a) == shape_env.get_slot(b) else shape_env.record_operation(max, a, b)


@overload
def ceil_divide(dividend: int, divisor: int) -> int: ...
@overload
def ceil_divide(dividend: IntLike, divisor: IntLike) -> IntLike: ...
def ceil_divide(dividend: IntLike, divisor: IntLike) -> IntLike:
    return (dividend + (divisor - 1)) // divisor
