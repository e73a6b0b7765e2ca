"""If, Loop and Scan."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qrun.errors import KernelError
from qrun.graph.ir import Graph, Value, ValueInfo
from qrun.kernels.common.iteration import run_iteration, uses_random_state
from qrun.kernels.common.validation import as_scalar, normalize_axis
from qrun.kernels.control_flow.traced_loop import require_traceable, trace_loop
from qrun.kernels.registry import Body, kernel
from qrun.limits import MAX_LOOP_TRIPS, check_tensor_size
from qrun.numerics.shape_ops import move_axis, take
from qrun.numerics.tensor_like import Array, TensorLike


@kernel("If")
def if_(condition: Array, /, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if as_scalar(condition, "cond") else else_branch)())


def require_arity(body: Body, input_count: int, min_output_count: int) -> None:
    """Raise KernelError unless `body` accepts `input_count` inputs and has `min_output_count` outputs."""
    graph = body.graph
    if (
        not len(graph.required_inputs) <= input_count <= len(graph.inputs)
        or len(graph.outputs) < min_output_count
    ):
        raise KernelError(
            f"the body has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs.",
            f"For this node, give it {input_count} inputs and at least {min_output_count} outputs.",
        )


class _ScanOutputCollector:
    """Accumulates the value of one scan output of a loop body in each iteration."""

    def __init__(self, info: ValueInfo) -> None:
        self.info = info
        self.values: list[Array] = []

    def append_value(self, value: Array) -> None:
        if self.values and value.shape != self.values[0].shape:
            raise KernelError(
                f"the scan output {self.info.name!r} changes shape from {list(self.values[0].shape)} "
                f"to {list(value.shape)}.",
                "Keep its shape fixed, or collect it in a sequence.",
            )
        self.values.append(value)
        check_tensor_size((len(self.values), *value.shape), value.itemsize)

    def stack_values(self) -> Array:
        """Return the values stacked along a new first axis.

        After zero iterations, the result has the declared dtype and shape, with 0 for each dynamic dimension.
        """
        if self.values:
            return np.stack(self.values)
        shape = [size if isinstance(size, int) else 0 for size in self.info.shape or ()]
        return np.zeros((0, *shape), np.float32 if self.info.dtype is None else self.info.dtype)


def _can_condition_change(body: Graph) -> bool:
    """Return whether the body's condition depends on the iteration, a carried value or a random number."""
    condition = body.outputs[0].name
    nodes = body.find_required_nodes([condition])
    if any(map(uses_random_state, nodes)):
        return True
    sources = {condition, *(name for node in nodes for name in node.reads)}
    return any(info.name in sources for info in (body.inputs[0], *body.inputs[2:]))


def _trace_counted_loop(
    trip_count: TensorLike | None, condition: TensorLike | None, carried: Sequence[Any], body: Body
) -> tuple[Any, ...]:
    """Trace a Loop whose conditions are constant and true, as exporters write a `for` loop."""
    count = None if trip_count is None else as_scalar(trip_count, "M").item()
    require_traceable(count is not None and count <= MAX_LOOP_TRIPS.value, "its trip count is not bounded")
    assert count is not None
    keep_going = np.array(True) if condition is None else condition
    require_traceable(as_scalar(keep_going, "cond"), "it has no iteration")

    def run_body(iteration: TensorLike, states: Sequence[TensorLike]) -> list[TensorLike]:
        next_condition, *results = body(iteration, keep_going, *states)
        require_traceable(next_condition.shape == keep_going.shape, "its condition changes shape")
        require_traceable(next_condition, "its condition ends it")
        return results

    states, scan_outputs = trace_loop(run_body, count, carried)
    return *states, *scan_outputs


@kernel("Loop", traceable=True)
def loop(
    trip_count: Array | None = None, condition: Array | None = None, /, *carried: Value, body: Body
) -> tuple[Value, ...]:
    """Run Loop. The body's condition ends it even if the node has no condition input, as in ONNX Runtime."""
    require_arity(body, 2 + len(carried), 1 + len(carried))
    if body.is_traced:
        return _trace_counted_loop(trip_count, condition, carried, body)
    requested_trips = None if trip_count is None else int(as_scalar(trip_count, "M"))
    trip_limit = MAX_LOOP_TRIPS.value
    keep_going = np.array(True) if condition is None else condition
    collectors = [_ScanOutputCollector(info) for info in body.graph.outputs[1 + len(carried) :]]
    # If the condition is loop-invariant and still true after one iteration, the loop must hit the limit.
    cannot_terminate = (
        requested_trips is None or requested_trips > trip_limit
    ) and not _can_condition_change(body.graph)
    iteration = 0
    while as_scalar(keep_going, "cond") and (requested_trips is None or iteration < requested_trips):
        if iteration >= trip_limit or (cannot_terminate and iteration):
            raise KernelError(
                f"the loop does not end within {trip_limit:,} trips.",
                f"Give it a smaller trip count, or a condition that becomes false. {MAX_LOOP_TRIPS.remedy}",
            )
        keep_going, *results = run_iteration(
            iteration, body, np.array(iteration, np.int64), keep_going, *carried
        )
        carried = tuple(results[: len(carried)])
        for collector, value in zip(collectors, results[len(carried) :], strict=True):
            collector.append_value(value)
        iteration += 1
    return *carried, *(collector.stack_values() for collector in collectors)


def _resolve_scan_attribute(values: Sequence[int], name: str, count: int) -> Sequence[int]:
    """Return the attribute `name`, which must have `count` values and defaults to zeros."""
    if values and len(values) != count:
        raise KernelError(f"{name} is {list(values)}.", f"Give it {count} values.")
    return values or (0,) * count


def _count_states(inputs: Sequence[TensorLike], num_scan_inputs: int) -> int:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise KernelError(f"num_scan_inputs is {num_scan_inputs}.", f"Set it between 1 and {len(inputs)}.")
    return len(inputs) - num_scan_inputs


def _run_scan_iterations(
    body: Body, states: Sequence[TensorLike], sequences: Sequence[TensorLike]
) -> tuple[Sequence[TensorLike], Sequence[TensorLike]]:
    """Return the final `states` and the stacked scan outputs, for `sequences` along their first axis."""
    trip_count = sequences[0].shape[0]
    if body.is_traced:
        return trace_loop(
            lambda index, values: body(*values, *(take(x, index, 0) for x in sequences)), trip_count, states
        )
    state_count = len(states)
    collectors = [_ScanOutputCollector(info) for info in body.graph.outputs[state_count:]]
    for iteration in range(trip_count):
        body_inputs = [*states, *(x[iteration, ...] for x in sequences)]
        results = run_iteration(iteration, body, *body_inputs)
        states = results[:state_count]
        for collector, value in zip(collectors, results[state_count:], strict=True):
            collector.append_value(value)
    return states, [collector.stack_values() for collector in collectors]


@kernel("Scan", opsets=(9, None), traceable=True)
def scan(
    *inputs: TensorLike,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[TensorLike, ...]:
    state_count = _count_states(inputs, num_scan_inputs)
    require_arity(body, len(inputs), state_count)
    sequences = [
        move_axis(x, normalize_axis(axis, x.ndim, "scan_input_axes"), 0)[:: -1 if backward else 1]
        for x, axis, backward in zip(
            inputs[state_count:],
            _resolve_scan_attribute(scan_input_axes, "scan_input_axes", num_scan_inputs),
            _resolve_scan_attribute(scan_input_directions, "scan_input_directions", num_scan_inputs),
            strict=True,
        )
    ]
    lengths = [x.shape[0] for x in sequences]
    if any(length != lengths[0] for length in lengths):
        raise KernelError(f"the scan inputs have lengths {lengths}.", "Make them equal.")
    states, stacked = _run_scan_iterations(body, inputs[:state_count], sequences)
    outputs = [
        move_axis(y[:: -1 if backward else 1], 0, normalize_axis(axis, y.ndim, "scan_output_axes"))
        for y, axis, backward in zip(
            stacked,
            _resolve_scan_attribute(scan_output_axes, "scan_output_axes", len(stacked)),
            _resolve_scan_attribute(scan_output_directions, "scan_output_directions", len(stacked)),
            strict=True,
        )
    ]
    return *states, *outputs


@kernel("Scan", opsets=(8, 8))
def scan_batched(
    sequence_lens: Array | None,
    /,
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    """Run one scan for each batch entry. Scan outputs are zero beyond the entry's sequence length."""
    state_count = _count_states(inputs, num_scan_inputs)
    batch, max_length = inputs[state_count].shape[:2]
    lengths = [max_length] * batch if sequence_lens is None else sequence_lens.tolist()
    if len(lengths) != batch or not all(0 < length <= max_length for length in lengths):
        raise KernelError(f"sequence_lens is {lengths}.", f"Give {batch} lengths between 1 and {max_length}.")
    scan_entry = functools.partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
    )
    entries = []
    for entry, length in enumerate(lengths):
        entry_inputs = (
            *(x[entry, ...] for x in inputs[:state_count]),
            *(x[entry, :length] for x in inputs[state_count:]),
        )
        results = run_iteration(entry, scan_entry, *entry_inputs)
        padded = (
            np.pad(y, [(0, max_length - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[state_count:]
        )
        entries.append((*results[:state_count], *padded))
    return tuple(np.stack(values) for values in zip(*entries, strict=True))
