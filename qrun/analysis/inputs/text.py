"""Load samples from text: one per string or line, or the windows of a document."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qrun.analysis.inputs.random import get_dimension_names
from qrun.analysis.inputs.samples import Sample, Samples, load_input_samples
from qrun.analysis.inputs.text_feeds import TextFeedBuilder, TokenSequence
from qrun.analysis.inputs.tokenizer import TextTokenizer, load_tokenizer
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.runtime.input_validation import validate_feeds
from qrun.tensor_io.formats.text_parsing import read_document, read_lines
from qrun.tensor_io.read import wrap_read_errors

DEFAULT_CONTEXT = 512

type _NamedTokens = tuple[str, Callable[[], TokenSequence]]


@dataclass(frozen=True)
class TextSource:
    """Text, and how to cut it into samples.

    With `is_document`, each of `texts`, or all of `file`, is cut into windows of `context` tokens. Otherwise
    each of `texts` or each line is a sample, which may exceed neither `context` nor the model's length
    unless `truncate` is set.
    """

    texts: Sequence[str] = ()
    file: Path | None = None
    tokenizer: Path | None = None
    context: int | None = None
    truncate: bool = False
    is_document: bool = False


def load_text_samples(
    graph: Graph,
    source: TextSource,
    *,
    dims: Mapping[str, int] | None = None,
    other_graphs: Sequence[Graph] = (),
    load_tensors: Callable[..., Samples] = load_input_samples,
    has_tensor_files: bool = False,
    on_note: Callable[[str], None] = lambda text: None,
) -> Samples:
    """Return the samples of `source` for `graph`. All the text is validated here, before any model runs.

    The samples also fit the limits of `other_graphs`. `load_tensors(graph, dims=...)` provides the inputs
    that do not follow from the text.
    """
    if source.texts and source.file:
        raise InputError("--text and --text-file are both set.", "Pass one of them.")
    builders = [TextFeedBuilder(graph, dims), *map(TextFeedBuilder, other_graphs)]
    tokenizer = load_tokenizer([graph, *other_graphs], source.tokenizer)
    notes: list[str] = []
    encoder = _TextEncoder(tokenizer, builders, source, notes.append)
    texts = _read_texts(source)
    named_tokens = encoder.cut_windows(texts) if source.is_document else encoder.list_samples(texts)
    for note in notes:
        on_note(note)
    tensors = _load_other_inputs(graph, builders[0], dims or {}, load_tensors, has_tensor_files)
    if tensors and len(tensors) not in (1, len(named_tokens)):
        raise InputError(
            f"the text has {len(named_tokens):,} samples, but --inputs has {len(tensors):,}.",
            "Pass the same number of samples, or one sample to use in every run.",
        )

    padded_length = builders[0].fixed_length if dims else None

    def load_sample(index: int) -> Sample:
        name, load_tokens = named_tokens[index]
        tokens = replace(load_tokens(), padded_length=padded_length)
        feeds = builders[0].build_feeds(tokens) | (tensors[index % len(tensors)].feeds if tensors else {})
        feeds = validate_feeds(graph, feeds)
        return Sample(
            name, {info.name: feeds[info.name] for info in graph.inputs if info.name in feeds}, tokens
        )

    files = [tokenizer.path, *filter(None, [source.file]), *(tensors.files if tensors else ())]
    return Samples(
        [functools.partial(load_sample, index) for index in range(len(named_tokens))], files, notes
    )


def _read_texts(source: TextSource) -> list[tuple[str, str]]:
    """Return the name and the text of each sample or document. Blank lines are not samples."""
    if source.file is None:
        return [(f"text[{index}]", text) for index, text in enumerate(source.texts)]
    with wrap_read_errors(source.file):
        if source.is_document:
            texts = [(str(source.file), read_document(source.file))]
        else:
            texts = [
                (f"{source.file}:{number}", line.rstrip())
                for number, line in enumerate(read_lines(source.file), 1)
            ]
        if any("\0" in text for _, text in texts):
            raise InputError("it contains NUL characters, so it is not UTF-8 text.", "Save it as UTF-8.")
        texts = [(name, text) for name, text in texts if text.strip()]
        if not texts:
            raise InputError("it holds no text.", "Write one sample per line.")
    return texts


def _load_other_inputs(
    graph: Graph,
    builder: TextFeedBuilder,
    dims: Mapping[str, int],
    load_tensors: Callable[..., Samples],
    has_tensor_files: bool,
) -> Samples | None:
    """Return the samples of the inputs that `builder` does not provide, or None if the model has none."""
    other_graph = replace(
        graph, inputs=tuple(info for info in graph.inputs if info.name not in builder.roles)
    )
    if has_tensor_files and not other_graph.inputs:
        raise InputError("the text provides every input, but --inputs is also set.", "Pass one of them.")
    if not other_graph.required_inputs and not has_tensor_files:
        return None
    names = {name for info in other_graph.inputs for name in get_dimension_names(info)}
    return load_tensors(other_graph, dims={name: size for name, size in dims.items() if name in names})


class _TextEncoder:
    """Encodes text within the length and vocabulary limits of every model."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        builders: Sequence[TextFeedBuilder],
        source: TextSource,
        warn: Callable[[str], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._warn = warn
        self._max_length = min(filter(None, (builder.max_length for builder in builders)), default=None)
        self._vocabulary_size = min(
            filter(None, (builder.vocabulary_size for builder in builders)), default=None
        )
        self._is_length_fixed = any(builder.fixed_length for builder in builders)
        if source.context and self._max_length and source.context > self._max_length:
            raise InputError(
                f"--context is {source.context:,}, but the model takes at most {self._max_length:,} tokens.",
                "Pass a smaller --context, or omit it.",
            )

    def list_samples(self, texts: Sequence[tuple[str, str]]) -> list[_NamedTokens]:
        """Return one sample for each of `texts`. Only the text is stored; each access encodes it."""
        limit = self._source.context or self._max_length
        truncated_count = 0
        for name, text in texts:
            token_count = len(self._encode_text(name, text).ids)
            if limit and token_count > limit:
                if not self._source.truncate:
                    limit_name = "--context" if self._source.context else "the model's limit"
                    raise InputError(
                        f"{name} has {token_count:,} tokens, but {limit_name} is {limit:,}.",
                        "Shorten the text, or add --truncate to cut it.",
                    )
                truncated_count += 1
        if truncated_count:
            self._warn(f"truncated {truncated_count:,} of {len(texts):,} samples to {limit:,} tokens.")
        max_length = limit if truncated_count else None
        return [(name, functools.partial(self._encode_text, name, text, max_length)) for name, text in texts]

    def cut_windows(self, documents: Sequence[tuple[str, str]]) -> list[_NamedTokens]:
        """Return consecutive windows of each document. A window needs 2 tokens to predict one."""
        if self._max_length == 1:
            raise InputError(
                "the model takes one token per run, so it cannot read a window of text.",
                "Export it with a dynamic sequence length.",
            )
        default_context = self._max_length if self._is_length_fixed else DEFAULT_CONTEXT
        context = self._source.context or min(filter(None, (default_context, self._max_length)))
        windows: list[_NamedTokens] = []
        for name, text in documents:
            tokens = self._encode_text(name, text)
            if len(tokens.ids) < 2:
                raise InputError(f"{name} has only 1 token.", "Pass a text of at least 2 tokens.")
            for start in range(0, len(tokens.ids) - 1, context):
                window = slice(start, min(start + context, len(tokens.ids)))
                load_tokens = functools.partial(
                    TokenSequence, tokens.ids[window], tokens.type_ids[window], tokens.pad_id
                )
                windows.append((f"{name}[{window.start}:{window.stop}]", load_tokens))
        return windows

    def _encode_text(self, name: str, text: str, max_length: int | None = None) -> TokenSequence:
        encoding = self._tokenizer.encode_text(text, max_length=max_length)
        ids = np.array(encoding.ids, np.int64)
        if not ids.size:
            raise InputError(f"{name} has no tokens.", "Pass a text that is not empty.")
        self._tokenizer.validate_token_ids(name, int(ids.max()), self._vocabulary_size)
        return TokenSequence(ids, np.array(encoding.type_ids, np.int64), self._tokenizer.pad_id, text)
