"""Render a Hugging Face chat template. It comes with a downloaded model, so it runs in Jinja's sandbox."""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qrun.analysis.generation.model_config import ChatTemplate
from qrun.errors import InputError

_FIXED_DATE = datetime.datetime(2025, 1, 1)
"""What a template gets as the current time, so that the tokens do not change from day to day."""
_FIXED_PLACEHOLDER_TEXT = "Lorem ipsum dolor sit amet."

# These tags mark the assistant's tokens for training, and do not change the text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def render_chat(template: ChatTemplate, prompt: str, special_tokens: Mapping[str, str]) -> str:
    """Return the text of a chat in which the user says `prompt` and the assistant is about to reply."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # Jinja's own versions use the unseeded global generator, which would change the tokens from run to run.
    environment.filters["random"] = lambda items: items[0]
    environment.globals["lipsum"] = lambda *arguments, **options: _FIXED_PLACEHOLDER_TEXT
    environment.globals.update(raise_exception=_raise_template_error, strftime_now=_FIXED_DATE.strftime)
    source = _GENERATION_TAG.sub(
        lambda match: match[1] + ("endif" if match[2] else "if true") + match[3], template.source
    )
    messages = [{"role": "user", "content": prompt}]
    try:
        return environment.from_string(source).render(
            special_tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
    except Exception as error:  # A template is a program, and can raise any exception.
        raise InputError(
            f"the chat template in {template.path} failed: {error}", "Correct it, or add --raw to skip it."
        ) from None


def _to_json(value: object, **options: Any) -> str:
    """Serialize `value` without the HTML escapes of Jinja's own filter."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
