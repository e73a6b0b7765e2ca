"""A launch, which is one call of a native function, and the specification that it is planned from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qrun.compiler.codegen.fused_expression import Epilogue, FusedExpression, plan_access
from qrun.compiler.ir.layout import Address, Layout, Loop
from qrun.compiler.ir.symbolic_shapes import IntLike
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.vector import Vector

_INSTRUCTIONS_PER_PRIMITIVE = 4
_INSTRUCTIONS_PER_CYCLE = 2
"""The cost model: an elementwise primitive expands to several instructions, and a NumPy ufunc to one."""
_CHEAP_EXPRESSION_CYCLES = 12
"""Below this cost per vector, an expression is small enough to unroll."""
LONG_EXPRESSION_SIZE = 20
"""With this many operations, an expression is bound by their latency unless several registers overlap."""


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    """The elementwise part of a launch: `expression`, evaluated over `shape`.

    `layouts` and `dtypes` describe the inputs, followed by the result if `stores_result`. Every layout is
    broadcast to `shape`. `range_address` locates a `ValueRange` of the result to update.
    """

    shape: tuple[IntLike, ...]
    expression: FusedExpression
    layouts: list[Layout]
    dtypes: list[np.dtype]
    stores_result: bool
    range_address: Address | None = None

    @property
    def cycles_per_vector(self) -> int:
        """An estimate of the cycles that the expression takes for one register of elements."""
        instruction_count = sum(
            _INSTRUCTIONS_PER_PRIMITIVE if hasattr(operation.function, "is_elementwise_primitive") else 1
            for operation, _ in self.expression.instructions
        )
        return 1 + instruction_count // _INSTRUCTIONS_PER_CYCLE

    @property
    def is_cheap(self) -> bool:
        return self.cycles_per_vector < _CHEAP_EXPRESSION_CYCLES

    @property
    def is_long(self) -> bool:
        return len(self.expression.instructions) >= LONG_EXPRESSION_SIZE

    def plan_epilogue(
        self, column_loop: Loop, row_loops: Sequence[Loop], batch_loops: Sequence[Loop] = ()
    ) -> Epilogue[IntLike, Address]:
        """Return the expression bound to a loop nest, whose loops list the strides of `layouts` first."""
        accesses = [
            plan_access(layout, dtype, index, column_loop, row_loops, batch_loops)
            for index, (layout, dtype) in enumerate(zip(self.layouts, self.dtypes, strict=True))
        ]
        output = accesses.pop() if self.stores_result else None
        return Epilogue(self.expression, tuple(accesses), output, self.range_address)


class Launch(NamedTuple):
    """A parallel loop over `item_count` independent work items, which take about `cycles` in total.

    `emit(fn, arguments, begin, end)` generates the function that processes the items in [begin, end). It
    receives the record `arguments` with each size and address replaced by a machine value.
    """

    emit: Callable[[FunctionBuilder, Any, Vector, Vector], None]
    item_count: IntLike
    cycles: IntLike
    arguments: tuple[object, ...]


class Subroutine(NamedTuple):
    """A field of an argument record that is compiled as a function of its own, which its callers share.

    `emit(fn, arguments, *parameters)` generates it, and must name each parameter. In the caller's `emit`, the
    field is a function `call(*parameters)` that emits an indirect call with int64 parameters. The caller's
    code does not depend on which subroutine it receives.
    """

    emit: Callable[..., None]
    arguments: tuple[object, ...]
