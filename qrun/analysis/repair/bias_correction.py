"""Shift each layer's bias so that the mean of each output channel equals the float model's."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from qrun.analysis.repair.calibration import ChannelStatistics
from qrun.analysis.repair.edits import Edit
from qrun.analysis.repair.folding import align_to_axis
from qrun.analysis.repair.rewriter import EditedModel, RewriteContext
from qrun.analysis.repair.structure import Layer
from qrun.analysis.sensitivity.incremental_runner import Segment
from qrun.graph.ir import Value
from qrun.graph.liveness import compute_last_use
from qrun.passes.constant_folding import find_constant_tensors
from qrun.runtime.plan import ExecutionOptions


def propose_bias_corrections(
    context: RewriteContext,
    edits: Sequence[Edit],
    batches: Sequence[Mapping[str, Value]],
    options: ExecutionOptions,
) -> list[Edit]:
    """Return the "bias" edits for the model after `edits`. `batches` must be those of the calibration.

    The layers are corrected in order, each on the corrected results of the earlier ones.
    """
    layers = {
        layer.bias_node.outputs[0]: layer
        for layer in context.structure.layers.values()
        if _is_correctable(context, layer)
    }
    if not layers:
        return []
    model = EditedModel(context, edits)
    graph = model.build_expanded_graph()
    constant_names = find_constant_tensors(graph) | graph.constants.keys()
    nodes = [node for node in graph.nodes if not constant_names.issuperset(node.reads)]
    last_use = compute_last_use(nodes, layers)
    last_read = compute_last_use(nodes, ())
    stops = [index + 1 for index, node in enumerate(nodes) if node.outputs[0] in layers]
    live_values = [dict(feeds) for feeds in batches]
    corrections = []
    for start, stop in itertools.pairwise([0, *stops]):
        name = nodes[stop - 1].outputs[0]
        layer = layers[name]
        produced = (output for node in nodes[start:stop] for output in node.outputs)
        output_names = [output for output in produced if last_use.get(output, -1) >= stop]
        segment = Segment(graph, nodes[start:stop], output_names, constant_names, options)
        statistics = ChannelStatistics(layer.channel_axis)
        for values in live_values:
            values |= segment.default_plan.run({key: values[key] for key in segment.input_names})
            statistics.add_batch(np.asarray(values[name]))
        divisors = model.output_divisors.get(layer, np.float32(1))
        offsets = context.calibration.statistics[name].mean - statistics.mean * divisors
        assert layer.weights is not None
        corrections.append(Edit("bias", layer.weights, offsets))
        for index, values in enumerate(live_values):
            result = np.asarray(values[name])
            shift = align_to_axis(offsets / divisors, layer.channel_axis, result.ndim)
            values[name] = result + shift.astype(result.dtype)
            live_values[index] = {key: x for key, x in values.items() if last_read.get(key, -1) >= stop}
    return corrections


def _is_correctable(context: RewriteContext, layer: Layer) -> bool:
    statistics = context.calibration.statistics.get(layer.bias_node.outputs[0])
    return (
        bool(layer.bias_name)
        and layer.output_axis is not None
        and layer.node.attributes.get("beta", 1.0) == 1
        and statistics is not None
        and statistics.is_valid
        and statistics.axis is not None
        and statistics.low.size == context.structure.graph.constants[layer.bias_name].size
    )
