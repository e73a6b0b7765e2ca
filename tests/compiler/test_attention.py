"""Fused attention on guarded memory: bit for bit against the NumPy backend, and against float64."""

import tracemalloc

import numpy as np
import pytest

import qrun
from tests.support.model_builder import ModelBuilder, make_single_node_model

LOWEST = np.finfo(np.float32).min


def draw_floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def compute_reference(q, k, v, bias=0.0):
    """Return attention in float64, with the default scale. A row of -inf gives zeros."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    weights = np.exp(scores - np.maximum(scores.max(3, keepdims=True), -1e300))
    return weights / np.maximum(weights.sum(3, keepdims=True), 1e-300) @ v


def list_launches(model, feeds, **options):
    """Return the operators of each launch or NumPy step."""
    timings = []
    qrun.Session(model, **options).run(feeds, timings=timings)
    return [[node.op_type for node in timing.nodes] for timing in timings]


def is_chain_fused(model, feeds, **options):
    launches = list_launches(model, feeds, **options)
    return any(sum("MatMul" in operator for operator in operators) == 2 for operators in launches)


def make_attention_model(inputs, outputs=1, **attributes):
    return make_single_node_model(
        "Attention", inputs, fed_indices=range(6), outputs=outputs, opset=25, **attributes
    )


@pytest.mark.parametrize(
    ("group_size", "head_size", "value_size", "window", "lengths"),
    [
        # Each length is (queries, cached keys). Up to 8 rows per key-value head are streamed.
        (3, 64, 64, -1, [(1, 70), (1, 15), (1, 32), (1, 95)]),
        (1, 7, 5, 20, [(1, 1), (1, 50), (1, 33)]),
        (8, 20, 36, -1, [(1, 40)]),
        (3, 64, 64, -1, [(50, 3), (9, 140), (17, 16), (2, 2)]),
        (1, 7, 21, 20, [(75, 2), (30, 41), (25, 7)]),
    ],
)
def test_causal_attention_with_a_cache(
    group_size, head_size, value_size, window, lengths, assert_backends_match
):
    rng = np.random.default_rng(0)
    feed_sets = []
    for query_count, past_length in lengths:
        q = draw_floats(rng, 2, 2 * group_size, query_count, head_size)
        k, v, past_k, past_v = (
            draw_floats(rng, 2, 2, length, size)
            for length in (query_count, past_length)
            for size in (head_size, value_size)
        )
        inputs = [q, k, v, None, past_k, past_v]
        model, feeds = make_attention_model(inputs, outputs=3, is_causal=1, left_window_size=window)
        feed_sets.append(feeds)
    assert_backends_match(model, *feed_sets, threads=2)
    distance = np.arange(query_count)[:, None] + past_length - np.arange(past_length + query_count)
    bias = np.where((distance >= 0) & ((distance <= window) | (window < 0)), 0, -np.inf)
    keys, values = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    y, present_k, present_v = qrun.Session(model).run(feeds).values()
    np.testing.assert_allclose(y, compute_reference(q, keys, values, bias), atol=3e-6)
    np.testing.assert_array_equal(present_k, keys)
    np.testing.assert_array_equal(present_v, values)


@pytest.mark.parametrize("mask_form", ["band", "tensor"])
def test_masked_keys_and_values_keep_their_effect_on_the_bits(mask_form, assert_backends_match):
    rng = np.random.default_rng(1)
    q, k, v = (draw_floats(rng, 1, 6, 70, 8) for _ in range(3))
    v[0, 0, 69, 1] = np.inf  # 0 * inf is NaN, also for the queries that mask this key.
    v[0, 1, 0, 2] = np.nan
    k[0, 2, 60] = np.nan  # A masked score is replaced, so only the queries that see this key are NaN.
    q[0, 3, 5] = np.inf
    # Each visible product underflows to -0. The last value then adds +0 in head 4, and -0 in head 5.
    q[0, 4:] = 0
    v[0, 4:] = -np.finfo(np.float32).smallest_subnormal
    v[0, 4, 69] = 1
    distance = np.arange(70)[:, None] - np.arange(70)
    if mask_form == "band":
        model, feeds = make_attention_model([q, k, v], is_causal=1, left_window_size=9)
    else:
        model, feeds = make_attention_model([q, k, v, (distance >= 0) & (distance <= 9)])
    assert_backends_match(model, feeds)
    (y,) = qrun.Session(model).run(feeds)["y0"]
    assert np.isnan(y[0, :69, 1]).all()
    assert np.isnan(y[1, :, 2]).all()
    assert np.isnan(y[2]).any(1).tolist() == [False] * 60 + [True] * 10
    assert not y[4:, 3:60].any()
    assert not np.signbit(y[4, 3:60]).any()
    assert np.signbit(y[5, 3:60]).all()


def test_queries_beyond_the_window_of_every_key_give_zeros(assert_backends_match):
    rng = np.random.default_rng(2)
    q, k, v = (draw_floats(rng, 1, 1, length, 8) for length in (90, 19, 19))
    model, feeds = make_attention_model([q, k, v], left_window_size=2, right_window_size=30)
    assert_backends_match(model, feeds)
    distance = np.arange(90)[:, None] - np.arange(19)
    expected = compute_reference(q, k, v, np.where(distance <= 2, 0, -np.inf))
    np.testing.assert_allclose(qrun.Session(model).run(feeds)["y0"], expected, atol=2e-6)


def build_chain(form, rng, query_count, key_count):
    """Return a model with an exported chain of `form`, its feeds, and its float64 result."""
    builder = ModelBuilder()
    add = builder.add_node
    dtype = np.float16 if form == "float16" else np.float32
    kv_head_count = 2 if form == "repeated_heads" else 4
    arrays = [draw_floats(rng, 2, query_count, 4, 16)]
    arrays += (draw_floats(rng, 2, key_count, kv_head_count, 16) for _ in range(2))
    arrays = [x.astype(dtype) for x in arrays]
    q, k, v = (add("Transpose", builder.add_feed(x), perm=[0, 2, 1, 3]) for x in arrays)
    is_visible = np.arange(key_count) < np.array([key_count, 3]).reshape(2, 1, 1, 1)
    bias = np.where(is_visible, 0, np.finfo(dtype).min / 2).astype(dtype)
    if form == "relative_bias":
        bias = draw_floats(rng, 4, query_count, key_count)
    if form == "repeated_heads":
        expanded = (add("Expand", add("Unsqueeze", x, np.array([2])), np.array([2, 1, 1])) for x in (k, v))
        k, v = (add("Reshape", x, np.array([2, 4, -1, 16])) for x in expanded)
    if form == "merged_batch":
        q, k, v = (add("Reshape", x, np.array([8, -1, 16])) for x in (q, k, v))
    k = add("Transpose", k, perm=[0, 2, 1] if form == "merged_batch" else [0, 1, 3, 2])
    if form == "repeated_heads":  # PyTorch's scaled_dot_product_attention scales both factors.
        scores = add("MatMul", add("Mul", q, dtype(0.5)), add("Mul", k, dtype(0.5)))
    else:
        scores = add("Div", add("MatMul", q, k), dtype(4))
    if form == "where":
        scores = add("Where", builder.add_feed(is_visible), scores, LOWEST)
    elif form == "merged_batch":
        shape = add("Shape", scores)
        split_shape = add("Concat", np.array([2, 4]), add("Shape", scores, start=1), axis=0)
        scores = add(
            "Reshape", add("Add", add("Reshape", scores, split_shape), builder.add_feed(bias)), shape
        )
    else:
        scores = add("Add", scores, builder.add_feed(bias))
    probabilities = add("Softmax", scores, axis=-1)
    if form == "where":
        probabilities = add("Where", add("IsNaN", probabilities), dtype(0), probabilities)
    y = add("Reshape", add("MatMul", probabilities, v), np.array([2, 4, -1, 16]))
    expected = compute_reference(*(x.swapaxes(1, 2) for x in arrays), bias)
    return builder.build_model(y), builder.feeds, expected


@pytest.mark.parametrize("form", ["padding", "where", "relative_bias", "merged_batch", "repeated_heads"])
@pytest.mark.parametrize("lengths", [[(1, 37), (1, 18)], [(29, 41), (50, 16), (7, 150)]])
def test_an_exported_chain_is_one_launch(form, lengths, assert_backends_match):
    rng = np.random.default_rng(3)
    cases = [build_chain(form, rng, *pair) for pair in lengths]
    model, feeds, expected = cases[0]
    assert is_chain_fused(model, feeds)
    assert_backends_match(model, *(feeds for _, feeds, _ in cases))
    (actual,) = qrun.Session(model).run(feeds).values()
    np.testing.assert_allclose(actual, expected, atol=3e-6)


def test_a_chain_stays_separate_without_fusion():
    model, feeds, _ = build_chain("padding", np.random.default_rng(3), 9, 9)
    assert not is_chain_fused(model, feeds, fuse=False)


@pytest.mark.parametrize("query_count", [1, 20])
def test_a_float16_chain_keeps_its_roundings(query_count, assert_backends_match):
    model, feeds, expected = build_chain("float16", np.random.default_rng(4), query_count, 37)
    (actual,) = qrun.Session(model).run(feeds).values()
    np.testing.assert_array_equal(actual, *qrun.Session(model, backend="numpy").run(feeds).values())
    np.testing.assert_allclose(actual, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("integer_products", "dtype"), [("both", np.uint8), ("first", np.int8), ("second", np.int8)]
)
def test_a_chain_of_integer_products_is_one_launch(integer_products, dtype, assert_backends_match, isa):
    rng = np.random.default_rng(5)
    limits = np.iinfo(dtype)
    zero_point = dtype(limits.min + 3)
    feed_sets = []
    for query_count, key_count in [(9, 300), (31, 33)]:
        builder = ModelBuilder()
        add = builder.add_node
        shapes = [(2, query_count, 18), (2, 18, key_count), (2, key_count, 21)]
        arrays = [rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) for shape in shapes]
        q, k, v = map(builder.add_feed, arrays)

        def multiply(a, b, is_integer, add=add):
            if is_integer:
                return add("Cast", add("MatMulInteger", a, b, zero_point, zero_point), to=1)
            return add("MatMul", *(add("Sub", add("Cast", x, to=1), np.float32(zero_point)) for x in (a, b)))

        scores = add("Mul", multiply(q, k, integer_products != "second"), np.float32(2**-14))
        levels = add("QuantizeLinear", add("Softmax", scores, axis=-1), np.float32(1 / 252), zero_point)
        y = multiply(levels, v, integer_products != "first")
        model = builder.build_model(y)
        feed_sets.append(builder.feeds)
    assert_backends_match(model, *feed_sets)
    assert is_chain_fused(model, builder.feeds) == (isa != "neon-dot")
    (actual,) = qrun.Session(model).run(builder.feeds).values()
    q, k, v = (x.astype(np.float64) - zero_point for x in arrays)
    weights = np.exp(q @ k / 2**14)
    ratios = weights / weights.sum(2, keepdims=True) * 252
    assert np.abs(ratios % 1 - 0.5).min() > 2e-5, "float32 must round each probability as float64 does"
    np.testing.assert_array_equal(actual, np.rint(ratios) @ v)


def test_dynamically_quantized_probabilities_are_computed_once():
    builder = ModelBuilder()
    x = builder.add_feed(np.ones((20, 20), np.float32))
    probabilities = builder.add_node("Softmax", builder.add_node("MatMul", x, x))
    levels = builder.add_node("DynamicQuantizeLinear", probabilities, outputs=3)
    y = builder.add_node("MatMulInteger", levels, builder.add_feed(np.ones((20, 8), np.uint8)))
    assert not is_chain_fused(builder.build_model(y), builder.feeds)


@pytest.mark.parametrize("seed", range(12))
def test_random_row_operations_between_two_products(seed, assert_backends_match):
    rng = np.random.default_rng(seed)
    builder = ModelBuilder()
    add = builder.add_node
    rows, keys, depth, width = rng.integers(1, 30, 4).tolist()
    batch = rng.integers(1, 4, rng.integers(0, 4)).tolist()

    def draw_broadcast_shape(shape):
        return [size if rng.random() < 0.75 else 1 for size in shape[rng.integers(0, 2) :]]

    def add_matrices(*shape):
        return builder.add_feed(draw_floats(rng, *draw_broadcast_shape(batch), *shape))

    history = [add("MatMul", add_matrices(rows, depth), add_matrices(depth, keys))]
    for _ in range(rng.integers(1, 4)):
        x = history[-1]
        match rng.integers(0, 4):
            case 0:
                x = add(
                    "Mul", x, builder.add_feed(draw_floats(rng, *draw_broadcast_shape([*batch, rows, keys])))
                )
            case 1:
                operator = str(rng.choice(["ReduceMin", "ReduceMax", "ReduceMean"]))
                x = add("Sub", x, add(operator, x, np.array([rng.choice([-1, -1, -2])])))
            case 2:
                x = add("Add", add("Tanh", x), history[rng.integers(0, len(history))])
        history.append(add("Softmax", x, axis=-1) if rng.random() < 0.6 else x)
    y = add("MatMul", history[-1], add_matrices(keys, width))
    assert_backends_match(builder.build_model(y, *history[-1:] * (seed % 3 == 0)), builder.feeds)


def measure_peak_bytes(model, feeds):
    """Return the most memory that the first run of a session allocates, once its code is compiled."""
    qrun.Session(model, threads=1).run(feeds)
    session = qrun.Session(model, threads=1)
    tracemalloc.start()
    try:
        session.run(feeds)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_neither_the_scores_nor_the_causal_mask_are_stored():
    x = np.ones((1, 2, 2048, 8), np.float32)
    assert measure_peak_bytes(*make_attention_model([x, x, x], is_causal=1)) < 2048**2 // 2


def test_one_query_copies_the_past_in_the_attention_launch():
    new, past = (np.ones((1, 2, length, 16), np.float32) for length in (1, 40))
    model, feeds = make_attention_model([new, new, new, None, past, past], outputs=3)
    assert len(list_launches(model, feeds)) == 3  # The other two store the new key and the new value.


def test_an_output_view_does_not_keep_its_layer_in_memory():
    builder = ModelBuilder()
    x = builder.add_feed(np.ones((256, 1024), np.float32))
    views = []
    for _ in range(16):
        x = builder.add_node("Neg", x)
        views.append(builder.add_node("Slice", x, *np.array([[0], [1], [0]])))
    assert measure_peak_bytes(builder.build_model(*views), builder.feeds) < 6 << 20  # Each layer has 1 MiB.
