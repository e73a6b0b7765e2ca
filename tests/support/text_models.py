"""A tiny tokenizer and tiny text models, with NumPy oracles."""

import json

import numpy as np
from onnx import helper

from tests.support.cli_runner import make_value_info, save_model

WORDS = [f"w{index}" for index in range(33)]
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS]
PAD_ID, CLS_ID, SEP_ID = 1, 2, 3


def save_tokenizer(directory, adds_special_tokens=True):
    """Write a word-level tokenizer that, like many real ones, pads and truncates by itself."""
    template = {"type": "BertProcessing", "cls": ["[CLS]", CLS_ID], "sep": ["[SEP]", SEP_ID]}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    content = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 6},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": PAD_ID,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [{"id": index, "content": VOCABULARY[index], **flags} for index in range(4)],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if adds_special_tokens else None,
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
            "unk_token": "[UNK]",
        },
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tokenizer.json").write_text(json.dumps(content))


def encode_words(text):
    return [VOCABULARY.index(word) for word in text.split()]


def make_sentence(rng, word_count):
    return " ".join(rng.choice(WORDS, word_count))


def save_lookup_model(path, table, output_name, length="sequence", dtype=np.int64):
    """Write a model whose output at each position is the row of `table` for its token."""
    names = ["input_ids", "attention_mask"]
    return save_model(
        path,
        [helper.make_node("Gather", ["table", "input_ids"], [output_name])],
        [make_value_info(name, dtype, ["batch", length]) for name in names],
        [make_value_info(output_name, np.float32, ["batch", length, table.shape[1]])],
        {"table": table.astype(np.float32)},
    )
