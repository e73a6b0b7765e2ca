"""The length limit of a text model whose position table has reserved rows, as RoBERTa's has."""

import numpy as np
import pytest
from onnx import helper

from tests.support.cli_runner import get_cli_error, make_value_info, run_cli, save_model
from tests.support.text_models import save_tokenizer


@pytest.mark.parametrize(("op_type", "limit"), [("Add", 8), ("Sub", 10)])
def test_text_is_truncated_to_the_usable_positions(tmp_path, op_type, limit):
    save_tokenizer(tmp_path)
    nodes = [
        helper.make_node("CumSum", ["attention_mask", "one"], ["counts"]),
        helper.make_node("Mul", ["counts", "attention_mask"], ["masked_counts"]),
        helper.make_node(op_type, ["masked_counts", "one"], ["positions"]),
        helper.make_node("Gather", ["position_embeddings.weight", "positions"], ["y"]),
    ]
    inputs = [make_value_info(name, np.int64, [1, "length"]) for name in ("input_ids", "attention_mask")]
    constants = {"one": np.int64(1), "position_embeddings.weight": np.ones((10, 2), np.float32)}
    model = save_model(tmp_path / "model.onnx", nodes, inputs, ["y"], constants)
    command = ("run", model, "--text", "w1 " * 20, "--backend", "numpy")
    assert f"the model's limit is {limit}." in get_cli_error(*command)
    assert run_cli(*command, "--truncate", "--save", tmp_path / "y.npy").status == 0
    assert np.load(tmp_path / "y.npy").shape == (1, limit, 2)
