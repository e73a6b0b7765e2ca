"""`generate`: continue a prompt token by token."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qrun.analysis.generation.model_config import ModelConfig
from qrun.analysis.generation.sampling import Sampler
from qrun.analysis.inputs.text_feeds import find_position_limit, find_table_size
from qrun.analysis.inputs.tokenizer import TextTokenizer, load_tokenizer
from qrun.decoding import Decoder
from qrun.decoding.signature import TOKEN_IDS
from qrun.errors import InputError
from qrun.float_environment import use_default_float_environment
from qrun.graph.ir import Graph
from qrun.onnx_io.load import ModelSource

DEFAULT_MAX_TOKENS = 256

type FinishReason = Literal["eos", "max_tokens", "context"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    """`token_ids` are the new tokens, with the end token if there is one. `text` omits special tokens.

    The prompt's rate includes compilation. The decode rate excludes the first step, which compiles, unless
    it is the only one, and is None if there was no step.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    uses_chat_template: bool
    prompt_tokens_per_second: float
    decode_tokens_per_second: float | None


@use_default_float_environment
def generate(
    model: ModelSource | Graph,
    prompt: str,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    raw: bool = False,
    ignore_eos: bool = False,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    backend: str = "native",
    threads: int | None = None,
    arithmetic: str = "exact",
    fuse: bool = True,
    on_text: Callable[[str], None] = lambda text: None,
) -> Generation:
    """Return the continuation of `prompt`, and pass each new piece of its text to `on_text`.

    The other arguments are the options of `qrun generate`.
    """
    if max_tokens < 1:
        raise InputError(f"max_tokens is {max_tokens}.", "Pass 1 or more.")
    sampler = Sampler(temperature, top_p, seed)
    decoder = Decoder(model, backend, threads, arithmetic, fuse)
    text_tokenizer = load_tokenizer([decoder.graph], Path(tokenizer) if tokenizer else None)
    config = ModelConfig(decoder.graph, text_tokenizer)
    template = None if raw else config.find_chat_template()
    if template:
        from qrun.analysis.generation.chat_template import render_chat

        prompt = render_chat(template, prompt, config.get_special_tokens())
    # A chat template writes the special tokens itself.
    prompt_ids = text_tokenizer.encode_text(prompt, add_special_tokens=template is None).ids
    limits = (config.find_context_length(), find_position_limit(decoder.graph))
    context_length = min(filter(None, limits), default=None)
    _validate_prompt(prompt_ids, decoder.graph, text_tokenizer, context_length)
    end_token_ids = set() if ignore_eos else config.find_end_token_ids()

    stream = text_tokenizer.compiled.decode_stream(prompt_ids, skip_special_tokens=True)
    token_ids: list[int] = []
    pieces = []
    step_seconds = []
    finish_reason: FinishReason | None = None
    while finish_reason is None:
        start = time.perf_counter()
        token_id = sampler.select_token(decoder.append_tokens(token_ids[-1:] or prompt_ids))
        step_seconds.append(time.perf_counter() - start)
        token_ids.append(token_id)
        if token_id in end_token_ids:
            finish_reason = "eos"
            break
        if piece := stream.step(token_id):
            pieces.append(piece)
            on_text(piece)
        if len(token_ids) == max_tokens:
            finish_reason = "max_tokens"
        elif decoder.length == context_length:
            finish_reason = "context"
    decode_seconds = step_seconds[2:] or step_seconds[1:]
    return Generation(
        text="".join(pieces),
        token_ids=token_ids,
        prompt_token_ids=prompt_ids,
        finish_reason=finish_reason,
        uses_chat_template=template is not None,
        prompt_tokens_per_second=len(prompt_ids) / step_seconds[0],
        decode_tokens_per_second=len(decode_seconds) / sum(decode_seconds) if decode_seconds else None,
    )


def _validate_prompt(
    prompt_ids: Sequence[int], graph: Graph, tokenizer: TextTokenizer, context_length: int | None
) -> None:
    if not prompt_ids:
        raise InputError("the prompt has no tokens.", "Pass a prompt that is not empty.")
    if context_length and len(prompt_ids) > context_length:
        raise InputError(
            f"the prompt has {len(prompt_ids):,} tokens, but the model's limit is {context_length:,}.",
            "Shorten the prompt.",
        )
    tokenizer.validate_token_ids("the prompt", max(prompt_ids), find_table_size(graph, TOKEN_IDS))
