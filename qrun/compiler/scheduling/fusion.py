"""Decide which traced tensors are materialized in memory. The others are inlined into their consumers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from qrun.compiler.codegen.launch import LONG_EXPRESSION_SIZE
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.symbolic_shapes import get_size_hint
from qrun.compiler.ir.traced_tensor import TracedTensor, convert_dtype, reinterpret_bits
from qrun.numerics.quantization import dequantize

_MAX_GROUP_SIZE = 40
"""The most operations in a fusion group. It bounds a launch's compile time and argument count."""


@dataclass(frozen=True)
class Fusion:
    """The result of fusion. A fusion group is one materialized tensor and the tensors inlined into it."""

    tensors: list[TracedTensor]
    """The outputs and every tensor that they depend on, in topological order."""
    consumers: dict[TracedTensor, list[TracedTensor]]
    inlined: set[TracedTensor]

    def collect_group(self, root: TracedTensor) -> list[TracedTensor]:
        """Return `root` and the tensors that are inlined into it, in topological order."""
        members = {root}
        pending = [root]
        while pending:
            for operand in pending.pop().operands:
                if operand in self.inlined and operand not in members:
                    members.add(operand)
                    pending.append(operand)
        return sorted(members, key=_get_serial_number)


def plan_fusion(outputs: Iterable[TracedTensor], never_inlined: Collection[TracedTensor]) -> Fusion:
    """Return the fusion that computes `outputs`. Any used tensor in `never_inlined` is materialized."""
    consumers: dict[TracedTensor, list[TracedTensor]] = {output: [] for output in outputs}
    materialized = {*consumers, *never_inlined}
    pending = list(consumers)
    while pending:
        tensor = pending.pop()
        for operand in tensor.operands:
            if operand not in consumers:
                consumers[operand] = []
                pending.append(operand)
            consumers[operand].append(tensor)

    def get_position(tensor: TracedTensor) -> tuple[int, int]:
        """Put the copy of an output view next to that view, so that the viewed buffer is released early."""
        is_copy = tensor.elementwise_function is reinterpret_bits and not consumers[tensor]
        anchor = tensor.operands[0] if is_copy and tensor.operands[0].scan_loop is None else tensor
        return anchor.serial_number, tensor.serial_number

    tensors = sorted(consumers, key=get_position)
    for tensor_consumers in consumers.values():
        tensor_consumers.sort(key=_get_serial_number)
    while True:
        fusion = Fusion(tensors, consumers, _select_inlined(tensors, consumers, materialized))
        split_points = _find_split_points(tensors, fusion.inlined) or _find_long_epilogue_inputs(fusion)
        if not split_points:
            return fusion
        materialized |= split_points


def _get_serial_number(tensor: TracedTensor) -> int:
    return tensor.serial_number


def _is_cheap_conversion(tensor: TracedTensor) -> bool:
    """Return whether `tensor` widens its operand or toggles its signedness, and so is cheap to recompute."""
    is_conversion = tensor.elementwise_function in (convert_dtype, dequantize)
    return (is_conversion and tensor.operands[0].itemsize < tensor.itemsize) or tensor.is_signedness_toggle


def _is_mean_subtraction(tensor: TracedTensor) -> bool:
    """Return whether `tensor` is `x - mean(x)`, which is cheap to recompute as `x` is already in memory."""
    if tensor.elementwise_function is not np.subtract or len(tensor.operands) != 2:
        return False
    x, mean = tensor.operands
    return any(
        isinstance(operand.operation, op.Reduce) and operand.operands[0] is x for operand in mean.operands
    )


def _select_inlined(
    tensors: list[TracedTensor],
    consumers: dict[TracedTensor, list[TracedTensor]],
    materialized: set[TracedTensor],
) -> set[TracedTensor]:
    """Return the tensors whose consumers are all in one fusion group, or that are cheap to recompute."""
    group_roots: dict[TracedTensor, set[TracedTensor]] = {}
    for tensor in reversed(tensors):
        if tensor in materialized or not isinstance(tensor.operation, op.Elementwise | op.Contraction):
            continue
        if all(_can_inline_into(consumer, tensor) for consumer in consumers[tensor]):
            roots = set().union(*(group_roots.get(consumer, (consumer,)) for consumer in consumers[tensor]))
            if len(roots) == 1 or _is_cheap_conversion(tensor) or _is_mean_subtraction(tensor):
                group_roots[tensor] = roots
    return set(group_roots)


def _can_inline_into(consumer: TracedTensor, tensor: TracedTensor) -> bool:
    """Return whether the loop of `consumer` visits each element of `tensor` once, or may recompute it."""
    if consumer.scan_loop is not tensor.scan_loop:
        return False
    if isinstance(consumer.operation, op.Reduce):
        return True
    return isinstance(consumer.operation, op.Elementwise) and (
        tensor.is_signedness_toggle or _has_same_extent(consumer, tensor)
    )


def _has_same_extent(consumer: TracedTensor, tensor: TracedTensor) -> bool:
    """Return whether the elementwise `consumer` uses `tensor` without broadcasting it."""
    return get_size_hint(consumer.size) == get_size_hint(tensor.size) and consumer.ndim == tensor.ndim


def _find_split_points(tensors: list[TracedTensor], inlined: set[TracedTensor]) -> set[TracedTensor]:
    """Return the tensors of `inlined` that must be materialized to make every fusion group valid.

    A valid group has at most `_MAX_GROUP_SIZE` operations, and at most one contraction or reduction.
    """
    split_points: set[TracedTensor] = set()
    root_contractions: dict[TracedTensor, TracedTensor] = {}
    members: dict[TracedTensor, set[TracedTensor]] = {}

    def split_at(tensor: TracedTensor) -> None:
        """Materialize `tensor`, or the narrower tensor from which it is a cheap conversion."""
        while (
            _is_cheap_conversion(tensor)
            and tensor.operands[0] in inlined
            and tensor.operands[0] not in split_points
        ):
            root_contractions.pop(tensor, None)
            tensor = tensor.operands[0]
        split_points.add(tensor)

    for tensor in tensors:
        operands = [x for x in tensor.operands if x in inlined and x not in split_points]
        epilogue_operands = [x for x in operands if x in root_contractions]
        if isinstance(tensor.operation, op.Contraction):
            root_contractions[tensor] = tensor
        elif epilogue_operands:
            latest = max((root_contractions[x] for x in epilogue_operands), key=_get_serial_number)
            # An epilogue iterates over exactly the shape of its contraction.
            joins_epilogue = isinstance(tensor.operation, op.Elementwise) and _has_same_extent(tensor, latest)
            if joins_epilogue:
                root_contractions[tensor] = latest
            for operand in epilogue_operands:
                if not joins_epilogue or root_contractions.get(operand, latest) is not latest:
                    split_at(operand)
        members[tensor] = {tensor}
        for operand in (x for x in operands if x not in split_points):
            if len(merged := members[tensor] | members[operand]) > _MAX_GROUP_SIZE:
                split_points.add(operand)
            else:
                members[tensor] = merged
    return split_points


def _find_long_epilogue_inputs(fusion: Fusion) -> set[TracedTensor]:
    """Return the first 16-bit tensor of each epilogue that a long expression follows.

    A pointwise loop evaluates that expression on more registers at a time than a contraction's panel has.
    """
    inputs = set()
    for root in fusion.tensors:
        if root in fusion.inlined or not isinstance(root.operation, op.Elementwise):
            continue
        epilogue: set[TracedTensor] = set()
        for tensor in fusion.collect_group(root)[:-LONG_EXPRESSION_SIZE]:
            if isinstance(tensor.operation, op.Contraction) or not epilogue.isdisjoint(tensor.operands):
                epilogue.add(tensor)
                if tensor.itemsize == 2:
                    inputs.add(tensor)
                    break
    return inputs
