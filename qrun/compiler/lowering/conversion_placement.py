"""Move quantization before data movement, and dequantization after it, so that the narrow values move.

A conversion with scalar parameters commutes with any operation that only selects and rearranges elements.
The moved conversion then fuses with the neighboring elementwise operations, which a view would separate.
"""

from collections.abc import Callable, Sequence

import numpy as np

from qrun.compiler.ir import ops as op
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.numerics.quantization import dequantize


def _is_scalar_constant(x: TracedTensor) -> bool:
    return x.ndim == 0 and x.constant is not None


def _is_in_current_loop(x: TracedTensor) -> bool:
    return x.scan_loop is x.trace.scan_loop


def _find_movements(
    x: TracedTensor, predicate: Callable[[TracedTensor], bool]
) -> tuple[TracedTensor, list[TracedTensor]]:
    """Return the first tensor above `x` that fails `predicate`, and the tensors from there down to `x`."""
    movements = []
    while predicate(x) and _is_in_current_loop(x):
        movements.append(x)
        x = x.operands[0]
    return x, movements[::-1]


def _replay_movements(x: TracedTensor, movements: Sequence[TracedTensor]) -> TracedTensor:
    """Return `x` with the operation of each of `movements` applied in turn."""
    is_toggled = x.is_signedness_toggle
    x = x.operands[0] if is_toggled else x
    for movement in movements:
        moved = TracedTensor(
            x.trace, movement.operation, (x, *movement.operands[1:]), movement.shape, x.dtype
        )
        moved.origin = movement.origin
        x = x.trace.deduplicate_tensor(moved, movement.operation)
    return x.toggle_signedness() if is_toggled else x


def _is_selection(x: TracedTensor) -> bool:
    is_view = isinstance(x.operation, op.View) and len(x.operands) == 1
    return is_view or isinstance(x.operation, op.Reshape | op.Transpose | op.Take)


def _is_permutation(x: TracedTensor) -> bool:
    return isinstance(x.operation, op.Reshape | op.Transpose)


def sink_dequantization(x: TracedTensor) -> TracedTensor:
    """Return `move(dequantize(q))` as `dequantize(move(q))`, and any other `x` unchanged."""
    source, movements = _find_movements(x, _is_selection)
    if not movements or source.elementwise_function is not dequantize or not _is_in_current_loop(source):
        return x
    quantized, *parameters = source.operands
    if quantized.itemsize >= source.itemsize or sum(map(_is_scalar_constant, parameters)) != 2:
        return x
    return x.trace.as_tensor(dequantize(_replay_movements(quantized, movements), *parameters))


def hoist_quantization(
    ratio: TracedTensor, round_ratio: Callable[[TracedTensor], TracedTensor]
) -> TracedTensor | None:
    """Return `round_ratio(move(x) / scale)` as `move(round_ratio(x / scale))`, or None for another `ratio`.

    `move` is a permutation or a concatenation of elementwise results, whose loops can then store integers.
    """
    if ratio.elementwise_function is not np.divide or len(ratio.operands) != 2:
        return None
    moved, scale = ratio.operands
    source, movements = _find_movements(moved, _is_permutation)
    is_concatenation = isinstance(source.operation, op.Concatenate)
    parts = source.operands if is_concatenation else (source,)
    if not (
        (movements or is_concatenation)
        and _is_scalar_constant(scale)
        and all(isinstance(x.operation, op.Elementwise) and _is_in_current_loop(x) for x in parts)
    ):
        return None
    quantized = [round_ratio(x / scale) for x in parts]
    if not is_concatenation:
        return _replay_movements(quantized[0], movements)
    joined = TracedTensor(ratio.trace, source.operation, quantized, source.shape, quantized[0].dtype)
    return _replay_movements(joined, movements)
