"""State a layer's attributes explicitly: with defaults filled in, and with padding as `pads`."""

from typing import Any

from qrun.kernels.common.window_attributes import split_padding
from qrun.kernels.nn.convolution import resolve_conv_window
from qrun.kernels.quantized.integer_layer import IntegerLayer, is_convolution
from qrun.numerics.windows import Window


def normalize_attributes(layer: IntegerLayer) -> dict[str, Any]:
    if not is_convolution(layer.op_type):
        return {key: int(layer.attributes.get(key, 0)) for key in ("transA", "transB")}
    if layer.is_transposed:
        return _normalize_transposed_attributes(layer)
    window, group = resolve_conv_window(layer.x, layer.w, **layer.attributes)
    return {"group": group, **describe_window(window)}


def describe_window(window: Window) -> dict[str, list[int]]:
    pads = [pair[side] for side in (0, 1) for pair in window.pads]
    return {"strides": [*window.strides], "dilations": [*window.dilations], "pads": pads}


def _normalize_transposed_attributes(layer: IntegerLayer) -> dict[str, Any]:
    """Return attributes without `auto_pad` and `output_shape`, which become `pads` and `output_padding`."""
    attributes = layer.attributes
    rank = layer.x.ndim - 2
    strides, dilations = (tuple(attributes.get(key) or [1] * rank) for key in ("strides", "dilations"))
    extents = Window(layer.w.shape[2:], strides, dilations, ()).extents
    output_padding = list(attributes.get("output_padding") or [0] * rank)
    auto_pad = attributes.get("auto_pad", "")
    is_implicit = bool(attributes.get("output_shape")) or auto_pad.startswith("SAME") or auto_pad == "VALID"
    pads = list(attributes.get("pads") or [0] * 2 * rank)
    for axis in range(rank) if is_implicit else ():
        uncropped_size = (layer.x.shape[2 + axis] - 1) * strides[axis] + extents[axis] + output_padding[axis]
        excess = uncropped_size - layer.products.shape[2 + axis]
        pads[axis], pads[rank + axis] = split_padding(max(excess, 0), auto_pad == "SAME_UPPER")
        output_padding[axis] += max(-excess, 0)
    normalized = {"group": attributes.get("group", 1), "strides": [*strides], "dilations": [*dilations]}
    kernel_shape = {"kernel_shape": attributes["kernel_shape"]} if "kernel_shape" in attributes else {}
    return {**normalized, "output_padding": output_padding, "pads": pads, **kernel_shape}
