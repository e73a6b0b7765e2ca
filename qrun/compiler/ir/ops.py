"""The operations of the trace IR. Each `TracedTensor` is the result of one of them."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from qrun.compiler.ir.layout import AxisOrder, Layout
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.graph.ir import Node
from qrun.numerics.tensor_like import Array

type ArrayFunction = Callable[..., Any]
"""A NumPy function or a primitive of `qrun.numerics`. Its result's type follows its operands' types."""
type ReductionKind = Literal["sum", "max", "min"]

SUPPORTED_DTYPES = frozenset(map(np.dtype, ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4")))


class UntraceableError(Exception):
    """The IR cannot express an operation, so the node falls back to NumPy.

    The message is a noun phrase that completes "cannot trace ...".
    """


@dataclass(eq=False)
class InputBuffer:
    """A tensor that is in memory before the program starts: an input, a constant or a symbolic size."""

    layout: Layout
    read_values: Callable[[], Array] | None = None
    """For a small integer input, returns its elements as an object array of `IntLike`."""


@dataclass(eq=False)
class Elementwise:
    """A call of an elementwise `function` with the keyword arguments `options`.

    `literals` has one entry per positional argument: a Python number, or None for the next operand.
    """

    function: ArrayFunction
    literals: tuple[float | None, ...]
    options: Mapping[str, Hashable]

    def apply_to[T](self, operands: Iterable[T]) -> T:
        """Call the function on `operands`. It computes on NumPy arrays, and emits code on machine vectors."""
        remaining = iter(operands)
        arguments = [next(remaining) if literal is None else literal for literal in self.literals]
        return self.function(*arguments, **self.options)


@dataclass(eq=False)
class View:
    """The first operand's memory with another layout. Further operands are only ordering dependencies."""

    transform: Callable[[Layout], Layout]


class CachePrefix(View):
    """The view of the first positions of a key-value cache."""


@dataclass(eq=False)
class CacheStore:
    """A store of the operand's positions from `start` on to `target`, which is in an input's memory.

    The position is the second to last axis. If `extends_target`, the operand is a concatenation that begins
    with the first `start` positions of `target`, so it can be built there and they need no copy.
    """

    target: Layout
    start: IntLike
    extends_target: bool


@dataclass(eq=False)
class Transpose:
    """A view of the operand with its axes permuted by `axes`."""

    axes: tuple[int, ...]


class Reshape:
    """The operand with the result's shape: a view if its strides allow one, otherwise a copy."""


@dataclass(eq=False)
class RequireLayout:
    """The operand, copied unless the last axis of `order` is contiguous (every axis, if `dense`).

    `allow_overread` also requires memory in the arena, for a consumer whose loads pass the tensor's end.
    """

    order: AxisOrder
    dense: bool = False
    allow_overread: bool = False


@dataclass(eq=False)
class Concatenate:
    """The operands joined along `axis`."""

    axis: int


@dataclass(eq=False)
class Pad:
    """The first operand, padded with the scalar second operand by (before, after) `widths` on each axis."""

    widths: tuple[tuple[IntLike, IntLike], ...]


@dataclass(eq=False)
class Take:
    """The slices of the first operand along `axis` at the indices in the second operand."""

    axis: int


class ScanBuffer:
    """Storage for a scan state. Index 0 holds the operand, and index i + 1 the state after iteration i."""


class Assign:
    """A store of the first operand at index `iteration + 1` of the second, which is a `ScanBuffer`."""


@dataclass(eq=False)
class Reduce:
    """A reduction of the operand over `axes`, which keep size 1."""

    kind: ReductionKind
    axes: tuple[int, ...]


class ValueRange:
    """The two float32 values `min(0, operand.min())` and `max(0, operand.max())`."""


@dataclass(eq=False)
class Contraction:
    """A sum of products, whose accumulators feed a fused elementwise epilogue.

    The first two operands are the activations and the weights. Vector lanes lie along the result's
    `vector_axis`.
    """

    vector_axis: int


class ResultType(NamedTuple):
    """The shape and dtype of a result of a `LoopNest`, and the axis order in which it is written.

    The last axis of `order` (by default C order) whose size is not 1 is contiguous. The other strides are
    arbitrary, as the result may be a slice of a concatenation, unless `dense` fixes them to `order`.
    """

    shape: tuple[IntLike, ...]
    dtype: np.dtype
    order: AxisOrder | None = None
    dense: bool = False


@dataclass(eq=False)
class LoopNest:
    """One launch of a dedicated loop nest, which `qrun.compiler.lowering.loop_nest` records.

    The tensor itself has no memory: each of `results` is a `LoopNestResult` that has it as its operand.
    `plan_launch` maps a `LoopNestSpec` to a `Launch`. The launch also does the work of `fused_nodes`.
    For the operands at the indices `prefix_operands`, it supports `LoopNestSpec.uncopied_prefixes`.
    """

    plan_launch: Callable[[Any], Any]
    results: tuple[ResultType, ...]
    fused_nodes: tuple[Node, ...] = ()
    prefix_operands: tuple[int, ...] = ()


@dataclass(eq=False)
class LoopNestResult:
    """The result at `index` of the operand, which is a `LoopNest`."""

    index: int


type Operation = (
    InputBuffer
    | Elementwise
    | View
    | CacheStore
    | Transpose
    | Reshape
    | RequireLayout
    | Concatenate
    | Pad
    | Take
    | ScanBuffer
    | Assign
    | Reduce
    | ValueRange
    | Contraction
    | LoopNest
    | LoopNestResult
)
