"""Fault models: common porting errors, each simulated on a single node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qrun.analysis.divergence.dump_decoding import from_channels_last
from qrun.analysis.divergence.node_invocation import NodeInvocation
from qrun.analysis.inspection.overflow_hazards import count_signed_bits
from qrun.graph.ir import Node
from qrun.kernels.nn.convolution import resolve_conv_window
from qrun.kernels.quantized.integer_layer import is_convolution, is_depthwise
from qrun.kernels.quantized.internal_domains import LOWERED_LAYER_DOMAIN
from qrun.numerics.fixed_point import round_half_away
from qrun.numerics.quantization import toggle_signedness
from qrun.numerics.target_arithmetic import TARGETS, add_zero_point_and_saturate
from qrun.numerics.tensor_like import Array
from qrun.numerics.windows import pad_constant
from qrun.passes.quantizers import is_fake_quantizer
from qrun.passes.target_arithmetic import has_target_kernel, move_to_target_domain, restore_standard_domain


@dataclass(frozen=True)
class FaultModel:
    """A hypothesis about a device's error. `cause` is its stable identifier, and `detail` the variant."""

    cause: str
    detail: str


type FaultCandidates = Iterator[tuple[FaultModel, Callable[[], NodeInvocation | Array]]]
"""Applicable fault models, each with a function that returns the modified invocation or its first output."""

ARITHMETIC_DETAIL = "the device computes as that --arithmetic does"
_OPERAND_DESCRIPTIONS = {"x": "the input", "x2": "the second input", "w": "the weights", "y": "the output"}
_REORDERED_MODE = "in another order"
"""Ties round to even, as in qrun, so only the order of operations before rounding can differ."""
_ROUNDING_MODES: dict[str, Callable[[Array], Array]] = {
    _REORDERED_MODE: np.rint,
    "half away from zero": round_half_away,
    "half up": lambda x: np.floor(x.astype(np.float64) + 0.5),
    "half down": lambda x: np.ceil(x.astype(np.float64) - 0.5),
    "toward zero (truncation)": np.trunc,
    "down (floor)": np.floor,
    "up (ceiling)": np.ceil,
}
_MAX_ACCUMULATOR_WIDTHS = 24
"""The number of accumulator widths to try, which covers 8 to 31 bits."""
_LARGE_ACCUMULATOR_ELEMENTS = 1 << 17
_MAX_LARGE_ACCUMULATOR_WIDTHS = 4
"""In a large tensor, the smallest mismatched accumulator barely overflows, so a few widths suffice."""


def generate_operand_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that drop or misuse a bias, scale, zero point or padding value."""
    for operand_name in ("bias", "float_bias"):
        if operand_name in invocation.operands:
            dropped = {operand_name: np.zeros_like(invocation[operand_name])}
            yield (
                FaultModel("bias dropped", "the bias is not added"),
                partial(invocation.with_operands, **dropped),
            )
    for operand_name in invocation.constant_terms:
        zero = np.full_like(
            invocation[operand_name], invocation.operands.get(f"{operand_name}_zero_point", 0)
        )
        yield (
            FaultModel("bias dropped", "the constant is not added"),
            partial(invocation.with_operands, **{operand_name: zero}),
        )
    yield from _generate_float_bias_faults(invocation)
    yield from _generate_scale_faults(invocation)
    zero_point_names = {
        key: f"{key}_zero_point"
        for key in _OPERAND_DESCRIPTIONS
        if np.any(invocation.operands.get(f"{key}_zero_point"))
    }
    zeros = {
        operand_name: np.zeros_like(invocation[operand_name]) for operand_name in zero_point_names.values()
    }
    for key, operand_name in zero_point_names.items():
        fault_model = FaultModel(
            "zero point ignored", f"the zero point of {_OPERAND_DESCRIPTIONS[key]} is treated as 0"
        )
        yield fault_model, partial(invocation.with_operands, **{operand_name: zeros[operand_name]})
    inputs = {operand_name: zero for operand_name, zero in zeros.items() if operand_name != "y_zero_point"}
    for group, description in ((inputs, "the zero points of all operands"), (zeros, "all zero points")):
        if len(group) > 1:
            yield (
                FaultModel("zero point ignored", f"{description} are treated as 0"),
                partial(invocation.with_operands, **group),
            )
    if widths := _get_pad_widths(invocation):
        yield (
            FaultModel("padding with 0", "the padding must hold the zero point"),
            partial(_pad_explicitly, invocation, widths, 0),
        )
        if "x" in zero_point_names:
            fault_model = FaultModel(
                "zero point ignored", "the input zero point fills the padding, but is not subtracted"
            )
            zero = zeros["x_zero_point"]
            yield (
                fault_model,
                lambda: _pad_explicitly(invocation, widths, invocation["x_zero_point"].item()).with_operands(
                    x_zero_point=zero
                ),
            )


def _generate_float_bias_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that add a float bias, of a layer or of the Add after it, to the accumulator."""
    layer = invocation.layer
    if layer is not None and "float_bias" in invocation.operands:
        float_bias = invocation["float_bias"]
        scale = layer.scales[0] * layer.scales[1]
    elif invocation.accumulator_scale is not None:
        float_bias = invocation["bias"]
        scale = invocation.accumulator_scale
    else:
        return

    def add_to_accumulator(bias: Array, is_scaled: bool) -> NodeInvocation | Array:
        aligned = bias.astype(np.float64)
        if layer is not None and is_convolution(layer.op_type):
            aligned = aligned.reshape(-1, *[1] * (layer.w.ndim - 2))
        integers = np.rint(aligned / scale if is_scaled else aligned).clip(-(2**31), 2**31 - 1)
        if layer is None:
            (unbiased_result,) = (value for key, value in invocation.operands.items() if key != "bias")
            accumulator = np.rint(unbiased_result / scale.astype(np.float64)) + integers
            return (accumulator.astype(np.float32) * scale).astype(unbiased_result.dtype)
        unbiased = invocation.with_operands(float_bias=np.zeros_like(float_bias))
        return unbiased.with_accumulator(layer.accumulator + integers.astype(np.int64))

    fault_model = FaultModel(
        "float bias rounded to the accumulator's scale",
        "the bias is rounded to int32 in units of x_scale * w_scale, and added to the accumulator",
    )
    yield fault_model, partial(add_to_accumulator, float_bias, True)
    if invocation.stored_bias is not None:
        fault_model = FaultModel(
            "bias added without its own scale",
            "the integer bias is added to the accumulator, but its scale is not x_scale * w_scale",
        )
        yield fault_model, partial(add_to_accumulator, invocation.stored_bias, False)


def _generate_scale_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that replace per-channel weight scales with a single scale."""
    scale = invocation.operands.get("w_scale")
    if scale is None or scale.size < 2:
        return
    scales = scale.ravel()
    choices = {"first": scales[0], "largest": scales.max(), "mean": scales.mean(), "last": scales[-1]}
    for description, value in {**choices, "smallest": scales.min(), "median": np.median(scales)}.items():
        uniform_scale = np.full_like(scale, value)
        fault_model = FaultModel(
            "per-tensor scale", f"the {description} weight scale is used for all channels"
        )
        yield fault_model, partial(invocation.with_operands, w_scale=uniform_scale)
        if invocation.layer is not None and "bias" in invocation.operands and description in choices:
            bias = np.rint(invocation["bias"] * (scales.astype(np.float64) / value)).clip(-(2**31), 2**31 - 1)
            fault_model = replace(
                fault_model, detail=f"{fault_model.detail}, and the bias is quantized for it"
            )
            yield (
                fault_model,
                partial(invocation.with_operands, w_scale=uniform_scale, bias=bias.astype(np.int32)),
            )


def _get_pad_widths(invocation: NodeInvocation) -> list[tuple[int, int]]:
    """Return the (before, after) padding of each input axis, or an empty list if the node has none."""
    attributes = invocation.node.attributes
    pads: list[tuple[int, int]] = []
    if invocation.layer is not None and invocation.node.op_type in ("QLinearConv", "ConvInteger"):
        pads = list(
            resolve_conv_window(invocation.layer.x, invocation.layer.w, **invocation.layer.attributes)[0].pads
        )
    elif invocation.node.op_type in ("MaxPool", "QLinearAveragePool") and (
        onnx_pads := attributes.get("pads")
    ):
        pads = list(zip(onnx_pads, onnx_pads[len(onnx_pads) // 2 :], strict=False))
    widths = [(0, 0), *pads, (0, 0)] if attributes.get("channels_last") else [(0, 0), (0, 0), *pads]
    return widths if np.any(pads) else []


def _pad_explicitly(invocation: NodeInvocation, widths: list[tuple[int, int]], fill: int) -> NodeInvocation:
    """Return `invocation` with its padding attributes replaced by an input padded with `fill`."""
    attributes = {
        key: value for key, value in invocation.node.attributes.items() if key not in ("pads", "auto_pad")
    }
    padded = np.asarray(pad_constant(invocation["x"], widths, np.asarray(fill)))
    return invocation.with_operands(replace(invocation.node, attributes=attributes), x=padded)


def generate_target_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that compute the node with the arithmetic of another target."""
    # A device may apply its arithmetic to the layer forms that --arithmetic leaves exact.
    is_lowered = invocation.node.domain == LOWERED_LAYER_DOMAIN
    detail = "the layer is computed as that target computes 8-bit layers" if is_lowered else ARITHMETIC_DETAIL
    for name, target in TARGETS.items():
        if (
            has_target_kernel(replace(invocation.node, domain=""), name)
            and invocation.node.attributes.get("target") != name
        ):
            suffix = "pair saturation" if target.saturates_pairs else "rounding"
            fault_model = FaultModel(f"{name} {suffix}", detail)
            node = move_to_target_domain(invocation.node, target=name)
            if invocation.layer is not None:  # Accumulator overflow is a separate fault model.
                node = move_to_target_domain(node, as_unsigned=1, wide=invocation.layer.wide)
            yield fault_model, partial(invocation.with_operands, node)
            if target.saturates_pairs:
                yield from _generate_tap_saturation_faults(invocation, node)
    if "target" in invocation.node.attributes:
        fault_model = FaultModel("exact arithmetic", ARITHMETIC_DETAIL)
        yield fault_model, partial(invocation.with_operands, restore_standard_domain(invocation.node))


def _generate_tap_saturation_faults(invocation: NodeInvocation, saturating_node: Node) -> FaultCandidates:
    """Yield OpenVINO's saturation, whose pairs do not span two kernel taps: (c0, c1), (c2, 0).

    It equals that of `saturating_node` with one more input channel, whose weights are 0. With an even number
    of channels, the two are the same.
    """
    layer = invocation.layer
    if layer is None or layer.op_type != "QLinearConv" or layer.w.shape[1] % 2 == 0:
        return
    group = layer.attributes.get("group", 1)
    if is_depthwise(layer.w, group):
        return

    def append_zero_channel() -> NodeInvocation:
        def pad_channels(values: Array, fill: Array | int) -> Array:
            return np.concatenate([values, np.full_like(values[:, :1], fill)], axis=1)

        by_group = layer.x.reshape(-1, layer.w.shape[1], *layer.x.shape[2:])
        x = pad_channels(by_group, layer.x_zero_point.item()).reshape(len(layer.x), -1, *layer.x.shape[2:])
        if saturating_node.attributes.get("channels_last"):
            x = np.moveaxis(x, 1, -1)
        return invocation.with_operands(saturating_node, x=x, w=pad_channels(layer.w, 0))

    detail = "products are summed in saturating 16-bit pairs of channels, within each kernel tap"
    yield FaultModel("openvino-avx2 pair saturation", detail), append_zero_channel


def generate_rounding_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the target candidates, then each rounding mode applied to each unrounded output."""
    yield from generate_target_faults(invocation)
    yield from _generate_fake_quantizer_faults(invocation)
    for method, (unrounded, zero_point) in invocation.unrounded_outputs.items():
        for mode, rounding in _ROUNDING_MODES.items():
            fault_model = FaultModel(f"rounding {mode}", f"the value is computed {method}")
            yield fault_model, partial(_round_and_saturate, rounding, unrounded, zero_point, False)
            if zero_point.any() and mode in (
                _REORDERED_MODE,
                "half away from zero",
                "toward zero (truncation)",
            ):
                fault_model = replace(
                    fault_model, detail=f"{fault_model.detail}, and the zero point is added before rounding"
                )
                yield fault_model, partial(_round_and_saturate, rounding, unrounded, zero_point, True)


def _generate_fake_quantizer_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates in which a quantizer from floats to floats has another rounding mode."""
    tensor = invocation.quantization
    if tensor is None or not is_fake_quantizer(invocation.node):
        return
    x = invocation[invocation.node.inputs[0]]
    shape = (-1, *[1] * (-tensor.axis - 1)) if tensor.axis < 0 else ()
    scale = tensor.scale.reshape(shape)
    zero_point = tensor.zero_point.astype(np.float32).reshape(shape)

    def fake_quantize(rounding: Callable[[Array], Array]) -> Array:
        quantized = rounding(x / scale + zero_point).clip(tensor.minimum, tensor.maximum)
        return np.asarray((quantized - zero_point) * scale, x.dtype)

    for mode, rounding in _ROUNDING_MODES.items():
        yield (
            FaultModel(f"rounding {mode}", "the value is computed in float32"),
            partial(fake_quantize, rounding),
        )


def _round_and_saturate(
    rounding: Callable[[Array], Array], unrounded: Array, zero_point: Array, add_before: bool
) -> Array:
    """Round and saturate `unrounded`. `add_before` adds `zero_point` before rounding instead of after."""
    if add_before:
        return add_zero_point_and_saturate(
            rounding(unrounded + zero_point.astype(unrounded.dtype)), np.zeros_like(zero_point)
        )
    return add_zero_point_and_saturate(rounding(unrounded), zero_point)


def _generate_wrapping_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates whose output wraps around instead of saturating."""

    def wrap_output(unrounded: Array, zero_point: Array, side: int, keep_in_range: bool) -> Array:
        """Wrap the elements above the range (`side` 1) or on both sides of it (`side` 0).

        With `keep_in_range`, elements within the range keep the node's output.
        """
        rounded = np.rint(unrounded).clip(-(2.0**62), 2.0**62).astype(np.int64) + zero_point.astype(np.int64)
        overflow_sign = np.sign(
            rounded - add_zero_point_and_saturate(np.rint(unrounded), zero_point).astype(np.int64)
        )
        wraps = overflow_sign == side if side else (overflow_sign != 0) | (not keep_in_range)
        return np.where(wraps, rounded.astype(zero_point.dtype), invocation.output)

    cause = "wrapping in place of saturation"
    for index, stage in enumerate(invocation.unrounded_outputs.values()):
        yield FaultModel(cause, "the output keeps its low bits"), partial(wrap_output, *stage, 0, False)
        if index == 0:  # Also try keeping the node's rounding for the elements that do not wrap.
            yield (
                FaultModel(cause, "values out of range keep their low bits"),
                partial(wrap_output, *stage, 0, True),
            )
            yield (
                FaultModel(cause, "values above the range keep their low bits"),
                partial(wrap_output, *stage, 1, True),
            )


def _generate_accumulator_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates whose accumulator is too narrow, and wraps or saturates."""
    if (layer := invocation.layer) is None or not layer.products.size:
        return

    def narrow_accumulator(
        accumulator: Array, late_bias: Array | int, bits: int, wraps: bool
    ) -> NodeInvocation:
        limit = 1 << (bits - 1)
        dropped_bits = 8 * accumulator.itemsize - bits
        narrowed = (
            accumulator << dropped_bits >> dropped_bits if wraps else accumulator.clip(-limit, limit - 1)
        )
        return invocation.with_accumulator(narrowed.astype(layer.accumulator.dtype) + late_bias)

    stages: list[tuple[Array, Array | int, str]] = [(layer.accumulator, 0, "")]
    if layer.bias.any():
        stages.append((layer.products, layer.bias, ", and the bias is added afterwards"))
    for accumulator, late_bias, detail_suffix in stages:
        max_bits = count_signed_bits(int(accumulator.min()), int(accumulator.max())) - 1
        width_count = _MAX_ACCUMULATOR_WIDTHS
        if invocation.mismatch_mask is not None:  # The accumulator of every mismatched element overflowed.
            overflowed = layer.restore_output_shape(accumulator)[invocation.mismatch_mask]
            max_bits = int(np.where(overflowed < 0, ~overflowed, overflowed).min()).bit_length()
            width_count = (
                _MAX_LARGE_ACCUMULATOR_WIDTHS
                if accumulator.size > _LARGE_ACCUMULATOR_ELEMENTS
                else width_count
            )
        for bits in range(max_bits, max(7, max_bits - width_count), -1):
            for wraps, verb in ((True, "wraps around"), (False, "saturates")):
                fault_model = FaultModel(f"{bits}-bit accumulator", f"the accumulator {verb}{detail_suffix}")
                yield fault_model, partial(narrow_accumulator, accumulator, late_bias, bits, wraps)


def _reinterpret_signedness(quantized: Array) -> Array:
    """View int8 `quantized` as uint8, or uint8 as int8."""
    return quantized.view(np.int8 if quantized.dtype == np.uint8 else np.uint8)


def _generate_sign_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that confuse int8 and uint8 in an operand or in the output."""

    def restore_zero_point(key: str, misread: NodeInvocation) -> NodeInvocation:
        """Add the zero point's error times the other operand's sum to the accumulator of `misread`."""
        operand_name = f"{key}_zero_point"
        ones = invocation.with_operands(
            **{key: np.ones_like(invocation[key]), operand_name: np.zeros_like(invocation[operand_name])}
        ).layer
        assert ones is not None and misread.layer is not None
        error = int(misread[operand_name].flat[0]) - int(invocation[operand_name].flat[0])
        return invocation.with_accumulator(misread.layer.accumulator + error * ones.products)

    for key in ("x", "x2", "w"):
        if key not in invocation.operands or invocation[key].dtype not in (np.int8, np.uint8):
            continue
        operand_names = [
            operand_name for operand_name in (key, f"{key}_zero_point") if operand_name in invocation.operands
        ]
        misread = invocation.with_operands(
            **{
                operand_name: _reinterpret_signedness(invocation[operand_name])
                for operand_name in operand_names
            }
        )
        detail = f"{invocation[key].dtype} is read as {misread[key].dtype} in {_OPERAND_DESCRIPTIONS[key]}"
        yield FaultModel("sign confusion", detail), partial(misread.with_operands)
        if (
            invocation.layer is not None
            and len(operand_names) == 2
            and np.any(misread[operand_names[1]] != invocation[operand_names[1]])
        ):
            fault_model = FaultModel("sign confusion", f"{detail}, but not in the zero point")
            yield fault_model, partial(restore_zero_point, key, misread)
        shifted = _reinterpret_signedness(np.asarray(toggle_signedness(invocation[key])))
        fault_model = FaultModel(
            "sign confusion", f"the quantized values of {_OPERAND_DESCRIPTIONS[key]} are shifted by 128"
        )
        yield fault_model, partial(invocation.with_operands, **{key: shifted})
    if invocation.output.dtype in (np.int8, np.uint8):
        y = invocation.output
        reinterpreted = _reinterpret_signedness(y)
        yield (
            FaultModel("sign confusion", f"the output is stored as {reinterpreted.dtype}"),
            lambda: reinterpreted,
        )
        yield (
            FaultModel("sign confusion", f"the output is shifted by 128 to {reinterpreted.dtype}"),
            lambda: np.asarray(toggle_signedness(y)),
        )
        yield (
            FaultModel("sign confusion", "the output's top bit is flipped"),
            lambda: np.asarray(toggle_signedness(y)).view(y.dtype),
        )
        for unrounded, zero_point in list(invocation.unrounded_outputs.values())[:1]:
            rounded = np.rint(unrounded) + zero_point
            fault_model = FaultModel(
                "sign confusion", f"the output saturates to the range of {reinterpreted.dtype}"
            )
            yield (
                fault_model,
                partial(
                    lambda x: add_zero_point_and_saturate(x, np.zeros((), reinterpreted.dtype)).view(y.dtype),
                    rounded,
                ),
            )


def _generate_layouts(x: Array, operand_name: str) -> Iterator[tuple[str, Callable[[], Array]]]:
    """Yield a description and a function for each incorrect layout of the operand or output `x`."""

    def generate_permutations(order: tuple[int, ...], name: str) -> Iterator[tuple[str, Callable[[], Array]]]:
        yield f"in {name} order", lambda: x.transpose(order).reshape(x.shape)
        if order != tuple(np.argsort(order)) or x.shape != x.transpose(order).shape:
            shape = x.transpose(order).shape
            yield (
                f"interpreted as being in {name} order",
                lambda: x.reshape(shape).transpose(np.argsort(order).tolist()),
            )

    spatial_axes = tuple(range(2, x.ndim))
    if x.ndim > 2:
        yield "in channels-last order", lambda: np.moveaxis(x, 1, -1).reshape(x.shape)
        yield "interpreted as being in channels-last order", lambda: from_channels_last(x, x.shape)
    if x.ndim > 1:
        yield from generate_permutations((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2), "transposed")
    if operand_name == "w" and x.ndim > 2:
        yield from generate_permutations((*spatial_axes, 1, 0), "HWIO")
        yield from generate_permutations((1, 0, *spatial_axes), "IOHW")
        yield "mirrored", lambda: np.flip(x, spatial_axes)
    if operand_name == "x" and x.ndim > 2 and x.shape[1] == 3:
        yield "in reverse channel order", lambda: x[:, ::-1]


def _generate_layout_faults(invocation: NodeInvocation) -> FaultCandidates:
    """Yield the candidates that read an operand or write the output in an incorrect layout."""

    def replace_operand(operand_name: str, permute: Callable[[], Array]) -> NodeInvocation:
        return invocation.with_operands(**{operand_name: permute()})

    for description, permute in _generate_layouts(invocation.output, "y"):
        yield FaultModel("layout confusion", f"the output is {description}"), permute
    for operand_name in ("x", "float_x", "x2", "w"):
        key = operand_name.removeprefix("float_")
        for description, permute in (
            _generate_layouts(invocation[operand_name], key) if operand_name in invocation.operands else ()
        ):
            detail = f"{_OPERAND_DESCRIPTIONS[key]} {'are' if key == 'w' else 'is'} {description}"
            yield FaultModel("layout confusion", detail), partial(replace_operand, operand_name, permute)


FAULT_FAMILIES = (
    generate_operand_faults,
    generate_rounding_faults,
    _generate_wrapping_faults,
    _generate_accumulator_faults,
    _generate_sign_faults,
    _generate_layout_faults,
)
"""The generators of fault candidates, in search order."""
GLOBAL_FAULT_FAMILIES = (generate_operand_faults, generate_rounding_faults, _generate_wrapping_faults)
"""The families that are also applied to all nodes of a subgraph at once."""
