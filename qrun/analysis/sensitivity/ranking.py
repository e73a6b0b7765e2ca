"""Rank the quantizers from a sweep's measurements, under the names that the two models use."""

import math

from qrun.analysis.sensitivity.alignment.linear_layer import extract_layer
from qrun.analysis.sensitivity.alignment.model_pair import AlignedModels
from qrun.analysis.sensitivity.diagnosis import diagnose_error
from qrun.analysis.sensitivity.excluded_nodes import find_nodes_to_exclude, list_exclusion_names
from qrun.analysis.sensitivity.flat_graph import MARKER_OPS
from qrun.analysis.sensitivity.qdq.quantizers import Quantizer
from qrun.analysis.sensitivity.qdq.remove_quantizers import RELU_BOUNDS
from qrun.analysis.sensitivity.results import Finding, Matches
from qrun.analysis.sensitivity.sweep import Sweep


def rank_quantizers(sweep: Sweep) -> dict[Quantizer, Finding]:
    """Return the finding of each quantizer, in descending order of output noise."""
    models = sweep.models
    node_indices = {node: index for index, node in enumerate(models.dequantized_view.nodes)}

    def get_depth_key(quantizer: Quantizer) -> tuple[float, bool]:
        quantize_node = models.dequantized_view.graph.producers.get(
            models.dequantized_view.resolve_alias(quantizer.source)
        )
        if quantizer.kind == "activation":
            return node_indices.get(quantize_node, -1) if quantize_node else -1, True
        return min((node_indices.get(node, 0) for node in models.find_consumers(quantizer)), default=0), False

    executed = [quantizer for quantizer in models.quantizers if quantizer in sweep.executed]
    depths = {quantizer: depth for depth, quantizer in enumerate(sorted(executed, key=get_depth_key))}
    # A NaN or an infinity in the outputs outweighs any finite noise.
    noise = {
        quantizer: min(sweep.effects[quantizer].noise_ratio, 1e300 / len(depths)) for quantizer in depths
    }
    total = math.fsum(noise.values()) or 1.0
    return {
        quantizer: _build_finding(sweep, quantizer, position, depths[quantizer], noise[quantizer] / total)
        for position, quantizer in enumerate(sorted(depths, key=noise.__getitem__, reverse=True), 1)
    }


def _build_finding(
    sweep: Sweep, quantizer: Quantizer, rank_number: int, depth: int, noise_fraction: float
) -> Finding:
    models = sweep.models
    statistics = sweep.statistics[quantizer]
    quantized_graph = models.qdq_graph.source_graph
    source = models.dequantized_view.resolve_alias(quantizer.source)
    tensor = _get_display_name(models, quantizer)
    float_tensor = models.matching.tensors.get(source)
    name = float_tensor or tensor
    nodes = quantizer.nodes
    if quantizer.kind != "activation":
        counterpart = models.matching.constants.get(source)
        consumers = models.find_consumers(quantizer)
        float_tensor = counterpart.name if counterpart else None
        nodes = [*nodes, *consumers]
        layers = (models.matching.nodes[node][0].name for node in consumers if node in models.matching.nodes)
        name = next(layers, "") or float_tensor or tensor
    packed = models.qdq_graph.packed.get(quantizer.source)
    scales = [packed.scale] if packed else [node.inputs[1] for node in quantizer.dequantize_nodes]
    absorbed = [
        models.originals.absorbed[name]
        for name in quantizer.quantized_names
        if name in models.originals.absorbed
    ]
    cause, explanation = diagnose_error(statistics)
    return Finding(
        rank=rank_number,
        name=name,
        kind=quantizer.kind,
        tensor=tensor,
        scale_tensor=next((scale for scale in scales if scale in quantized_graph.names), None),
        float_tensor=float_tensor,
        nodes=list(dict.fromkeys((node.origins or (node,))[0].label for node in nodes)),
        nodes_to_exclude=list_exclusion_names(models, find_nodes_to_exclude(models, quantizer)),
        storage=statistics.storage,
        scales=statistics.scale_count,
        dynamic=quantizer.is_dynamic,
        absorbed=("Relu" if absorbed[0] == RELU_BOUNDS else "Clip") if absorbed else None,
        depth=depth,
        effect_db=sweep.effects[quantizer].sqnr_db,
        kl_divergence=sweep.effects[quantizer].kl_divergence,
        estimated=quantizer in sweep.estimated,
        share=noise_fraction,
        own_sqnr_db=statistics.local_error.sqnr_db,
        accumulated_sqnr_db=sweep.accumulated[quantizer].sqnr_db if quantizer in sweep.accumulated else None,
        clipped=statistics.get_ratio("clipped"),
        codes_used=statistics.used_level_fraction,
        error_over_scale=math.sqrt(statistics.get_ratio("squared_lsb_error")),
        cause=cause,
        explanation=explanation,
        histogram=statistics.build_histogram(),
        channel_ranges=statistics.build_channel_ranges() if cause == "channels" else None,
    )


def _get_display_name(models: AlignedModels, quantizer: Quantizer) -> str:
    """Return the float tensor's name if the quantized model has that tensor, else the quantized one's."""
    if packed := models.qdq_graph.packed.get(quantizer.source):
        return packed.name
    names = (
        name
        for name in (quantizer.source, *quantizer.quantized_names)
        if name in models.qdq_graph.source_graph.names
    )
    return next(names, quantizer.source)


def summarize_matching(models: AlignedModels, dequantized_sqnr_db: float) -> Matches:
    """Count and list the tensors and layers that have a counterpart in the float model."""
    dequantized = models.dequantized_view
    reference = models.reference_view
    matching = models.matching
    pairs: dict[str, str | None] = {}
    display_names = {
        dequantized.resolve_alias(quantizer.source): _get_display_name(models, quantizer)
        for quantizer in models.all_quantizers
    }
    for name in (
        *(info.name for info in dequantized.graph.required_inputs),
        *(n for node in dequantized.nodes for n in node.outputs[node.op_type in MARKER_OPS :]),
    ):
        if name and name not in dequantized.shape_tensors:
            pairs[display_names.get(name, name)] = matching.tensors.get(name)
    for quantizer in (quantizer for quantizer in models.all_quantizers if quantizer.kind != "activation"):
        counterpart = matching.constants.get(dequantized.resolve_alias(quantizer.source))
        pairs[_get_display_name(models, quantizer)] = counterpart.name if counterpart else None
    weights = (quantizer for quantizer in models.all_quantizers if quantizer.kind == "weight")
    layers = {
        node
        for quantizer in weights
        for node in models.find_consumers(quantizer)
        if extract_layer(dequantized, node)
    }
    matched_nodes = {node for nodes in matching.nodes.values() for node in nodes}
    matched_nodes.update(clamp for clamp, _ in matching.missing_clamps.values())
    explained_tensors = reference.shape_tensors | set(matching.tensors.values())
    return Matches(
        tensors=len(pairs),
        matched_tensors=sum(name is not None for name in pairs.values()),
        layers=len(layers),
        matched_layers=len(layers & matching.nodes.keys()),
        unmatched=[name for name, reference_name in pairs.items() if reference_name is None],
        float_only=[
            node.outputs[0]
            for node in reference.nodes
            if node not in matched_nodes
            and node.op_type not in MARKER_OPS
            and node.outputs[0] not in explained_tensors
        ],
        pairs={name: reference_name for name, reference_name in pairs.items() if reference_name is not None},
        skeleton_sqnr_db=dequantized_sqnr_db,
    )
