"""The task and the output that a model's signature implies."""

import numpy as np
import pytest

from qrun.analysis.quality.task import Task, infer_task
from qrun.graph.ir import Graph, Node, ValueInfo

TOKENS = ["input_ids", "attention_mask"]


def make_graph(input_names, output_shapes, table_name="table"):
    """Return a graph with a vocabulary of 50 tokens. Only its signature and its table lookup matter."""
    lookup = Node("lookup", "Gather", (table_name, input_names[0]), ("embedded",))
    dtype = np.dtype(np.float32 if input_names == ["image"] else np.int64)
    inputs = tuple(ValueInfo(name, dtype) for name in input_names)
    outputs = tuple(ValueInfo(name, None, shape) for name, shape in output_shapes.items())
    return Graph((lookup,), inputs, outputs, {table_name: np.zeros((50, 4))})


@pytest.mark.parametrize(
    ("input_names", "output_shapes", "expected"),
    [
        (["image"], {"y": (1, 10)}, Task("classification", "y")),
        (["image"], {"y": ("n", 10, 1, 1)}, Task("classification", "y")),
        (["image"], {"features": (1, 64), "logits": (1, 10)}, Task("classification", "logits")),
        (["image"], {"image_embeds": (1, 64)}, Task("embedding", "image_embeds")),
        (["image"], {"boxes": (1, 84, 8400)}, None),
        (TOKENS, {"logits": ("n", 2)}, Task("classification", "logits")),
        (TOKENS, {"641": (1, 64, 4)}, Task("embedding", "641")),
        (
            TOKENS,
            {"token_embeddings": (1, "t", 4), "sentence_embedding": (1, 4)},
            Task("embedding", "sentence_embedding"),
        ),
        (TOKENS, {"y": (1, "t", 50)}, Task("language-model", "y")),
        ([*TOKENS, "past.0.key"], {"present.0.key": None, "logits": None}, Task("language-model", "logits")),
        ([*TOKENS, "token_type_ids"], {"logits": (1, "t", 50)}, Task("classification", "logits")),
    ],
)
def test_task_follows_from_the_signature(input_names, output_shapes, expected):
    assert infer_task(make_graph(input_names, output_shapes)) == expected


def test_masked_language_model_has_no_perplexity():
    graph = make_graph(TOKENS, {"logits": (1, "t", 50)}, "vocab_transform.bias")
    assert infer_task(graph).name == "classification"


def test_results_supply_undeclared_shapes():
    graph = make_graph(["image"], {"y": None})
    assert infer_task(graph) is None
    assert infer_task(graph, {"y": np.zeros((1, 10))}) == Task("classification", "y")
