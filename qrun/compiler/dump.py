"""Write each compiled region's IR, schedule and LLVM text to the directory that QRUN_DUMP_DIR names."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from qrun.compiler.codegen.launch_compiler import emit_launch, list_functions
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import Buffer, Layout
from qrun.compiler.ir.symbolic_shapes import IntLike, SymInt
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.compiler.scheduling.scheduler import Schedule
from qrun.errors import InputError
from qrun.jit.isa import Isa

_region_indices = itertools.count()


def dump_if_requested(schedule: Schedule, isa: Isa) -> None:
    """Write the dump files of `schedule` if QRUN_DUMP_DIR is set. They contain no weights."""
    root = os.environ.get("QRUN_DUMP_DIR")
    if not root or not schedule.launches:
        return
    files = {"ir.txt": "".join(_format_ir(schedule)), "schedule.txt": "".join(_format_launches(schedule))}
    for index, scheduled in enumerate(schedule.launches):
        for number, function in enumerate(list_functions(scheduled.launch)):  # The subroutines come last.
            suffix = f"_{number}" if number else ""
            files[f"launch_{index}{suffix}.ll"] = emit_launch(isa, function)
    directory = Path(root, f"region_{os.getpid()}_{next(_region_indices)}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write to QRUN_DUMP_DIR {root!r}: {error.strerror}.",
            "Name a writable directory, or unset it.",
        ) from None


def _format_ir(schedule: Schedule) -> Iterator[str]:
    """Yield one line per tensor: its definition, its memory unless it is inlined, and its graph node."""
    buffer_indices: dict[Buffer, int] = {}
    for tensor in schedule.fusion.tensors:
        operands = ", ".join(f"%{operand.serial_number}" for operand in tensor.operands)
        definition = f"{tensor.dtype}{_format_sizes(tensor.shape)} = {_format_operation(tensor)}({operands})"
        layout = schedule.layout_assignment.layouts.get(tensor)
        storage = "inlined" if layout is None else _format_layout(layout, buffer_indices)
        origin = "" if tensor.origin is None else f"  # {tensor.origin.label!r}"
        yield f"%{tensor.serial_number}: {definition}  {storage}{origin}\n"


def _format_operation(tensor: TracedTensor) -> str:
    operation = tensor.operation
    if isinstance(operation, op.Elementwise):
        return operation.function.__name__
    name = type(operation).__name__
    if isinstance(operation, op.LoopNest | op.CacheStore):
        return name
    is_printable = dataclasses.is_dataclass(operation) and not isinstance(operation, op.InputBuffer | op.View)
    return f"{name}<{repr(operation)[len(name) + 1 : -1]}>" if is_printable else name


def _format_layout(layout: Layout, buffer_indices: dict[Buffer, int]) -> str:
    buffer = layout.address.buffer
    index = buffer_indices.setdefault(buffer, len(buffer_indices))
    offset = _format_size(layout.address.offset)
    return f"{buffer.storage_kind}{index}+{offset} strides={_format_sizes(layout.strides)}"


def _format_launches(schedule: Schedule) -> Iterator[str]:
    for index, scheduled in enumerate(schedule.launches):
        launch = scheduled.launch
        loop = scheduled.scan_loop
        iterations = "" if loop is None else f" iterations={_format_size(loop.iteration_count)}"
        nodes = ", ".join(repr(node.label) for node in scheduled.origins)
        work = f"items={_format_size(launch.item_count)} cycles={_format_size(launch.cycles)}{iterations}"
        yield f"{index}: {launch.emit.__name__.removeprefix('emit_')} {work}  # {nodes}\n"


def _format_size(size: IntLike) -> str:
    """Return an integer as it is, and a symbol as its slot and its value at trace time."""
    return f"s{size.slot}={size.hint}" if isinstance(size, SymInt) else str(size)


def _format_sizes(sizes: tuple[IntLike, ...]) -> str:
    return f"[{', '.join(map(_format_size, sizes))}]"
