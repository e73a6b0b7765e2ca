"""Quantization parameters, and tensors that are quantized with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from qrun.dtype_limits import get_float_limits, get_integer_limits
from qrun.graph.dtypes import is_integer
from qrun.graph.ir import Node
from qrun.kernels.common.quantization import broadcast_quant_param
from qrun.numerics.tensor_like import Array
from qrun.passes import quantizers
from qrun.runtime.step import Step


@dataclass(frozen=True)
class QuantParams:
    """The parameters of each group of elements that share a scale.

    `scale` and `zero_point` are float32 vectors. `group_indices` broadcasts to the tensor and indexes them.
    `lowest` and `highest` are the limits of the quantized values. `is_narrowed` is true if they are
    integers that need not span all of `bits`. If `blocked_shape` is set, `group_indices` broadcasts to the
    matrix reshaped to it, in which the elements of a block have an axis of their own.
    """

    scale: Array
    zero_point: Array
    group_indices: Array
    lowest: float
    highest: float
    bits: int
    is_narrowed: bool = False
    blocked_shape: tuple[int, int, int] | None = None

    @property
    def level_count(self) -> int:
        return int(self.highest - self.lowest) + 1 if self.is_narrowed else 2**self.bits

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The minimum and maximum representable value of each group. A scale may be negative."""
        first, last = ((level - self.zero_point) * self.scale for level in (self.lowest, self.highest))
        return np.minimum(first, last), np.maximum(first, last)

    @property
    def lsb(self) -> Array:
        """The mean distance between adjacent representable values of each group."""
        return np.abs(self.scale) * np.float32((self.highest - self.lowest) / max(self.level_count - 1, 1))


@dataclass(frozen=True)
class QuantizedTensor:
    """A tensor's dequantized `values`, its stored `quantized` values, and the name of their storage type."""

    values: Array
    quantized: Array
    params: QuantParams
    storage: str

    def select_elements(self, mask: Array) -> QuantizedTensor:
        """Return the elements that the boolean `mask` selects along the leading axes."""
        params = self.params
        if params.scale.size > 1:
            params = replace(
                params, group_indices=np.broadcast_to(params.group_indices, self.values.shape)[mask]
            )
        else:
            params = replace(params, group_indices=np.zeros((), np.int32))
        return QuantizedTensor(self.values[mask], self.quantized[mask], params, self.storage)


def get_quantization_axis(node: Node) -> int:
    """Return the `axis` of a quantize or dequantize `node`. The default varies by domain."""
    parameter = Step(node, {}).kernel.signature.parameters.get("axis")
    return int(node.attributes.get("axis", parameter.default if parameter else 0))


def run_dequantize(node: Node, quantized: Array, parameters: Mapping[str, Array]) -> QuantizedTensor:
    """Run the DequantizeLinear `node` on `quantized`, with its scale and zero point from `parameters`."""
    parameter_values = {name: parameters[name] for name in node.inputs[1:] if name}
    with np.errstate(all="ignore"):
        values = Step(node, {}).run({**parameter_values, node.inputs[0]: quantized})[node.outputs[0]]
    scale = np.asarray(parameter_values[node.inputs[1]])
    zero_point = np.asarray(parameter_values.get(node.inputs[2], 0) if len(node.inputs) > 2 else 0)
    group_indices = broadcast_quant_param(
        np.arange(scale.size, dtype=np.int32).reshape(scale.shape),
        "x_scale",
        quantized.shape,
        get_quantization_axis(node),
        node.attributes.get("block_size", 0),
    )
    limits = (
        get_integer_limits(quantized.dtype)
        if is_integer(quantized.dtype)
        else get_float_limits(quantized.dtype)
    )
    zero_points = np.broadcast_to(flatten_to_float32(zero_point), scale.size)
    params = QuantParams(
        scale=flatten_to_float32(scale),
        zero_point=zero_points,
        group_indices=np.asarray(group_indices),
        lowest=float(limits.min),
        highest=float(limits.max),
        bits=limits.bits,
    )
    return QuantizedTensor(values, quantized, params, quantized.dtype.name)


def narrow_range(tensor: QuantizedTensor, minimum: int, maximum: int) -> QuantizedTensor:
    """Return `tensor` with the range from `minimum` to `maximum`, and the bit width that this needs."""
    bits = max(1, (maximum - minimum).bit_length())
    params = replace(tensor.params, lowest=minimum, highest=maximum, bits=bits, is_narrowed=True)
    storage = tensor.storage if bits == tensor.params.bits else f"{'int' if minimum < 0 else 'uint'}{bits}"
    return replace(tensor, params=params, storage=storage)


def recover_integers(values: Array, description: quantizers.QuantizedTensor) -> QuantizedTensor:
    """Return `values`, the output of the fake quantizer in `description`, with the integers it stands for."""
    scale = description.scale.ravel()
    zero_point = flatten_to_float32(description.zero_point)
    labels = np.arange(scale.size, dtype=np.int32).reshape(description.scale.shape)
    indices = np.asarray(broadcast_quant_param(labels, "scale", values.shape, description.axis, 0))
    quantized = (np.rint(values / scale[indices]) + zero_point[indices]).astype(description.dtype)
    limits = get_integer_limits(description.dtype)
    params = QuantParams(scale, zero_point, indices, limits.min, limits.max, limits.bits)
    tensor = QuantizedTensor(values, quantized, params, description.dtype.name)
    return narrow_range(tensor, description.minimum, description.maximum)


def flatten_to_float32(parameter: Array) -> Array:
    return parameter.astype(np.float32).ravel()
