"""Turn a trace into an ordered list of launches."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qrun.compiler.codegen.contraction import plan_contraction_launches
from qrun.compiler.codegen.fused_expression import FusedExpression, Instruction
from qrun.compiler.codegen.gather import plan_gather
from qrun.compiler.codegen.launch import Launch, LaunchSpec
from qrun.compiler.codegen.loop_nest import LoopNestSpec
from qrun.compiler.codegen.pointwise import plan_pointwise
from qrun.compiler.codegen.reduction import plan_reduction
from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import (
    Address,
    AxisOrder,
    Buffer,
    Layout,
    make_axis_order,
    make_slot_address,
)
from qrun.compiler.ir.symbolic_shapes import get_size_hint, guard_equal_or_false
from qrun.compiler.ir.traced_tensor import ScanLoop, Trace, TracedTensor
from qrun.compiler.scheduling.fusion import plan_fusion
from qrun.compiler.scheduling.layout_assignment import LayoutAssignment, allocate_buffer, group_merged_axes
from qrun.compiler.scheduling.verifier import Write, verify_writes
from qrun.graph.ir import Node

MATERIALIZING_OPERATIONS = (
    op.Elementwise,
    op.Contraction,
    op.Reduce,
    op.Concatenate,
    op.Pad,
    op.Take,
    op.LoopNestResult,
)
"""The operations that can write their result to any buffer, and so can produce a region's output."""
_MAX_BROADCAST_FACTOR = 64
_MIN_REORDERED_ELEMENTS = 4096
"""A broadcast operand sets the loop order only if it is nearly as large as a result that is itself large."""


@dataclass(frozen=True)
class ScheduledLaunch:
    """A launch, its enclosing scan loop, and the graph nodes that it computes, with the main node first."""

    launch: Launch
    scan_loop: ScanLoop | None
    origins: tuple[Node, ...]


class Schedule:
    """The verified `launches` that compute `outputs`, whose operations are `MATERIALIZING_OPERATIONS`.

    `graph_outputs` are the outputs that must be in C order. Tensors in `never_inlined` are not fused away.
    """

    def __init__(
        self,
        trace: Trace,
        outputs: Collection[TracedTensor],
        graph_outputs: Collection[TracedTensor],
        never_inlined: Collection[TracedTensor],
    ) -> None:
        self.launches: list[ScheduledLaunch] = []
        self._writes: list[Write] = []
        self._trace = trace
        self.fusion = plan_fusion(outputs, never_inlined)
        self.layout_assignment = LayoutAssignment(self.fusion, outputs, graph_outputs)
        self._layouts = self.layout_assignment.layouts
        self._fused_tensors = set(self.fusion.inlined)
        """The tensors that another tensor's launch computes."""
        self._uncopied_prefixes: dict[TracedTensor, Layout] = {}
        """For an operand of a `LoopNest`, the part of a concatenation that its launch copies."""
        for tensor in self.fusion.tensors:
            if tensor not in self._fused_tensors:
                self._current_tensor = tensor
                self._schedule_tensor(tensor)
        for tensor in outputs:
            if tensor not in self.layout_assignment.exported:
                self._current_tensor = tensor
                source = self._layouts[tensor]
                target = self.layout_assignment.export_tensor(tensor, tuple(range(tensor.ndim)))
                self._schedule_copy(source, target, tensor.dtype)
        caches = {
            x.operation.target.address.buffer
            for x in self.fusion.tensors
            if isinstance(x.operation, op.CacheStore)
        }
        writes = [write for write in self._writes if write.layout.address.buffer not in caches]
        verify_writes(writes, [self._layouts[tensor] for tensor in outputs])

    def _schedule_tensor(self, tensor: TracedTensor) -> None:
        """Set the layout of `tensor`, and append the launches that compute it. A view needs none."""
        layouts = self._layouts
        operands = tensor.operands
        match tensor.operation:
            case op.InputBuffer(layout=layout):
                layouts[tensor] = layout
            case op.View(transform=transform):
                layouts[tensor] = transform(layouts[operands[0]])
            case op.Transpose(axes=axes):
                layouts[tensor] = layouts[operands[0]].transpose(axes)
            case op.Reshape():
                layouts[tensor] = layouts[operands[0]].reshape(tensor.shape) or self._copy_for_reshape(tensor)
            case op.RequireLayout() as requirement:
                if _satisfies_requirement(layouts[operands[0]], tensor, requirement):
                    layouts[tensor] = layouts[operands[0]]
                else:
                    layouts[tensor] = self._copy_to_order(operands[0], requirement.order)
            case op.Concatenate() | op.Pad():
                order = _select_loop_order(tensor.ndim, [layouts[x] for x in operands])
                self.layout_assignment.assign_layout(tensor, order, can_reorder=True)
                slices = self.layout_assignment.compute_operand_slices(tensor)
                if self._defer_prefix_copy(tensor, slices[0][1]):
                    del slices[0]
                for operand, target in slices:
                    self._schedule_copy(layouts[operand], target, tensor.dtype)
                if isinstance(tensor.operation, op.Pad):
                    self._fill_borders(tensor, tensor.operation)
            case op.Take(axis=axis):
                self._schedule_gather(tensor, axis)
            case op.LoopNest() as loop_nest:
                self._schedule_loop_nest(tensor, loop_nest)
            case op.ScanBuffer():
                layouts[tensor] = allocate_buffer(tensor, tuple(range(tensor.ndim)))
                self._schedule_copy(layouts[operands[0]], layouts[tensor].slice_axis(0, 0, 1), tensor.dtype)
            case op.Assign():
                self._schedule_copy(
                    layouts[operands[0]], layouts[operands[1]].index_by_iteration(1), tensor.dtype
                )
            case op.CacheStore(target=target, start=start):
                axis = len(target.shape) - 2
                source, target = (
                    x.slice_axis(axis, start, x.shape[axis] - start) for x in (layouts[operands[0]], target)
                )
                self._schedule_copy(source, target, operands[0].dtype)
            case op.ValueRange():
                source = layouts[operands[0]]
                spec = LaunchSpec(
                    shape=source.shape,
                    expression=FusedExpression(()),
                    layouts=[source],
                    dtypes=[tensor.dtype],
                    stores_result=False,
                    range_address=self._initialize_value_range(tensor),
                )
                self._append_launch(plan_pointwise(self._trace.isa, spec, source.order))
            case op.Reduce():
                self._schedule_group(operands[0], reduction=tensor)
            case _:
                self._schedule_group(tensor)

    def _defer_prefix_copy(self, tensor: TracedTensor, target: Layout) -> bool:
        """Return whether the first reader of `tensor` copies its first operand to `target` as it reads it."""
        consumers = self.fusion.consumers[tensor]
        if not (
            isinstance(tensor.operation, op.Concatenate)
            and tensor.operation.axis == tensor.ndim - 2
            and consumers
            and isinstance(requirement := consumers[0].operation, op.RequireLayout)
            and len(readers := self.fusion.consumers[consumers[0]]) == 1
            and isinstance(loop_nest := readers[0].operation, op.LoopNest)
            and any(readers[0].operands[index] is consumers[0] for index in loop_nest.prefix_operands)
            and readers[0].scan_loop is tensor.scan_loop
            and all(x.serial_number > readers[0].serial_number for x in consumers[1:])
        ):
            return False
        source = self._layouts[tensor.operands[0]]
        matrices = (Layout(x.address, x.shape[-2:], x.strides[-2:]) for x in (source, self._layouts[tensor]))
        if (
            source.address.buffer is target.address.buffer
            or not all(x.is_dense(tensor.itemsize, (0, 1)) for x in matrices)
            or not _satisfies_requirement(self._layouts[tensor], tensor, requirement)
        ):
            return False
        self._record_write(target, tensor.dtype)
        self._uncopied_prefixes[consumers[0]] = source
        return True

    def _append_launch(
        self, launch: Launch, members: Sequence[TracedTensor] = (), fused_nodes: Sequence[Node] = ()
    ) -> None:
        """Append `launch`, attributed to the nodes of `members`, or by default of the current tensor."""
        origins = [x.origin for x in members or [self._current_tensor] if x.origin is not None]
        nodes = dict.fromkeys((*origins, *fused_nodes))
        self.launches.append(ScheduledLaunch(launch, self._current_tensor.scan_loop, tuple(nodes)))

    def _record_write(self, target: Layout, dtype: np.dtype) -> None:
        scan_loop = self._current_tensor.scan_loop
        self._writes.append(
            Write(target, dtype.itemsize, 1 if scan_loop is None else scan_loop.iteration_count)
        )

    def _schedule_copy(self, source: Layout, target: Layout, dtype: np.dtype) -> None:
        """Append a launch that broadcasts `source` into `target`, unless they are the same memory."""
        if (
            source.address.buffer is target.address.buffer
            and guard_equal_or_false(source.address.offset, target.address.offset)
            and all(map(guard_equal_or_false, source.strides, target.strides, strict=False))
        ):
            return
        spec = LaunchSpec(
            shape=target.shape,
            expression=FusedExpression(()),
            layouts=[source.broadcast_to(target.shape), target],
            dtypes=[dtype, dtype],
            stores_result=True,
        )
        self._record_write(target, dtype)
        self._append_launch(plan_pointwise(self._trace.isa, spec, target.order))

    def _copy_to_order(self, tensor: TracedTensor, order: AxisOrder) -> Layout:
        """Copy `tensor` to a new arena buffer in `order`, and return the copy's layout."""
        target = allocate_buffer(tensor, order)
        self._schedule_copy(self._layouts[tensor], target, tensor.dtype)
        return target

    def _copy_for_reshape(self, tensor: TracedTensor) -> Layout:
        """Copy the operand of the `Reshape` `tensor`, reordering only merged axes, and return the view."""
        source = self._layouts[tensor.operands[0]]
        order = group_merged_axes(source.order, source.shape, tensor.shape)
        layout = self._copy_to_order(tensor.operands[0], order).reshape(tensor.shape)
        assert layout is not None, "the axes that merge are contiguous in the copy"
        return layout

    def _schedule_gather(self, tensor: TracedTensor, axis: int) -> None:
        """Append the launch of the `Take` `tensor`, whose result keeps the axis order of its data operand."""
        data, indices = tensor.operands
        order: list[int] = []
        for data_axis in self._layouts[data].order:
            if data_axis == axis:
                order += range(axis, axis + indices.ndim)
            else:
                order.append(data_axis if data_axis < axis else data_axis + indices.ndim - 1)
        result = self.layout_assignment.assign_layout(tensor, tuple(order), can_reorder=False)
        self._record_write(result, tensor.dtype)
        launch = plan_gather(
            self._trace.isa,
            data=self._layouts[data],
            indices=self._layouts[indices],
            result=result,
            axis=axis,
            order=tuple(order),
            data_dtype=tensor.dtype,
            index_dtype=indices.dtype,
            index_error_flag=make_slot_address(self._trace.index_error_flag.slot),
        )
        self._append_launch(launch)

    def _schedule_loop_nest(self, tensor: TracedTensor, loop_nest: op.LoopNest) -> None:
        """Append the launch of `tensor`, and set the layouts of its results. Unused ones are temporary."""
        used_results = {
            x.operation.index: x
            for x in self.fusion.consumers[tensor]
            if isinstance(x.operation, op.LoopNestResult)
        }
        self._fused_tensors.update(used_results.values())
        targets = []
        for index, (shape, dtype, order, dense) in enumerate(loop_nest.results):
            order = order or tuple(range(len(shape)))
            if (result := used_results.get(index)) is None:
                buffer = Buffer("arena", math.prod(shape) * dtype.itemsize)
                target = Layout.make_dense(buffer, shape, dtype.itemsize, order)
            elif dense:
                target = self.layout_assignment.assign_dense_layout(result, order)
            else:
                target = self.layout_assignment.assign_layout(result, order, can_reorder=False)
            self._record_write(target, dtype)
            targets.append(target)
        spec = LoopNestSpec(
            isa=self._trace.isa,
            thread_count=self._trace.thread_count,
            operands=[self._layouts[x] for x in tensor.operands],
            dtypes=[x.dtype for x in tensor.operands],
            results=targets,
            index_error_flag=make_slot_address(self._trace.index_error_flag.slot),
            uncopied_prefixes={
                index: self._uncopied_prefixes[x]
                for index, x in enumerate(tensor.operands)
                if x in self._uncopied_prefixes
            },
        )
        self._append_launch(loop_nest.plan_launch(spec), fused_nodes=loop_nest.fused_nodes)

    def _fill_borders(self, tensor: TracedTensor, pad: op.Pad) -> None:
        """Append the launches that write the fill value to each padding element of `tensor` once."""
        data, fill = tensor.operands
        remaining = self._layouts[tensor]
        for axis in remaining.order:
            before, after = pad.widths[axis]
            size = data.shape[axis]
            borders = [
                remaining.slice_axis(axis, start, count)
                for start, count in ((0, before), (before + size, after))
                if count
            ]
            if len(borders) == 2 and guard_equal_or_false(before, after):  # One launch fills both borders.
                distance = (before + size) * remaining.strides[axis]
                borders = [
                    Layout(borders[0].address, (2, *borders[0].shape), (distance, *borders[0].strides))
                ]
            for border in borders:
                self._schedule_copy(self._layouts[fill], border, tensor.dtype)
            remaining = remaining.slice_axis(axis, before, size)

    def _initialize_value_range(self, value_range: TracedTensor) -> Address:
        """Allocate the result of a `ValueRange`, append a launch that zeroes it, and return its address."""
        layout = self._layouts[value_range] = allocate_buffer(value_range, (0,))
        zero = Layout(Address(Buffer("constant", array=np.zeros((), np.float32))), (), ())
        self._schedule_copy(zero, layout, value_range.dtype)
        self._fused_tensors.add(value_range)
        return layout.address

    def _find_consumer(self, tensor: TracedTensor, operation_class: type) -> TracedTensor | None:
        """Return the first consumer of `tensor` in the same scan loop with an `operation_class` operation."""
        consumers = (x for x in self.fusion.consumers[tensor] if x.scan_loop is tensor.scan_loop)
        return next((x for x in consumers if isinstance(x.operation, operation_class)), None)

    def _prepare_input(self, tensor: TracedTensor, contraction: TracedTensor | None) -> Layout:
        """Return the layout from which a fusion group, which may have a `contraction`, loads `tensor`.

        An epilogue loads along the contraction's vector axis. An input that is strided along that axis is
        transposed first, which is faster than strided loads.
        """
        layout = self._layouts[tensor]
        axis = -1 if contraction is None else _get_vector_axis(contraction) - contraction.ndim + tensor.ndim
        if (
            axis < 0
            or get_size_hint(layout.shape[axis]) == 1
            or get_size_hint(layout.strides[axis]) in (0, tensor.itemsize)
        ):
            return layout
        return self._copy_to_order(tensor, make_axis_order(tensor.ndim, axis))

    def _schedule_group(self, root: TracedTensor, reduction: TracedTensor | None = None) -> None:
        """Append one launch for `root` and the tensors that are inlined into it.

        With a `reduction` of `root`, the launch stores only that. Otherwise it stores `root`, and also
        computes a `ValueRange` or a `Reduce` that consumes `root`, where it can.
        """
        stores_root = reduction is None
        members = self.fusion.collect_group(root) if stores_root or root in self.fusion.inlined else []
        contraction = next((x for x in members if isinstance(x.operation, op.Contraction)), None)
        elementwise = [x for x in members if x is not contraction]
        expression, inputs = _build_expression(elementwise, contraction)
        if not members:
            inputs = [root]
        layouts = [self._prepare_input(x, contraction).broadcast_to(root.shape) for x in inputs]
        dtypes = [x.dtype for x in inputs]
        range_address = None
        if contraction is None:
            order = _select_loop_order(root.ndim, layouts)
        else:
            order = make_axis_order(root.ndim, _get_vector_axis(contraction))
        if stores_root:
            target = self.layout_assignment.assign_layout(root, order, can_reorder=contraction is None)
            self._record_write(target, root.dtype)
            layouts.append(target)
            dtypes.append(root.dtype)
            order = target.order
            if (value_range := self._find_consumer(root, op.ValueRange)) is not None:
                range_address = self._initialize_value_range(value_range)
            if contraction is None and get_size_hint(root.size) > 1:
                reduction = self._find_consumer(root, op.Reduce)
        spec = LaunchSpec(
            shape=root.shape,
            expression=expression,
            layouts=layouts,
            dtypes=dtypes,
            stores_result=stores_root,
            range_address=range_address,
        )
        if contraction is not None:
            for launch in self._plan_contraction(contraction, spec):
                self._append_launch(launch, [contraction, *elementwise])
        elif reduction is not None:
            assert isinstance(reduction.operation, op.Reduce)
            self._fused_tensors.add(reduction)
            result = self.layout_assignment.assign_layout(reduction, order, can_reorder=False)
            self._record_write(result, reduction.dtype)
            launch = plan_reduction(self._trace.isa, spec, order, reduction.operation, result, root.dtype)
            self._append_launch(launch, [reduction, *elementwise])
        else:
            self._append_launch(plan_pointwise(self._trace.isa, spec, order), elementwise[::-1])

    def _plan_contraction(self, contraction: TracedTensor, spec: LaunchSpec) -> list[Launch]:
        """Return the launches that compute `contraction`, with `spec` as its epilogue."""
        layouts = [self._layouts[x] for x in contraction.operands]
        dtypes = [x.dtype for x in contraction.operands]
        return plan_contraction_launches(self._trace.isa, spec, contraction.operation, layouts, dtypes)


def _get_vector_axis(contraction: TracedTensor) -> int:
    assert isinstance(contraction.operation, op.Contraction)
    return contraction.operation.vector_axis


def _build_expression(
    elementwise: Sequence[TracedTensor], contraction: TracedTensor | None
) -> tuple[FusedExpression, list[TracedTensor]]:
    """Return the expression that computes the `elementwise` tensors, and the tensors that it loads."""
    computed = dict.fromkeys(elementwise if contraction is None else (contraction, *elementwise))
    inputs = list(dict.fromkeys(x for tensor in elementwise for x in tensor.operands if x not in computed))
    value_indices = {tensor: index for index, tensor in enumerate((*inputs, *computed))}
    instructions = []
    for tensor in elementwise:
        assert isinstance(tensor.operation, op.Elementwise)
        instructions.append(Instruction(tensor.operation, tuple(value_indices[x] for x in tensor.operands)))
    return FusedExpression(tuple(instructions)), inputs


def _count_distinct_elements(layout: Layout) -> int:
    """Return the element count of `layout` without its broadcast axes."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return math.prod(get_size_hint(size) for size, stride in axes if get_size_hint(stride))


def _select_loop_order(rank: int, layouts: Sequence[Layout]) -> AxisOrder:
    """Return the order of the largest of `layouts` with `rank` axes, or C order if it is mostly broadcast."""
    largest = max((layout for layout in layouts if len(layout.shape) == rank), key=_count_distinct_elements)
    distinct_count = _count_distinct_elements(largest)
    element_count = math.prod(map(get_size_hint, largest.shape))
    if (
        distinct_count == element_count
        or distinct_count * _MAX_BROADCAST_FACTOR > element_count > _MIN_REORDERED_ELEMENTS
    ):
        return largest.order
    return tuple(range(rank))


def _satisfies_requirement(layout: Layout, tensor: TracedTensor, requirement: op.RequireLayout) -> bool:
    """Return whether `tensor` stored in `layout` meets `requirement` without a copy."""
    if requirement.allow_overread and layout.address.buffer.storage_kind != "arena":
        return False
    if requirement.dense:
        return layout.is_dense(tensor.itemsize, requirement.order)
    axis = requirement.order[-1]
    return guard_equal_or_false(tensor.shape[axis], 1) or guard_equal_or_false(
        layout.strides[axis], tensor.itemsize
    )
