"""Static inspection of a model: its interface, operators, weights and quantization."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from qrun.analysis.float_layers import FloatLayerFinding, find_float_layers
from qrun.analysis.inspection.overflow_hazards import Hazard, find_hazards
from qrun.analysis.inspection.quantization_scheme import QuantizationScheme, find_scheme
from qrun.analysis.inspection.quantizer_hazards import find_quantizer_hazards
from qrun.analysis.profiling.node_cost import collect_constants, count_stored_bytes
from qrun.errors import ModelError
from qrun.graph.ir import Dimension, Graph, Node, ValueInfo
from qrun.graph.op_traits import get_operands_by_name
from qrun.runtime.operator_support import find_computable_outputs
from qrun.runtime.step import Step


@dataclass(frozen=True)
class TensorInfo:
    """A model input or output. `scale` and `zero_point` are set if it is quantized per tensor."""

    name: str
    kind: str
    dtype: str | None
    shape: tuple[Dimension, ...] | None
    has_default: bool
    scale: float | None
    zero_point: float | None


@dataclass(frozen=True)
class OperatorFinding:
    """The nodes of one operator that are unsupported or inexact for the same `reason`."""

    op_type: str
    domain: str
    opset: int
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class Inspection:
    """The result of `qrun inspect`. `outside_promise` lists operators outside the determinism guarantee.

    Counts include subgraphs and expanded functions. Constant nodes count as weights.
    """

    runnable: bool
    runnable_outputs: list[str]
    """The outputs that need no unsupported node. The model is `runnable` if these are all its outputs."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    opsets: dict[str, int]
    node_count: int
    operators: dict[str, int]
    weight_bytes: int
    weight_bytes_by_type: dict[str, int]
    quantization: QuantizationScheme
    float_layers: list[FloatLayerFinding]
    hazards: list[Hazard]
    outside_promise: list[OperatorFinding]
    unsupported: list[OperatorFinding]


def inspect_graph(graph: Graph) -> Inspection:
    nodes = list(graph.walk_nodes())
    used_domains = {"", *(node.domain for node in nodes)}
    weight_bytes_by_dtype: Counter[str] = Counter()
    for value in collect_constants(graph):
        weight_bytes_by_dtype[str(value.dtype)] += count_stored_bytes([value])
    unsupported, inexact = _find_operator_limitations(nodes)
    runnable_outputs = [info.name for info in graph.outputs]
    if unsupported:
        runnable_outputs = find_computable_outputs(graph, _is_supported)
    return Inspection(
        runnable=len(runnable_outputs) == len(graph.outputs),
        runnable_outputs=runnable_outputs,
        inputs=[
            _create_tensor_info(graph, info, graph.consumers.get(info.name, []), "x") for info in graph.inputs
        ],
        outputs=[
            _create_tensor_info(graph, info, [graph.producers.get(info.name)], "y") for info in graph.outputs
        ],
        opsets={
            domain or "ai.onnx": version
            for domain, version in sorted(graph.opsets.items())
            if domain in used_domains
        },
        node_count=len(nodes),
        operators=dict(Counter(node.op_type for node in nodes).most_common()),
        weight_bytes=weight_bytes_by_dtype.total(),
        weight_bytes_by_type=dict(weight_bytes_by_dtype.most_common()),
        quantization=find_scheme(graph),
        float_layers=find_float_layers(graph),
        hazards=find_hazards(graph) + find_quantizer_hazards(graph),
        outside_promise=inexact,
        unsupported=unsupported,
    )


def _is_supported(node: Node) -> bool:
    unsupported, _ = _find_operator_limitations([node])
    return not unsupported


def _find_operator_limitations(nodes: list[Node]) -> tuple[list[OperatorFinding], list[OperatorFinding]]:
    """Return the findings for unsupported nodes, and for nodes outside the determinism guarantee."""
    unsupported = defaultdict(list)
    inexact = defaultdict(list)
    for node in nodes:
        operator = (node.op_type, node.domain or "ai.onnx", node.opset)
        try:
            if not Step(node, {}).kernel.exact:
                inexact[*operator, "runs on onnx.reference"].append(node.label)
        except ModelError as error:
            unsupported[*operator, error.cause.removeprefix(node.describe()).strip(" .:")].append(node.label)
    return (
        [OperatorFinding(*key, labels) for key, labels in unsupported.items()],
        [OperatorFinding(*key, labels) for key, labels in inexact.items()],
    )


def _create_tensor_info(
    graph: Graph, info: ValueInfo, neighbors: list[Node] | list[Node | None], operand_prefix: str
) -> TensorInfo:
    """Describe a model input (`operand_prefix` is "x") or output ("y").

    `neighbors` holds its consumers or its producer, whose operands supply the quantization parameters.
    """
    scale = zero_point = None
    for node in filter(None, neighbors):
        operands = get_operands_by_name(node.op_type, node.inputs)
        operand_name = (
            operand_prefix
            if operand_prefix == "y"
            else next(
                (operand_name for operand_name in operands if operands[operand_name] == info.name), None
            )
        )
        scales, zero_points = (
            graph.constants.get(operands.get(f"{operand_name}_{suffix}", ""))
            for suffix in ("scale", "zero_point")
        )
        if scales is not None and scales.size == 1 and scales.dtype.kind in "fV":
            scale = float(str(scales.reshape(())))  # The shortest decimal that round-trips.
            zero_point = zero_points.item() if zero_points is not None and zero_points.size == 1 else 0
            break
    dtype = None if info.dtype is None else "string" if info.dtype.hasobject else str(info.dtype)
    has_default = operand_prefix == "x" and info.name in graph.constants
    return TensorInfo(
        name=info.name,
        kind=info.kind,
        dtype=dtype,
        shape=info.shape,
        has_default=has_default,
        scale=scale,
        zero_point=zero_point,
    )
