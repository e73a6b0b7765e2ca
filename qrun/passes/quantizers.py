"""Describe a quantizer node, from any exporter, as a scale, a zero point and a range of integers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qrun.dtype_limits import get_integer_limits
from qrun.graph.dtypes import get_bit_width, get_numpy_dtype, is_float, is_integer
from qrun.graph.ir import MICROSOFT, Graph, Node
from qrun.kernels.quantized import quark
from qrun.kernels.quantized.fake_quantize import OPENVINO_DOMAIN
from qrun.kernels.quantized.qonnx import DOMAINS as QONNX_DOMAINS
from qrun.numerics.tensor_like import Array
from qrun.passes.constant_folding import fold_parameter

_FLOAT32 = np.dtype(np.float32)
_STORAGE_DTYPES = (np.uint8, np.int8, np.uint16, np.int16)
_MIN_NORMAL = float(np.finfo(np.float32).tiny)
_GRID_TOLERANCE = 2.0**-21
"""The distance from 0 to the nearest level, relative to the range, that float32 rounding explains."""


class UnsupportedQuantizationError(Exception):
    """A tensor or layer has no integer form. `remedy` is the change to the model that would give it one."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantizedTensor:
    """A float tensor that equals `(q - zero_point) * scale` for integers `minimum <= q <= maximum`.

    `quantizer` is a QuantizeLinear or DequantizeLinear node, or a fake quantizer (floats to floats). For an
    operand of an integer operator, it is that operator, or the DynamicQuantizeLinear in front of it.
    `scale` is float32. It and `zero_point` have one element, or one for each index of `axis`.
    `movements` are the nodes, in order, that select, rearrange or rectify elements after the quantizer.
    """

    quantizer: Node
    scale: Array
    zero_point: Array
    minimum: int
    maximum: int
    axis: int = 0
    float_dtype: np.dtype = _FLOAT32
    movements: tuple[Node, ...] = ()
    is_dynamic: bool = False
    """Whether a parameter is computed at run time. Such a scale is NaN here, and such a zero point is 0."""

    @property
    def dtype(self) -> np.dtype:
        return self.zero_point.dtype

    @property
    def bit_width(self) -> int:
        return max(1, (self.maximum - self.minimum).bit_length())

    @property
    def is_sub_byte(self) -> bool:
        return get_bit_width(self.dtype) < 8

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == 1

    @property
    def is_standard(self) -> bool:
        """Whether the QLinear operators of ONNX and ONNX Runtime accept it as it is."""
        is_8bit = self.dtype in (np.uint8, np.int8) and self.float_dtype == _FLOAT32
        is_linear = self.quantizer.op_type in ("QuantizeLinear", "DequantizeLinear")
        return is_8bit and is_linear and not self.movements


def is_quantize_node(node: Node) -> bool:
    return _is_linear_node(node, "QuantizeLinear")


def is_dequantize_node(node: Node) -> bool:
    return _is_linear_node(node, "DequantizeLinear")


def _is_linear_node(node: Node, op_type: str) -> bool:
    is_known_domain = node.domain in ("", MICROSOFT) or node.op_type != op_type
    return (
        get_standard_op_type(node) == op_type
        and is_known_domain
        and len(node.inputs) > 1
        and bool(node.outputs)
    )


def get_standard_op_type(node: Node) -> str:
    """Return the operator of `node`, with Quark's extended quantizers under the names of ONNX's."""
    return node.op_type.removeprefix("Extended") if node.domain == quark.QUARK_DOMAIN else node.op_type


def is_fake_quantizer(node: Node) -> bool:
    return (node.domain, node.op_type) in _FAKE_QUANTIZERS and len(node.outputs) == 1


def describe_quantizer(graph: Graph, node: Node) -> QuantizedTensor:
    """Return the quantization that `node` applies, or raise `UnsupportedQuantizationError`."""
    if is_fake_quantizer(node):
        return _FAKE_QUANTIZERS[node.domain, node.op_type](graph, node)
    return _describe_linear_node(graph, node)


def _get_parameter(graph: Graph, node: Node, index: int, description: str) -> Array:
    value = fold_parameter(graph, node.inputs[index]) if index < len(node.inputs) else None
    if value is None:
        raise UnsupportedQuantizationError(
            f"the {description} of {node.label!r} is not a constant",
            f"Store the {description} as an initializer.",
        )
    return value


def _validate_scale(node: Node, scale: Array, minimum: float = 0.0) -> Array:
    """Return `scale` as float32 if it is finite and above `minimum`."""
    if is_float(scale.dtype) and scale.size:
        converted = scale.astype(np.float32, copy=False)
        if np.all((converted > minimum) & (converted < np.inf) & (converted == scale)):
            return converted
    raise UnsupportedQuantizationError(
        f"a scale of {node.label!r} is not a positive, finite float32 value",
        "Calibrate that quantizer again.",
    )


def _get_quantized_dtype(graph: Graph, node: Node) -> np.dtype | None:
    """Return the dtype on the integer side of a QuantizeLinear or DequantizeLinear without a zero point."""
    if is_quantize_node(node):
        code = node.attributes.get("output_dtype")
        return get_numpy_dtype(code) if code else np.dtype(np.uint8)
    name = node.inputs[0]
    return graph.constants[name].dtype if name in graph.constants else graph.dtypes.get(name)


def _describe_linear_node(graph: Graph, node: Node) -> QuantizedTensor:
    stored_scale = _get_parameter(graph, node, 1, "scale")
    scale = _validate_scale(node, stored_scale)
    if node.attributes.get("block_size") or scale.ndim > 1:
        raise UnsupportedQuantizationError(
            f"{node.label!r} has one scale per block", "Use one scale per output channel, or MatMulNBits."
        )
    if len(node.inputs) > 2 and node.inputs[2]:
        zero_point = _get_parameter(graph, node, 2, "zero point")
    elif (dtype := _get_quantized_dtype(graph, node)) is not None:
        zero_point = np.zeros(scale.shape, dtype)
    else:
        raise UnsupportedQuantizationError(
            f"the input type of {node.label!r} is unknown", "Give it a zero point."
        )
    if not is_integer(zero_point.dtype):
        raise UnsupportedQuantizationError(
            f"{node.label!r} quantizes to {zero_point.dtype}, which is not an integer type",
            "Quantize to int8.",
        )
    if zero_point.size != scale.size or zero_point.ndim > 1:
        raise UnsupportedQuantizationError(
            f"the scale and zero point of {node.label!r} differ in shape", "Give them the same shape."
        )
    float_dtype = stored_scale.dtype
    override = node.attributes.get("precision" if is_quantize_node(node) else "output_dtype")
    if override and (float_dtype == _FLOAT32 or is_dequantize_node(node)):
        float_dtype = get_numpy_dtype(override)
    minimum, maximum = _find_range(graph, node, zero_point.dtype)
    return QuantizedTensor(
        quantizer=node,
        scale=scale,
        zero_point=zero_point,
        minimum=minimum,
        maximum=maximum,
        axis=node.attributes.get("axis", quark.DEFAULT_AXIS if node.domain == quark.QUARK_DOMAIN else 1),
        float_dtype=float_dtype,
    )


def _find_range(graph: Graph, node: Node, dtype: np.dtype) -> tuple[int, int]:
    """Return the range of `dtype`, narrowed by a Clip between QuantizeLinear and DequantizeLinear."""
    limits = get_integer_limits(dtype)
    if is_quantize_node(node):
        consumers = graph.consumers.get(node.outputs[0], [])
        clip = consumers[0] if len(consumers) == 1 else None
    else:
        clip = graph.producers.get(node.inputs[0])
    bounds = None if clip is None or clip.op_type != "Clip" else get_activation_bounds(graph, clip)
    low, high = bounds or (-np.inf, np.inf)
    return int(min(max(low, limits.min), high)), int(min(high, limits.max))


def get_activation_bounds(graph: Graph, node: Node) -> tuple[float, float] | None:
    """Return the lower and upper bounds of `node` if it is a Relu or a Clip with constant bounds."""
    if node.domain or node.op_type not in ("Relu", "Clip") or not node.inputs:
        return None
    low = 0.0 if node.op_type == "Relu" else node.attributes.get("min", -np.inf)
    bounds = [low, node.attributes.get("max", np.inf)]
    for index, name in enumerate(node.inputs[1:3]):
        if name:
            value = fold_parameter(graph, name)
            bounds[index] = np.nan if value is None or value.size != 1 else value.item()
    return None if any(bound != bound for bound in bounds) else (bounds[0], bounds[1])


def make_fake_quantized_tensor(
    node: Node, scale: Array, zero_point: Array, low: int, high: int
) -> QuantizedTensor:
    """Describe a fake quantizer whose `scale` and float `zero_point` broadcast against its input."""
    # Lowering recovers the integers by dividing by the scale, which a subnormal one would not do exactly.
    scale = _validate_scale(node, scale, _MIN_NORMAL)
    try:
        scale, zero_point = np.broadcast_arrays(scale, zero_point)
    except ValueError:
        raise UnsupportedQuantizationError(
            f"the scale and zero point of {node.label!r} differ in shape", "Give them the same shape."
        ) from None
    axes = [axis - scale.ndim for axis, size in enumerate(scale.shape) if size != 1]
    if len(axes) > 1:
        raise UnsupportedQuantizationError(
            f"the scale of {node.label!r} varies along several axes", "Use one scale per output channel."
        )
    if not np.all(np.isfinite(zero_point) & (zero_point == np.rint(zero_point))):
        raise UnsupportedQuantizationError(
            f"the zero point of {node.label!r} is not an integer",
            "Choose a range in which 0 is representable.",
        )
    for dtype in _STORAGE_DTYPES:
        limits = np.iinfo(dtype)
        if limits.min <= min(low, zero_point.min()) and max(high, zero_point.max()) <= limits.max:
            shape = (-1,) if axes else ()
            return QuantizedTensor(
                quantizer=node,
                scale=scale.reshape(shape).copy(),
                zero_point=zero_point.reshape(shape).astype(dtype),
                minimum=low,
                maximum=high,
                axis=axes[0] if axes else 0,
            )
    raise UnsupportedQuantizationError(
        f"{node.label!r} needs more than 16 bits", "Quantize to 16 bits or fewer."
    )


def _describe_qonnx_quant(graph: Graph, node: Node) -> QuantizedTensor:
    scale = _get_parameter(graph, node, 1, "scale")
    zero_point = _get_parameter(graph, node, 2, "zero point")
    bit_widths = np.unique(_get_parameter(graph, node, 3, "bit width"))
    if bit_widths.size != 1 or bit_widths[0] not in range(1, 17):
        raise UnsupportedQuantizationError(
            f"the bit width of {node.label!r} is not one integer from 1 to 16",
            "Quantize to 16 bits or fewer.",
        )
    level_count = 2 ** int(bit_widths[0])
    narrow = int(bool(node.attributes.get("narrow", 0)))
    if not node.attributes.get("signed", 1):
        low, high = 0, level_count - 1 - narrow
    elif level_count == 2:  # A signed 1-bit quantizer is bipolar.
        low, high = -1, 1
    else:
        low, high = narrow - level_count // 2, level_count // 2 - 1
    return make_fake_quantized_tensor(node, scale, zero_point, low, high)


def _describe_bipolar_quant(graph: Graph, node: Node) -> QuantizedTensor:
    return make_fake_quantized_tensor(node, _get_parameter(graph, node, 1, "scale"), np.zeros(()), -1, 1)


def _describe_uniform_levels(node: Node, first: Array, last: Array, step_count: int) -> QuantizedTensor:
    """Describe a fake quantizer whose outputs divide the float64 range `first` to `last` into equal steps."""
    low = np.minimum(first, last)
    span = np.abs(last - first)
    if step_count == 1 and np.all(first == -last):  # Bipolar levels are -1 and 1 on a grid of three.
        step_count = 2
    with np.errstate(all="ignore"):
        position = -low / span * step_count
        is_level = np.abs(position - np.rint(position)) <= _GRID_TOLERANCE * step_count
        zero_point = np.where(is_level, np.rint(position), position)
        scale = np.asarray(span / step_count, np.float32)
    # Symmetric levels become signed integers with a zero point of 0, as other exporters store them.
    offset = (step_count + 1) // 2
    if step_count == 1 or not np.all(zero_point == offset):
        offset = 0
    return make_fake_quantized_tensor(node, scale, zero_point - offset, -offset, step_count - offset)


def _describe_multi_threshold(graph: Graph, node: Node) -> QuantizedTensor:
    thresholds = _get_parameter(graph, node, 1, "threshold tensor")
    scale = node.attributes.get("out_scale", 1.0)
    bias = node.attributes.get("out_bias", 0.0)
    if thresholds.ndim != 2 or not all(isinstance(value, int | float) for value in (scale, bias)):
        raise UnsupportedQuantizationError(
            f"{node.label!r} has invalid thresholds or attributes",
            "Give it 2-D thresholds, and numbers as out_scale and out_bias.",
        )
    step_count = thresholds.shape[1]
    first = np.array(bias, np.float64)
    return _describe_uniform_levels(node, first, first + scale * step_count, step_count)


def _describe_fake_quantize(graph: Graph, node: Node) -> QuantizedTensor:
    low, high = (_get_parameter(graph, node, index, "output range") for index in (3, 4))
    levels = node.attributes.get("levels")
    if not isinstance(levels, int) or levels < 2:
        raise UnsupportedQuantizationError(f"{node.label!r} has levels={levels!r}", "Set it to 2 or more.")
    if not low.dtype == high.dtype == _FLOAT32:
        raise UnsupportedQuantizationError(
            f"the output range of {node.label!r} is not float32", "Export the model in float32."
        )
    try:
        first, last = np.broadcast_arrays(low.astype(np.float64), high.astype(np.float64))
    except ValueError:
        raise UnsupportedQuantizationError(
            f"output_low and output_high of {node.label!r} differ in shape", "Give them the same shape."
        ) from None
    return _describe_uniform_levels(node, first, last, levels - 1)


_FAKE_QUANTIZERS: dict[tuple[str, str], Callable[[Graph, Node], QuantizedTensor]] = {
    (domain, op_type): describe
    for domain in QONNX_DOMAINS
    for op_type, describe in (
        ("Quant", _describe_qonnx_quant),
        ("IntQuant", _describe_qonnx_quant),
        ("BipolarQuant", _describe_bipolar_quant),
        ("MultiThreshold", _describe_multi_threshold),
    )
} | {(OPENVINO_DOMAIN, "FakeQuantize"): _describe_fake_quantize}
