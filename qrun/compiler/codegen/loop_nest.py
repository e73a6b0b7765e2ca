"""What the planner of a dedicated loop nest receives from the scheduler."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrun.compiler.ir.layout import Address, Buffer, Layout
from qrun.compiler.ir.symbolic_shapes import IntLike, ceil_divide
from qrun.jit.dispatcher import CACHE_LINE_BYTES
from qrun.jit.isa import Isa
from qrun.jit.vector import Vector


class Scratch[Int = Vector, Pointer = Vector](NamedTuple):
    """Uninitialized memory in the arena, of which each thread owns `bytes_per_thread`."""

    address: Pointer
    bytes_per_thread: Int


def emit_scratch_address(scratch: Scratch) -> Vector:
    """Emit the address of the executing thread's part of `scratch`. It is aligned for any vector."""
    return scratch.address + scratch.address.fn.thread_index * scratch.bytes_per_thread


@dataclass(frozen=True, kw_only=True)
class LoopNestSpec:
    """The memory of a `LoopNest`. Its launch must write every element of each of `results`.

    `dtypes` are those of `operands`. A launch that meets an index out of range stores the int64 1 at
    `index_error_flag` and avoids the access. The NumPy kernels then run, and report the error.

    `uncopied_prefixes` maps the index of an operand to the first part of that concatenation along its second
    to last axis, which the launch must copy to the operand. The last two axes of both are dense.
    """

    isa: Isa
    thread_count: int
    operands: list[Layout]
    dtypes: list[np.dtype]
    results: list[Layout]
    index_error_flag: Address
    uncopied_prefixes: dict[int, Layout]

    def allocate_scratch(self, bytes_per_thread: IntLike) -> Scratch[IntLike, Address]:
        """Return a launch argument with at least `bytes_per_thread` bytes for each thread."""
        stride = ceil_divide(bytes_per_thread, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return Scratch(Address(Buffer("arena", stride * self.thread_count)), stride)
