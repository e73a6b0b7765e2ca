"""Compile a schedule's launches, and encode their arguments as a relocatable program."""

import itertools
from collections.abc import Mapping, Sequence

from qrun.compiler.codegen.launch_compiler import RuntimeArgument, compile_launches
from qrun.compiler.ir.layout import Address, Buffer
from qrun.compiler.ir.symbolic_shapes import ShapeEnv, SymInt
from qrun.compiler.ir.traced_tensor import Trace
from qrun.compiler.scheduling.scheduler import ScheduledLaunch
from qrun.compiler.scheduling.verifier import verify_memory_plan
from qrun.jit.llvm_backend import NativeFunction
from qrun.numerics.tensor_like import Array
from qrun.runtime.native.arena import find_live_ranges
from qrun.runtime.native.program import LaunchGroup, Program, ProgramImage, convert_to_int64


def build_program(trace: Trace, launches: Sequence[ScheduledLaunch]) -> Program:
    """Return the program that runs `launches`, after verifying its memory plan for the traced shapes."""
    shape_env = trace.shape_env
    functions, argument_lists = compile_launches(trace.isa, [scheduled.launch for scheduled in launches])
    groups = []
    buffers_by_step: list[list[Buffer]] = []
    for scan_loop, group in itertools.groupby(range(len(launches)), lambda index: launches[index].scan_loop):
        indices = list(group)
        iteration_count_slot = shape_env.get_slot(1 if scan_loop is None else scan_loop.iteration_count)
        groups.append(LaunchGroup(indices[0], indices[-1] + 1, iteration_count_slot))
        buffers = [_list_arena_buffers(argument_lists[index]) for index in indices]
        # A scan loop counts as one step, since the buffers that it reads must outlive every iteration.
        buffers_by_step += buffers if scan_loop is None else [list(itertools.chain(*buffers))]
    live_ranges = find_live_ranges(buffers_by_step)
    encoder = _ArgumentEncoder(shape_env, {buffer: index for index, buffer in enumerate(live_ranges, 1)})
    arguments = encoder.encode_arguments(list(itertools.chain(*argument_lists)))
    image = ProgramImage(
        functions=functions,
        argument_counts=list(map(len, argument_lists)),
        cycle_slots=[shape_env.get_slot(scheduled.launch.cycles) for scheduled in launches],
        item_count_slots=[shape_env.get_slot(scheduled.launch.item_count) for scheduled in launches],
        origins=[scheduled.origins for scheduled in launches],
        groups=groups,
        arguments=arguments,
        constants=encoder.constants,
        live_ranges=list(live_ranges.values()),
        buffer_size_slots=[shape_env.get_slot(buffer.byte_count) for buffer in live_ranges],
        arena_address_slot=encoder.arena_address_slot,
        slot_table_address_slot=encoder.slot_table_address_slot,
        index_error_slot=trace.index_error_flag.slot,
        thread_count=trace.thread_count,
    )
    program = Program(image)
    table = program.get_call_table(shape_env.values)
    offsets = dict(zip(live_ranges, table.buffer_offsets, strict=True))
    verify_memory_plan(buffers_by_step, offsets, table.arena_bytes)
    return program


class _ArgumentEncoder:
    """Produces `ProgramImage.arguments`, and collects the `constants` that they refer to."""

    def __init__(self, shape_env: ShapeEnv, arena_relocations: Mapping[Buffer, int]) -> None:
        self.constants: list[Array | NativeFunction] = []
        self.arena_address_slot = shape_env.create_symbol(0).slot
        self.slot_table_address_slot = shape_env.create_symbol(0).slot
        self._shape_env = shape_env
        self._arena_relocations = arena_relocations
        self._constant_relocations: dict[int, int] = {}

    def encode_arguments(self, arguments: Sequence[RuntimeArgument]) -> bytes:
        fields: list[int] = []
        for argument in arguments:
            if isinstance(argument, int):
                fields += (argument, 0, 0, 0, 0)
            elif isinstance(argument, SymInt):
                fields += (0, 0, argument.slot, 0, 0)
            elif isinstance(argument, NativeFunction):
                fields += (0, 0, 0, 0, self._add_constant(argument))
            else:
                fields += self._encode_address(argument)
        return convert_to_int64(fields).tobytes()

    def _encode_address(self, address: Address) -> tuple[int, int, int, int, int]:
        buffer = address.buffer
        base_slot = relocation = 0
        if buffer.array is not None:
            relocation = self._add_constant(buffer.array)
        elif buffer.address_symbol is not None:
            base_slot = buffer.address_symbol.slot
        elif buffer.storage_kind == "slot_table":
            base_slot = self.slot_table_address_slot
        else:
            base_slot = self.arena_address_slot
            relocation = self._arena_relocations[buffer]
        stride_slot = self._shape_env.get_slot(address.iteration_stride)
        if isinstance(address.offset, SymInt):
            return 0, base_slot, address.offset.slot, stride_slot, relocation
        return address.offset, base_slot, 0, stride_slot, relocation

    def _add_constant(self, constant: Array | NativeFunction) -> int:
        """Return the index of the relocation that is the address of `constant`."""
        if id(constant) not in self._constant_relocations:
            self.constants.append(constant)
            self._constant_relocations[id(constant)] = len(self._arena_relocations) + len(self.constants)
        return self._constant_relocations[id(constant)]


def _list_arena_buffers(arguments: Sequence[RuntimeArgument]) -> list[Buffer]:
    return [x.buffer for x in arguments if isinstance(x, Address) and x.buffer.storage_kind == "arena"]
