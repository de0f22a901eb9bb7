"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hloserve.checkpoints.files import reading
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def read_template(file: Path) -> str:
    """The text of a file that has a template in Jinja."""
    with reading(file):
        source = file.read_text(encoding="utf-8-sig")
    if not source.strip():
        raise InputError(f"{file} is empty")
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.message}") from error
    return source


def render_chat(
    tokenizer: Tokenizer,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None = None,
    *,
    add_generation_prompt: bool = True,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """The prompt for a conversation, with any special tokens that it needs already in it.

    `variables` are further values for the template, such as `enable_thinking`.
    """
    if not (source := tokenizer.chat_template):
        raise InputError(
            "this model has no chat template; give the server one with --chat-template, "
            "or send a prompt to /v1/completions or /generate"
        )
    conversation = {
        "messages": list(map(_as_templates_expect, messages)),
        "tools": tools,
        "add_generation_prompt": add_generation_prompt,
    }
    try:
        return _compile(source).render(
            {"documents": None, **tokenizer.template_tokens, **(variables or {})} | conversation
        )
    except Exception as error:  # A template fails in whatever way Python does on messages that it did not expect.
        raise InputError(f"the model's chat template cannot render these messages: {error}") from error


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """A message with its thinking under both names that templates have for it, and no null field but its content."""
    message = {field: value for field, value in message.items() if value is not None or field == "content"}
    reasoning = next((message[field] for field in _REASONING_FIELDS if field in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


class _GenerationTag(jinja2.ext.Extension):
    """The tag `{% generation %}`, which marks the assistant's words for training. It renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(source)
