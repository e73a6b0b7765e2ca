"""The terminal output of `qrun generate`: the text on stdout, and the rates on stderr."""

import re
import sys

from qrun.analysis.generation.generate import Generation
from qrun.report.console import escape_text, format_quantity, print_line
from qrun.report.units import format_rate

# Control characters other than tab and line feed could move the cursor or reprogram the terminal.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FINISH_DESCRIPTIONS = {
    "eos": "the end token",
    "max_tokens": "--max-tokens",
    "context": "the model's context length",
}


def print_text_piece(text: str) -> None:
    sys.stdout.write(_CONTROL_CHARACTERS.sub(lambda match: escape_text(match[0]), text))
    sys.stdout.flush()


def print_summary(result: Generation) -> None:
    if not result.text.endswith("\n"):
        print_text_piece("\n")
    prompt = format_quantity(len(result.prompt_token_ids), "token")
    decode = format_quantity(len(result.token_ids), "token")
    if result.decode_tokens_per_second:
        decode += f", {format_rate(result.decode_tokens_per_second)} tokens/s"
    template = " with the chat template" if result.uses_chat_template else ""
    for line in (
        f"prompt: {prompt}{template}, {format_rate(result.prompt_tokens_per_second)} tokens/s",
        f"decode: {decode}, stopped at {_FINISH_DESCRIPTIONS[result.finish_reason]}",
    ):
        print_line((line, "dim"), to_stderr=True)
