"""The machine code that executes a table of native function calls and splits each call among threads.

A parallel call is a job of `_CHUNKS_PER_THREAD` chunks per thread. A thread claims its own chunks in order,
then steals unclaimed ones, so the caller never waits for a thread that the OS has not scheduled.
"""

import sys

import numpy as np

from qrun.jit.call_table import (
    ACTIVE_OFFSET,
    ARGUMENTS_OFFSET,
    CACHE_LINE_BYTES,
    CLAIMS_OFFSET,
    COMPLETED_CHUNKS_OFFSET,
    DESCRIPTOR_BYTES,
    DISPATCHER_PARAMETER_COUNT,
    FIRST_ITEM_OFFSET,
    FUNCTION_OFFSET,
    ITEM_COUNT_OFFSET,
    JOB_ID_OFFSET,
    MAX_ARGUMENTS,
    ROW_BYTES,
    WORKER_PARAMETER_COUNT,
)
from qrun.jit.function_builder import FunctionBuilder
from qrun.jit.intrinsics import emit_spin_loop_hint
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector

_CHUNKS_PER_THREAD = 4
"""Several chunks per thread allow load balancing, but each costs an atomic operation."""
_MIN_PARALLEL_CYCLES = 6000
"""A cheaper call runs on the calling thread, because synchronization would cost more than it saves."""
_SPINS_PER_YIELD = 256
"""A spinning thread yields this often, in case the thread that it waits for needs its CPU. A power of two."""
_MAX_IDLE_SPINS = 8192
"""A worker spins this long after its last job before it sleeps, so that consecutive runs find it awake."""


def emit_dispatcher(isa: Isa) -> str:
    """Return the LLVM IR of `dispatcher(*call_range, slots, shared_state, thread_count)`."""
    fn = FunctionBuilder(isa, DISPATCHER_PARAMETER_COUNT, {})
    first_row, stop_row, first_iteration, stop_iteration, slice_index, slice_count = fn.parameters[:-3]
    slots, shared_state, thread_count = fn.parameters[-3:]
    local_arguments = fn.allocate_stack(8 * MAX_ARGUMENTS)
    with (
        fn.for_range(first_iteration, stop_iteration) as iteration,
        fn.for_range(first_row, stop_row, ROW_BYTES) as row,
    ):
        function, descriptors, argument_count = (fn.load(row, offset=offset) for offset in (0, 8, 16))

        def evaluate_argument(index: Vector | int) -> Vector:
            descriptor = descriptors + index * DESCRIPTOR_BYTES
            constant, *slot_indices = (fn.load(descriptor, offset=offset) for offset in (0, 8, 16, 24))
            a, b, c = (fn.load(slots, offset=slot_index * 8) for slot_index in slot_indices)
            return constant + a + b + iteration * c

        begin = fn.make_variable(0)
        end = fn.make_variable(evaluate_argument(0))
        with fn.if_then(slice_count > 1, likely=False):
            begin.value, end.value = _split_items(end.value, slice_index, slice_count)
        item_count = end.value - begin.value
        is_parallel = (thread_count > 1) & (item_count > 1) & (evaluate_argument(1) >= _MIN_PARALLEL_CYCLES)
        arguments = fn.select(is_parallel, shared_state + ARGUMENTS_OFFSET, local_arguments)
        with fn.for_range(0, argument_count) as index:
            fn.store(arguments, evaluate_argument(index), offset=index * 8)
        for in_parallel_branch in fn.if_else(is_parallel):
            if in_parallel_branch:
                fn.store(shared_state + FIRST_ITEM_OFFSET, begin.value)
                fn.store(shared_state + ITEM_COUNT_OFFSET, item_count)
                _emit_parallel_call(fn, shared_state, function, thread_count)
            else:
                fn.call_address(function, arguments, begin.value, end.value, fn.make_constant(0))
    return fn.finish_module()


def _split_items(item_count: Vector, part_index: Vector, part_count: Vector) -> list[Vector]:
    """Return the bounds of one of `part_count` nearly equal parts of `item_count` items."""
    return [divmod(item_count * boundary, part_count)[0] for boundary in (part_index, part_index + 1)]


def _emit_parallel_call(
    fn: FunctionBuilder, shared_state: Vector, function: Vector, thread_count: Vector
) -> None:
    """Emit code that publishes a job, executes chunks of it as thread 0, and waits for the other chunks."""
    job_id = fn.load(shared_state + JOB_ID_OFFSET) + 1
    spin_count = fn.make_variable(0)
    fn.store(shared_state + FUNCTION_OFFSET, function)
    fn.store_release(shared_state + JOB_ID_OFFSET, job_id)
    _emit_chunk_loop(fn, shared_state, job_id, fn.make_constant(0), thread_count)
    expected_chunks = job_id * thread_count * _CHUNKS_PER_THREAD
    with fn.while_loop(lambda: fn.load_acquire(shared_state + COMPLETED_CHUNKS_OFFSET) < expected_chunks):
        spin_count.value = _emit_spin(fn, spin_count.value)


def emit_worker(isa: Isa) -> str:
    """Return the LLVM IR of `worker(shared_state, thread_index, thread_count)`.

    The worker executes chunks of each new job. It returns when no run is active and it has spun
    `_MAX_IDLE_SPINS` times since its last job.
    """
    fn = FunctionBuilder(isa, WORKER_PARAMETER_COUNT, {})
    shared_state, thread_index, thread_count = fn.parameters
    last_job_id = fn.make_variable(0)
    spin_count = fn.make_variable(0)
    with fn.while_loop(
        lambda: (spin_count.value < _MAX_IDLE_SPINS) | (fn.load_acquire(shared_state + ACTIVE_OFFSET) != 0)
    ):
        job_id = fn.load_acquire(shared_state + JOB_ID_OFFSET)
        for is_new_job in fn.if_else(job_id != last_job_id.value):
            if is_new_job:
                _emit_chunk_loop(fn, shared_state, job_id, thread_index, thread_count)
                last_job_id.value = job_id
                spin_count.value = fn.make_constant(0)
            else:
                spin_count.value = _emit_spin(fn, spin_count.value)
    return fn.finish_module()


def _emit_spin(fn: FunctionBuilder, spin_count: Vector) -> Vector:
    """Emit one iteration of a spin wait, and return the incremented `spin_count`."""
    emit_spin_loop_hint(fn)
    with fn.if_then(spin_count & (_SPINS_PER_YIELD - 1) == _SPINS_PER_YIELD - 1):
        fn.call_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", np.int32, 0)
    return spin_count + 1


def _emit_chunk_loop(
    fn: FunctionBuilder, shared_state: Vector, job_id: Vector, thread_index: Vector, thread_count: Vector
) -> None:
    """Emit code that claims and executes chunks of a job.

    A thread takes its own chunks from first to last, then those of each other thread from last to first.
    """
    completed_count = fn.make_variable(0)
    with fn.for_range(0, thread_count) as owner_offset:
        unwrapped_index = thread_index + owner_offset
        owner_index = fn.select(
            unwrapped_index < thread_count, unwrapped_index, unwrapped_index - thread_count
        )
        attempt = fn.make_variable(0)
        with fn.while_loop(lambda: attempt.value < _CHUNKS_PER_THREAD):
            chunk_index = fn.select(owner_offset == 0, attempt.value, _CHUNKS_PER_THREAD - 1 - attempt.value)
            # Each chunk's slot holds the ID of the last job that claimed it. The atomic maximum returns a
            # value below `job_id` to exactly one thread, and never to a worker with a completed job's ID.
            claim_slot = shared_state + CLAIMS_OFFSET + owner_index * CACHE_LINE_BYTES + chunk_index * 8
            claimed = fn.emit_atomic_rmw("max", claim_slot, job_id) < job_id
            with fn.if_then(claimed):
                bounds = _split_items(
                    fn.load(shared_state + ITEM_COUNT_OFFSET),
                    owner_index * _CHUNKS_PER_THREAD + chunk_index,
                    thread_count * _CHUNKS_PER_THREAD,
                )
                begin, end = (fn.load(shared_state + FIRST_ITEM_OFFSET) + bound for bound in bounds)
                with fn.if_then(begin < end):
                    function = fn.load(shared_state + FUNCTION_OFFSET)
                    fn.call_address(function, shared_state + ARGUMENTS_OFFSET, begin, end, thread_index)
                completed_count.value += 1
            attempt.value = fn.select(claimed, attempt.value + 1, _CHUNKS_PER_THREAD)
    with fn.if_then(completed_count.value > 0):
        fn.emit_atomic_rmw("add", shared_state + COMPLETED_CHUNKS_OFFSET, completed_count.value)
