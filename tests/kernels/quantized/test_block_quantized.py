"""MatMulNBits, MatMulBnb4 and GatherBlockQuantized against ONNX Runtime."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import qrun
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import check_contrib_node, draw_floats, make_contrib_model, run_on_both_backends

K, N = 70, 19


def generate_bytes(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def generate_nbits_weights(bits, block_size, zero_points):
    """Return the B, scales and zero_points inputs of MatMulNBits, and the matching attributes."""
    rng, blocks = np.random.default_rng(bits), -(-K // block_size)
    zero_point_values = {
        "packed": generate_bytes(rng, N, -(-blocks * bits // 8)),
        "float": draw_floats(rng, N, blocks) + 2,
    }
    inputs = [
        generate_bytes(rng, N, blocks, block_size * bits // 8),
        draw_floats(rng, N, blocks),
        zero_point_values.get(zero_points),
    ]
    return inputs, {"K": K, "N": N, "bits": bits, "block_size": block_size}


WEIGHT_FORMATS = [
    (bits, zero_point_values) for bits in (2, 4, 8) for zero_point_values in ("none", "packed", "float")
][:-1]


@pytest.mark.parametrize("bits, zero_points", WEIGHT_FORMATS)
def test_float_levels_read_the_same_weights(bits, zero_points):
    inputs, attributes = generate_nbits_weights(bits, 32, zero_points)
    check_contrib_node("MatMulNBits", [np.eye(K, dtype=np.float32), *inputs], **attributes)
    for level in (1, 2, 3):
        a, bias = draw_floats(np.random.default_rng(level), 2, 3, K), np.arange(N, dtype=np.float32)
        check_contrib_node("MatMulNBits", [a, *inputs, None, bias], 2e-6, accuracy_level=level, **attributes)


@pytest.mark.parametrize("block_size", [16, 32, 128])
@pytest.mark.parametrize("bits, zero_points", WEIGHT_FORMATS)
def test_level_4_rounds_activations_as_onnx_runtime_does(bits, zero_points, block_size):
    """Every second activation is a tie, and one misrounded tie would change a result by about 1e-3."""
    inputs, attributes = generate_nbits_weights(bits, block_size, zero_points)
    a = np.random.default_rng(0).integers(-254, 255, (5, K)).astype(np.float32) / 2
    a[:, ::16], a[3] = 127, 0
    check_contrib_node("MatMulNBits", [a, *inputs], 2e-6, accuracy_level=4, **attributes)


def test_arbitrary_g_idx_and_flat_scales():
    (b, scales, _), attributes = generate_nbits_weights(4, 16, "none")
    groups = np.random.default_rng(0).integers(0, 5, K, np.int32)
    check_contrib_node(
        "MatMulNBits", [np.eye(K, dtype=np.float32), b, scales.ravel(), None, groups], **attributes
    )


def test_g_idx_honours_packed_zero_points():
    """ONNX Runtime ignores them, so the expected weights are literals: value 3, zero point 1 or 2."""
    b, scales, zero_point_values = (
        np.full((1, 2, 8), 0x33, np.uint8),
        np.float32([[1, 10]]),
        np.uint8([[0x21]]),
    )
    inputs = [np.eye(32, dtype=np.float32), b, scales, zero_point_values, np.int32([1, 0] * 16)]
    (y,) = run_on_both_backends(*make_contrib_model("MatMulNBits", inputs, K=32, N=1, block_size=16))
    assert y.ravel().tolist() == [10, 2] * 16


@pytest.mark.parametrize("level", [0, 4])
def test_float16(level):
    (b, scales, zero_point_values), attributes = generate_nbits_weights(4, 32, "packed")
    a = draw_floats(np.random.default_rng(0), 3, K).astype(np.float16)
    check_contrib_node(
        "MatMulNBits",
        [a, b, scales.astype(np.float16), zero_point_values],
        1e-3,
        accuracy_level=level,
        **attributes,
    )


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    rng, attributes = np.random.default_rng(0), {"K": 33, "N": 7, "block_size": 16, "quant_type": quant_type}
    weights = [generate_bytes(rng, 116), np.abs(draw_floats(rng, 15))]
    (transposed,) = check_contrib_node("MatMulBnb4", [np.eye(33, dtype=np.float32), *weights], **attributes)
    # ONNX Runtime's CPU kernel misreads the weights without transB.
    node = make_contrib_model("MatMulBnb4", [np.eye(7, dtype=np.float32), *weights], transB=0, **attributes)
    np.testing.assert_array_equal(run_on_both_backends(*node)[0], transposed.T)


@pytest.mark.parametrize("with_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(bits, with_zero_points):
    rng = np.random.default_rng(0)
    zero_point_values = generate_bytes(rng, 9, -(-3 * bits // 8)) if with_zero_points else None
    inputs = [
        generate_bytes(rng, 9, 5 * bits),
        np.array([[8, 0, -1], [3, 3, -9]]),
        draw_floats(rng, 9, 3),
        zero_point_values,
    ]
    check_contrib_node("GatherBlockQuantized", inputs, fed_indices=(1,), bits=bits, block_size=16)


@pytest.mark.parametrize("gather_axis, quantize_axis", [(0, 2), (1, 0), (1, 1), (2, 1), (-1, -1)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_from_4bit_tensors(dtype, gather_axis, quantize_axis):
    rng, shape = np.random.default_rng(0), [20, 18, 17]
    data = generate_bytes(rng, *shape).astype(dtype)
    shape[quantize_axis] = 2
    inputs = [data, np.int32([16, 0, -2]), draw_floats(rng, *shape).astype(np.float16)]
    attributes = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    check_contrib_node("GatherBlockQuantized", inputs, fed_indices=(1,), **attributes)
    check_contrib_node(
        "GatherBlockQuantized",
        [*inputs, generate_bytes(rng, *shape).astype(dtype)],
        fed_indices=(1,),
        **attributes,
    )


def test_gather_leaves_the_table_packed():
    table, scales = np.zeros((20_000, 64), np.uint8), np.ones((20_000, 1), np.float32)
    model, feeds = make_contrib_model(
        "GatherBlockQuantized", [table, np.array([5]), scales], fed_indices=(1,)
    )
    session = qrun.Session(model, backend="numpy")
    tracemalloc.start()
    session.run(feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4


@pytest.mark.parametrize(
    "change, cause",
    [({"bits": 3}, "bits is 3"), ({"block_size": 24}, "power of two"), ({"N": 2**40}, "too large")]
    + [({"K": 69}, "A has shape"), ({"N": 18}, "B has shape")],
)
def test_inconsistent_attributes_are_rejected(change, cause):
    inputs, attributes = generate_nbits_weights(4, 32, "none")
    with pytest.raises(qrun.QrunError, match=cause):
        run_qrun(
            *make_contrib_model("MatMulNBits", [np.ones((1, K), np.float32), *inputs], **attributes | change)
        )


def test_an_index_outside_the_table_is_rejected():
    inputs = [np.zeros((4, 8), np.uint8), np.array([1, 4]), np.ones((4, 1), np.float32)]
    with pytest.raises(qrun.QrunError, match="index 4 is out of range for axis 0, which has 4 entries"):
        run_qrun(*make_contrib_model("GatherBlockQuantized", inputs, fed_indices=(1,)))


@pytest.mark.parametrize("block_size", [256, 512, 1024])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("k, with_zero_points", [(2048, False), (1100, True)])
def test_level_4_quantizes_at_most_256_activations_together(bits, block_size, k, with_zero_points):
    rng, block_count = np.random.default_rng(0), -(-k // block_size)
    weights = [generate_bytes(rng, N, block_count, block_size * bits // 8), draw_floats(rng, N, block_count)]
    weights.append(generate_bytes(rng, N, -(-block_count * bits // 8)) if with_zero_points else None)
    attributes = {"K": k, "N": N, "bits": bits, "block_size": block_size, "accuracy_level": 4}
    check_contrib_node("MatMulNBits", [draw_floats(rng, 3, k), *weights], 4e-6, **attributes)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("shape", [(0, 3, 16), (N, 0, 16), (N, 3, 0), (0, 0, 0)])
@pytest.mark.parametrize("fed_indices", [(0,), (0, 1, 2)])
def test_empty_weights_give_the_bias(shape, with_bias, fed_indices):
    rng = np.random.default_rng(0)
    a, bias = draw_floats(rng, 2, 3, K), draw_floats(rng, N) if with_bias else None
    a[0, 0, 0] = np.nan
    inputs = [a, generate_bytes(rng, *shape), draw_floats(rng, *shape[:2]), None, None, bias]
    check_contrib_node("MatMulNBits", inputs, fed_indices=fed_indices, K=K, N=N, block_size=32)


def test_empty_weights_with_a_wrong_dimension_are_rejected(backend):
    inputs = [np.ones((1, K), np.float32), np.zeros((0, 2, 16), np.uint8), np.ones(0, np.float32)]
    with pytest.raises(qrun.QrunError, match="B has shape"):
        run_qrun(*make_contrib_model("MatMulNBits", inputs, K=K, N=N, block_size=32), backend)


@pytest.mark.parametrize("gather_axis, quantize_axis", [(0, 2), (1, 1), (2, 0)])
@pytest.mark.parametrize("broadcast_axes", [(), (0,), (1,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("block_size", [0, 16])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_gather_from_float8_tensors(dtype, block_size, broadcast_axes, gather_axis, quantize_axis):
    rng, shape = np.random.default_rng(0), (20, 18, 17)
    scale_shape = [1 if axis in broadcast_axes else size for axis, size in enumerate(shape)]
    scale_shape[quantize_axis] = 2 if block_size else 1
    inputs = [
        draw_floats(rng, *shape).astype(dtype),
        np.int32([[16, 0], [-2, 3]]),
        draw_floats(rng, *scale_shape),
    ]
    attributes = {"block_size": block_size, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    check_contrib_node("GatherBlockQuantized", inputs, fed_indices=(1,), **attributes)
