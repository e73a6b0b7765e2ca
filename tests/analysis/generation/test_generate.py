"""`qrun generate`, against a decoding loop in ONNX Runtime and sampling in scalar Python."""

import collections
import json
import math
import random

import numpy as np
import onnx
import onnxruntime
import pytest

from qrun.analysis.generation.generate import generate
from qrun.analysis.generation.sampling import Sampler
from qrun.errors import ModelError
from qrun.report.generation import print_text_piece
from tests.decoding.decoder_models import HEAD_SIZE, KV_HEAD_COUNT, make_decoder
from tests.support.cli_runner import get_cli_error, run_cli
from tests.support.text_models import CLS_ID, SEP_ID, VOCABULARY, encode_words, save_tokenizer

PROMPT = "w3 w1 w4 w1 w5 w9 w2 w6"


def save_decoder(directory, form="optimum", adds_special_tokens=False, **files):
    save_tokenizer(directory, adds_special_tokens)
    onnx.save(make_decoder(form), directory / "model.onnx")
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory / "model.onnx"


def run_generate(model, *options, prompt=PROMPT):
    return run_cli("generate", model, "--prompt", prompt, "--backend", "numpy", "--json", *options).json


def decode_with_onnxruntime(model, token_count, select_token=np.argmax):
    """Return the new tokens. Each step runs the entire sequence, without a cache."""
    session = onnxruntime.InferenceSession(model)
    ids = encode_words(PROMPT)
    for _ in range(token_count):
        known = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "use_cache_branch": np.array([False]),
        }
        empty_cache = np.zeros((1, KV_HEAD_COUNT, 0, HEAD_SIZE), np.float32)
        feeds = {info.name: known.get(info.name, empty_cache) for info in session.get_inputs()}
        ids.append(int(select_token(session.run(["logits"], feeds)[0][0, -1])))
    return ids[-token_count:]


def sample_in_python(logits, temperature, top_p, generator):
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    nucleus = []
    for token_id in sorted(range(len(logits)), key=lambda index: -logits[index]):
        if sum(weights[index] for index in nucleus) < top_p * sum(weights):
            nucleus.append(token_id)
    nucleus.sort()
    return generator.choices(nucleus, [weights[index] for index in nucleus])[0]


@pytest.mark.parametrize("form", ["genai", "optimum", "merged", "no_cache"])
def test_greedy_tokens_equal_onnxruntime(tmp_path, form):
    model = save_decoder(tmp_path, form)
    document = run_generate(model, "--max-tokens", 10)
    assert document["token_ids"] == decode_with_onnxruntime(model, 10)
    assert document["prompt_token_ids"] == encode_words(PROMPT)
    assert document["finish_reason"] == "max_tokens"


def test_sampled_tokens_equal_scalar_sampling_on_both_backends(tmp_path, backend):
    model = save_decoder(tmp_path, "genai")
    generator = random.Random(7)
    expected = decode_with_onnxruntime(model, 12, lambda x: sample_in_python(x.tolist(), 1.5, 0.9, generator))
    result = generate(model, PROMPT, max_tokens=12, temperature=1.5, top_p=0.9, seed=7, backend=backend)
    assert result.token_ids == expected


def test_text_goes_to_stdout_and_rates_to_stderr(tmp_path):
    model = save_decoder(tmp_path)
    result = run_cli("generate", model, "--prompt", PROMPT, "--max-tokens", 6, "--backend", "numpy")
    expected = [VOCABULARY[index] for index in decode_with_onnxruntime(model, 6) if index > SEP_ID]
    assert result.stdout.split() == expected
    assert result.stderr.count("tokens/s") == 2


@pytest.mark.parametrize("file_name", ["genai_config", "generation_config", "config", "tokenizer_config"])
def test_generation_stops_at_the_end_token(tmp_path, file_name):
    tokens = decode_with_onnxruntime(save_decoder(tmp_path), 8)
    end_id = tokens[3]
    content = {
        "genai_config": {"model": {"eos_token_id": end_id}},
        "generation_config": {"eos_token_id": [99, end_id]},
        "config": {"eos_token_id": end_id},
        "tokenizer_config": {"eos_token": {"content": VOCABULARY[end_id]}},
    }[file_name]
    model = save_decoder(tmp_path, **{file_name: content})
    document = run_generate(model, "--max-tokens", 8)
    assert (document["token_ids"], document["finish_reason"]) == (tokens[: tokens.index(end_id) + 1], "eos")
    assert run_generate(model, "--max-tokens", 8, "--ignore-eos")["token_ids"] == tokens


def test_generation_stops_at_the_context_length(tmp_path):
    model = save_decoder(tmp_path, config={"max_position_embeddings": 10})
    document = run_generate(model)
    assert (len(document["token_ids"]), document["finish_reason"]) == (3, "context")
    assert "16 tokens" in get_cli_error("generate", model, "--prompt", f"{PROMPT} {PROMPT}")


@pytest.mark.parametrize("location", ["file", "config", "named"])
def test_chat_template_applies_unless_raw(tmp_path, location):
    template = (
        "{{ bos_token }} {% for message in messages %}{% generation %}{{ message.content }}"
        "{% endgeneration %}{% endfor %}{% if add_generation_prompt %} w0{% endif %}"
    )
    entry = {"file": None, "config": template, "named": [{"name": "default", "template": template}]}[location]
    config = {"bos_token": "[CLS]", "chat_template": entry}
    model = save_decoder(tmp_path, adds_special_tokens=True, tokenizer_config=config)
    if location == "file":
        (tmp_path / "chat_template.jinja").write_text(template)
    assert run_generate(model, "--max-tokens", 1, prompt="w1")["prompt_token_ids"] == [CLS_ID, 5, 4]
    raw_document = run_generate(model, "--max-tokens", 1, "--raw", prompt="w1")
    assert raw_document["prompt_token_ids"] == [CLS_ID, 5, SEP_ID]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_failing_chat_template_is_an_error(tmp_path, template, cause):
    model = save_decoder(tmp_path, tokenizer_config={"chat_template": template})
    assert cause in get_cli_error("generate", model, "--prompt", "w1")


@pytest.mark.parametrize(
    "options", [("--temperature", "nan"), ("--top-p", 0), ("--seed", -1), ("--prompt", "")]
)
def test_invalid_option_is_an_error(tmp_path, options):
    stderr = get_cli_error("generate", save_decoder(tmp_path), "--prompt", "w1", *options)
    assert options[0][2:].replace("-", "_") in stderr


def test_sampling_frequencies_follow_the_nucleus():
    sampler = Sampler(top_p=0.65)
    logits = np.log(np.float32([0.2, 0.1, 0.5, 0.2]))
    counts = collections.Counter(sampler.select_token(logits) for _ in range(2000))
    assert counts.keys() == {0, 2}
    assert counts[2] / 2000 == pytest.approx(5 / 7, abs=0.04)


def test_nan_logits_are_an_error():
    with pytest.raises(ModelError, match="nan"):
        Sampler().select_token(np.float32([1, np.nan]))


def test_control_characters_are_escaped(capsys):
    print_text_piece("a\x1b[2J\tb\n")
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n"


def test_random_functions_of_a_chat_template_are_deterministic(tmp_path):
    template = "{% for _ in range(20) %}{{ ['w1', 'w2', 'w3'] | random }} {% endfor %}{{ lipsum(2) }}"
    model = save_decoder(tmp_path, tokenizer_config={"chat_template": template})
    unknown_id = VOCABULARY.index("[UNK]")
    expected = encode_words("w1") * 20 + [unknown_id] * 5
    assert run_generate(model, "--max-tokens", 1)["prompt_token_ids"] == expected
