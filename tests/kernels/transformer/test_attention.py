"""The com.microsoft attention operators against ONNX Runtime."""

import numpy as np
import pytest

from qrun import QrunError, Session
from tests.support.model_builder import run_qrun
from tests.support.ort_oracle import (
    assert_outputs_match,
    check_contrib_node,
    draw_floats,
    draw_quantized,
    make_contrib_model,
    run_on_both_backends,
    run_ort,
)

TOLERANCE = 4e-6
ALL_INPUTS = range(17)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_padding_mask(form, keys):
    """Return a mask for a batch of 2 with 3 queries, in which the first key is never masked."""
    raw = np.random.default_rng(1).integers(0, 2, (2, 3, keys), np.int32)
    raw[..., 0] = 1
    return {
        "ends": np.int32([keys, 2]),
        "both": np.int32([keys, 2, 0, 0]),
        "keys": raw[:, 0],
        "pairs": raw,
    }.get(form)


MASKS = ["none", "ends", "both", "keys", "pairs"]


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("past", [0, 4])
def test_attention(rng, form, past):
    x, w, bias = draw_floats(rng, 2, 3, 10), draw_floats(rng, 10, 24) / 3, draw_floats(rng, 24)
    cache = draw_floats(rng, 2, 2, 2, past, 4) if past else None
    inputs = [
        x,
        w,
        bias,
        make_padding_mask(form, past + 3),
        cache,
        None if past else draw_floats(rng, 1, 2, 3, 3),
    ]
    options = {"outputs": 2, "unidirectional": 1} if past else {"scale": 0.3, "mask_filter_value": -2.0}
    check_contrib_node("Attention", inputs, TOLERANCE, fed_indices=(0, 3, 4), num_heads=2, **options)


def test_attention_with_left_padding_and_wider_values(rng):
    inputs = [
        draw_floats(rng, 2, 3, 10),
        draw_floats(rng, 10, 28) / 3,
        draw_floats(rng, 28),
        np.int32([3, 3, 1, 2]),
    ]
    check_contrib_node("Attention", inputs, TOLERANCE, num_heads=2, qkv_hidden_sizes=[8, 8, 12])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("past", [0, 4])
def test_quantized_attention(rng, dtype, past):
    x, w = draw_quantized(rng, np.uint8, 2, 3, 10), draw_quantized(rng, dtype, 10, 24, reach=64)
    shape = (24,) if past else ()
    scales = [np.float32(0.01), np.float32(rng.random(shape) + 1) / 100]
    zero_points = [np.uint8(120), draw_quantized(rng, dtype, *shape, reach=9)]
    inputs = [x, w, draw_floats(rng, 24), *scales, make_padding_mask("keys", past + 3), *zero_points]
    if past:
        check_contrib_node(
            "QAttention",
            [*inputs, draw_floats(rng, 2, 2, 2, 4, 4)],
            TOLERANCE,
            outputs=2,
            num_heads=2,
            unidirectional=1,
        )
    else:
        check_contrib_node("QAttention", inputs, TOLERANCE, num_heads=2)


@pytest.mark.parametrize("form", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention_with_a_past(rng, form):
    inputs = [
        *draw_floats(rng, 3, 2, 3, 8),
        draw_floats(rng, 24),
        make_padding_mask(form, 7),
        draw_floats(rng, 2, 1, 3, 7),
    ]
    inputs += list(draw_floats(rng, 2, 2, 2, 4, 4))
    check_contrib_node(
        "MultiHeadAttention",
        inputs,
        TOLERANCE,
        fed_indices=ALL_INPUTS,
        outputs=3,
        num_heads=2,
        unidirectional=1,
    )


def test_cross_attention(rng):
    q, bias = draw_floats(rng, 2, 3, 8), draw_floats(rng, 28)
    inputs = [q, draw_floats(rng, 2, 5, 8), draw_floats(rng, 2, 5, 12), bias]
    check_contrib_node(
        "MultiHeadAttention", inputs, TOLERANCE, fed_indices=ALL_INPUTS, num_heads=2, scale=0.2
    )
    check_contrib_node(
        "MultiHeadAttention",
        [q, *draw_floats(rng, 2, 2, 2, 5, 4), bias[:24]],
        TOLERANCE,
        fed_indices=ALL_INPUTS,
        num_heads=2,
    )
    model, feeds = make_contrib_model(
        "MultiHeadAttention", [q, *draw_floats(rng, 2, 2, 5, 8)], outputs=4, num_heads=2
    )
    model.graph.output[3].type.tensor_type.elem_type = 1  # ONNX Runtime cannot infer the type of the scores.
    assert_outputs_match(run_on_both_backends(model, feeds), run_ort(model, feeds), TOLERANCE)


def test_packed_heads_equal_separate_ones(rng):
    """ONNX Runtime takes the packed layouts on GPUs only."""
    qkv = draw_floats(rng, 2, 3, 2, 3, 4)
    q, k, v = (qkv[:, :, :, index].reshape(2, 3, 8) for index in range(3))
    expected = run_ort(*make_contrib_model("MultiHeadAttention", [q, k, v], num_heads=2))
    for inputs in ([qkv], [q, qkv[:, :, :, 1:]]):
        assert_outputs_match(
            run_on_both_backends(*make_contrib_model("MultiHeadAttention", inputs, num_heads=2)),
            expected,
            TOLERANCE,
        )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(rng, interleaved):
    caches, ids = draw_floats(rng, 2, 12, 4), rng.integers(0, 12, (2, 3))
    for x, positions, attributes in [
        (draw_floats(rng, 2, 3, 24), ids, {}),
        (draw_floats(rng, 2, 5, 3, 8), np.array([9]), {}),
        (draw_floats(rng, 2, 3, 24), ids, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ]:
        check_contrib_node(
            "RotaryEmbedding",
            [x, positions, *caches],
            TOLERANCE,
            fed_indices=(0, 1),
            interleaved=interleaved,
            **attributes,
        )


def generate_gqa_inputs(rng, lengths, count, capacity, packed=False, size=16):
    """Return the first nine inputs of GroupQueryAttention, for 4 query heads and 2 key-value heads."""
    batch = len(lengths)
    qkv = [draw_floats(rng, batch, count, heads * size) for heads in (4, 2, 2)]
    if packed:
        qkv = [np.concatenate(qkv, 2), None, None]
    lengths = [np.int32(lengths) - 1, np.int32(max(lengths))]
    return [*qkv, *draw_floats(rng, 2, batch, 2, capacity, size), *lengths, *draw_floats(rng, 2, 20, 8) / 2]


GQA_OPTIONS = {"fed_indices": range(7), "outputs": 3, "num_heads": 4, "kv_num_heads": 2}
DECODING_STEPS = {
    "prompt": ([5, 5], 5, 0),
    "token": ([7, 7], 1, 6),
    "chunk": ([9], 3, 6),
    "unequal_lengths": ([4, 7], 1, 6),
    "buffer": ([5], 1, 12),
}


@pytest.mark.parametrize("step", DECODING_STEPS)
@pytest.mark.parametrize(
    "attributes",
    [
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "scale": 0.1},
        {"softcap": 1.5, "smooth_softmax": 1},
        {"causal": 0},
    ],
)
def test_group_query_attention(rng, step, attributes):
    inputs = generate_gqa_inputs(
        rng, *DECODING_STEPS[step], packed=len(attributes) == 1, size=32 if "scale" in attributes else 16
    )
    check_contrib_node(
        "GroupQueryAttention",
        inputs if "do_rotary" in attributes else inputs[:7],
        TOLERANCE,
        **GQA_OPTIONS,
        **attributes,
    )


@pytest.mark.parametrize("step", ["prompt", "token", "chunk", "unequal_lengths"])
def test_positions_bias_and_sinks(rng, step):
    (lengths, count, _), inputs = DECODING_STEPS[step], generate_gqa_inputs(rng, *DECODING_STEPS[step])
    inputs += [
        rng.integers(0, 20, (len(lengths), count)),
        draw_floats(rng, len(lengths), 1, count, max(lengths)),
    ]
    inputs += [draw_floats(rng, 4)]
    check_contrib_node("GroupQueryAttention", inputs, TOLERANCE, do_rotary=1, **GQA_OPTIONS)


def test_normalized_queries_and_keys(rng):
    """ONNX Runtime has this on GPUs only, so it gets the heads already normalized."""
    inputs, weights = generate_gqa_inputs(rng, *DECODING_STEPS["chunk"]), draw_floats(rng, 2, 16)
    node = make_contrib_model(
        "GroupQueryAttention", [*inputs, *[None] * 5, *weights], do_rotary=1, **GQA_OPTIONS
    )
    for index, weight in enumerate(weights):
        heads = inputs[index].reshape(-1, 16)
        inputs[index] = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 1e-6) * weight).reshape(1, 3, -1)
    expected = run_ort(*make_contrib_model("GroupQueryAttention", inputs, do_rotary=1, **GQA_OPTIONS))
    assert_outputs_match(run_on_both_backends(*node), expected, TOLERANCE)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_scores_as_an_output(rng, qk_output):
    inputs = generate_gqa_inputs(rng, *DECODING_STEPS["chunk"])[:7]
    check_contrib_node(
        "GroupQueryAttention", inputs, TOLERANCE, **GQA_OPTIONS | {"outputs": 4}, qk_output=qk_output
    )


@pytest.mark.parametrize("cached", [0, 4])
def test_tokens_that_are_padded_on_the_right(rng, cached):
    """Results for the padding are unspecified."""
    inputs = generate_gqa_inputs(rng, [cached + 5, cached + 2], 5, 12 if cached else 0)
    inputs += [None] * 7 + [np.int32([5, 2])] if cached else []
    model, feeds = make_contrib_model("GroupQueryAttention", inputs, do_rotary=1, **GQA_OPTIONS)

    def strip_padding(y, keys, values):
        return [
            y[0],
            y[1, :2],
            *(part for x in (keys, values) for part in (x[0, :, : cached + 5], x[1, :, : cached + 2])),
        ]

    assert_outputs_match(
        strip_padding(*run_on_both_backends(model, feeds)), strip_padding(*run_ort(model, feeds)), TOLERANCE
    )


@pytest.mark.parametrize("length, count, resident", [(4, 1, 4), (7, 1, 4), (9, 1, 6), (11, 4, 5), (8, 8, 5)])
def test_a_cache_of_the_size_of_the_window(rng, length, count, resident):
    attributes = {"sliding_window_cache": 1, "local_window_size": 4, "do_rotary": 1}
    model, feeds = make_contrib_model(
        "GroupQueryAttention", generate_gqa_inputs(rng, [length], count, 6), **attributes, **GQA_OPTIONS
    )
    actual, expected = (
        [y, k[:, :, :resident], v[:, :, :resident]]
        for y, k, v in (run_on_both_backends(model, feeds), run_ort(model, feeds))
    )
    assert_outputs_match(actual, expected, TOLERANCE)


@pytest.mark.parametrize("step", ["prompt", "token"])
@pytest.mark.parametrize(
    "bits, mode", [(8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_TENSOR"), (4, "PER_CHANNEL")]
)
def test_a_quantized_cache(rng, bits, mode, step):
    inputs = generate_gqa_inputs(rng, *DECODING_STEPS[step])[:7]
    inputs[1:3] = (np.rint(x * 8) / 8 for x in inputs[1:3])  # Many ties.
    inputs[3:5] = draw_quantized(
        rng,
        np.int8 if bits == 8 else np.uint8,
        2,
        *inputs[3].shape[:3],
        2 * bits,
        reach=9 if bits == 8 else 128,
    )
    scales = rng.choice(np.float32([0.25, 0.5]), (2, 1) if mode == "PER_TENSOR" else (2, 1, 2, 1, 16))
    attributes = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    check_contrib_node(
        "GroupQueryAttention", [*inputs, *[None] * 5, *scales], TOLERANCE, **attributes, **GQA_OPTIONS
    )


@pytest.mark.parametrize(
    "step, cause",
    [
        (([9], 1, 6), "require 8 cached positions, but the past holds 6"),
        (([21], 1, 20), "position 20 is outside"),
    ],
)
def test_lengths_beyond_the_caches_are_rejected(rng, step, cause):
    with pytest.raises(QrunError, match=cause):
        run_qrun(
            *make_contrib_model(
                "GroupQueryAttention", generate_gqa_inputs(rng, *step), do_rotary=1, **GQA_OPTIONS
            )
        )


def test_decoding_token_by_token_gives_the_bits_of_one_prompt(rng, backend):
    """One session sees a new cache length at every step."""
    inputs = generate_gqa_inputs(rng, [19, 19], 19, 0)
    model, feeds = make_contrib_model(
        "GroupQueryAttention", inputs, do_rotary=1, local_window_size=7, **GQA_OPTIONS
    )
    session, past, rows = Session(model, backend=backend), inputs[3:5], []
    for index in range(19):
        step = [*(x[:, index, None] for x in inputs[:3]), *past, np.int32([index] * 2), np.int32(index + 1)]
        row, *past = session.run(dict(zip(feeds, step, strict=True))).values()
        rows.append(row)
    assert_outputs_match([np.concatenate(rows, 1), *past], list(session.run(feeds).values()))


def share_cache(inputs):
    """Return `inputs` with an empty key and value, as for a layer that reads another layer's cache."""
    return [inputs[0], inputs[1][:, :0], inputs[2][:, :0], *inputs[3:]]


@pytest.mark.parametrize(
    "step", [([7, 7], 1, 7), ([9], 3, 9), ([5, 5], 5, 5), ([4, 7], 1, 7), ([5], 1, 12), ([6], 2, 12)], ids=str
)
@pytest.mark.parametrize(
    "attributes", [{}, {"do_rotary": 1}, {"local_window_size": 3, "softcap": 1.5}, {"causal": 0}], ids=str
)
def test_empty_key_and_value_read_a_shared_cache(rng, step, attributes):
    inputs = share_cache(generate_gqa_inputs(rng, *step))
    check_contrib_node(
        "GroupQueryAttention",
        inputs[: 9 if "do_rotary" in attributes else 7],
        TOLERANCE,
        **GQA_OPTIONS,
        **attributes,
    )


def test_a_shared_cache_gives_the_bits_of_the_layer_that_extends_it(rng):
    inputs = generate_gqa_inputs(rng, [9], 3, 6)
    expected = run_on_both_backends(
        *make_contrib_model("GroupQueryAttention", inputs, do_rotary=1, **GQA_OPTIONS)
    )
    inputs[3:5] = expected[1:]
    model, feeds = make_contrib_model("GroupQueryAttention", share_cache(inputs), do_rotary=1, **GQA_OPTIONS)
    timings = []
    assert_outputs_match(list(Session(model).run(feeds, timings=timings).values()), expected)
    assert {timing.backend for timing in timings} == {"native"}


@pytest.mark.parametrize("key_count, cause", [(0, "at least 9 positions"), (2, "sequence length of query")])
def test_keys_that_do_not_cover_the_new_tokens_are_rejected(rng, backend, key_count, cause):
    inputs = generate_gqa_inputs(rng, [9], 3, 6)[:7]
    inputs[1:3] = (x[:, :key_count] for x in inputs[1:3])
    with pytest.raises(QrunError, match=cause):
        run_qrun(*make_contrib_model("GroupQueryAttention", inputs, **GQA_OPTIONS), backend)
