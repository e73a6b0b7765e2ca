"""Assign each materialized tensor a buffer and an axis order, chosen to avoid copies for its consumers."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from qrun.compiler.ir import ops as op
from qrun.compiler.ir.layout import AxisOrder, Buffer, Layout, find_innermost_axis, find_reshape_groups
from qrun.compiler.ir.symbolic_shapes import IntLike, get_size_hint
from qrun.compiler.ir.traced_tensor import TracedTensor
from qrun.compiler.scheduling.fusion import Fusion


class LayoutPreference(NamedTuple):
    """The axis order that a consumer prefers. Unless `required`, it never changes the innermost axis."""

    order: AxisOrder
    required: bool


class LayoutAssignment:
    """The layouts of a region's tensors, assigned on demand while the scheduler visits them.

    `outputs` are written directly to external buffers. The exception is a member of `graph_outputs` that is
    not computed in C order: it is written to the arena, and the scheduler copies it.
    """

    def __init__(
        self, fusion: Fusion, outputs: Collection[TracedTensor], graph_outputs: Collection[TracedTensor]
    ) -> None:
        self.layouts: dict[TracedTensor, Layout] = {}
        self.orders: dict[TracedTensor, AxisOrder] = {}
        self.exported: set[TracedTensor] = set()
        """The outputs that have been assigned an external buffer."""
        self._fusion = fusion
        self._outputs = outputs
        self._graph_outputs = set(graph_outputs)
        self._operand_slices: dict[TracedTensor, dict[TracedTensor, Layout]] = {}
        """For a `Pad` or `Concatenate`, the first slice that each distinct operand occupies."""
        self._preferences = {x: LayoutPreference(tuple(range(x.ndim)), required=True) for x in graph_outputs}
        for tensor in reversed(fusion.tensors):
            if (preference := self._get_operand_preference(tensor)) is None:
                continue
            for operand in tensor.operands:
                if operand.ndim == len(preference.order) and (
                    preference.required or operand not in self._preferences
                ):
                    self._preferences[operand] = preference

    def _get_operand_preference(self, consumer: TracedTensor) -> LayoutPreference | None:
        """Return the order in which `consumer` prefers its operands, if it has a preference."""
        result_preference = self._preferences.get(consumer)
        match consumer.operation:
            case op.RequireLayout(order=order):
                return LayoutPreference(order, required=True)
            case op.CacheStore(target=target, extends_target=True):
                return LayoutPreference(tuple(range(len(target.shape))), required=True)
            case op.Transpose(axes=axes) if result_preference is not None:
                return result_preference._replace(order=tuple(axes[axis] for axis in result_preference.order))
            case op.Pad() | op.Concatenate():
                return result_preference
            case op.Reshape() if any(
                len(old_axes) > 1
                for old_axes, _ in find_reshape_groups(consumer.operands[0].shape, consumer.shape)
            ):
                return LayoutPreference(tuple(range(consumer.operands[0].ndim)), required=False)
        return None

    def assign_layout(self, tensor: TracedTensor, producer_order: AxisOrder, *, can_reorder: bool) -> Layout:
        """Return the layout of `tensor`, assigning one if it has none.

        `producer_order` is the cheapest order to write. With `can_reorder`, the producer can write any order.
        """
        # Tensors nest inside their consumers to any depth, so this uses an explicit stack.
        pending = [] if tensor in self.layouts else [self._select_layout(tensor, producer_order, can_reorder)]
        while pending:
            if (request := next(pending[-1], None)) is None:
                pending.pop()
            else:
                pending.append(self._select_layout(*request, can_reorder=True))
        return self.layouts[tensor]

    def assign_dense_layout(self, tensor: TracedTensor, order: AxisOrder) -> Layout:
        """Assign `tensor` a buffer of its own, in exactly `order`, and return its layout."""
        if self._can_export(tensor, order):
            return self.export_tensor(tensor, order)
        self.orders[tensor] = order
        self.layouts[tensor] = allocate_buffer(tensor, order)
        return self.layouts[tensor]

    def _can_export(self, tensor: TracedTensor, order: AxisOrder) -> bool:
        """Return whether `tensor` is an output that may be written to its external buffer in `order`."""
        non_unit_axes = [axis for axis in order if get_size_hint(tensor.shape[axis]) != 1]
        return tensor in self._outputs and (
            tensor not in self._graph_outputs or non_unit_axes == sorted(non_unit_axes)
        )

    def _select_layout(
        self, tensor: TracedTensor, producer_order: AxisOrder, can_reorder: bool
    ) -> Iterator[tuple[TracedTensor, AxisOrder]]:
        """Set the layout of `tensor`. Yield each consumer that needs a layout first, and its order."""
        order = producer_order
        if (preference := self._preferences.get(tensor)) is not None and (
            (can_reorder and preference.required)
            or find_innermost_axis(preference.order, tensor.shape) == find_innermost_axis(order, tensor.shape)
        ):
            order = preference.order
        elif can_reorder:
            order = self._adapt_to_reshape(tensor, order)
        self.orders[tensor] = order
        if self._can_export(tensor, order):
            self.export_tensor(tensor, order)
            return
        # Write the tensor where a consumer would copy it to, if its innermost axis is contiguous there.
        axis = find_innermost_axis(order, tensor.shape)
        for consumer in self._fusion.consumers[tensor]:
            if consumer.scan_loop is not tensor.scan_loop:
                continue
            if isinstance(consumer.operation, op.Assign):
                target = self.layouts[consumer.operands[1]].index_by_iteration(1)
            elif isinstance(consumer.operation, op.CacheStore) and consumer.operation.extends_target:
                target = consumer.operation.target
            elif isinstance(consumer.operation, op.Pad | op.Concatenate) and tensor.ndim == consumer.ndim:
                if consumer not in self.layouts:
                    yield consumer, order
                if consumer not in self._operand_slices:
                    self._operand_slices[consumer] = dict(reversed(self.compute_operand_slices(consumer)))
                target = self._operand_slices[consumer][tensor]
            else:
                continue
            if axis is None or get_size_hint(target.strides[axis]) == tensor.itemsize:
                self.layouts[tensor] = target
                return
        self.layouts[tensor] = allocate_buffer(tensor, order)

    def _adapt_to_reshape(self, tensor: TracedTensor, order: AxisOrder) -> AxisOrder:
        """Return an order in which a `Reshape` needs no copy, if it has the innermost axis of `order`."""
        for consumer in self._fusion.consumers[tensor]:
            if isinstance(consumer.operation, op.Reshape):
                grouped = group_merged_axes(order, tensor.shape, consumer.shape)
                if find_innermost_axis(grouped, tensor.shape) == find_innermost_axis(order, tensor.shape):
                    return grouped
        return order

    def export_tensor(self, tensor: TracedTensor, order: AxisOrder) -> Layout:
        """Assign the output `tensor` a new external buffer in `order`, and return its layout."""
        self.exported.add(tensor)
        self.orders[tensor] = order
        self.layouts[tensor] = allocate_buffer(tensor, order, external=True)
        return self.layouts[tensor]

    def compute_operand_slices(self, tensor: TracedTensor) -> list[tuple[TracedTensor, Layout]]:
        """Return each data operand of a `Pad` or `Concatenate`, with its slice of the layout of `tensor`."""
        layout = self.layouts[tensor]
        if isinstance(tensor.operation, op.Pad):
            for axis, (before, _) in enumerate(tensor.operation.widths):
                layout = layout.slice_axis(axis, before, tensor.operands[0].shape[axis])
            return [(tensor.operands[0], layout)]
        assert isinstance(tensor.operation, op.Concatenate)
        axis = tensor.operation.axis
        slices = []
        start: IntLike = 0
        for operand in tensor.operands:
            slices.append((operand, layout.slice_axis(axis, start, operand.shape[axis])))
            start = start + operand.shape[axis]
        return slices


def group_merged_axes(
    order: AxisOrder, old_shape: Sequence[IntLike], new_shape: Sequence[IntLike]
) -> AxisOrder:
    """Return `order` with the axes that a reshape from `old_shape` to `new_shape` merges made adjacent."""
    groups = [old_axes for old_axes, _ in find_reshape_groups(old_shape, new_shape)]
    groups.sort(key=lambda axes: max(map(order.index, axes)))
    grouped = [axis for axes in groups for axis in axes]
    return (*(axis for axis in range(len(old_shape)) if axis not in grouped), *grouped)


def allocate_buffer(tensor: TracedTensor, order: AxisOrder, *, external: bool = False) -> Layout:
    """Return a dense layout for `tensor` in a new buffer, which is in the arena unless `external`."""
    byte_count = tensor.size * tensor.itemsize
    if external:
        buffer = Buffer("external", byte_count, address_symbol=tensor.trace.shape_env.create_symbol(0))
    else:
        buffer = Buffer("arena", byte_count)
    return Layout.make_dense(buffer, tensor.shape, tensor.itemsize, order)
