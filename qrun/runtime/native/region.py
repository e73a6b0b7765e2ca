"""A region: consecutive nodes compiled to one native program, valid for all inputs that pass its guards."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from qrun.compiler.ir.layout import AxisOrder
from qrun.compiler.ir.symbolic_shapes import ShapeEnv
from qrun.graph.ir import Value
from qrun.jit.thread_pool import ThreadPool
from qrun.numerics.tensor_like import Array
from qrun.runtime.native.arena import Arena
from qrun.runtime.native.array_address import get_data_address
from qrun.runtime.native.input_guards import InputGuards, RegionInput, find_dense_order
from qrun.runtime.native.program import Program, ShapeBinding
from qrun.runtime.output_pool import OutputPool
from qrun.runtime.step import Step, StepTiming

type SizeHistory = dict[Hashable, int | None]
"""For each input dimension or element, its first value, or None if it is symbolic: declared so, or varied."""

_SPECIALIZATION_CACHE_SIZE = 128
"""A decoder has new shapes on every token, so the cache is cleared when it reaches this size."""


class TracingError(RuntimeError):
    """Tracing step `step_index` raised an unexpected exception. Unless NumPy fails too, qrun has a bug."""

    def __init__(self, step_index: int, message: str) -> None:
        super().__init__(step_index, message)
        self.step_index = step_index

    def __str__(self) -> str:
        return self.args[1]


class RegionOutput(NamedTuple):
    """An array that a program writes, and the view of it that is the tensor `name`.

    `buffer_shape_slots` has the slot of each size in memory order. Unless they are None, the array is then
    transposed by `permutation`, and reshaped to the sizes in `reshape_slots`.
    """

    name: str
    dtype: np.dtype
    buffer_shape_slots: tuple[int, ...]
    permutation: AxisOrder | None
    address_slot: int
    reshape_slots: tuple[int, ...] | None


class ShapeOutput(NamedTuple):
    """An output that consists of sizes: an array with each element's slot, and the output's dtype."""

    slots: Array
    dtype: np.dtype


class _Specialization(NamedTuple):
    """Everything about a run that depends only on the inputs' shapes and on the values that tracing read."""

    program: Program
    binding: ShapeBinding
    buffer_shapes: list[tuple[int, ...]]
    final_shapes: list[tuple[int, ...]]
    known_outputs: dict[str, Array]


@dataclass(kw_only=True)
class Region:
    """The steps from the region's start up to `stop_index`, after which the tensors `dead_names` are unused.

    `fallback_steps` maps the steps that run on NumPy, before the program, to the reason for that. Three kinds
    of results need no launch: `aliases` name another tensor, `constant_outputs` are fixed, and
    `shape_outputs` come from the shape environment. `get_program` returns None if the region is from the plan
    cache and its machine code has been evicted.
    """

    fallback_steps: Mapping[Step, str]
    stop_index: int
    dead_names: Sequence[str]
    shape_env: ShapeEnv
    inputs: Sequence[RegionInput]
    outputs: Sequence[RegionOutput]
    aliases: Mapping[str, str]
    constant_outputs: Mapping[str, Array]
    shape_outputs: Mapping[str, ShapeOutput]
    get_program: Callable[[], Program | None]
    _specializations: dict[Hashable, _Specialization] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._address_slots = np.array(
            [x.address_symbol.slot for x in self.inputs] + [y.address_slot for y in self.outputs], np.intp
        )
        self._output_dtypes = [y.dtype for y in self.outputs]
        self._input_guards = InputGuards(self.inputs)

    def try_run(
        self,
        values: dict[str, Value],
        thread_pool: ThreadPool,
        arena: Arena,
        output_pool: OutputPool,
        timings: list[StepTiming] | None,
    ) -> bool:
        """Run the program and add its results to `values`. Return False, with no effect, if a guard fails."""
        arrays = cast("list[Array]", [values[x.name] for x in self.inputs])
        try:
            cache_key = self._make_cache_key(arrays)
        except AttributeError:  # An input is a sequence, a map or None. This is cheaper than checking types.
            return False
        specialization = self._specializations.get(cache_key)
        if specialization is None:
            is_c_ordered = all([array.flags.c_contiguous for array in arrays])
            dense_arrays = arrays
            if not is_c_ordered:
                dense_arrays = [x if find_dense_order(x) is not None else x.copy() for x in arrays]
            if (specialization := self._specialize_for(dense_arrays, is_c_ordered)) is None:
                return False
            if all(map(operator.is_, arrays, dense_arrays, strict=True)):
                if len(self._specializations) >= _SPECIALIZATION_CACHE_SIZE:
                    self._specializations = {}
                self._specializations[cache_key] = specialization
            arrays = dense_arrays
        program, binding, buffer_shapes, final_shapes, known_outputs = specialization
        try:
            results = output_pool.allocate_all(buffer_shapes, self._output_dtypes)
            arena_address = arena.reserve_bytes(binding.table.arena_bytes) if results else 0
        except MemoryError:  # Smaller inputs must not inherit a memory plan that cannot be allocated.
            program.discard_call_table()
            self._specializations = {}
            raise
        if results:
            slots = binding.slots.copy()
            slots[self._address_slots] = list(map(get_data_address, arrays + results))
            program.run_launches(thread_pool, binding, slots, arena_address, timings)
        for index, y in enumerate(self.outputs):
            result = results[index] if y.permutation is None else results[index].transpose(y.permutation)
            values[y.name] = result if y.reshape_slots is None else result.reshape(final_shapes[index])
        values.update(known_outputs)
        for name, source in self.aliases.items():
            values[name] = values[source]
        return True

    def bind_direct_call(
        self, feeds: Mapping[str, Array], output_names: Sequence[str], output_pool: OutputPool
    ) -> Callable[[Mapping[str, Array], ThreadPool, Arena], dict[str, Array]] | None:
        """Return a function that repeats an earlier run on feeds with the signature of `feeds`.

        Return None unless the program alone computes `output_names`, each in its own C-ordered buffer.
        """
        outputs = {y.name: index for index, y in enumerate(self.outputs) if y.permutation is None}
        if (
            self.fallback_steps
            or self._input_guards.value_input_indices
            or outputs.keys() != set(output_names)
        ):
            return None
        specialization = self._specializations.get(self._make_cache_key([feeds[x.name] for x in self.inputs]))
        if specialization is None or not 0 < len(outputs) == len(self.outputs):
            return None
        program, binding, buffer_shapes, final_shapes, _ = specialization
        input_slots = [(x.name, x.address_symbol.slot) for x in self.inputs]
        output_descriptions = []
        for name in dict.fromkeys(output_names):
            y = self.outputs[index := outputs[name]]
            shape = buffer_shapes[index] if y.reshape_slots is None else final_shapes[index]
            allocate = output_pool.select_allocator(shape, y.dtype)
            output_descriptions.append((name, allocate, shape, y.dtype, y.address_slot))

        def run_program(
            feeds: Mapping[str, Array], thread_pool: ThreadPool, arena: Arena
        ) -> dict[str, Array]:
            slots = binding.slots.copy()
            for name, slot in input_slots:
                slots[slot] = get_data_address(feeds[name])
            results = {}
            for name, allocate, shape, dtype, slot in output_descriptions:
                results[name] = result = allocate(shape, dtype)
                slots[slot] = get_data_address(result)
            program.run_launches(
                thread_pool, binding, slots, arena.reserve_bytes(binding.table.arena_bytes), None
            )
            return results

        return run_program

    def _make_cache_key(self, arrays: Sequence[Array]) -> Hashable:
        return (
            *[(array.shape, array.strides, array.dtype) for array in arrays],
            *[arrays[index].tobytes() for index in self._input_guards.value_input_indices],
        )

    def _specialize_for(self, arrays: list[Array], is_c_ordered: bool) -> _Specialization | None:
        """Return the specialization for the dense input `arrays`, or None if they fail a guard."""
        symbol_values = self._input_guards.bind_symbols(arrays, is_c_ordered)
        slots = None if symbol_values is None else self.shape_env.evaluate_slots(symbol_values.items())
        if slots is None or (program := self.get_program()) is None:
            return None
        # A view does not own its memory, so the session copies it before returning it to the caller.
        known_outputs = {name: array.view() for name, array in self.constant_outputs.items()}
        for name, output in self.shape_outputs.items():
            sizes = np.array([slots[slot] for slot in output.slots.flat], output.dtype)
            known_outputs[name] = sizes.reshape(output.slots.shape).view()
        return _Specialization(
            program=program,
            binding=program.bind_shapes(slots),
            buffer_shapes=[tuple([slots[slot] for slot in y.buffer_shape_slots]) for y in self.outputs],
            final_shapes=[tuple([slots[slot] for slot in y.reshape_slots or ()]) for y in self.outputs],
            known_outputs=known_outputs,
        )
