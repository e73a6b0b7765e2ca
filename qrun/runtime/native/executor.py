"""Run a plan's steps as native regions. Each is traced on first use, and reused while its guards hold."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence

from qrun import limits
from qrun.errors import KernelError
from qrun.graph.ir import Value
from qrun.jit import code_cache
from qrun.jit.isa import select_isa
from qrun.jit.llvm_backend import describe_target
from qrun.jit.thread_pool import get_thread_pool
from qrun.memory.constant_cache import record_transforms
from qrun.numerics.tensor_like import Array
from qrun.runtime.direct_call import DirectCall
from qrun.runtime.native.arena import Arena
from qrun.runtime.native.plan_cache import PlanCache
from qrun.runtime.native.program import NativeIndexError
from qrun.runtime.native.region import Region, SizeHistory, TracingError
from qrun.runtime.output_pool import OutputPool
from qrun.runtime.step import Observer, Step, StepTiming, run_step

_REGION_CACHE_SIZE = 8
"""The compiled variants for each start step. A run tries them in turn, so the limit bounds its overhead."""


class NativeExecutor:
    """Runs `steps` on the native backend.

    `last_use` maps each tensor to the index of its last consumer, or to `len(steps)` for a requested output.
    Without `fuse`, every node's results are materialized. `dynamic_axes` lists the (input, axis) pairs that
    are symbolic from the first trace on. With `get_cache_key`, whose result must determine `steps` and
    `constants`, the regions are kept in the plan cache.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        constants: Mapping[str, Value],
        last_use: Mapping[str, int],
        thread_count: int,
        fuse: bool,
        dynamic_axes: Collection[tuple[str, int]] = (),
        get_cache_key: Callable[[], object] | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._steps = steps
        self._constants = constants
        self._last_use = last_use
        self._thread_count = thread_count
        self._fuse = fuse
        self._observer = observer
        self._isa = select_isa()
        self._regions_by_start: dict[int, list[Region]] = {}
        self._size_history: SizeHistory = dict.fromkeys(dynamic_axes)
        self._get_cache_key = get_cache_key
        self._plan_cache: PlanCache | None = None
        self._idle_arenas: list[Arena] = []
        self._output_pool = OutputPool()

    def run(
        self, values: dict[str, Value], timings: list[StepTiming] | None, observer: Observer | None
    ) -> None:
        """Run every step, adding its results to `values` and removing the tensors that are no longer used."""
        if observer is not self._observer:  # An observer is called during tracing, so it needs a new trace.
            executor = NativeExecutor(
                self._steps,
                self._constants,
                self._last_use,
                self._thread_count,
                self._fuse,
                observer=observer,
            )
            return executor.run(values, timings, observer)
        if (get_cache_key := self._get_cache_key) is not None:
            self._get_cache_key = None
            self._read_plan_cache(get_cache_key, values)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:  # Each concurrent run needs its own arena.
            arena = Arena()
        start = 0
        while start < len(self._steps):
            try:
                region = self._run_region(start, values, arena, timings)
            except NativeIndexError:
                for step in self._steps[start:]:
                    run_step(step, values, None)
                break
            except TracingError as error:
                # If the model or its inputs are invalid, the NumPy kernel raises the error that says so.
                for step in self._steps[start : error.step_index + 1]:
                    run_step(step, values, None)
                raise
            except MemoryError as error:
                cause = f"out of memory in the nodes from {self._steps[start].node.describe()} on. {error}"
                raise KernelError(cause, "Use a smaller input, or more memory.") from None
            for name in region.dead_names:
                values.pop(name, None)
            start = region.stop_index
        self._idle_arenas.append(arena)
        if self._plan_cache is not None and self._plan_cache.is_modified:
            self._plan_cache.write_regions(self._size_history)

    def bind_direct_call(self, feeds: Mapping[str, Array], output_names: Sequence[str]) -> DirectCall | None:
        """Return a shortcut for the run that has just used `feeds`, if that run was a single program."""
        calls = (
            region.bind_direct_call(feeds, output_names, self._output_pool)
            for region in self._regions_by_start.get(0, ())
            if region.stop_index == len(self._steps)
        )
        if (run_program := next(filter(None, calls), None)) is None:
            return None
        idle_arenas = self._idle_arenas

        def call_directly(feeds: Mapping[str, Array]) -> dict[str, Array] | None:
            try:
                arena = idle_arenas.pop()
            except IndexError:  # The full run creates another arena.
                return None
            try:
                return run_program(feeds, get_thread_pool(self._isa, self._thread_count), arena)
            except NativeIndexError, MemoryError:
                return None
            finally:
                idle_arenas.append(arena)

        return call_directly

    def _read_plan_cache(self, get_cache_key: Callable[[], object], feeds: Mapping[str, Value]) -> None:
        """Adopt the regions that earlier sessions compiled for `feeds` of a similar size."""
        if os.environ.get("QRUN_DUMP_DIR"):
            return
        # A trace tunes its loops for the sizes that it sees, so very different sizes get their own entry.
        magnitudes = [
            [size.bit_length() for size in getattr(feeds[name], "shape", ())] for name in sorted(feeds)
        ]
        target = describe_target(self._isa), self._thread_count, self._fuse, limits.list_overrides()
        entry_name = code_cache.make_entry_name("plan", target, magnitudes, get_cache_key())
        plan_cache = PlanCache(entry_name, self._steps, self._constants)
        self._regions_by_start, size_history = plan_cache.read_regions()
        self._size_history.update(size_history)
        self._plan_cache = plan_cache

    def _run_region(
        self, start: int, values: dict[str, Value], arena: Arena, timings: list[StepTiming] | None
    ) -> Region:
        """Run and return the region at step `start`, tracing it if no cached variant accepts `values`."""
        thread_pool = get_thread_pool(self._isa, self._thread_count)
        variants = self._regions_by_start.get(start, [])
        completed_steps = set()
        for region in variants:
            for step, reason in region.fallback_steps.items():
                if step not in completed_steps:
                    run_step(step, values, timings, reason)
                    completed_steps.add(step)
            if region.try_run(values, thread_pool, arena, self._output_pool, timings):
                return region
        region = self._trace_region(start, values, timings)
        self._regions_by_start[start] = [region, *variants[: _REGION_CACHE_SIZE - 1]]
        if not region.try_run(values, thread_pool, arena, self._output_pool, timings):
            raise RuntimeError(
                f"the guards of the region at step {start} reject the values that it was traced with"
            )
        return region

    def _trace_region(self, start: int, values: dict[str, Value], timings: list[StepTiming] | None) -> Region:
        # A process that finds its regions in the plan cache does not import the compiler.
        from qrun.compiler.ir.traced_tensor import Trace
        from qrun.compiler.lowering.primitives import LOWERINGS
        from qrun.runtime.native.tracer import Tracer

        trace = Trace(self._isa, self._thread_count, LOWERINGS)
        tracer = Tracer(trace, values, self._constants, self._size_history, self._fuse)
        with contextlib.closing(tracer), record_transforms() as transforms:
            region = tracer.trace_region(self._steps, start, self._last_use, timings, self._observer)
        if self._plan_cache is not None:
            self._plan_cache.add_region(start, region, transforms)
        return region
