"""Partial vectors, interleaving, transposes, lookup tables, and conversions that move across views."""

import numpy as np
import pytest

import qrun
from tests.support.model_builder import ModelBuilder, make_single_node_model, run_qrun
from tests.support.ort_oracle import run_ort


def draw_values(shape, dtype):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape).astype(dtype)


def count_launches(model, feeds):
    timings = []
    qrun.Session(model).run(feeds, timings=timings)
    return len(timings)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_rows_of_every_length_stay_within_their_bounds(assert_backends_match, dtype):
    builder = ModelBuilder()
    x = builder.add_feed(draw_values((3, 70), dtype))
    doubled = builder.add_node("Add", x, x)
    joined = builder.add_node("Concat", doubled, x, doubled, axis=1)
    feed_sets = [{x: draw_values((3, length), dtype)} for length in range(70, 0, -1)]
    assert_backends_match(builder.build_model(joined), *feed_sets)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("factor", [2, 3, 4, 5])
def test_few_channels_are_interleaved_and_deinterleaved(assert_backends_match, dtype, factor):
    builder = ModelBuilder()
    planar = builder.add_feed(draw_values((factor, 1100), dtype))
    packed = builder.add_feed(draw_values((1100, factor), dtype))
    model = builder.build_model(*(builder.add_node("Transpose", x) for x in (planar, packed)))
    feed_sets = [
        {planar: draw_values((factor, length), dtype), packed: draw_values((length, factor), dtype)}
        for length in (1100, 1025, 64, 19)
    ]
    assert_backends_match(model, *feed_sets)
    for actual, x in zip(run_qrun(model, builder.feeds), builder.feeds.values(), strict=True):
        np.testing.assert_array_equal(actual, x.T, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_transposes_with_partial_tiles(assert_backends_match, dtype):
    model, _ = make_single_node_model("Transpose", [np.zeros(1, dtype)])
    shapes = [(70, 21), (131, 5), (64, 16), (5, 67), (33, 9)]
    assert_backends_match(model, *({"x0": draw_values(shape, dtype)} for shape in shapes))


@pytest.mark.parametrize("byte_count", [2, 4])
def test_short_contiguous_runs_are_copied_whole(assert_backends_match, byte_count):
    x = draw_values((37, 11, byte_count), np.uint8)
    model, feeds = make_single_node_model("Transpose", [x], perm=[1, 0, 2])
    assert_backends_match(model, feeds)
    np.testing.assert_array_equal(run_qrun(model, feeds)[0], x.swapaxes(0, 1), strict=True)


@pytest.mark.parametrize("row_length", [8, 16, 256])
def test_lookup_returns_every_entry(isa, row_length):
    builder = ModelBuilder()
    x = np.arange(256, dtype=np.uint8).reshape(-1, row_length)
    name = builder.add_feed(x)
    square = builder.add_node("Mul", name, name)
    permuted = builder.add_node("Add", builder.add_node("Mul", square, np.uint8(6)), name)
    model = builder.build_model(builder.add_node("Concat", permuted, name, axis=1))
    expected = np.concatenate([x * x * np.uint8(6) + x, x], axis=1)
    np.testing.assert_array_equal(run_qrun(model, builder.feeds)[0], expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_dequantization_moves_after_views_and_gathers(assert_backends_match, dtype):
    builder = ModelBuilder()
    x = draw_values((6, 40), dtype)
    values = builder.add_node("DequantizeLinear", builder.add_feed(x), np.float32(0.25), dtype(3))
    selected = builder.add_node("Gather", values, np.array([5, 0, -2]), axis=0)
    reshaped = builder.add_node("Reshape", selected, np.array([3, 2, 20]))
    model = builder.build_model(builder.add_node("Neg", reshaped))
    assert_backends_match(model, builder.feeds)
    expected = -((x.astype(np.float32) - 3) / 4)[[5, 0, -2]].reshape(3, 2, 20)
    np.testing.assert_array_equal(run_qrun(model, builder.feeds)[0], expected, strict=True)
    assert count_launches(model, builder.feeds) == 2


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantization_moves_before_a_concatenation(assert_backends_match, dtype):
    builder = ModelBuilder()
    x = draw_values((4, 40), np.float32)
    name = builder.add_feed(x)
    joined = builder.add_node("Concat", builder.add_node("Neg", name), builder.add_node("Abs", name), axis=1)
    reshaped = builder.add_node("Reshape", joined, np.array([8, 40]))
    model = builder.build_model(builder.add_node("QuantizeLinear", reshaped, np.float32(2), dtype(3)))
    assert_backends_match(model, builder.feeds)
    limits = np.iinfo(dtype)
    expected = (np.rint(np.hstack([-x, x]).reshape(8, 40) / 2) + 3).clip(limits.min, limits.max)
    np.testing.assert_array_equal(run_qrun(model, builder.feeds)[0], expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("kernel_shape", "strides"),
    [((4, 4), (2, 2)), ((3, 3), (2, 2)), ((1, 2), (2, 3)), ((5,), (2,)), ((2, 3, 2), (2, 2, 2))],
)
def test_wide_transposed_convolution_writes_phases_in_place(assert_backends_match, kernel_shape, strides):
    rank = len(strides)
    x = draw_values((2, 3, *(4, 3, 5)[:rank]), np.float32)
    w = draw_values((3, 17, *kernel_shape), np.float32)
    inputs = [x, w, draw_values((17,), np.float32)]
    model, feeds = make_single_node_model("ConvTranspose", inputs, strides=strides, pads=[1] * 2 * rank)
    assert_backends_match(model, feeds)
    np.testing.assert_array_equal(run_qrun(model, feeds)[0], run_ort(model, feeds)[0], strict=True)
