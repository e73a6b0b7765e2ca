"""Find and load the Hugging Face tokenizer of a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.tensor_io.formats.text_parsing import read_document
from qrun.tensor_io.read import wrap_read_errors

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer, Encoding

_TOKENIZER_FILE_NAME = "tokenizer.json"
_PAD_TOKENS = ("[PAD]", "<pad>")


@dataclass(frozen=True)
class TextTokenizer:
    """A tokenizer without the padding and truncation that its file may request."""

    path: Path
    compiled: CompiledTokenizer
    pad_id: int

    def encode_text(
        self, text: str, *, add_special_tokens: bool = True, max_length: int | None = None
    ) -> Encoding:
        """Encode `text`. With `max_length`, cut it to that many tokens, special tokens included."""
        from tokenizers import Truncation

        truncation = None if max_length is None else Truncation(max_length)
        try:
            return self.compiled.encode(
                text, add_special_tokens=add_special_tokens, padding=None, truncation=truncation
            )
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{self.path} cannot encode {text[:40]!r}: {error}", "Pass UTF-8 text that it supports."
            ) from None

    def validate_token_ids(self, text_name: str, max_id: int, vocabulary_size: int | None) -> None:
        if vocabulary_size and max_id >= vocabulary_size:
            raise InputError(
                f"{text_name} has token ID {max_id}, but the model's vocabulary size is {vocabulary_size}.",
                f"{self.path} belongs to another model: pass the right one with --tokenizer.",
            )


def list_model_directories(graph: Graph) -> list[Path]:
    """Return the directories that may hold the model's companion files: its own, and the one above."""
    return [directory for path in graph.files[:1] for directory in Path(os.path.abspath(path)).parents[:2]]


def load_tokenizer(graphs: Sequence[Graph], path: Path | None = None) -> TextTokenizer:
    """Load `path`, a file or its directory. By default, load the first tokenizer near one of `graphs`."""
    from tokenizers import Tokenizer

    if path is None:
        path = _find_tokenizer_file(graphs)
    elif path.is_dir():
        path /= _TOKENIZER_FILE_NAME
    with wrap_read_errors(path):
        try:
            tokenizer = Tokenizer.from_str(read_document(path))
            compiled = tokenizer.compile()
        except ValueError as error:
            raise InputError(
                f"invalid tokenizer: {error}",
                "Pass the tokenizer.json that Hugging Face saves with the model.",
            ) from None
    if tokenizer.padding:
        return TextTokenizer(path, compiled, tokenizer.padding.pad_id)
    return TextTokenizer(path, compiled, next(filter(None, map(compiled.token_to_id, _PAD_TOKENS)), 0))


def _find_tokenizer_file(graphs: Sequence[Graph]) -> Path:
    for graph in graphs:
        for directory in list_model_directories(graph):
            if (directory / _TOKENIZER_FILE_NAME).is_file():
                return directory / _TOKENIZER_FILE_NAME
    raise InputError(
        f"there is no {_TOKENIZER_FILE_NAME} beside the model or one directory up.",
        "Pass its path with --tokenizer.",
    )
