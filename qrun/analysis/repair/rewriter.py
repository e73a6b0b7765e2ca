"""Apply edits to a quantized model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrun.analysis.repair.calibration import Calibration
from qrun.analysis.repair.edits import Edit, Method, list_removed_quantizers
from qrun.analysis.repair.folding import FoldSite, align_to_axis, scale_input_channels
from qrun.analysis.repair.integer_operators import update_operator
from qrun.analysis.repair.output_parts import find_concatenation, is_probability, list_unquantized_parts
from qrun.analysis.repair.packed_weights import WidenedWeights, quantize_to_bytes, widen_operator
from qrun.analysis.repair.parameters import IntegerFormat, compute_group_ranges, get_midpoint
from qrun.analysis.repair.structure import Layer, ModelStructure
from qrun.analysis.sensitivity.mixed_precision_export import build_mixed_precision_graph
from qrun.analysis.sensitivity.qdq.expand_to_qdq import QdqGraph
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.qdq.remove_quantizers import OriginalValues, remove_quantizers
from qrun.graph.editor import GraphEditor
from qrun.graph.ir import Graph, Node, ValueInfo
from qrun.numerics.tensor_like import Array

PER_AXIS_OPSET = 13
INT16_OPSET = 21
PART_SUFFIX = "_part"
"""The quantized tensor of a part is named after that of the split quantizer, with this and an index."""
_MAX_BIAS_MAGNITUDE = 2**30
"""Leaves half of the int32 accumulator's range to the products."""
_MAX_RANGE_MARGIN = 1.25
"""The tool that quantized the model may have seen larger values, so this much of a wider range is kept."""
_PART_HEADROOM = 2
"""A part's range exceeds the calibrated one by this factor, within the range that the parts shared."""


@dataclass
class RewriteContext:
    """What all candidates for one model share."""

    structure: ModelStructure
    calibration: Calibration
    fold_sites: dict[Quantizer, FoldSite]
    widened_weights: dict[Quantizer, WidenedWeights] = field(default_factory=dict)
    """A cache, which also lets sessions reuse the weights that they packed."""


class EditedModel(QdqGraph):
    """The QDQ form of the model after `edits`. Every tensor of the input model keeps its name.

    A node that needs a later opset than the model's has that opset.
    """

    def __init__(self, context: RewriteContext, edits: Sequence[Edit]) -> None:
        self._context = context
        self._structure = structure = context.structure
        original = structure.models.qdq_graph
        all_nodes = (*original.source_graph.nodes, *original.graph.nodes)
        declared = {info.name: info for info in original.source_graph.outputs}
        outputs = tuple(declared.get(name, ValueInfo(name)) for name in structure.output_names)
        GraphEditor.__init__(
            self,
            replace(original.source_graph, nodes=all_nodes, outputs=outputs, constants=original.constants),
        )
        self.expansions = original.expansions
        self.packed = original.packed
        self._edits: defaultdict[Quantizer, dict[Method, Edit]] = defaultdict(dict)
        for edit in edits:
            self._edits[edit.quantizer][edit.method] = edit
        self._removed = list_removed_quantizers(edits)
        self._float_values = dict(structure.models.originals.values)
        self._edited_nodes: dict[Node, Node] = {}
        self._inserted_before: defaultdict[Node, list[Node]] = defaultdict(list)
        self._inserted_after: defaultdict[Node, list[Node]] = defaultdict(list)
        self._new_operators: dict[Node, Node] = {}
        self._input_factors: dict[Layer, Array] = {}
        self.output_divisors: dict[Layer, Array] = {}
        """The divisors of each layer whose result is stored divided."""
        for quantizer in self._edits:
            if quantizer.kind == "activation":
                self._edit_activation(quantizer)
        for quantizer in list(self._edits):
            if quantizer.kind == "weight" and quantizer not in structure.layers_by_weights:
                self._edit_weights(quantizer, structure.get_float_values(quantizer))
        for layer in structure.layers.values():
            self._edit_layer(layer)
        self.expansions = self._assemble_expansions()

    def build_model_graph(self, also_removed: Iterable[Quantizer] = ()) -> Graph:
        """Return the model in the input's format, with `also_removed` quantizers in float too."""
        graph = build_mixed_precision_graph(self, self._list_removed(also_removed), self._get_originals())
        # An initializer that is also listed as an input must keep its declared type.
        original = self.source_graph.constants
        inputs = (x for x in graph.inputs if graph.constants.get(x.name) is original.get(x.name))
        return replace(graph, inputs=tuple(inputs))

    def build_expanded_graph(self) -> Graph:
        """Return the model with float operators between its quantizers, in place of integer operators."""
        expansions = self.expansions
        self.expansions = {node: [node] for nodes in expansions.values() for node in nodes}
        graph = remove_quantizers(self, self._list_removed(()), self._get_originals())
        self.expansions = expansions
        return graph

    def _get_originals(self) -> OriginalValues:
        return replace(self._structure.models.originals, values=self._float_values)

    def _list_removed(self, also_removed: Iterable[Quantizer]) -> list[Quantizer]:
        return [
            replace(quantizer, nodes=list(map(self._get_node, quantizer.nodes)))
            for quantizer in dict.fromkeys((*self._removed, *also_removed))
        ]

    def _get_node(self, node: Node) -> Node:
        return self._edited_nodes.get(node, node)

    def _get_edits(self, quantizer: Quantizer | None) -> dict[Method, Edit]:
        return self._edits.get(quantizer, {}) if quantizer else {}

    def _create_node(self, op_type: str, inputs: Sequence[str], output_stem: str) -> Node:
        output = self.make_unique_name(output_stem)
        return Node(
            f"{output}_{op_type}", op_type, tuple(inputs), (output,), opset=self.source_graph.opsets[""]
        )

    def _replace_input(self, node: Node, old_name: str, new_name: str) -> None:
        edited = self._get_node(node)
        inputs = tuple(new_name if name == old_name else name for name in edited.inputs)
        self._edited_nodes[node] = replace(edited, inputs=inputs)

    def _add_parameters(self, stem: str, scale: Array, zero_point: Array) -> tuple[str, str]:
        return self.add_constant(f"{stem}_s", scale), self.add_constant(f"{stem}_zp", zero_point)

    def _set_parameters(
        self, quantizer: Quantizer, scale: Array, zero_point: Array, **attributes: Any
    ) -> None:
        """Give every node of `quantizer` the same new `scale`, `zero_point` and further `attributes`."""
        names = self._add_parameters(quantizer.source, scale, zero_point)
        opset = INT16_OPSET if zero_point.itemsize == 2 else PER_AXIS_OPSET if attributes else 0
        for node in (*quantizer.nodes, *quantizer.dequantize_nodes):
            edited = self._get_node(node)
            kept = dict(edited.attributes)
            if node in quantizer.nodes:
                kept.pop("output_dtype", None)
            self._edited_nodes[node] = replace(
                edited,
                inputs=(edited.inputs[0], *names),
                attributes=kept | attributes,
                opset=edited.opset if edited.domain or edited.origins else max(edited.opset, opset),
            )

    def _get_scale(self, dequantize_node: Node | None) -> Array | None:
        return self.constants.get(self._get_node(dequantize_node).inputs[1]) if dequantize_node else None

    def _edit_activation(self, quantizer: Quantizer) -> None:
        edits = self._edits[quantizer]
        if "split" in edits and "float" not in edits:
            self._quantize_parts(quantizer)
        divisors = edits["fold"].channel_values if "fold" in edits else None
        if divisors is not None:
            self._fold_divisors(quantizer, divisors)
        if quantizer in self._removed or quantizer not in self._structure.activations:
            return
        low, high = self._get_stored_range(quantizer)
        statistics = self._context.calibration.get_ranges(quantizer)
        if statistics is not None and ("fold" in edits or "recalibrate" in edits):
            fraction = edits["recalibrate"].range_fraction if "recalibrate" in edits else 1
            factors = fraction if divisors is None else fraction / divisors
            calibrated_high = np.max(statistics.high * factors)
            margin = np.clip(high / calibrated_high, 1, _MAX_RANGE_MARGIN) if calibrated_high > 0 else 1
            low = np.min(statistics.low * factors) * margin
            high = calibrated_high * margin
        integer_format = self._structure.get_activation_format(quantizer)
        if "widen" in edits:
            integer_format = integer_format.widen()
            self._restore_clamps(quantizer)
        scale_dtype = self.constants[quantizer.nodes[0].inputs[1]].dtype
        self._set_parameters(
            quantizer, *integer_format.compute_parameters(low, high, scale_dtype=scale_dtype)
        )

    def _restore_clamps(self, quantizer: Quantizer) -> None:
        """Insert each Relu or Clip that was folded into `quantizer`. OpenVINO removes 16-bit quantizers."""
        for node in quantizer.nodes:
            bounds = self._structure.models.originals.absorbed.get(node.outputs[0])
            if bounds is None:
                continue
            source = name = self._get_node(node).inputs[0]
            dtype = self._structure.activations[quantizer].float_dtype
            for op_type, bound in zip(("Max", "Min"), bounds, strict=True):
                if op_type == "Max" and bound == 0:
                    clamp = self._create_node("Relu", (name,), f"{source}_clamped")
                elif np.isfinite(bound):
                    limit = self.add_constant(f"{source}_limit", np.array(bound, dtype))
                    clamp = self._create_node(op_type, (name, limit), f"{source}_clamped")
                else:
                    continue
                self._inserted_before[node].append(clamp)
                name = clamp.outputs[0]
            self._replace_input(node, source, name)

    def _get_stored_range(self, quantizer: Quantizer) -> tuple[Array, Array]:
        description = self._structure.activations[quantizer]
        zero_point = int(description.zero_point.item())
        scale = description.scale.reshape(())
        return (description.minimum - zero_point) * scale, (description.maximum - zero_point) * scale

    def _quantize_parts(self, quantizer: Quantizer) -> None:
        """Quantize each input of the Concat before `quantizer` that is not quantized yet."""
        concatenation = find_concatenation(self._structure, quantizer)
        assert concatenation is not None
        shared_low, shared_high = self._get_stored_range(quantizer)
        scale_dtype = self.constants[quantizer.nodes[0].inputs[1]].dtype
        integer_format = self._structure.get_activation_format(quantizer)
        for index, name in enumerate(list_unquantized_parts(self._structure, concatenation)):
            statistics = self._context.calibration.statistics[name]
            low, high = statistics.low.min(), statistics.high.max()
            if is_probability(self._structure, name):
                high = np.float32(1)
            else:
                low = np.clip(shared_low, _PART_HEADROOM * low, low)
                high = np.clip(shared_high, high, _PART_HEADROOM * high)
            stem = f"{quantizer.entry_names[0]}{PART_SUFFIX}{index}"
            parameters = integer_format.compute_parameters(low, high, scale_dtype=scale_dtype)
            names = self._add_parameters(stem, *parameters)
            quantize = self._create_node("QuantizeLinear", (name, *names), stem)
            dequantize = self._create_node("DequantizeLinear", (*quantize.outputs, *names), f"{stem}_float")
            self._inserted_before[concatenation] += (quantize, dequantize)
            self._replace_input(concatenation, name, dequantize.outputs[0])

    def _fold_divisors(self, quantizer: Quantizer, divisors: Array) -> None:
        site = self._context.fold_sites[quantizer]
        shapes = self._context.calibration.shapes
        description = self._structure.activations.get(quantizer)
        dtype = description.float_dtype if description else np.dtype(np.float32)

        def multiply_channels(name: str, quantized_name: str, factors: Array, suffix: str) -> Node:
            aligned = align_to_axis(factors, site.axis, len(shapes[quantized_name])).astype(dtype)
            return self._create_node("Mul", (name, self.add_constant(f"{name}_gain", aligned)), name + suffix)

        if site.producer is not None:
            self.output_divisors[site.producer] = divisors
        else:
            entry_nodes = [node for node in quantizer.nodes if node.inputs[0] == quantizer.source]
            divide = multiply_channels(quantizer.source, quantizer.entry_names[0], 1 / divisors, "_equalized")
            self._inserted_before[entry_nodes[0]].append(divide)
            for node in entry_nodes:
                self._replace_input(node, quantizer.source, divide.outputs[0])
        self._input_factors |= dict.fromkeys(site.consumers, divisors)
        for node, consumers in site.other_consumers.items():
            restore = multiply_channels(node.outputs[0], node.inputs[0], divisors, "_restored")
            self._inserted_after[node].append(restore)
            for consumer in consumers:
                self._replace_input(consumer, node.outputs[0], restore.outputs[0])

    def _edit_layer(self, layer: Layer) -> None:
        """Update the weights and the bias of `layer` for the edits of its operands and its result."""
        if not layer.bias_name:
            self._edit_layer_weights(layer, np.zeros(()))
            return
        bias = original_bias = self._float_values.get(layer.bias_name, self.constants[layer.bias_name])
        if correction := self._get_edits(layer.weights).get("bias"):
            bias = (bias + correction.channel_values).astype(bias.dtype)
        if layer in self.output_divisors:
            bias = (bias / self.output_divisors[layer]).astype(bias.dtype)
        x_node, w_node = layer.dequantize_nodes
        x_scale = self._get_scale(x_node)
        if x_scale is None or x_scale.size != 1 or self.constants[layer.bias_name].dtype != np.int32:
            x_scale = None
            self._edit_layer_weights(layer, np.zeros(()))
        else:
            self._edit_layer_weights(
                layer, np.abs(bias.astype(float)) / (x_scale.item() * _MAX_BIAS_MAGNITUDE)
            )
        has_new_scale = x_node in self._edited_nodes or w_node in self._edited_nodes
        if layer.bias_quantizer is None:
            self.constants[layer.bias_name] = bias
        elif has_new_scale or bias is not original_bias or self._get_edits(layer.bias_quantizer):
            w_scale = self._get_scale(w_node)
            scale = None
            if x_scale is not None and w_scale is not None and w_scale.size in (1, bias.size):
                scale = np.asarray(x_scale * w_scale).squeeze()
            self._quantize_bias(layer.bias_quantizer, bias, scale)

    def _edit_layer_weights(self, layer: Layer, min_scale: Array) -> None:
        """Apply the divisors around `layer` to its weights. Below `min_scale`, its bias would overflow."""
        if layer.weights is None or layer.output_axis is None:
            return
        stored = self._structure.weights[layer.weights]
        values = stored.values
        if layer in self._input_factors:
            values = scale_input_channels(layer, values, self._input_factors[layer])
        if layer in self.output_divisors:
            values = values / align_to_axis(self.output_divisors[layer], layer.output_axis, values.ndim)
        old_scale = stored.params.scale
        overflows = layer.dequantize_nodes[0] in self._edited_nodes and bool(
            np.any((min_scale if min_scale.shape == old_scale.shape else min_scale.max()) > old_scale)
        )
        is_changed = overflows or values is not stored.values
        self._edit_weights(
            layer.weights, values.astype(stored.values.dtype, copy=False), min_scale, is_changed
        )

    def _quantize_bias(self, quantizer: Quantizer, bias: Array, accumulator_scale: Array | None) -> None:
        """Store `bias` with `accumulator_scale` or, without one, with a scale that covers its range."""
        self._float_values[quantizer.source] = bias
        dtype = self.constants[quantizer.source].dtype
        scale = accumulator_scale
        if scale is None:
            magnitude = np.abs(bias).max()
            integer_format = IntegerFormat(
                dtype=np.dtype(np.int16) if dtype.itemsize > 2 else dtype, is_symmetric=True
            )
            scale, _ = integer_format.compute_parameters(-magnitude, magnitude, scale_dtype=bias.dtype)
        levels = np.rint(bias.astype(np.float64) / scale) + get_midpoint(dtype)
        limits = np.iinfo(np.int32)
        self.constants[quantizer.source] = (
            np.clip(levels, limits.min, limits.max).astype(np.int32).astype(dtype)
        )
        attributes = {"axis": 0} if scale.ndim else {}
        self._set_parameters(quantizer, scale, np.full(scale.shape, get_midpoint(dtype), dtype), **attributes)

    def _edit_weights(
        self, quantizer: Quantizer, values: Array, min_scale: Array | float = 0.0, is_changed: bool = False
    ) -> None:
        """Quantize `values`, the float weights of `quantizer`, if an edit or `is_changed` requires it."""
        edits = self._get_edits(quantizer)
        (self.constants if quantizer.nodes else self._float_values)[quantizer.source] = values
        if quantizer in self._removed or not (is_changed or edits.keys() - {"bias"}):
            return
        if operator := self._structure.get_packed_operator(quantizer):
            self._widen_packed_weights(quantizer, operator, values)
            return
        stored = self._structure.weights[quantizer]
        params = stored.params
        dtype = stored.quantized.dtype
        old_scale = self.constants[quantizer.dequantize_nodes[0].inputs[1]]
        indices = params.group_indices
        shape = old_scale.shape
        attributes = {}
        if "per-channel" in edits:
            axis = attributes["axis"] = self._structure.layers_by_weights[quantizer].output_axis
            assert axis is not None
            shape = (values.shape[axis],)
            indices = align_to_axis(np.arange(shape[0]), axis, values.ndim)
        conventions = self._structure.conventions
        integer_format = IntegerFormat(
            dtype=dtype,
            # ONNX Runtime's convolutions need the same zero point for all channels.
            is_symmetric=bool(attributes) or bool(np.all(params.zero_point == get_midpoint(dtype))),
            is_power_of_two=conventions.power_of_two_scales,
            is_reduced=params.bits == 8
            and (conventions.reduced_weight_range or any(edit.is_reduced for edit in edits.values())),
        )
        if "widen" in edits:
            integer_format = integer_format.widen()
        low, high = compute_group_ranges(values, indices, int(np.prod(shape)))
        min_scale = min_scale if np.shape(min_scale) == low.shape else np.max(min_scale)
        scale, zero_point = integer_format.compute_parameters(low, high, min_scale, old_scale.dtype)
        if not quantizer.nodes:
            self.constants[quantizer.source] = integer_format.round_values(
                values, scale[indices], zero_point[indices]
            )
        self._set_parameters(quantizer, scale.reshape(shape), zero_point.reshape(shape), **attributes)

    def _widen_packed_weights(self, quantizer: Quantizer, operator: Node, values: Array) -> None:
        cache = self._context.widened_weights
        if quantizer not in cache:
            cache[quantizer] = quantize_to_bytes(operator, values)
        name = self._structure.models.qdq_graph.packed[quantizer.source].name
        self._new_operators[operator] = widen_operator(
            operator,
            self.add_constant(f"{name}_uint8", cache[quantizer].quantized),
            self.add_constant(f"{name}_uint8_scales", cache[quantizer].scales),
        )

    def _assemble_expansions(self) -> dict[Node, list[Node]]:
        """Return `expansions` with the edited nodes. An operator stays unless a node was inserted into it."""
        separate_nodes: dict[Node, list[Node]] = {}
        groups: dict[Node, list[Node]] = {}
        for operator, expansion in self.expansions.items():
            nodes = [
                each
                for node in expansion
                for each in (
                    *self._inserted_before.get(node, ()),
                    self._get_node(node),
                    *self._inserted_after.get(node, ()),
                )
            ]
            first = expansion[0]
            prefix = self._inserted_before.get(first, []) if first.op_type == "DynamicQuantizeLinear" else []
            if nodes == expansion:
                groups[operator] = expansion
            elif first is operator or len(nodes) > len(prefix) + len(expansion):
                separate_nodes[operator] = nodes
            else:
                separate_nodes[operator] = prefix
                groups[operator] = nodes[len(prefix) :]
                self._new_operators |= update_operator(self, operator, self._edited_nodes)
        result: dict[Node, list[Node]] = {}
        for operator in self.expansions:
            result |= {node: [node] for node in separate_nodes.get(operator, ())}
            if operator in groups:
                result[self._new_operators.get(operator, operator)] = groups[operator]
        return result
