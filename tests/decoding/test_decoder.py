"""`Decoder` against ONNX Runtime on the whole sequence, and against `Session.run` bit for bit."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import qrun
from qrun.decoding import Decoder
from qrun.errors import InputError, KernelError, ModelError
from tests.decoding.decoder_models import (
    CACHE_SUFFIXES,
    HEAD_SIZE,
    KV_HEAD_COUNT,
    VOCABULARY_SIZE,
    make_decoder,
)


def make_token_ids(*shape):
    return np.random.default_rng(1).integers(0, VOCABULARY_SIZE, shape)


def make_prompt_feeds(form, ids):
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if form != "genai":
        feeds["position_ids"] = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    empty = np.zeros((len(ids), KV_HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    return feeds | {f"past_key_values.{suffix}": empty for suffix in CACHE_SUFFIXES}


def compute_expected_logits(form, ids):
    """Return ONNX Runtime's logits for all of `ids` in one run, without a cache."""
    form = "genai" if form == "genai" else "optimum"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(make_decoder(form).SerializeToString(), options)
    return session.run(["logits"], make_prompt_feeds(form, ids))[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("form", ["genai", "optimum", "one_token", "merged", "no_cache"])
def test_appending_in_parts_gives_the_logits_of_the_whole_sequence(form, backend):
    ids = make_token_ids(1, 14)
    (expected,) = compute_expected_logits(form, ids)
    decoder = Decoder(make_decoder(form), backend, threads=1)
    assert_close(decoder.append_tokens(ids[0, :5]), expected[4])
    for index in (5, 6, 7):
        assert_close(decoder.append_tokens([ids[0, index]]), expected[index])
    assert_close(decoder.append_tokens(ids[0, 8:], all_positions=True), expected[8:])
    assert decoder.length == 14


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_the_cache_survives_growth_and_truncation_bit_for_bit(form):
    ids = make_token_ids(2, 300)
    model = make_decoder(form)
    expected = qrun.Session(model, threads=1).run(make_prompt_feeds(form, ids))["logits"]
    assert_close(expected, compute_expected_logits(form, ids))
    decoder = Decoder(model, threads=1)
    for stop in (20, 21, 22, 253, 254, 255, 256, 257, 300):
        actual = decoder.append_tokens(ids[:, decoder.length : stop])
        np.testing.assert_array_equal(actual, expected[:, stop - 1])
    decoder.truncate(100)
    decoder.append_tokens(ids[:, :7])
    decoder.truncate(100)
    np.testing.assert_array_equal(decoder.append_tokens(ids[:, 100:101]), expected[:, 100])
    decoder.reset()
    np.testing.assert_array_equal(decoder.append_tokens(ids[0, :20]), expected[0, 19])


@pytest.mark.parametrize("form", ["genai", "optimum", "merged"])
def test_no_launch_copies_the_past(form, tmp_path, monkeypatch):
    decoder = Decoder(make_decoder(form), threads=1)
    decoder.append_tokens(make_token_ids(9))
    monkeypatch.setenv("QRUN_DUMP_DIR", str(tmp_path))
    decoder.append_tokens([1])
    ir = "".join(path.read_text() for path in tmp_path.glob("*/ir.txt"))
    past_buffers, present_buffers = (
        re.findall(rf"= {operation}\S*\(.*\)  (\w+)", ir)
        for operation in ("CachePrefix", "Concatenate<axis=2>")
    )
    assert len(past_buffers) == len(CACHE_SUFFIXES)
    assert sorted(present_buffers) == sorted(past_buffers)


def test_the_last_logits_keep_the_dynamic_range_of_every_position():
    ids = make_token_ids(1, 9)
    model = make_decoder("optimum", quantized=True)
    expected = qrun.Session(model, backend="numpy").run(make_prompt_feeds("optimum", ids))["logits"]
    np.testing.assert_array_equal(Decoder(model, "numpy").append_tokens(ids), expected[:, -1])


def test_a_failed_call_leaves_the_sequence_unchanged(backend):
    ids = make_token_ids(1, 6)
    decoder = Decoder(make_decoder("merged"), backend, threads=1)
    decoder.append_tokens(ids[0, :5])
    with pytest.raises(KernelError, match=str(VOCABULARY_SIZE)):
        decoder.append_tokens([1, 2, VOCABULARY_SIZE])
    assert decoder.length == 5
    assert_close(decoder.append_tokens(ids[0, 5:]), compute_expected_logits("merged", ids)[0, 5])


@pytest.mark.parametrize("token_ids", [[], 3, [1.5], [[1], [1, 2]], [-1], [[1], [2]], "text"])
def test_invalid_token_ids_are_rejected(token_ids):
    decoder = Decoder(make_decoder("genai"), "numpy")
    decoder.append_tokens([1])
    with pytest.raises(InputError, match="token_ids"):
        decoder.append_tokens(token_ids)


@pytest.mark.parametrize("length", [-1, 1])
def test_truncating_outside_the_sequence_is_rejected(length):
    with pytest.raises(InputError, match="has 0 tokens"):
        Decoder(make_decoder("genai"), "numpy").truncate(length)


def test_a_model_that_is_not_a_decoder_is_rejected():
    with pytest.raises(ModelError, match="no input 'input_ids'"):
        Decoder(Path(__file__).parents[2] / "samples" / "cnn" / "model.onnx")
    model = make_decoder("optimum")
    model.graph.output.pop()
    with pytest.raises(ModelError, match="'past_key_values.1.value' is neither"):
        Decoder(model)
    model = make_decoder("optimum")
    model.graph.input[-1].type.tensor_type.shape.dim[2].dim_value = 128
    with pytest.raises(ModelError, match="dynamic position axis"):
        Decoder(model)
    model = make_decoder("optimum")
    model.graph.input[-1].type.tensor_type.shape.dim[3].dim_param = "size"
    with pytest.raises(ModelError, match="fixed head count and head size"):
        Decoder(model)
