"""Run a generated loop once, while a graph is traced, to transform its constants."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from qrun.jit import llvm_backend
from qrun.jit.isa import Isa
from qrun.numerics.tensor_like import Array

_MIN_BYTES_PER_THREAD = 1 << 18
"""A smaller part is finished before another thread has started."""


class PackingTarget(NamedTuple):
    """The instruction set that packing code is generated for, and the threads that it may use."""

    isa: Isa
    thread_count: int


def run_native_loop(
    target: PackingTarget,
    emit_item: Callable[..., None],
    result: Array,
    *arguments: Array | int,
    **options: Hashable,
) -> None:
    """Fill `result` by running the code of `emit_item` for each index of its first axis.

    The call is `emit_item(fn, index, address of result[index], *arguments, **options)`, in which each
    argument has become a machine value, and an array its address.
    """
    values = [
        x.ctypes.data if isinstance(x, np.ndarray) else x for x in (result, result.strides[0], *arguments)
    ]

    def emit_module() -> str:
        from qrun.jit.function_builder import FunctionBuilder

        fn = FunctionBuilder(target.isa, 2 + len(values), {})
        begin, end, result_address, item_stride, *parameters = fn.parameters
        with fn.for_range(begin, end, may_be_empty=True) as index:
            emit_item(fn, index, result_address + index * item_stride, *parameters, **options)
        return fn.finish_module()

    code = llvm_backend.load_function(target.isa, f"{emit_item.__name__}{options}", emit_module)
    run_items = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(values)))(code.address)

    def run_part(begin: int, end: int) -> None:
        """Reference `code` and the arrays, so that they outlive a caller that Ctrl-C interrupts."""
        _ = code, arguments, result
        run_items(begin, end, *values)

    run_in_parts(run_part, len(result), result.nbytes, target.thread_count)


def run_in_parts(
    run_part: Callable[[int, int], None], item_count: int, byte_count: int, thread_count: int
) -> None:
    """Call `run_part(begin, end)` on up to `thread_count` threads. All items take `byte_count` bytes."""
    part_count = max(1, min(thread_count, byte_count // _MIN_BYTES_PER_THREAD))
    first_part, *other_parts = itertools.pairwise(item_count * x // part_count for x in range(part_count + 1))
    workers = []
    for part in other_parts:
        worker = threading.Thread(target=run_part, args=part, name="qrun")
        try:
            worker.start()
            workers.append(worker)
        except RuntimeError:  # The OS cannot start another thread.
            run_part(*part)
    run_part(*first_part)
    for worker in workers:
        worker.join()
