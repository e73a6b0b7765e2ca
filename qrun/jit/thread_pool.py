"""The threads that execute tables of native function calls. The workers sleep between runs."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable

import numpy as np

from qrun.float_environment import use_default_float_environment
from qrun.jit import llvm_backend
from qrun.jit.call_table import (
    ACTIVE_OFFSET,
    CACHE_LINE_BYTES,
    CLAIMS_OFFSET,
    DISPATCHER_PARAMETER_COUNT,
    WORKER_PARAMETER_COUNT,
    CallRange,
)
from qrun.jit.isa import Isa

_MIN_CYCLES_TO_WAKE_WORKERS = 100_000
"""A cheaper run uses only the calling thread, because it would end before the workers wake up."""
_get_current_cpu = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


@functools.cache
def _load_entry_point(
    isa: Isa, emitter_name: str, parameter_count: int
) -> tuple[Callable[..., None], llvm_backend.NativeFunction]:
    """Return a ctypes callable for a function of `jit/dispatcher.py`, and the object that owns its code."""

    def emit_function() -> str:
        from qrun.jit import dispatcher  # Only a cache miss needs the IR builder.

        return getattr(dispatcher, emitter_name)(isa)

    code = llvm_backend.load_function(isa, emitter_name, emit_function)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameter_count)(code.address), code


class ThreadPool:
    """The calling thread and `thread_count - 1` workers.

    One caller at a time uses the workers. Concurrent callers run single-threaded instead of waiting.
    """

    def __init__(self, isa: Isa, thread_count: int) -> None:
        self._isa = isa
        self._thread_count = thread_count
        self._dispatch = _load_entry_point(isa, "emit_dispatcher", DISPATCHER_PARAMETER_COUNT)[0]
        self._memory = np.zeros(CLAIMS_OFFSET + CACHE_LINE_BYTES * (thread_count + 1), np.uint8)
        alignment_offset = -self._memory.ctypes.data % CACHE_LINE_BYTES
        self._shared_state_address = self._memory.ctypes.data + alignment_offset
        self._active_flag = ctypes.c_int64.from_address(self._shared_state_address + ACTIVE_OFFSET)
        self._workers_lock = threading.Lock()
        self._wake_locks: list[threading.Lock] = []
        self._worker_ids: list[int] = []
        self._excluded_cpu = -1

    def run(self, call_ranges: Iterable[CallRange], slots_address: int, estimated_cycles: int) -> None:
        """Execute `call_ranges` in order. Their argument descriptors index the slots at `slots_address`."""
        is_serial = self._thread_count == 1 or estimated_cycles < _MIN_CYCLES_TO_WAKE_WORKERS
        if is_serial or not self._workers_lock.acquire(blocking=False):
            for call_range in call_ranges:
                self._dispatch(*call_range, slots_address, 0, 1)
            return
        try:
            self._active_flag.value = 1
            self._wake_workers()
            for call_range in call_ranges:
                self._dispatch(*call_range, slots_address, self._shared_state_address, self._thread_count)
        finally:
            self._active_flag.value = 0
            self._workers_lock.release()

    def _wake_workers(self) -> None:
        # If the OS cannot start another thread, the running threads steal its chunks.
        with contextlib.suppress(RuntimeError):
            while len(self._wake_locks) < self._thread_count - 1:
                self._start_worker()
        self._set_worker_affinity()
        for wake_lock in self._wake_locks:
            if wake_lock.locked():
                wake_lock.release()

    def _start_worker(self) -> None:
        wake_lock = threading.Lock()
        native_worker = _load_entry_point(self._isa, "emit_worker", WORKER_PARAMETER_COUNT)[0]
        arguments = (native_worker, wake_lock, len(self._wake_locks) + 1)
        worker = threading.Thread(target=self._run_worker, args=arguments, name="qrun", daemon=True)
        worker.start()
        if worker.native_id is not None:
            self._worker_ids.append(worker.native_id)
        self._wake_locks.append(wake_lock)

    def _set_worker_affinity(self) -> None:
        """Exclude the calling thread's CPU from each worker's affinity mask.

        Linux often schedules a woken thread on the waking thread's CPU, where the two compete. This is most
        frequent in virtual machines.
        """
        if _get_current_cpu is not None and (cpu := _get_current_cpu()) != self._excluded_cpu:
            self._excluded_cpu = cpu
            with contextlib.suppress(OSError):
                for worker_id in self._worker_ids:
                    os.sched_setaffinity(worker_id, os.sched_getaffinity(0) - {cpu} or {cpu})

    @use_default_float_environment
    def _run_worker(
        self, native_worker: Callable[..., None], wake_lock: threading.Lock, thread_index: int
    ) -> None:
        while wake_lock.acquire():
            native_worker(self._shared_state_address, thread_index, self._thread_count)


get_thread_pool = functools.cache(ThreadPool)
"""Return the pool that all sessions with the same instruction set and thread count share."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)
