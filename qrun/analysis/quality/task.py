"""Infer what a model is for, and which output to measure, from its inputs and outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qrun.graph.index_limits import find_index_limit
from qrun.graph.ir import Graph, ValueInfo
from qrun.graph.text_inputs import classify_input_name, find_token_input, is_cache_name

type TaskName = Literal["classification", "language-model", "embedding"]

TASK_NAMES: tuple[TaskName, ...] = ("classification", "language-model", "embedding")

# Substrings of output names, in order of preference.
_SCORE_KEYWORDS = ("logit", "prob", "score")
_EMBEDDING_KEYWORDS = ("sentence_embedding", "embeds", "last_hidden", "embed", "hidden", "pooler", "feature")
# The weights of the prediction heads of BERT, DistilBERT and RoBERTa.
_MASKED_HEAD_PATTERN = re.compile(r"cls\.predictions|vocab_transform|lm_head\.dense")


@dataclass(frozen=True)
class Task:
    """A task, and the name of the model output that holds its logits or embeddings."""

    name: TaskName
    output: str


def infer_task(graph: Graph, outputs: Mapping[str, object] | None = None) -> Task | None:
    """Return the task of `graph`, or None if it is none of `TASK_NAMES`.

    `outputs` holds the results of one run, and supplies the shapes that the model does not declare.
    """
    candidates = _list_candidates(graph, outputs)
    if not candidates:
        return None
    scores = _find_by_keyword(candidates, _SCORE_KEYWORDS)
    embeddings = _find_by_keyword(candidates, _EMBEDDING_KEYWORDS)
    if _has_next_token_logits(graph, scores or candidates[0]):
        return Task("language-model", (scores or candidates[0]).name)
    if embeddings and not scores:
        return Task("embedding", embeddings.name)
    output = scores or candidates[0]
    if output.shape is None:
        return None
    if len(output.shape) == 3 and find_token_input(graph):
        return Task("classification" if scores else "embedding", output.name)
    has_class_axis_only = len(output.shape) in (1, 2)
    has_class_axis_only |= len(output.shape) > 2 and sum(size != 1 for size in output.shape[1:]) == 1
    return Task("classification", output.name) if has_class_axis_only else None


def select_task_output(graph: Graph, task_name: TaskName) -> str | None:
    """Return the name of the output to measure for `task_name`, or None if the model has no tensor output."""
    candidates = _list_candidates(graph, None)
    keywords = _EMBEDDING_KEYWORDS if task_name == "embedding" else _SCORE_KEYWORDS
    return (_find_by_keyword(candidates, keywords) or candidates[0]).name if candidates else None


def _list_candidates(graph: Graph, outputs: Mapping[str, object] | None) -> list[ValueInfo]:
    """Return the tensor outputs other than KV caches, with the shapes of `outputs` where it has them."""
    candidates = []
    for info in graph.outputs:
        if info.kind == "tensor" and not is_cache_name(info.name):
            value = (outputs or {}).get(info.name)
            candidates.append(
                ValueInfo(info.name, value.dtype, value.shape) if isinstance(value, np.ndarray) else info
            )
    return candidates


def _find_by_keyword(candidates: list[ValueInfo], keywords: tuple[str, ...]) -> ValueInfo | None:
    return next((info for keyword in keywords for info in candidates if keyword in info.name.lower()), None)


def _is_masked_language_model(graph: Graph) -> bool:
    """Return whether `graph` resembles BERT, whose logits are for each token itself and not the next one."""
    has_token_types = any(classify_input_name(info.name) == "token_types" for info in graph.inputs)
    return has_token_types or any(map(_MASKED_HEAD_PATTERN.search, graph.constants))


def _has_next_token_logits(graph: Graph, output: ValueInfo) -> bool:
    roles = {classify_input_name(info.name) for info in graph.inputs}
    if "cache" in roles and "logit" in output.name.lower():
        return True
    token_input = find_token_input(graph)
    if token_input is None or ("cache" not in roles and _is_masked_language_model(graph)):
        return False
    if output.shape is None or len(output.shape) != 3:
        return False
    return output.shape[2] == (find_index_limit(graph, token_input.name) or -1)
