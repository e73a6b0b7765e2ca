"""A builder for one LLVM function: control flow, variables and memory access."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from qrun.jit.isa import Isa
from qrun.jit.llvm_backend import ENTRY_SYMBOL
from qrun.jit.vector import BOOL, INDEX, Vector, VectorOperand, get_llvm_type

_POINTER_TYPE = ir.PointerType()
_BYTE_TYPE = ir.IntType(8)
_STACK_ALIGNMENT_BYTES = 64
"""The size of the widest vector register."""
_PURE_OPCODES = frozenset(
    (
        *("add", "sub", "mul", "and", "or", "xor", "fadd", "fsub", "fmul", "fdiv"),
        *("zext", "sext", "trunc", "sitofp", "bitcast", "insertelement", "shufflevector"),
    )
)


class Variable:
    """A mutable value for use across loops and branches. LLVM promotes its stack slot to a register."""

    def __init__(self, fn: FunctionBuilder, initial: Vector) -> None:
        self._fn = fn
        self._dtype = initial.dtype
        self._llvm_type = initial.value.type
        self._stack_slot = fn.allocate_stack_slot(self._llvm_type)
        self.value = initial

    @property
    def value(self) -> Vector:
        return Vector(self._fn, self._fn.builder.load(self._stack_slot, typ=self._llvm_type), self._dtype)

    @value.setter
    def value(self, new_value: Vector) -> None:
        self._fn.builder.store(new_value.value, self._stack_slot)


class FunctionBuilder:
    """Builds a void function whose parameters are 64-bit integers. Addresses are passed as integers.

    A `with` block emits run-time control flow, whereas a Python `for` loop unrolls. `primitive_emitters` maps
    a primitive of `qrun.numerics` to a function that emits it in place of its NumPy definition.
    """

    def __init__(
        self, isa: Isa, parameter_count: int, primitive_emitters: Mapping[Any, Callable[..., object]]
    ) -> None:
        self.isa = isa
        self.primitive_emitters = primitive_emitters
        # Maps (id(count), lanes) to (count, mask). The reference to `count` keeps its ID from being reused.
        self._tail_masks: dict[tuple[int, int], tuple[Vector, Vector]] = {}
        self._module = ir.Module()
        self._function = ir.Function(self._module, _make_function_type(parameter_count), ENTRY_SYMBOL)
        self._function.attributes.add("nounwind")
        self._prologue = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.parameters = [Vector(self, argument, INDEX) for argument in self._function.args]

    @property
    def thread_index(self) -> Vector:
        """The index of the executing thread, in a function that the dispatcher calls."""
        return self.parameters[-1]

    def finish_module(self) -> str:
        """Terminate the function, and return its module as LLVM IR text."""
        self._prologue.branch(self._body)
        self.builder.ret_void()
        return str(self._module)

    def make_constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike = INDEX, lanes: int = 0) -> Vector:
        """Return a constant: a number repeated in `lanes` lanes, or a sequence with one lane per element."""
        array = np.asarray(value, dtype)
        llvm_type = get_llvm_type(array.dtype, array.size if array.ndim else 0)
        stored = array.view(np.int16) if array.dtype == np.float16 else array
        return Vector(self, ir.Constant(llvm_type, stored.tolist()), dtype).splat(lanes)

    def unify_operands(
        self, operands: Sequence[VectorOperand], dtypes: Sequence[npt.DTypeLike]
    ) -> list[Vector]:
        """Convert each operand to the corresponding dtype, and broadcast all to a common lane count."""
        lanes = max(operand.lanes if isinstance(operand, Vector) else 0 for operand in operands)
        return [
            (
                operand.astype(dtype) if isinstance(operand, Vector) else self.make_constant(operand, dtype)
            ).splat(lanes)
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]

    def select(self, condition: VectorOperand, a: VectorOperand, b: VectorOperand) -> Vector:
        """Emit the equivalent of `np.where(condition, a, b)`."""
        dtype = np.result_type(*(x.dtype if isinstance(x, Vector) else x for x in (a, b)))
        operands = self.unify_operands((condition, a, b), (BOOL, dtype, dtype))
        return Vector(self, self.builder.select(*(operand.value for operand in operands)), dtype)

    def call_function(
        self, name: str, dtype: npt.DTypeLike, lanes: int, *arguments: Vector | ir.Value
    ) -> Vector:
        """Emit a call to an LLVM intrinsic or C library function that returns `lanes` values of `dtype`."""
        return Vector(self, self._emit_call(name, get_llvm_type(np.dtype(dtype), lanes), arguments), dtype)

    def call_void_function(self, name: str, *arguments: Vector | ir.Value) -> None:
        """Emit a call to an LLVM intrinsic or C library function that has no result."""
        self._emit_call(name, ir.VoidType(), arguments)

    def _emit_call(self, name: str, return_type: ir.Type, arguments: Sequence[Vector | ir.Value]) -> ir.Value:
        values = [argument.value if isinstance(argument, Vector) else argument for argument in arguments]
        if name not in self._module.globals:
            ir.Function(self._module, ir.FunctionType(return_type, [value.type for value in values]), name)
        return self.builder.call(self._module.globals[name], values)

    def call_address(self, address: Vector, *arguments: Vector) -> None:
        """Emit an indirect call to the generated function at `address`."""
        function = self.builder.inttoptr(address.value, _make_function_type(len(arguments)).as_pointer())
        self.builder.call(function, [argument.value for argument in arguments])

    def make_variable(self, initial: Vector | int) -> Variable:
        return Variable(self, initial if isinstance(initial, Vector) else self.make_constant(initial))

    def allocate_stack_slot(self, llvm_type: ir.Type) -> ir.Value:
        """Emit an `alloca` in the entry block, which is where LLVM can promote it to a register."""
        return self._prologue.alloca(llvm_type)

    def allocate_stack(self, byte_count: int) -> Vector:
        """Allocate `byte_count` bytes of uninitialized stack memory, and return their address."""
        memory = self.allocate_stack_slot(ir.ArrayType(_BYTE_TYPE, byte_count))
        memory.align = _STACK_ALIGNMENT_BYTES
        return Vector(self, self._prologue.ptrtoint(memory, ir.IntType(64)), INDEX)

    @contextmanager
    def if_then(self, condition: Vector, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.value, likely):
            yield

    def if_else(self, condition: Vector, likely: bool | None = None) -> Iterator[bool]:
        """Yield True while the builder is in the "then" block, and then False in the "else" block."""
        with self.builder.if_else(condition.value, likely) as blocks:
            for is_then_block, block in zip((True, False), blocks, strict=True):
                with block:
                    yield is_then_block

    @contextmanager
    def while_loop(self, condition: Callable[[], Vector], at_least_once: bool = False) -> Iterator[None]:
        """Emit a loop. `condition` emits its test, which `at_least_once` omits before the first iteration."""
        body_block = self._function.append_basic_block()
        exit_block = self._function.append_basic_block()
        if at_least_once:
            self.builder.branch(body_block)
        else:
            self.builder.cbranch(condition().value, body_block, exit_block)
        self.builder.position_at_end(body_block)
        yield
        self.builder.cbranch(condition().value, body_block, exit_block)
        self.builder.position_at_end(exit_block)

    @contextmanager
    def for_range(
        self, start: Vector | int, stop: Vector | int, step: Vector | int = 1, *, may_be_empty: bool = False
    ) -> Iterator[Vector]:
        """Emit a loop over `range(start, stop, step)`, for a positive `step`, and yield its index.

        Unless `may_be_empty` is true, the body runs at least once.
        """
        counter = self.make_variable(start)
        with self.while_loop(lambda: counter.value < stop, not may_be_empty):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def hoist_invariants(self) -> Iterator[None]:
        """Move arithmetic that does not depend on the enclosed loop ahead of it.

        llvmlite has no pass for this, and LLVM's code generator gives up where registers are scarce.
        """
        preheader = self.builder.block
        first_block_index = len(self._function.blocks)
        yield
        loop_blocks = dict.fromkeys(self._function.blocks[first_block_index:])
        for block in loop_blocks:
            for instruction in list(block.instructions):
                if _is_hoistable(instruction) and not any(
                    isinstance(x, ir.Instruction) and x.parent in loop_blocks for x in instruction.operands
                ):
                    block.instructions.remove(instruction)
                    preheader.instructions.insert(-1, instruction)
                    instruction.parent = preheader

    def _make_pointer(self, address: Vector, offset: Vector | int = 0) -> ir.Value:
        base = self.builder.inttoptr(address.value, _POINTER_TYPE)
        byte_offset = offset if isinstance(offset, Vector) else self.make_constant(offset)
        return self.builder.gep(base, [byte_offset.value], source_etype=_BYTE_TYPE)

    def make_tail_mask(self, count: Vector, lanes: int) -> Vector:
        """Return a mask whose first `min(count, lanes)` lanes are true. `count` must be positive.

        The mask's lane count is `lanes` rounded up to a power of two. The result is cached, so the first call
        for a `count` must dominate all later calls for it.
        """
        mask_lanes = 1 << (lanes - 1).bit_length()
        if not self.isa.has_mask_registers:
            return self.make_constant(range(mask_lanes), np.int32) < count.min(lanes).astype(np.int32)
        key = (id(count), lanes)
        if key not in self._tail_masks:
            shift = (64 - count.min(lanes)).value
            bits = self.builder.trunc(
                self.builder.lshr(self.make_constant(-1).value, shift), ir.IntType(mask_lanes)
            )
            mask = Vector(self, self.builder.bitcast(bits, get_llvm_type(BOOL, mask_lanes)), BOOL)
            self._tail_masks[key] = (count, mask)
        return self._tail_masks[key][1]

    def can_mask(self, dtype: np.dtype) -> bool:
        """Return whether the instruction set has masked loads and stores for `dtype`."""
        return self.isa.has_mask_registers or (self.isa.has_feature("avx2") and dtype.itemsize >= 4)

    def _emit_strided_copy(
        self,
        *,
        target: Vector,
        target_stride: Vector | int,
        source: Vector,
        source_stride: Vector | int,
        count: Vector | int,
        dtype: np.dtype,
    ) -> None:
        """Emit a scalar loop that copies `count` elements. The strides are in bytes."""
        with self.for_range(0, count) as index:
            element = self.load(source, dtype, offset=index * source_stride)
            self.store(target, element, offset=index * target_stride)

    def load(
        self,
        address: Vector,
        dtype: npt.DTypeLike = INDEX,
        lanes: int = 0,
        *,
        offset: Vector | int = 0,
        count: Vector | None = None,
        step: Vector | None = None,
    ) -> Vector:
        """Load `lanes` values of `dtype`, or a scalar if `lanes` is 0, from `address` plus `offset` bytes.

        With `count`, only that many lanes are read, and the others are zero. `step` is the stride between
        lanes in bytes. By default the lanes are contiguous.
        """
        dtype = np.dtype(dtype)
        if dtype == BOOL:
            return self.load(address, np.uint8, lanes, offset=offset, count=count, step=step) != 0
        if step is None and count is None:
            pointer = self._make_pointer(address, offset)
            return Vector(self, self.builder.load(pointer, typ=get_llvm_type(dtype, lanes), align=1), dtype)
        if step is None and count is not None and self.can_mask(dtype):
            mask = self.make_tail_mask(count, lanes)
            zeros = self.make_constant(0, dtype, mask.lanes)
            pointer = self._make_pointer(address, offset)
            intrinsic = f"llvm.masked.load.{zeros.intrinsic_suffix}.p0"
            return self.call_function(intrinsic, dtype, mask.lanes, pointer, mask, zeros).resize_lanes(lanes)
        scratch = self.allocate_stack(lanes * dtype.itemsize)
        self.store(scratch, self.make_constant(0, dtype, lanes))
        self._emit_strided_copy(
            target=scratch,
            target_stride=dtype.itemsize,
            source=address + offset,
            source_stride=dtype.itemsize if step is None else step,
            count=lanes if count is None else count.min(lanes),
            dtype=dtype,
        )
        return self.load(scratch, dtype, lanes)

    def store(
        self,
        address: Vector,
        value: Vector,
        *,
        offset: Vector | int = 0,
        count: Vector | None = None,
        step: Vector | None = None,
    ) -> None:
        """Store `value` at `address` plus `offset` bytes.

        With `count`, only that many lanes are written. `step` is the stride between lanes in bytes. By
        default the lanes are contiguous.
        """
        value = value.astype(np.uint8) if value.dtype == BOOL else value
        itemsize = value.dtype.itemsize
        if step is None and count is None:
            self.builder.store(value.value, self._make_pointer(address, offset), align=1)
        elif step is None and count is not None and self.can_mask(value.dtype):
            mask = self.make_tail_mask(count, value.lanes)
            value = value.resize_lanes(mask.lanes)
            pointer = self._make_pointer(address, offset)
            self.call_void_function(f"llvm.masked.store.{value.intrinsic_suffix}.p0", value, pointer, mask)
        else:
            scratch = self.allocate_stack(value.lanes * itemsize)
            self.store(scratch, value)
            self._emit_strided_copy(
                target=address + offset,
                target_stride=itemsize if step is None else step,
                source=scratch,
                source_stride=itemsize,
                count=value.lanes if count is None else count.min(value.lanes),
                dtype=value.dtype,
            )

    def emit_prefetch(self, address: Vector, offset: Vector | int = 0, level: int = 2) -> None:
        """Prefetch the line at `address` plus `offset` bytes into cache `level`. Any address is safe."""
        is_write, locality, is_data = (ir.IntType(32)(flag) for flag in (0, 4 - level, 1))
        self.call_void_function(
            "llvm.prefetch.p0", self._make_pointer(address, offset), is_write, locality, is_data
        )

    def emit_atomic_rmw(self, operation: str, address: Vector, value: Vector) -> Vector:
        """Emit the LLVM `atomicrmw` named `operation`, and return the previous value at `address`."""
        previous = self.builder.atomic_rmw(operation, self._make_pointer(address), value.value, "acq_rel")
        return Vector(self, previous, value.dtype)

    def load_acquire(self, address: Vector) -> Vector:
        """Emit an atomic int64 load with acquire ordering."""
        value = self.builder.load_atomic(self._make_pointer(address), "acquire", 8, typ=ir.IntType(64))
        return Vector(self, value, INDEX)

    def store_release(self, address: Vector, value: Vector) -> None:
        """Emit an atomic int64 store with release ordering."""
        pointer = self.builder.inttoptr(address.value, ir.IntType(64).as_pointer())
        self.builder.store_atomic(value.value, pointer, "release", 8)

    def reduce_any(self, mask: Vector) -> Vector:
        """Return a scalar that is true if any lane of `mask` is true."""
        return (
            self.call_function(f"llvm.vector.reduce.or.v{mask.lanes}i1", BOOL, 0, mask)
            if mask.lanes
            else mask
        )


def _is_hoistable(instruction: ir.Instruction) -> bool:
    """Return whether `instruction` has no side effect, cannot trap, and has a power of two as lane count."""
    is_pure = instruction.opname in _PURE_OPCODES
    return is_pure and getattr(instruction.type, "count", 1).bit_count() == 1


def _make_function_type(parameter_count: int) -> ir.FunctionType:
    return ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * parameter_count)
