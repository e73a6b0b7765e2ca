"""Extract golden vectors: the operands of each quantized layer and the result of each of its stages."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrun.analysis.adaptive_runner import NUMPY_OPTIONS, run_node
from qrun.analysis.golden_vectors.accumulator_width import compute_layer_width, compute_observed_width
from qrun.analysis.golden_vectors.block_layers import compute_block_stages, has_integer_blocks
from qrun.analysis.golden_vectors.cmsis_layout import (
    CMSIS_LAYOUT,
    UnsupportedLayerError,
    check_kernel_exists,
    convert_to_cmsis,
    find_flattened_image,
    is_cmsis_layer,
)
from qrun.analysis.golden_vectors.layer_attributes import normalize_attributes
from qrun.analysis.golden_vectors.layer_output import AdjacentOperands, find_adjacent_operands
from qrun.analysis.golden_vectors.results import LayerVectors, OmittedLayer
from qrun.analysis.golden_vectors.scope import Scope
from qrun.analysis.golden_vectors.selection import (
    Candidate,
    find_candidates,
    is_exported_layer,
    select_candidates,
)
from qrun.errors import InputError, KernelError, ModelError
from qrun.float_environment import use_default_float_environment
from qrun.graph.dtypes import get_bit_width, is_integer
from qrun.graph.ir import Node
from qrun.graph.op_traits import (
    EXACT_OPS,
    LAYER_OPERAND_NAMES,
    OPERAND_NAMES,
    WEIGHT_POSITIONS,
    get_input_names,
    get_operands_by_name,
)
from qrun.kernels.quantized.integer_layer import IntegerLayer, is_convolution
from qrun.kernels.quantized.target_emulation import create_integer_layer
from qrun.numerics.fixed_point import split_multiplier
from qrun.numerics.quantization import quantize
from qrun.numerics.target_arithmetic import TARGETS, compute_real_multiplier
from qrun.numerics.tensor_like import Array
from qrun.onnx_io.load import ModelSource
from qrun.passes.integer_forms import IntegerForm
from qrun.passes.qdq_patterns import get_source_node
from qrun.runtime.input_validation import validate_feeds
from qrun.session import Session

LAYOUTS = ("model", "nhwc", CMSIS_LAYOUT)
_KEY_BY_OPERAND_PREFIX = {"x": "input", "x2": "input2", "w": "weight", "y": "output"}
_KEY_BY_OPERAND_NAME = {"w": "weights", "float_x": "float_input"}
_MATMUL_NBITS_OPERANDS = ("float_x", "w", "w_scale", "w_zero_point", "group_index", "float_bias")
_ACTIVATION_KEYS = ("input", "input2", "accumulator", "output")


@use_default_float_environment
def vectors(
    model: Session | ModelSource,
    feeds: Mapping[str, object],
    *,
    nodes: Sequence[str] = (),
    layout: str = "model",
    on_omitted: Callable[[OmittedLayer], None] = lambda layer: None,
) -> list[LayerVectors]:
    """Return the vectors of every integer convolution and matrix multiplication, in execution order.

    `nodes` selects nodes by name or glob pattern, and may include other quantized operators. `layout` is
    "model", "nhwc" or "cmsis-nn". The last also exports the other operators that CMSIS-NN has, and uses its
    arithmetic unless `model` is a session. `on_omitted` receives each layer that cannot be exported.
    """
    if not isinstance(model, Session):
        model = Session(model, arithmetic=get_default_arithmetic(layout))
    return list(iter_layer_vectors(model, feeds, nodes, layout, on_omitted))


def get_default_arithmetic(layout: str) -> str:
    return "cmsis-nn" if layout == CMSIS_LAYOUT else "exact"


def iter_layer_vectors(
    session: Session,
    feeds: Mapping[str, object],
    nodes: Sequence[str],
    layout: str,
    on_omitted: Callable[[OmittedLayer], None],
    tensor_keys: Collection[str] | None = None,
) -> Iterator[LayerVectors]:
    """Yield the results of `vectors`, with one accumulator in memory at a time.

    If `tensor_keys` is given, a large tensor with another key may be absent.
    """
    _validate_layout(layout, session.arithmetic)
    scope = Scope(session.graph, session.prepared, validate_feeds(session.graph, feeds), session.options)
    if not nodes and all(map(_is_integer_node, scope.live_nodes)):
        # Every accumulator is computed on NumPy anyway, so compiling the model could not pay for itself.
        scope = replace(scope, options=NUMPY_OPTIONS)
    is_extra_layer = is_cmsis_layer if layout == CMSIS_LAYOUT else lambda scope, node: False
    candidates = select_candidates(list(find_candidates(scope, is_extra_layer)), nodes)
    exported = [candidate for candidate in candidates if not candidate.omission_reason]
    adjacent_operands = {
        x: find_adjacent_operands(x.scope.prepared, x.scope.original, x.node) for x in exported
    }
    values_by_scope = {
        scope: scope.compute_tensors(
            name
            for x in exported
            if x.scope is scope
            for name in _list_reads(x, adjacent_operands[x], layout)
        )
        for scope in dict.fromkeys(x.scope for x in exported)
    }
    omitted = []
    for candidate in candidates:
        try:
            if candidate.omission_reason:
                raise UnsupportedLayerError(candidate.omission_reason)
            if layout == CMSIS_LAYOUT:
                check_kernel_exists(candidate.scope, candidate.node, session.arithmetic)
            with np.errstate(all="ignore"):
                layer = _extract_candidate(
                    candidate,
                    adjacent_operands[candidate],
                    values_by_scope[candidate.scope],
                    layout,
                    tensor_keys,
                )
        except UnsupportedLayerError as error:
            omitted.append(candidate.describe_omission(str(error)))
            on_omitted(omitted[-1])
        except KernelError as error:
            raise KernelError(f"{candidate.node.describe()}: {error.cause}", error.remedy) from None
        else:
            yield layer
    if len(omitted) == len(candidates):
        _raise_nothing_exported(omitted, is_selection=bool(nodes), is_layout_at_fault=bool(exported))


def _is_integer_node(node: Node) -> bool:
    return not node.subgraphs and (node.op_type in OPERAND_NAMES or node.op_type in EXACT_OPS)


def _raise_nothing_exported(
    omitted: Sequence[OmittedLayer], *, is_selection: bool, is_layout_at_fault: bool
) -> None:
    first = min(omitted, key=lambda layer: layer.op_type not in WEIGHT_POSITIONS, default=None)
    example = f" It skips {first.node!r}: {first.reason}." if first else ""
    if is_layout_at_fault:
        raise ModelError(f"no layer fits the layout {CMSIS_LAYOUT}.{example}", "Use --layout nhwc.")
    if is_selection:
        raise InputError(f"--nodes selects no layer that has vectors.{example}", "Select other nodes.")
    raise ModelError(
        f"the model has no convolution or matrix multiplication of quantized values.{example}",
        "Use a QOperator, QDQ or dynamically quantized model, or select quantized nodes with --nodes.",
    )


def _validate_layout(layout: str, arithmetic: str) -> None:
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}.", f"Choose one of {', '.join(LAYOUTS)}.")
    fixed_point_names = [name for name, target in TARGETS.items() if target.has_integer_reductions]
    if layout == CMSIS_LAYOUT and arithmetic not in fixed_point_names:
        raise InputError(
            f"the kernels of layout {layout} do not round as arithmetic {arithmetic} does.",
            f"Choose one of the arithmetics {', '.join(fixed_point_names)}.",
        )


def _list_reads(candidate: Candidate, adjacent: AdjacentOperands, layout: str) -> list[str]:
    """Return the tensors that `_extract_candidate` needs."""
    form = candidate.form
    names = [*adjacent.names.values(), *(name for node in (*form.helpers, form.node) for name in node.reads)]
    return (
        [*names, find_flattened_image(candidate.scope, candidate.node)] if layout == CMSIS_LAYOUT else names
    )


def _extract_candidate(
    candidate: Candidate,
    adjacent: AdjacentOperands,
    scope_values: dict[str, Any],
    layout: str,
    tensor_keys: Collection[str] | None,
) -> LayerVectors:
    form = candidate.form
    scope = candidate.scope
    values = ChainMap(dict(form.constants), scope_values)
    for helper in form.helpers:
        values.update(run_node(helper, values))
        if not scope.varying_names.isdisjoint(helper.reads):
            scope.varying_names.update(helper.outputs)
    layer = _extract_layer_vectors(form, adjacent, values, scope, tensor_keys)
    if layout == CMSIS_LAYOUT:
        return convert_to_cmsis(layer, scope, candidate.node, values)
    moved_keys = _list_transposed_keys(form.node, layer.tensors) if layout == "nhwc" else ()
    tensors = {
        key: np.array(np.moveaxis(x, 1, -1) if key in moved_keys else x, order="C")
        for key, x in layer.tensors.items()
    }
    return replace(layer, tensors=tensors, channels_last=moved_keys)


def _get_model_name(name: str, form: IntegerForm, scope: Scope) -> str:
    """Return the main graph's tensor that holds the values of `name`, possibly dequantized, or ""."""
    if scope.is_subgraph:
        return ""
    if name in scope.original.names:
        return name
    helpers = {helper.outputs[0]: helper for helper in form.helpers}
    producer = helpers.get(name) or scope.prepared.producers.get(name)
    if producer is None or producer.op_type == "Mul":  # A Mul applies Gemm's beta to the bias.
        return ""
    return producer.inputs[0] if producer.op_type == "Cast" else get_source_node(producer).outputs[0]


def _widen_sub_byte(values: Array) -> Array:
    return values.astype(np.int8) if is_integer(values.dtype) and get_bit_width(values.dtype) < 8 else values


def _get_tensor_key(operand_name: str) -> str:
    """Return the key in `LayerVectors.tensors` for `operand_name`, such as "input_scale" for "x_scale"."""
    prefix, separator, suffix = operand_name.partition("_")
    return (
        _KEY_BY_OPERAND_NAME.get(operand_name)
        or _KEY_BY_OPERAND_PREFIX.get(prefix, prefix) + separator + suffix
    )


def _extract_layer_vectors(
    form: IntegerForm,
    adjacent: AdjacentOperands,
    values: Mapping[str, Array],
    scope: Scope,
    tensor_keys: Collection[str] | None,
) -> LayerVectors:
    """Return the vectors of `form` in the model's layout. The tensors may be views of `values`."""
    node = form.node
    node_operands = get_operands_by_name(node.op_type, node.inputs)
    attributes = dict(get_source_node(node).attributes)
    if node.op_type == "MatMulNBits":
        pairs = zip(_MATMUL_NBITS_OPERANDS, get_input_names(node, *_MATMUL_NBITS_OPERANDS), strict=True)
        node_operands = {operand_name: name for operand_name, name in pairs if name}
        attributes = {"bits": 4, "accuracy_level": 0, **attributes}
    elif node.op_type in ("MaxPool", "NhwcMaxPool"):
        node_operands = {"x": node.inputs[0]}
    names = {**node_operands, **adjacent.names}
    tensors = {operand_name: _widen_sub_byte(values[name]) for operand_name, name in names.items()}
    tensors |= adjacent.constants
    if adjacent.is_fake_quantized:
        floats = tensors["y"].astype(np.float32)
        tensors["y"] = np.asarray(quantize(floats, tensors["y_scale"], tensors["y_zero_point"]))
    observed_width = None
    worst_case_width = None
    if node.op_type in LAYER_OPERAND_NAMES:
        layer = create_integer_layer(
            node,
            {
                operand_name: tensors[operand_name]
                for operand_name in tensors
                if operand_name in node_operands or operand_name[:2] == "y_"
            },
        )
        tensors = {**tensors, **_compute_stages(layer, tensors["y"])}
        attributes = normalize_attributes(layer)
        observed_width = compute_observed_width(layer)
        worst_case_width = compute_layer_width(
            node,
            layer,
            {operand_name for operand_name, name in node_operands.items() if name not in scope.varying_names},
        )
    elif node.op_type == "MatMulNBits" and has_integer_blocks(tensors, attributes):
        has_accumulator = tensor_keys is None or "block_accumulator" in tensor_keys
        stages, observed_width, worst_case_width = compute_block_stages(
            tensors, attributes, has_accumulator=has_accumulator
        )
        tensors |= stages
    return LayerVectors(
        node=node.label,
        op_type=get_source_node(node).op_type,
        attributes=attributes,
        observed_bits=observed_width,
        worst_case_bits=worst_case_width,
        tensors={_get_tensor_key(operand_name): np.asarray(x) for operand_name, x in tensors.items()},
        names={
            _get_tensor_key(operand_name): model_name
            for operand_name, name in names.items()
            if (model_name := _get_model_name(name, form, scope))
        },
        channels_last=(),
    )


def _compute_stages(layer: IntegerLayer, y: Array) -> dict[str, Array]:
    """Return the operands of `layer` with default zero points, its accumulator, multiplier and shift."""
    stages = {**layer.operands, "x_zero_point": layer.x_zero_point, "w_zero_point": layer.w_zero_point}
    stages["accumulator"] = layer.restore_output_shape(
        layer.accumulator.astype(layer.accumulator_dtype, copy=False)
    )
    if "y_scale" in stages and stages["y_scale"].size == 1:
        stages["y_zero_point"] = stages.get("y_zero_point", np.zeros((), y.dtype))
        float_multiplier = compute_real_multiplier(*layer.scales, stages["y_scale"].reshape(()))
        parts = split_multiplier(
            float_multiplier.ravel()
            if float_multiplier.size == max(float_multiplier.shape, default=1)
            else float_multiplier
        )
        stages["multiplier"], stages["shift"] = (part.astype(np.int32) for part in parts)
    return stages


def _list_transposed_keys(node: Node, tensors: Mapping[str, Array]) -> tuple[str, ...]:
    """Return the keys of the `tensors` whose channel axis moves to the end in the NHWC layout.

    Matrix multiplications have no channel axis. Operators other than convolutions have one at rank 4.
    """
    activations = () if node.attributes.get("channels_last") else _ACTIVATION_KEYS
    if is_convolution(node.op_type):
        return tuple(key for key in (*activations, "weights") if key in tensors)
    if is_exported_layer(node):
        return ()
    return tuple(key for key in (*activations, "float_input") if key in tensors and tensors[key].ndim == 4)
