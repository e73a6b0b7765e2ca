"""Replay a model against a dump, running each node on the inputs that the device had."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrun.analysis.adaptive_runner import NUMPY_OPTIONS, run_adaptively, run_node, should_compile
from qrun.analysis.divergence.dump_decoding import DumpTensor, QuantizedReference, decode_dump_file
from qrun.analysis.divergence.dump_files import Dump
from qrun.analysis.divergence.float_operands import (
    dequantize_dump_file,
    find_quantized_floats,
    read_dumped_movements,
)
from qrun.analysis.divergence.layer_lookup import index_layers_by_result
from qrun.analysis.divergence.tolerance import DumpTolerance
from qrun.analysis.metrics import compute_sqnr_db
from qrun.graph.dtypes import is_integer
from qrun.graph.ir import Graph, Node
from qrun.graph.liveness import find_live_inputs
from qrun.graph.op_traits import LAYER_OPERAND_NAMES
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import find_varying_tensors
from qrun.passes.integer_forms import find_integer_forms
from qrun.passes.qdq_patterns import (
    find_output_quantizer,
    find_producer,
    find_quant_param_names,
    get_source_node,
)
from qrun.passes.quantizers import is_dequantize_node, is_quantize_node
from qrun.passes.target_arithmetic import move_to_target_domain
from qrun.session import Session

type Scope = MutableMapping[str, Array]
"""Tensors by name. Entries for sequences and optionals are only passed on to the nodes that consume them."""


@dataclass(frozen=True)
class TensorMismatch:
    """A dumped tensor whose `device` value differs from what its node computes from the device's inputs."""

    dump_tensor: DumpTensor
    device: Array
    expected: Array


def compute_tensors(
    session: Session, known_values: Mapping[str, Any], names: Iterable[str]
) -> dict[str, Array]:
    """Return the constants, `known_values`, and every tensor that lies between those and `names`."""
    prepared = session.prepared
    nodes = prepared.find_required_nodes(names, known_values)
    computed_names = [name for node in nodes for name in node.outputs if name]
    inputs = {name: known_values[name] for name in find_live_inputs(nodes) if name in known_values}
    computed = run_adaptively(prepared, inputs, computed_names, session.options)
    return {**prepared.constants, **known_values, **computed}


class Replay:
    """A model, a dump decoded against it, and the means to rerun any part of the model.

    `graph` is the prepared graph, with QDQ groups unfused where the dump has their internal floats, and
    with a node for each dumped accumulator. `original_graph` is the graph before passes. `golden` holds the
    tensors of a run that ignores the dump. `dump_tensors` holds the decoded files by tensor name.
    `alternative_paths` holds the nodes that can also compute a fused group's output from its dumped floats.
    `integer_forms` holds the integer equivalent of each float layer that has one.

    `known_values` are tensors of `golden` that the caller has computed. `is_isolated` is set if the device
    ran each layer on `golden` inputs, and not on its own results.
    """

    def __init__(
        self,
        session: Session,
        feeds: Mapping[str, Any],
        dump: Dump,
        known_values: Mapping[str, Array] | None = None,
        is_isolated: bool = False,
    ) -> None:
        prepared = session.prepared
        self.arithmetic = session.arithmetic
        self._is_isolated = is_isolated
        self.original_graph = session.graph
        parameters = find_quant_param_names(self.original_graph)
        quantized_names = {name: self._find_quantized_name(name, dump) for name in dump.tensors}
        internal_names = {name for name in dump.tensors if self._is_inside_group(name, prepared)}
        required_names = [
            *dump.tensors.keys() - internal_names,
            *dump.accumulators,
            *filter(None, quantized_names.values()),
        ]
        required_names += [
            name
            for quantized_name in quantized_names.values()
            for name in parameters.get(quantized_name, ())
            if name
        ]
        self._options = session.options
        self._parameters = parameters
        self.golden = compute_tensors(session, {**feeds, **(known_values or {})}, required_names)
        self.integer_forms = find_integer_forms(self.original_graph, self.golden)
        constants: dict[str, Array] = {}
        for form in self.integer_forms.values():
            constants.update(form.constants)
        self._quantized_floats = find_quantized_floats(self.original_graph)
        self._floats_dumped_as_integers: set[str] = set()
        self.dump_tensors: dict[str, list[DumpTensor]] = {}
        # The key in `dump_tensors` for each tensor name that a file is named after.
        self.tensor_by_dumped_name: dict[str, str] = {}
        self.compared_count = 0
        for name, files in dump.tensors.items():
            reference = self._get_quantized_reference(quantized_names[name], parameters)
            if not (isinstance(self.golden.get(name), np.ndarray) or reference):
                dump.add_unmatched([file.label for file in files])  # A sequence or an optional.
                continue
            self.compared_count += 1
            for file in files:
                if name in self._quantized_floats and (reference is None or file.in_model_layout):
                    floats = dequantize_dump_file(file, self._quantized_floats[name], self.golden[name])
                    if floats is not file:
                        self._floats_dumped_as_integers.add(name)
                    file = floats
                dump_tensor = decode_dump_file(file, name, self.golden.get(name), reference)
                if name in feeds and dump_tensor.dequantized and dump_tensor.tensor != name:
                    dump_tensor = (
                        _match_feed(decode_dump_file(file, name, feeds[name], None), feeds[name])
                        or dump_tensor
                    )
                self.dump_tensors.setdefault(dump_tensor.tensor, []).append(dump_tensor)
                self.tensor_by_dumped_name[name] = dump_tensor.tensor
        self.alternative_paths: dict[str, list[Node]] = {}
        rewired = read_dumped_movements(prepared, self.original_graph, self.dump_tensors)
        constants.update(rewired.constants)
        self.golden = constants | self.golden
        nodes = [*self._unfuse_groups(rewired, internal_names & self.dump_tensors.keys())]
        unique_nodes = dict.fromkeys(self._insert_accumulator_nodes(nodes, dump))  # Layers share helpers.
        self.graph = replace(prepared, nodes=tuple(unique_nodes), constants=constants)
        for name, files in dump.accumulators.items():
            if f"accumulator of {name}" not in self.dump_tensors:
                dump.add_unmatched([file.label for file in files])
        self.inputs = tuple(feeds)
        self.nodes = self.graph.find_required_nodes(self.dump_tensors, feeds)
        self.varying_names = find_varying_tensors(self.graph)
        self._node_indices = {node: index for index, node in enumerate(self.nodes)}
        self._prepared_nodes = set(prepared.nodes)

    def _find_quantized_name(self, name: str, dump: Dump) -> str:
        """Return the quantized tensor that a file named `name` may hold, or "" if there is none.

        Devices often name quantized tensors after the adjacent float tensors.
        """
        if source := self.find_dequantized_name(name):
            return source if source in self.original_graph.producers and source not in dump.tensors else ""
        quantizer = find_output_quantizer(self.original_graph, name)
        return name if quantizer is None else quantizer.outputs[0]

    def find_dequantized_name(self, name: str) -> str:
        """Return the quantized tensor that the float tensor `name` dequantizes, or "" if there is none."""
        node = self.original_graph.producers.get(name)
        return node.inputs[0] if node is not None and is_dequantize_node(node) else ""

    def _is_inside_group(self, name: str, prepared: Graph) -> bool:
        """Return whether `name` is a float tensor inside a QDQ group that `prepared` has fused."""
        quantizer = find_output_quantizer(self.original_graph, name)
        source = self.original_graph.producers.get(name)
        if quantizer is None or source is None or is_dequantize_node(source):
            return False
        quantized_name = quantizer.outputs[0]
        return not is_quantize_node(prepared.producers[quantized_name]) and self._is_fused(
            source, quantized_name, prepared
        )

    @staticmethod
    def _is_fused(source: Node, quantized_name: str, prepared: Graph) -> bool:
        """Return whether `source` is fused into the node of `prepared` that produces `quantized_name`."""
        last = prepared.producers[quantized_name]
        first = prepared.producers.get(last.inputs[0], last) if last.op_type == "Clip" else last
        return source in (*first.origins, *last.origins)

    def _get_quantized_reference(
        self, name: str, parameters: Mapping[str, tuple[str, str]]
    ) -> QuantizedReference | None:
        """Return the value and parameters of `name`, or None unless it is quantized to at most 16 bits."""
        if (
            name not in parameters
            or not is_integer(self.golden[name].dtype)
            or self.golden[name].itemsize > 2
        ):
            return None
        scale, zero_point = (self.golden.get(key, np.zeros(())) for key in parameters[name])
        if scale.size != 1 or zero_point.size != 1:
            return QuantizedReference(name, self.golden[name], np.array(np.nan), np.zeros(()))
        return QuantizedReference(name, self.golden[name], scale.reshape(()), zero_point.reshape(()))

    def _unfuse_groups(self, prepared: Graph, float_names: set[str]) -> Iterator[Node]:
        """Yield the nodes of `prepared`, unfusing the QDQ groups whose internal `float_names` are dumped.

        If a group's quantized output is not dumped, it is computed from the floats. If it is dumped, the
        device may have used either path, so the quantizer is recorded in `alternative_paths`.
        """
        quantizers = {
            node.outputs[0]: node
            for name in float_names
            if (node := find_output_quantizer(self.original_graph, name))
        }
        sources = set()
        for quantized_name, quantizer in quantizers.items():
            activation = find_producer(prepared, quantizer.inputs[0], "Relu", "Clip")
            sources.add((activation or quantizer).inputs[0])
            if quantized_name in self.dump_tensors:
                skipped = activation is not None and activation.outputs[0] not in float_names
                self.alternative_paths[quantized_name] = [
                    *filter(None, [activation if skipped else None, quantizer])
                ]
        for node in prepared.nodes:
            output = node.outputs[0] if node.outputs else ""
            if output in sources and (form := self.integer_forms.get(node)):
                yield from (*form.helpers, form.node)
            else:
                yield node if output in self.alternative_paths else quantizers.get(output, node)

    def _insert_accumulator_nodes(self, nodes: Sequence[Node], dump: Dump) -> Iterator[Node]:
        """Yield `nodes`, inserting a node that outputs each dumped accumulator before its layer."""
        layers = index_layers_by_result(self.original_graph) if dump.accumulators else {}
        names_by_layer: dict[Node | None, list[str]] = {}
        for name in dump.accumulators:
            names_by_layer.setdefault(layers.get(name), []).append(name)
        for node in nodes:
            form = self.integer_forms.get(node)
            if (form or node.op_type in LAYER_OPERAND_NAMES) and self.golden.keys() >= set(node.outputs):
                for name in names_by_layer.pop(get_source_node(node), ()):
                    accumulator_name = f"accumulator of {name}"
                    layer = move_to_target_domain(form.node if form else node, sums_only=1)
                    for added in (
                        *(form.helpers if form else ()),
                        replace(layer, outputs=(accumulator_name,)),
                    ):
                        self.golden.update(run_node(added, self.golden))
                        yield added
                    self.compared_count += 1
                    self.dump_tensors[accumulator_name] = [
                        decode_dump_file(file, accumulator_name, self.golden[accumulator_name], None)
                        for file in dump.accumulators[name]
                    ]
            yield node

    def get_tolerance(self, name: str, tolerance: DumpTolerance) -> DumpTolerance:
        """Return `tolerance` for the tensor `name`, in LSB if it is a float tensor of quantized values."""
        if name in self._floats_dumped_as_integers or (tolerance.max_lsb and name in self._quantized_floats):
            # With per-channel scales, the smallest one keeps the tolerance within max_lsb in every channel.
            atol = (tolerance.max_lsb + 0.5) * self._quantized_floats[name].scale.min().item()
            return replace(tolerance, rtol=0, atol=atol)
        return tolerance

    def get_lsb(self, name: str) -> float | None:
        """Return the distance between the quantization levels of `name`, or None if it is not quantized."""
        if name in self._quantized_floats:
            return self._quantized_floats[name].scale.min().item()
        value = self.golden.get(name)
        return 1 if value is not None and is_integer(value.dtype) and value.itemsize <= 2 else None

    def measure_sqnr_db(self, name: str, device: Array, expected: Array) -> float:
        """Return the SQNR of `device` as a value of `name`, with a per-tensor zero point subtracted."""
        zero_point = self.golden.get(self._parameters.get(name, ("", ""))[1], np.zeros(()))
        expected_floats = expected.astype(np.float64)
        errors = device.astype(np.float64) - expected_floats
        if not (is_finite := np.isfinite(errors)).all():
            if not DumpTolerance().is_match(device[~is_finite], expected[~is_finite]):
                return -math.inf
            errors = errors[is_finite]
            expected_floats = expected_floats[is_finite]
        signal = expected_floats - (zero_point.item() if zero_point.size == 1 else 0)
        return compute_sqnr_db(float(np.sum(signal * signal)), float(np.sum(errors * errors)))

    def compare_with_dump(
        self, layouts: Mapping[int, bool], tolerance: DumpTolerance
    ) -> tuple[dict[str, Array], Iterator[TensorMismatch]]:
        """Return the device's tensors, dumped or recomputed, and an iterator over the mismatches.

        The tensors are updated as the iterator advances. `layouts` maps a rank to whether the dump is
        channels-last.
        """
        values = dict(self.golden)
        io_names = {*self.inputs, *(info.name for info in self.graph.outputs)}
        io_names |= {
            node.outputs[0] for name in io_names if (node := find_output_quantizer(self.original_graph, name))
        }
        io_names |= set(map(self.find_dequantized_name, io_names))

        def compare_tensor(name: str) -> Iterator[TensorMismatch]:
            expected = values[name]
            is_match = self.get_tolerance(name, tolerance).is_match
            for dump_tensor in self.dump_tensors.get(name, ()):
                device = dump_tensor.to_model_layout(layouts)
                if np.array_equal(device, expected):
                    continue
                # Many channels-last devices keep the model's layout at its inputs and outputs.
                if name in io_names and is_match(
                    model_layout_values := dump_tensor.to_model_layout({}), expected
                ):
                    device = model_layout_values
                if not self._is_isolated:
                    values[name] = device.astype(expected.dtype)
                candidates = (expected, *self._run_alternative_path(name, values))
                if not any(is_match(device, candidate) for candidate in candidates):
                    yield TensorMismatch(dump_tensor, device, expected)
                    return

        def iter_mismatches() -> Iterator[TensorMismatch]:
            for name in self.inputs:
                yield from compare_tensor(name)
            for node in self.nodes:
                outputs = [*filter(None, node.outputs)]
                has_golden = node in self._prepared_nodes and self.golden.keys() >= set(outputs)
                if not (has_golden and all(values[name] is self.golden.get(name) for name in node.reads)):
                    values.update(self.run_node(node, values))
                for name in outputs:
                    yield from compare_tensor(name)

        return values, iter_mismatches()

    def _run_alternative_path(self, name: str, values: Scope) -> list[Array]:
        """Return the value of `name` computed along its alternative path, or an empty list without one."""
        return (
            [self.run_nodes(self.alternative_paths[name], values)[name]]
            if name in self.alternative_paths
            else []
        )

    def compute_literal_value(self, name: str) -> Array:
        """Return `name` from a run of the original graph, which computes QDQ groups in float."""
        feeds = {input_name: self.golden[input_name] for input_name in self.inputs}
        return run_adaptively(self.original_graph, feeds, [name], self._options)[name]

    def run_node(self, node: Node, values: Scope) -> dict[str, Array]:
        return run_node(node, values, self._options if should_compile(node, self.golden) else NUMPY_OPTIONS)

    def run_nodes(self, nodes: Sequence[Node], values: Scope) -> Scope:
        """Run `nodes`, and return their outputs as an overlay on `values`."""
        scope: Scope = ChainMap({}, values)
        for node in nodes:
            scope.update(self.run_node(node, scope))
        return scope

    def rerun_dependents(
        self, subgraph: Sequence[Node], values: Scope, changed: Mapping[str, Array]
    ) -> Scope:
        """Rerun the nodes of `subgraph` that depend on `changed`, and return an overlay on `values`."""
        updated = dict(changed)
        scope = ChainMap(updated, values)
        for node in subgraph:
            if not updated.keys().isdisjoint(node.reads):
                updated.update(self.run_node(node, scope))
        return scope

    def find_subgraph(self, name: str) -> list[Node]:
        """Return the nodes between `name` and the nearest upstream dumped tensors or inputs, in order."""
        visited: set[Node] = set()
        pending = [name]
        while pending:
            node = self.graph.producers.get(pending.pop())
            if node in self._node_indices and node not in visited:
                visited.add(node)
                pending += [source for source in node.reads if source not in self.dump_tensors]
        return sorted(visited, key=self._node_indices.__getitem__)


def _match_feed(dump_tensor: DumpTensor, feed: Array) -> DumpTensor | None:
    """Return `dump_tensor` if it equals `feed` in either layout, and otherwise None.

    An input whose values happen to be quantization levels is no evidence about its quantizer.
    """
    candidates = (dump_tensor.to_model_layout({feed.ndim: last}) for last in (False, True))
    return dump_tensor if any(np.array_equal(values, feed) for values in candidates) else None
