"""Vectors of layers inside subgraphs, of MatMulNBits, and of transposed convolutions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import qrun
from tests.support.model_builder import ModelBuilder, make_single_node_model
from tests.support.ort_oracle import run_ort

f32 = np.float32
X = np.random.default_rng(0).integers(0, 256, (3, 4), np.uint8)
W = np.random.default_rng(1).integers(-128, 128, (4, 4), np.int8)


def make_body(name, x, w, inputs=(), outputs=()):
    """Return a subgraph that multiplies the quantized `x` by the dequantized `w` of the outer graph."""
    nodes = [
        helper.make_node("DequantizeLinear", [x, "x_scale"], [f"{name}_x"]),
        helper.make_node("MatMul", [f"{name}_x", w], [f"{name}_y"], name),
    ]
    ports = [[*map(helper.make_empty_tensor_value_info, x)] for x in (inputs, (*outputs, f"{name}_y"))]
    if "row" in inputs:
        ports[0][0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(X.dtype)
    return helper.make_graph(nodes, name, *ports)


@pytest.mark.parametrize("arithmetic", ["exact", "literal"])
@pytest.mark.parametrize("op_type", ["If", "Loop", "Scan"])
def test_the_first_execution_of_a_subgraph_is_exported(op_type, arithmetic):
    builder = ModelBuilder()
    builder.constants["x_scale"] = f32(0.25)
    w = builder.add_node("DequantizeLinear", W, f32(0.5))
    x = builder.add_feed(X)
    if op_type == "If":
        branches = {"then_branch": make_body("other", x, w), "else_branch": make_body("layer", x, w)}
        y = builder.add_node("If", builder.add_feed(False), **branches)
    elif op_type == "Loop":
        y = builder.add_node("Loop", np.int64(3), "", body=make_body("layer", x, w, ["i", "go"], ["go"]))
    else:
        body = make_body("layer", "row", w, ["row"])
        y = builder.add_node("Scan", x, body=body, num_scan_inputs=1, scan_input_directions=[1])
    omitted = []
    session = qrun.Session(builder.build_model(y), arithmetic=arithmetic)
    (layer,) = qrun.vectors(session, builder.feeds, on_omitted=omitted.append)
    sums = (X[-1] if op_type == "Scan" else X).astype(np.int32) @ W
    assert (layer.node, layer.names) == ("layer", {})
    assert_array_equal(layer.tensors["accumulator"], sums, strict=True)
    assert_array_equal(layer.tensors["output"], sums / 8)
    assert [layer.node for layer in omitted] == ["other"] * (op_type == "If")
    assert len(qrun.vectors(session, builder.feeds, nodes=["layer"])) == 1


@pytest.mark.parametrize(("bits", "block_size", "k"), [(4, 32, 70), (8, 16, 32), (2, 32, 64), (4, 512, 600)])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_block_accumulators_reproduce_matmul_nbits(bits, block_size, k, has_zero_points):
    rng = np.random.default_rng(0)
    block_count = -(-k // block_size)
    a = rng.standard_normal((2, 3, k), f32)
    packed = rng.integers(0, 256, (5, block_count, block_size * bits // 8), np.uint8)
    scales = rng.uniform(0.5, 1, (5, block_count)).astype(f32)
    zero_points = [rng.integers(0, 256, (5, -(-block_count * bits // 8)), np.uint8)] * has_zero_points
    attributes = {"K": k, "N": 5, "bits": bits, "block_size": block_size, "accuracy_level": 4}
    case = make_single_node_model(
        "MatMulNBits", [a, packed, scales, *zero_points], domain="com.microsoft", **attributes
    )
    (layer,) = qrun.vectors(*case)
    sums = layer.tensors["block_accumulator"]
    block_scales = layer.tensors["input_scale"][..., None, :] * scales.repeat(
        sums.shape[-1] // block_count, 1
    )
    (expected,) = run_ort(*case)
    assert_allclose((sums * block_scales).sum(-1), expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert 2 ** (layer.observed_bits - 2) <= np.abs(sums).max() <= 2 ** (layer.observed_bits - 1)
    assert layer.observed_bits <= layer.worst_case_bits


def test_the_worst_case_width_of_16_bit_weights_does_not_wrap():
    builder = ModelBuilder()
    x = builder.add_node("DequantizeLinear", builder.add_feed(np.zeros((1, 3), np.uint8)), f32(1))
    w = builder.add_node("DequantizeLinear", np.full((3, 1), 32767, np.int16), f32(1), np.int16(-32768))
    (layer,) = qrun.vectors(builder.build_model(builder.add_node("MatMul", x, w)), builder.feeds)
    assert layer.worst_case_bits == (3 * 255 * 65535).bit_length() + 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
        {"output_shape": [8, 12]},
        {"output_shape": [10, 16]},
        {"pads": [1, 0, 0, 2], "output_padding": [1, 1]},
    ],
)
def test_transposed_convolutions_have_explicit_pads(attributes):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (1, 2, 4, 5), np.uint8), rng.integers(-128, 128, (2, 3, 3, 3), np.int8)
    builder = ModelBuilder()
    operands = [builder.add_node("DequantizeLinear", value, f32(1)) for value in (builder.add_feed(x), w)]
    y = builder.add_node("ConvTranspose", *operands, strides=[2, 3], **attributes)
    (layer,) = qrun.vectors(builder.build_model(y), builder.feeds)
    assert layer.attributes.keys() == {"group", "strides", "dilations", "pads", "output_padding"}
    (expected,) = run_ort(*make_single_node_model("ConvTranspose", [f32(x), f32(w)], **layer.attributes))
    assert_array_equal(layer.tensors["accumulator"], expected)
