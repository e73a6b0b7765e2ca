"""Build a region by calling kernels on traced tensors, until an untraceable node needs a traced result."""

import logging
from collections import ChainMap
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from qrun.compiler.dump import dump_if_requested
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import Buffer, Layout
from qrun.compiler.ir.shape_tensor import ShapeTensor
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt, get_size_hint
from qrun.compiler.ir.traced_tensor import Trace, TracedTensor, reinterpret_bits
from qrun.compiler.scheduling.scheduler import MATERIALIZING_OPERATIONS, Schedule
from qrun.errors import QrunError
from qrun.graph.ir import Value
from qrun.numerics.tensor_like import Array
from qrun.runtime.native.input_guards import RegionInput, find_dense_order
from qrun.runtime.native.program_builder import build_program
from qrun.runtime.native.region import (
    Region,
    RegionOutput,
    ShapeOutput,
    SizeHistory,
    TracingError,
)
from qrun.runtime.step import Observer, Step, StepTiming, run_step

type _TracedResult = Array | TracedTensor | ShapeTensor

_logger = logging.getLogger(__name__)
_MAX_SHAPE_TENSOR_ELEMENTS = 8
"""An integer operation counts as shape arithmetic if its results have at most this many elements."""
_MAX_READABLE_ELEMENTS = 64
"""Kernels can read the values of an integer input up to this size. Each run then compares those values."""
_MIN_SYMBOLIC_SIZE = 2
"""Smaller values are always specialized, since 0 and 1 change broadcasting and layouts."""


class Tracer:
    """Traces one region, given the run's current `values`. `size_history` persists between traces."""

    def __init__(
        self,
        trace: Trace,
        values: dict[str, Value],
        constants: Mapping[str, Value],
        size_history: SizeHistory,
        fuse: bool,
    ) -> None:
        self._trace = trace
        self._values = values
        self._constants = constants
        self._size_history = size_history
        self._fuse = fuse
        self._inputs: dict[str, RegionInput] = {}
        self._input_tensors: dict[str, TracedTensor] = {}
        self._used_input_names: dict[str, None] = {}
        """An ordered set of the inputs that successfully traced steps read."""
        self._results: dict[str, _TracedResult] = {}
        self._symbols_by_hint: dict[int, SymInt] = {}

    def trace_region(
        self,
        steps: Sequence[Step],
        start: int,
        last_use: Mapping[str, int],
        timings: list[StepTiming] | None,
        observer: Observer | None,
    ) -> Region:
        """Return the longest region that begins at `steps[start]`.

        Its fallback steps are run during tracing, since later nodes need their results.
        """
        fallback_steps = {}
        stop = start
        while stop < len(steps):
            step = steps[stop]
            has_concrete_inputs = self._results.keys().isdisjoint(step.node.reads)
            try:
                reason = self._try_trace_step(step, has_concrete_inputs)
            except MemoryError:
                raise
            except Exception as error:
                raise TracingError(stop, f"tracing {step.node.describe()} raised {error!r}") from error
            if reason is not None:
                _logger.debug("%s is not traced: %s", step.node.describe(), reason)
                if not has_concrete_inputs:
                    break
                fallback_steps[step] = reason
                if not all(name in self._values for name in step.node.outputs if name):
                    run_step(step, self._values, timings, reason)
            if observer is not None:
                observer(step.node, ChainMap(self._results, self._values))
            stop += 1
        names = (
            name for step in steps[start:stop] for name in (*step.node.reads, *step.node.outputs) if name
        )
        dead_names = [
            name
            for name in dict.fromkeys(names)
            if last_use[name] < stop and name not in self._results and name not in self._constants
        ]
        live_results = {name: value for name, value in self._results.items() if last_use[name] >= stop}
        graph_output_names = {name for name in live_results if last_use[name] == len(steps)}
        return self._compile_region(fallback_steps, stop, dead_names, live_results, graph_output_names)

    def _is_shape_arithmetic(self, step: Step, results: Collection[_TracedResult]) -> bool:
        """Return whether `step` computes small integer `results` from integer inputs.

        On NumPy such a step needs no compilation, and later kernels can read its results at trace time.
        """
        tensors = (*(self._values[name] for name in step.node.reads), *results)
        if not all(getattr(x, "dtype", None) in (np.int32, np.int64, np.bool_) for x in tensors):
            return False
        return all(
            isinstance(x, TracedTensor)
            and isinstance(x.operation, MATERIALIZING_OPERATIONS)
            and get_size_hint(x.size) <= _MAX_SHAPE_TENSOR_ELEMENTS
            for x in results
        )

    def _try_trace_step(self, step: Step, has_concrete_inputs: bool) -> str | None:
        """Trace `step` and return None, or return the reason that it must run on NumPy."""
        has_constant_inputs = all(
            isinstance(self._results.get(name, self._constants.get(name)), np.ndarray)
            for name in step.node.reads
        )
        if has_constant_inputs and step.varies_per_iteration:
            return "its result differs in each iteration of a loop"
        if not (step.kernel.traceable or (has_constant_inputs and not step.node.subgraphs)):
            return "the operator has no native implementation"
        self._trace.origin = step.node
        guards = self._trace.shape_env.guards
        guard_count = len(guards)
        already_read = {name for name in step.node.reads if self._were_values_read(name)}
        try:
            outputs = step.call_kernel({name: self._get_operand(name) for name in step.node.reads})
            results = {name: _validate_result(value) for name, value in outputs.items()}
            if has_concrete_inputs and self._is_shape_arithmetic(step, results.values()):
                raise op.UntraceableError("shape arithmetic")
        except (op.UntraceableError, QrunError) as error:  # For an invalid model, NumPy raises it again.
            # Discard the assumptions of the failed attempt, which would cause needless retracing.
            while len(guards) > guard_count:
                guards.popitem()
            for name in (self._inputs.keys() & step.node.reads) - already_read:
                self._inputs[name].values = None
            return error.cause if isinstance(error, QrunError) else f"cannot trace {error}"
        self._used_input_names.update(dict.fromkeys(name for name in step.node.reads if name in self._inputs))
        self._results.update(results)
        if not self._fuse:  # A lookup table or the factors would fuse this node with its consumers.
            for result in results.values():
                if isinstance(result, TracedTensor):
                    result.lookup_table = None
                    result.factors = None
        return None

    def close(self) -> None:
        """Break the reference cycles of the trace, which hold the inputs and weights."""
        self._trace.close()
        self._inputs.clear()
        self._input_tensors.clear()
        self._results.clear()

    def _were_values_read(self, name: str) -> bool:
        return name in self._inputs and self._inputs[name].values is not None

    def _resolve_size(self, history_key: Hashable, value: int, min_symbolic_value: int) -> IntLike:
        """Return `value`, or a symbol for it if `history_key` has had another value in an earlier trace.

        Symbolic sizes that are equal now share a symbol, so the region requires them to stay equal.
        """
        if self._size_history.setdefault(history_key, value) != value:
            self._size_history[history_key] = None
        if self._size_history[history_key] is not None or value < min_symbolic_value:
            return value
        if value not in self._symbols_by_hint:
            self._symbols_by_hint[value] = self._trace.shape_env.create_symbol(value)
        return self._symbols_by_hint[value]

    def _get_operand(self, name: str) -> Value | _TracedResult:
        """Return what a kernel receives for the tensor `name`: a traced result, a constant or an input."""
        if name in self._results:
            return self._results[name]
        if name in self._constants:
            return self._constants[name]
        if name not in self._inputs:
            self._add_input(name)
        return self._input_tensors[name]

    def _add_input(self, name: str) -> None:
        array = self._values[name]
        if not isinstance(array, np.ndarray):
            raise op.UntraceableError("an input that is not a tensor")
        shape = tuple(
            self._resolve_size((name, axis), size, _MIN_SYMBOLIC_SIZE)
            for axis, size in enumerate(array.shape)
        )
        region_input = RegionInput(
            name=name,
            dtype=array.dtype,
            order=find_dense_order(array) or tuple(range(array.ndim)),
            shape=shape,
            address_symbol=self._trace.shape_env.create_symbol(0),
        )

        def read_values() -> Array:
            region_input.values = [
                self._resolve_size((name, "value", index), value, _MIN_SYMBOLIC_SIZE)
                for index, value in enumerate(array.ravel().tolist())
            ]
            return np.array(region_input.values, object).reshape(tuple(map(int, shape)))

        is_readable = array.dtype.kind in "iu" and array.size <= _MAX_READABLE_ELEMENTS
        buffer = Buffer("external", address_symbol=region_input.address_symbol)
        layout = Layout.make_dense(buffer, shape, array.itemsize, region_input.order)
        operation = op.InputBuffer(layout, read_values if is_readable else None)
        self._input_tensors[name] = TracedTensor(self._trace, operation, (), shape, array.dtype)
        self._inputs[name] = region_input

    def _compile_region(
        self,
        fallback_steps: dict[Step, str],
        stop_index: int,
        dead_names: list[str],
        live_results: Mapping[str, _TracedResult],
        graph_output_names: set[str],
    ) -> Region:
        """Return the region that produces `live_results`, which later steps or the caller use."""
        shape_env = self._trace.shape_env
        names_by_tensor = {tensor: name for name, tensor in self._input_tensors.items()}
        aliases = {}
        constant_outputs = {}
        shape_outputs = {}
        computed: dict[str, TracedTensor] = {}
        for name, value in live_results.items():
            if isinstance(value, ShapeTensor):
                slots = np.array([shape_env.get_slot(size) for size in value.sizes.flat])
                shape_outputs[name] = ShapeOutput(slots.reshape(value.shape), value.dtype)
            elif not isinstance(value, TracedTensor):
                constant_outputs[name] = value
            elif value.constant is not None:
                constant_outputs[name] = value.constant
            elif value in names_by_tensor:
                aliases[name] = names_by_tensor[value]
            else:
                names_by_tensor[value] = name
                computed[name] = value
        stored = self._select_stored_tensors(computed)
        schedule = Schedule(
            self._trace,
            outputs=dict.fromkeys(stored.values()),
            graph_outputs=[tensor for name, tensor in stored.items() if name in graph_output_names],
            never_inlined=()
            if self._fuse
            else [x for x in self._results.values() if isinstance(x, TracedTensor)],
        )
        dump_if_requested(schedule, self._trace.isa)
        program = build_program(self._trace, schedule.launches)
        return Region(
            fallback_steps=fallback_steps,
            stop_index=stop_index,
            dead_names=dead_names,
            shape_env=shape_env,
            inputs=[self._inputs[name] for name in self._used_input_names],
            outputs=[
                self._describe_output(name, computed[name], stored[name], schedule) for name in computed
            ],
            aliases=aliases,
            constant_outputs=constant_outputs,
            shape_outputs=shape_outputs,
            get_program=lambda: program,
        )

    def _select_stored_tensors(self, results: Mapping[str, TracedTensor]) -> dict[str, TracedTensor]:
        """Return, for each of `results`, the tensor that the program writes to that output's buffer.

        It is the result itself, the operand of a reshape, or a copy if the result is any other view.
        """
        stored = {}
        claimed = set(results.values())
        for name, result in results.items():
            source = result.operands[0] if isinstance(result.operation, op.Reshape) else result
            if source not in claimed and isinstance(source.operation, MATERIALIZING_OPERATIONS):
                claimed.add(source)
                stored[name] = source
            elif isinstance(result.operation, MATERIALIZING_OPERATIONS):
                stored[name] = result
            else:
                self._trace.origin = result.origin
                copy = op.Elementwise(reinterpret_bits, (None,), {"dtype": result.dtype})
                stored[name] = TracedTensor(self._trace, copy, (result,), result.shape, result.dtype)
        return stored

    def _describe_output(
        self, name: str, result: TracedTensor, stored: TracedTensor, schedule: Schedule
    ) -> RegionOutput:
        """Return how to obtain `result` from the buffer to which `schedule` writes `stored`."""
        get_slot = self._trace.shape_env.get_slot
        layout = schedule.layout_assignment.layouts[stored]
        c_order = tuple(range(stored.ndim))
        order = (
            c_order
            if layout.is_dense(stored.itemsize, c_order)
            else schedule.layout_assignment.orders[stored]
        )
        is_reshaped = any(stored is operand for operand in result.operands)
        address_symbol = layout.address.buffer.address_symbol
        assert address_symbol is not None, "the verifier checks that every output has an external buffer"
        return RegionOutput(
            name=name,
            dtype=stored.dtype,
            buffer_shape_slots=tuple(get_slot(stored.shape[axis]) for axis in order),
            permutation=None if order == c_order else tuple(np.argsort(order).tolist()),
            address_slot=address_symbol.slot,
            reshape_slots=tuple(map(get_slot, result.shape)) if is_reshaped else None,
        )


def _validate_result(value: object) -> _TracedResult:
    """Return the kernel result `value`, or raise `UntraceableError` unless it is a numeric tensor."""
    if isinstance(value, TracedTensor | ShapeTensor) or (
        isinstance(value, np.ndarray) and value.dtype != object
    ):
        return value
    raise op.UntraceableError("a result that is not a numeric tensor")
