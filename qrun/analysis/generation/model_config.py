"""Read what a decoder's companion files say about generation: end tokens, context and chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qrun.analysis.inputs.tokenizer import TextTokenizer, list_model_directories
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.tensor_io.formats.json import load_json
from qrun.tensor_io.formats.text_parsing import read_document
from qrun.tensor_io.read import wrap_read_errors

_CONVENTIONAL_END_TOKENS = ("<|endoftext|>", "</s>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<eos>")


@dataclass(frozen=True)
class ChatTemplate:
    path: Path
    source: str


class ModelConfig:
    """The configuration files in the model's directory, or else in the tokenizer's."""

    def __init__(self, graph: Graph, tokenizer: TextTokenizer) -> None:
        self._directories = [*list_model_directories(graph)[:1], tokenizer.path.parent]
        self._tokenizer = tokenizer
        self._tokenizer_config = self._read_object("tokenizer_config.json")
        genai_model = self._read_object("genai_config.json").get("model")
        self._model_configs = [
            genai_model if isinstance(genai_model, dict) else {},
            self._read_object("generation_config.json"),
            self._read_object("config.json"),
        ]

    def get_special_tokens(self) -> dict[str, str]:
        """Return the text of `bos_token`, `eos_token` and the others, which chat templates use."""
        entries = {**self._read_object("special_tokens_map.json"), **self._tokenizer_config}
        tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in entries.items()
            if key.endswith("_token")
        }
        return {key: value for key, value in tokens.items() if isinstance(value, str)}

    def find_end_token_ids(self) -> set[int]:
        """Return every end token that a file declares or, if none does, those with conventional names."""
        token_to_id = self._tokenizer.compiled.token_to_id
        candidates: list[object] = [token_to_id(self.get_special_tokens().get("eos_token", ""))]
        for config in self._model_configs:
            value = config.get("eos_token_id")
            candidates += value if isinstance(value, list) else [value]
        declared_ids = {value for value in candidates if isinstance(value, int)}
        return declared_ids or {
            token_id for token_id in map(token_to_id, _CONVENTIONAL_END_TOKENS) if token_id is not None
        }

    def find_context_length(self) -> int | None:
        keys = ("context_length", "max_position_embeddings", "n_positions")
        values = (config.get(key) for config in self._model_configs for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    def find_chat_template(self) -> ChatTemplate | None:
        if path := self._find_file("chat_template.jinja"):
            with wrap_read_errors(path):
                return ChatTemplate(path, read_document(path))
        for name in ("chat_template.json", "tokenizer_config.json"):
            source = self._read_object(name).get("chat_template")
            if isinstance(source, list):  # Named templates.
                entries = (entry for entry in source if isinstance(entry, dict))
                source = next(
                    (entry.get("template") for entry in entries if entry.get("name") == "default"), None
                )
            if isinstance(source, str) and (path := self._find_file(name)):
                return ChatTemplate(path, source)
        return None

    def _find_file(self, name: str) -> Path | None:
        return next(
            (directory / name for directory in self._directories if (directory / name).is_file()), None
        )

    def _read_object(self, name: str) -> Mapping[str, Any]:
        if (path := self._find_file(name)) is None:
            return {}
        with wrap_read_errors(path):
            content = load_json(path)
            if not isinstance(content, dict):
                raise InputError("it is not a JSON object.", "Restore the file that came with the model.")
        return content
