"""Convert golden vectors to the arguments of the int8 kernels of CMSIS-NN and TFLite Micro."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrun.analysis.golden_vectors.layer_attributes import describe_window
from qrun.analysis.golden_vectors.results import LayerVectors
from qrun.analysis.golden_vectors.scope import Scope
from qrun.graph.ir import Node
from qrun.graph.op_traits import LAYER_OPERAND_NAMES, RESHAPE_OPS
from qrun.kernels.common.window_attributes import resolve_window
from qrun.kernels.quantized.target_emulation import TARGET_DOMAIN
from qrun.numerics.fixed_point import split_multiplier
from qrun.numerics.fixed_point_reductions import compute_mean_multiplier, compute_softmax_parameters
from qrun.numerics.quantization import convert_to_int8
from qrun.numerics.target_arithmetic import (
    ADD_FRACTION_BITS,
    TARGETS,
    compute_add_multipliers,
    compute_real_multiplier,
)
from qrun.numerics.tensor_like import Array
from qrun.passes.qdq_patterns import find_producer, get_source_node
from qrun.passes.quantizers import is_dequantize_node, is_quantize_node
from qrun.passes.target_arithmetic import find_parameter_conflict

CMSIS_LAYOUT = "cmsis-nn"
_ACTIVATION_KEYS = ("input", "input2", "accumulator", "output")
_OFFSET_SIGNS = {"input": -1, "input2": -1, "weight": -1, "output": 1}
"""The kernels add an offset to each operand, and to their result."""


class UnsupportedLayerError(Exception):
    """No int8 kernel of CMSIS-NN or TFLite Micro computes the layer. The message completes "because ..."."""


@dataclass
class _Conversion:
    """The fields of `LayerVectors` while they are converted, and the prepared `node` that they describe."""

    node: Node
    tensors: dict[str, Array]
    names: dict[str, str]
    attributes: dict[str, Any]
    channels_last: tuple[str, ...] = ()

    def move_channels_last(self, *keys: str) -> None:
        if not self.node.attributes.get("channels_last"):
            self.channels_last = tuple(key for key in keys if key in self.tensors)
            self.tensors |= {key: np.moveaxis(self.tensors[key], 1, -1) for key in self.channels_last}

    def set_multiplier(self, prefix: str, multiplier: Array | int, shift: Array | int) -> None:
        self.tensors[f"{prefix}multiplier"] = np.asarray(multiplier, np.int32)
        self.tensors[f"{prefix}shift"] = np.asarray(shift, np.int32)

    def get_scalar_scales(self, *keys: str) -> list[Array]:
        return [self.tensors[f"{key}_scale"].reshape(()) for key in keys]


def is_cmsis_layer(scope: Scope, node: Node) -> bool:
    """Return whether `node` computes activations, so that this layout exports it or reports it as omitted."""
    is_fused_activation = node.op_type == "Clip" and bool(node.origins)
    is_conversion = is_dequantize_node(node) or (
        is_quantize_node(get_source_node(node))
        and not find_producer(scope.prepared, node.inputs[0], "DequantizeLinear")
    )
    is_view = node.op_type in RESHAPE_OPS or node.op_type == "Identity"
    return not (
        is_fused_activation or is_conversion or is_view or scope.varying_names.isdisjoint(node.outputs)
    )


def check_kernel_exists(scope: Scope, node: Node, arithmetic: str) -> None:
    """Raise `UnsupportedLayerError` unless `arithmetic` computes `node` as one of the targets' kernels."""
    if node.op_type in ("MaxPool", "NhwcMaxPool"):
        return
    if node.domain == TARGET_DOMAIN and node.op_type in _CONVERTERS:
        return
    if conflict := find_parameter_conflict(scope.prepared, node, arithmetic):
        raise UnsupportedLayerError(f"its kernel {conflict}")
    if node.op_type in LAYER_OPERAND_NAMES:
        raise UnsupportedLayerError(
            "its kernel needs 8-bit operands straight from quantizers, an int32 bias and an 8-bit output"
        )
    raise UnsupportedLayerError(f"this layout has no kernel for its operator under {arithmetic} arithmetic")


def find_flattened_image(scope: Scope, node: Node) -> str:
    """Return the computed tensor that is reshaped to the input of the fully connected `node`, or ""."""
    if node.op_type not in ("QGemm", "QLinearMatMul") or node.attributes.get("transA"):
        return ""
    name = node.inputs[0]
    while (producer := scope.prepared.producers.get(name)) is not None and producer.op_type in RESHAPE_OPS:
        name = producer.inputs[0]
    is_channels_first = (
        producer is not None
        and producer.op_type not in ("Transpose", "NhwcMaxPool", "QuantizeLinear")
        and not producer.attributes.get("channels_last")
    )
    return name if is_channels_first and name != node.inputs[0] else ""


def convert_to_cmsis(
    layer: LayerVectors, scope: Scope, node: Node, values: Mapping[str, Array]
) -> LayerVectors:
    """Return `layer`, which is in the model's layout, as the arguments of a kernel.

    `values` holds the tensor that `find_flattened_image` names.
    """
    conversion = _Conversion(node, dict(layer.tensors), dict(layer.names), dict(layer.attributes))
    if layer.tensors["input"].dtype not in (np.int8, np.uint8):
        raise UnsupportedLayerError(f"its input is {layer.tensors['input'].dtype}")
    if (image_name := find_flattened_image(scope, node)) and _is_flattened(values[image_name], layer):
        conversion.tensors["input"] = values[image_name]
        conversion.names.pop("input", None)
        if image_name in scope.original.names and not scope.is_subgraph:
            conversion.names["input"] = image_name
        conversion.move_channels_last("input")
    from_uint8 = tuple(key for key, x in conversion.tensors.items() if x.dtype == np.uint8)
    _convert_quantized_values(conversion.tensors)
    kernel = _CONVERTERS[node.op_type](conversion)
    return replace(
        layer,
        attributes=conversion.attributes,
        tensors={key: np.array(x, order="C") for key, x in conversion.tensors.items()},
        names=conversion.names,
        channels_last=conversion.channels_last,
        kernel=kernel,
        from_uint8=tuple(key for key in from_uint8 if key in conversion.tensors),
    )


def _is_flattened(image: Array, layer: LayerVectors) -> bool:
    """Return whether each row of the input of `layer` is one whole element of the batch `image`."""
    return image.ndim in (3, 4) and layer.tensors["input"].shape == (len(image), math.prod(image.shape[1:]))


def _convert_quantized_values(tensors: dict[str, Array]) -> None:
    """Convert the 8-bit `tensors` to int8, and add the offsets and the activation bounds as int32."""
    for key in _OFFSET_SIGNS:
        if f"{key}_scale" in tensors:
            values = tensors["weights" if key == "weight" else key]
            tensors.setdefault(f"{key}_zero_point", np.zeros((), values.dtype))
    tensors |= {key: np.asarray(convert_to_int8(x)) for key, x in tensors.items() if x.dtype == np.uint8}
    for key, sign in _OFFSET_SIGNS.items():
        if (zero_point := tensors.pop(f"{key}_zero_point", None)) is not None:
            if np.ptp(zero_point.astype(np.int32)):
                raise UnsupportedLayerError(f"its {key} tensor has several zero points")
            tensors[f"{key}_offset"] = np.array(sign * int(zero_point.flat[0]), np.int32)
    limits = np.iinfo(np.int8)
    for key, default in (("output_min", limits.min), ("output_max", limits.max)):
        tensors[key] = np.array(tensors.get(key, default), np.int32).reshape(())


def _broadcast_channel_parameters(conversion: _Conversion, channel_count: int) -> None:
    """Give the layer a bias, a multiplier and a shift for each output channel."""
    for key in ("bias", "multiplier", "shift"):
        values = conversion.tensors.get(key, np.zeros(1, np.int32))
        if values.size != 1 and values.shape[-1:] != (values.size,):
            raise UnsupportedLayerError(f"its {key} varies from row to row")
        conversion.tensors[key] = np.broadcast_to(values.ravel(), channel_count)


def _convert_convolution(conversion: _Conversion) -> str:
    tensors = conversion.tensors
    weights = tensors["weights"]
    if weights.ndim > 4:
        raise UnsupportedLayerError("it has more than two spatial axes")
    if tensors["weight_offset"]:
        raise UnsupportedLayerError("its weights are not symmetric")
    _broadcast_channel_parameters(conversion, len(weights))
    conversion.move_channels_last(*_ACTIVATION_KEYS)
    conversion.attributes["kernel_shape"] = list(weights.shape[2:])
    conversion.names.pop("weights", None)
    if conversion.attributes["group"] > 1 and weights.shape[1] == 1:
        tensors["weights"] = np.moveaxis(weights, 0, -1)
        return "depthwise_convolution"
    tensors["weights"] = np.moveaxis(weights, 1, -1)
    return "convolution"


def _convert_fully_connected(conversion: _Conversion) -> str:
    tensors = conversion.tensors
    if tensors["weights"].ndim != 2 or conversion.attributes["transA"] or tensors["input_scale"].size > 1:
        raise UnsupportedLayerError("it is not a fully connected layer with one input scale")
    weights = tensors["weights"] if conversion.attributes["transB"] else tensors["weights"].T
    if conversion.channels_last:  # K follows the order of the channels-last input.
        *sizes, channel_count = tensors["input"].shape[1:]
        weights = weights.reshape(-1, channel_count, math.prod(sizes)).swapaxes(1, 2).reshape(weights.shape)
    tensors["weights"] = weights
    conversion.names.pop("weights", None)
    conversion.attributes = {}
    _broadcast_channel_parameters(conversion, len(weights))
    return "fully_connected"


def _convert_elementwise(conversion: _Conversion) -> str:
    tensors = conversion.tensors
    shape = tensors["output"].shape
    for key in ("input", "input2"):
        if tensors[key].shape != shape:
            tensors[key] = np.broadcast_to(tensors[key], shape)
            conversion.names.pop(key, None)
    if len(shape) == 4:
        conversion.move_channels_last(*_ACTIVATION_KEYS)
    scales = conversion.get_scalar_scales("input", "input2", "output")
    if conversion.node.op_type == "QLinearMul":
        conversion.set_multiplier("", *split_multiplier(compute_real_multiplier(*scales)))
        return "mul"
    for prefix, multiplier in zip(("input_", "input2_", ""), compute_add_multipliers(*scales), strict=True):
        conversion.set_multiplier(prefix, *split_multiplier(multiplier))
    tensors["left_shift"] = np.array(ADD_FRACTION_BITS, np.int32)
    return "add"


def _convert_softmax(conversion: _Conversion) -> str:
    rank = conversion.tensors["input"].ndim
    axis = conversion.node.attributes.get("axis", -1) % rank
    if axis == 1 and rank > 2 and conversion.node.attributes["opset"] >= 13:
        conversion.move_channels_last(*_ACTIVATION_KEYS)
    elif axis != rank - 1:
        raise UnsupportedLayerError("it normalizes neither the last axis nor the channels")
    parameters = compute_softmax_parameters(*conversion.get_scalar_scales("input"))
    conversion.set_multiplier("", parameters.multiplier, parameters.shift)
    conversion.tensors["diff_min"] = np.array(parameters.min_difference, np.int32)
    conversion.attributes = {}
    return "softmax"


def _convert_pool(conversion: _Conversion) -> str:
    node = conversion.node
    attributes = node.attributes
    if conversion.tensors["input"].ndim > 4:
        raise UnsupportedLayerError("it has more than two spatial axes")
    if node.op_type != "NhwcMaxPool":
        conversion.move_channels_last(*_ACTIVATION_KEYS)
    shape = np.moveaxis(conversion.tensors["input"], -1, 1).shape
    window = resolve_window(
        shape,
        attributes.get("kernel_shape", shape[2:]),
        attributes.get("strides"),
        attributes.get("dilations"),
        attributes.get("pads"),
        attributes.get("auto_pad", "NOTSET"),
        attributes.get("ceil_mode", 0),
    )
    if max(window.dilations) > 1 or (attributes.get("count_include_pad") and np.any(window.pads)):
        raise UnsupportedLayerError("the pooling kernels neither dilate nor count padding")
    conversion.attributes = {"kernel_shape": list(window.kernel_shape), **describe_window(window)}
    if node.op_type == "QLinearGlobalAveragePool" and TARGETS[attributes["target"]].has_mean:
        return _set_mean_multiplier(conversion)
    return "max_pool" if "Max" in node.op_type else "average_pool"


def _convert_mean(conversion: _Conversion) -> str:
    x = conversion.tensors["input"]
    if x.ndim != 4 or sorted(axis % 4 for axis in conversion.node.attributes["axes"]) != [2, 3]:
        raise UnsupportedLayerError("it does not reduce exactly the height and the width")
    keepdims = conversion.tensors["output"].ndim == 4
    conversion.move_channels_last("input", *["output"] * keepdims)
    conversion.attributes = {"kernel_shape": list(x.shape[2:])}
    return _set_mean_multiplier(conversion)


def _set_mean_multiplier(conversion: _Conversion) -> str:
    x_scale, y_scale = conversion.get_scalar_scales("input", "output")
    count = math.prod(conversion.attributes["kernel_shape"])
    conversion.set_multiplier("", *compute_mean_multiplier(x_scale, y_scale, count))
    return "mean"


_CONVERTERS: dict[str, Callable[[_Conversion], str]] = {
    "QLinearConv": _convert_convolution,
    **dict.fromkeys(("QGemm", "QLinearMatMul"), _convert_fully_connected),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), _convert_elementwise),
    **dict.fromkeys(
        ("MaxPool", "NhwcMaxPool", "QLinearAveragePool", "QLinearGlobalAveragePool"), _convert_pool
    ),
    "QLinearReduceMean": _convert_mean,
    "QLinearSoftmax": _convert_softmax,
}
"""Each function converts the layout and the parameters of one operator, and returns the kernel's name."""
