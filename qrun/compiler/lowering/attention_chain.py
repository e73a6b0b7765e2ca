"""Recognize the trace between two matrix products as passes over the rows of the first product."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrun.compiler.codegen.attention_rows import RowPass
from qrun.compiler.codegen.fused_expression import FusedExpression, Instruction
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.symbolic_shapes import IntLike, get_size_hint, guard_equal_or_false
from qrun.compiler.ir.traced_tensor import TracedTensor

_MAX_CHAIN_TENSORS = 64
"""Bounds the search for the first product, and the size of the generated code."""
_MAX_MASK_OPERATIONS = 8
"""A mask of at most this many operations on vectors is recomputed for each head, and so never stored."""


def have_equal_sizes(a: Sequence[IntLike], b: Sequence[IntLike]) -> bool:
    """Return whether the shapes are equal. Only a true result records guards."""
    return [*map(get_size_hint, a)] == [*map(get_size_hint, b)] and all(
        map(guard_equal_or_false, a, b, strict=True)
    )


def _has_hint_size(x: TracedTensor, axis: int, size: int) -> bool:
    return (get_size_hint(x.shape[axis]) if x.ndim >= -axis else 1) == size


def _is_batch_reshape(x: TracedTensor) -> bool:
    """Return whether `x` regroups only the axes before the last two."""
    return (
        isinstance(x.operation, op.Reshape)
        and x.ndim >= 2
        and have_equal_sizes(x.shape[-2:], x.operands[0].shape[-2:])
    )


def _is_row_operation(x: TracedTensor) -> bool:
    """Return whether each row of `x` depends only on the same row of its operands."""
    if isinstance(x.operation, op.Reduce):
        return x.operation.axes == (x.ndim - 1,) and x.dtype == np.float32
    return isinstance(x.operation, op.Elementwise) or _is_batch_reshape(x)


@dataclass(frozen=True)
class ScoreChain:
    """The tensors from a matrix product to the probabilities, in topological order.

    `shape` is the shape of the scores where side inputs, which do not depend on the product, are applied.
    """

    tensors: list[TracedTensor]
    shape: tuple[int, ...]

    @property
    def product(self) -> TracedTensor:
        return self.tensors[0]


def _depends_on(tensors: Sequence[TracedTensor], source: TracedTensor) -> bool:
    """Return whether one of `tensors` is computed from `source`, as a dynamic quantizer's scale would be."""
    pending = list(tensors)
    seen = set(tensors)
    while pending:
        if (tensor := pending.pop()).serial_number > source.serial_number:
            pending += set(tensor.operands) - seen
            seen.update(tensor.operands)
    return source in seen


def find_score_chain(probabilities: TracedTensor) -> ScoreChain | None:
    """Return the chain that computes `probabilities` row by row from the latest product, if there is one."""
    pending = [(-probabilities.serial_number, probabilities)]
    seen = {probabilities}
    visited: list[TracedTensor] = []
    while not visited or visited[-1].factors is None:
        if not pending or len(visited) == _MAX_CHAIN_TENSORS:
            return None
        visited.append(tensor := heapq.heappop(pending)[1])
        if tensor.factors is None and _is_row_operation(tensor):
            for operand in set(tensor.operands) - seen:
                seen.add(operand)
                heapq.heappush(pending, (-operand.serial_number, operand))
    product = visited.pop()
    members = {product: None}
    side_shape = None
    for tensor in reversed(visited):
        dependent = [x for x in tensor.operands if x in members]
        if not dependent or not _is_row_operation(tensor):
            continue
        members[tensor] = None
        if not isinstance(tensor.operation, op.Elementwise):
            continue
        if not all(have_equal_sizes(x.shape[:-1], tensor.shape[:-1]) for x in dependent):
            return None  # A side input broadcasts the scores.
        if any(x.ndim > 2 for x in tensor.operands if x not in members):
            side_shape = side_shape or tensor.shape
            if not have_equal_sizes(side_shape[:-1], tensor.shape[:-1]):
                return None
    rows = [probabilities, *(x.operands[0] for x in members if isinstance(x.operation, op.Reduce))]
    if (
        len(rows) == 1
        or probabilities not in members
        or any(x.scan_loop is not probabilities.trace.scan_loop for x in members)
        or not all(have_equal_sizes(x.shape[-1:], product.shape[-1:]) for x in rows)
        or _depends_on(
            [x for member in list(members)[1:] for x in member.operands if x not in members], product
        )
    ):
        return None
    return ScoreChain(list(members), (*(side_shape or product.shape)[:-1], product.shape[-1]))


def _is_mask_logic(x: TracedTensor) -> bool:
    """Return whether `x` is index arithmetic, a comparison or a selection, which are single instructions."""
    function = x.elementwise_function
    return function is np.where or (isinstance(function, np.ufunc) and x.dtype in (np.bool_, np.int32))


def _list_inlined_mask(mask: TracedTensor) -> list[TracedTensor]:
    """Return the operations that compute `mask` from tensors without both a query and a key axis, if few."""
    operations: dict[TracedTensor, None] = {}
    pending = [mask]
    while pending:
        tensor = pending.pop()
        if tensor in operations or _has_hint_size(tensor, -1, 1) or _has_hint_size(tensor, -2, 1):
            continue
        if not _is_mask_logic(tensor) or len(operations) == _MAX_MASK_OPERATIONS:
            return []
        operations[tensor] = None
        pending += tensor.operands
    return list(operations)


class ExpressionBuilder:
    """Builds the expressions of one attention launch, which share the list of `side_inputs`."""

    def __init__(self, chain: ScoreChain, conversions: Sequence[TracedTensor]) -> None:
        """`conversions` are the elementwise tensors that convert keys or values, their first operand."""
        self._chain = chain
        members = set(chain.tensors)
        operands = [x for tensor in chain.tensors[1:] for x in tensor.operands if x not in members]
        inlined = [tensor for x in operands for tensor in _list_inlined_mask(x)]
        operands += (x for tensor in inlined for x in tensor.operands)
        operands += (x for tensor in conversions for x in tensor.operands[1:])
        computed = members.union(inlined)
        self.side_inputs = [x for x in dict.fromkeys(operands) if x not in computed]
        self._side_indices = {x: index for index, x in enumerate(self.side_inputs)}

    def _build_expression(
        self, result: TracedTensor, inputs: Sequence[TracedTensor]
    ) -> FusedExpression | None:
        """Return `result` as an expression of the side inputs and `inputs`, or None if it needs more."""
        indices = self._side_indices | {x: index for index, x in enumerate(inputs, len(self.side_inputs))}
        input_count = len(self.side_inputs) + len(inputs)
        instructions: list[Instruction] = []

        def add_tensor(tensor: TracedTensor) -> bool:
            if tensor in indices:
                return True
            if not isinstance(tensor.operation, op.Elementwise | op.Reshape) or tensor.factors is not None:
                return False
            if not all(map(add_tensor, tensor.operands)):
                return False
            if isinstance(tensor.operation, op.Reshape):
                indices[tensor] = indices[tensor.operands[0]]
            else:
                indices[tensor] = input_count + len(instructions)
                instructions.append(Instruction(tensor.operation, tuple(indices[x] for x in tensor.operands)))
            return True

        is_expressible = add_tensor(result)
        indices.clear()  # `add_tensor` is in a reference cycle, which must not keep the trace's weights.
        return FusedExpression(tuple(instructions)) if is_expressible else None

    def build_conversion(self, conversions: Sequence[TracedTensor]) -> FusedExpression:
        """Return the expression that applies each of `conversions` in turn to one element."""
        instructions = []
        for index, tensor in enumerate(conversions, len(self.side_inputs)):
            assert isinstance(tensor.operation, op.Elementwise)
            parameters = (self._side_indices[x] for x in tensor.operands[1:])
            instructions.append(Instruction(tensor.operation, (index, *parameters)))
        return FusedExpression(tuple(instructions))

    def build_passes(self) -> tuple[RowPass, ...] | None:
        """Return one pass per reduction and one for the probabilities, unless a pass needs an older row."""
        row = self._chain.product
        reductions: list[TracedTensor] = []
        passes = []
        for tensor in self._chain.tensors:
            is_last = tensor is self._chain.tensors[-1]
            kind = tensor.operation.kind if isinstance(tensor.operation, op.Reduce) else None
            if kind is None and not is_last:
                continue
            result = tensor if is_last else tensor.operands[0]
            if (expression := self._build_expression(result, [row, *reductions])) is None:
                return None
            passes.append(RowPass(row.dtype, expression, kind))
            row = result
            reductions.append(tensor)
        return tuple(passes)
