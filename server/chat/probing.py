"""Learns a chat template's conventions by rendering sample conversations and reading what it made of them.

A model was trained on its template's output, so the way that the template writes an earlier tool call or thought is
the way that the model will write the next. No model family is known here by name.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from server.chat.call_format import BARE, CALL_ID, COMMON, ArgumentTags, CallFormat, after_tag
from server.engine.sampling.grammar import TAG

_SAMPLE = "SampleText"
_NAME = "sample_function"
_QUESTION = {"role": "user", "content": "Question"}
_TOOL = {"name": _NAME, "description": "A sample.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_MIXED_ARGUMENTS = {"text": "a b", "number": 1, "list": ["c", 2]}
_THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)
_UNIT = re.compile(r"<[^<>\s]*>?|\[/?[A-Z_]+\]|.", re.DOTALL)  # Texts are compared by whole tags.


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a template can write, and what its model will."""

    call_formats: tuple[CallFormat, ...]  # The template's own, then variants that are accepted from the model.
    thinking: ThinkingTags | None
    writes_system: bool
    writes_later_system: bool
    writes_tools: bool
    writes_calls: bool
    writes_results: bool
    needs_short_ids: bool


def probe(tokenizer: Tokenizer) -> Conventions:
    template = _Template(tokenizer)
    system, answer = {"role": "system", "content": _SAMPLE}, {"role": "assistant", "content": "Answer"}
    call, result = _calls({}), {"name": _NAME, "tool_call_id": CALL_ID, "content": _SAMPLE}
    with_tools = template.render([_QUESTION], _TOOLS)
    written = _written_format(template, tokenizer)
    as_result, as_user = (
        template.render([_QUESTION, call if written else answer, result | {"role": role}], _TOOLS)
        for role in ("tool", "user")
    )
    formats = (written, written.without_id()) if written else _described_formats(with_tools)
    return Conventions(
        call_formats=tuple(dict.fromkeys([*formats, *(() if written else COMMON), *BARE])),
        thinking=_thinking_tags(template, tokenizer),
        writes_system=_SAMPLE in template.render([system, _QUESTION]),
        writes_later_system=_SAMPLE in template.render([_QUESTION, answer, system, _QUESTION]),
        writes_tools=bool(formats) and _NAME in with_tools,
        writes_calls=bool(written),
        # A result that looks just like a user's message would be answered as one.
        writes_results=_SAMPLE in as_result and as_result != as_user,
        needs_short_ids=bool(written) and not template.reply(_calls({}, id=f"call_{'0' * 24}")),
    )


class _Template:
    """Renders samples with the chat template. Whatever the template refuses gives an empty text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return render_chat(self._tokenizer, messages, tools, add_generation_prompt=False)
        except InputError:
            return ""

    def reply(self, message: dict[str, Any]) -> str:
        """What is written for an assistant's message, without the frame that a plain answer has too."""
        plain = self.render([_QUESTION, {"role": "assistant", "content": _SAMPLE}], _TOOLS)
        before, _, after = plain.partition(_SAMPLE)
        text = self.render([_QUESTION, message], _TOOLS)
        text = text.removeprefix(_common_start(text, before))
        return text.removesuffix(_common_end(text, after)).strip()


def _calls(*arguments: dict[str, Any], id: str = CALL_ID) -> dict[str, Any]:
    calls = [{"id": id, "type": "function", "function": {"name": _NAME, "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _written_format(template: _Template, tokenizer: Tokenizer) -> CallFormat | None:
    """The format in which the template writes calls, if it writes them in a way that a `CallFormat` can describe."""
    sample = {"KeyA": "ValueA", "KeyB": "ValueB"}
    one, two = template.reply(_calls(sample)), template.reply(_calls(sample, sample))
    if parts := _around(one, _NAME, r'\{\s*"KeyA":\s*"ValueA",\s*"KeyB":\s*"ValueB"\s*\}'):
        (opening, middle, closing), tags = parts, None
    elif parts := _around(one, _NAME, "KeyA", "ValueA", "KeyB", "ValueB"):
        opening, to_key, after_key, to_next_key, _, to_end = parts
        after_value = _common_start(to_next_key, to_end)
        tags = ArgumentTags(to_next_key.removeprefix(after_value), after_key, after_value)
        middle, closing = to_key.removesuffix(tags.before_key), to_end.removeprefix(after_value)
        predicted = CallFormat(opening, middle, closing, tags=tags).write([(_NAME, _MIXED_ARGUMENTS)])
        if not all(part.strip() for part in tags) or predicted != template.reply(_calls(_MIXED_ARGUMENTS)):
            return None
    else:
        return None
    # With two calls, the text is the first without its closing, then what is between, and the second's name.
    first = one.removesuffix(closing)
    between, second_name, _ = two.removeprefix(first).partition(_NAME)
    if not opening or _NAME in middle:
        return None
    # A turn that ends in calls may have an end token of its own, which is never part of the output's text.
    for end in filter(None, map(tokenizer.token_text, tokenizer.end_ids)):
        closing = closing.partition(end)[0]
    return CallFormat(opening, middle, closing, between if second_name and two.startswith(first) else None, tags)


def _described_formats(prompt: str) -> tuple[CallFormat, ...]:
    """The formats for a template that writes no calls, from the tags that its instructions to the model name."""
    tags = TAG.findall(prompt)
    opening = next((tag for tag in tags if re.search("tool.?call", tag, re.IGNORECASE) and "/" not in tag), None)
    if not opening:
        return ()
    closing = next((tag for tag in tags if tag != opening and tag.replace("/", "") == opening), None)
    return after_tag(opening, closing)


def _thinking_tags(template: _Template, tokenizer: Tokenizer) -> ThinkingTags | None:
    """The tags that the template puts around a thought, or else a pair that it or the vocabulary names."""
    thought = {"role": "assistant", "content": "Answer", "reasoning_content": _SAMPLE, "thinking": _SAMPLE}
    found = re.search(rf"{TAG.pattern}\s*{_SAMPLE}\s*{TAG.pattern}", template.render([_QUESTION, thought]))
    if found and _THINKING_WORD.search(found[1]):  # Some templates frame every kind of message with the same tags.
        return ThinkingTags(*found.groups())
    added = tokenizer.backend.get_added_tokens_decoder().values() if tokenizer.backend else ()
    source = str(tokenizer.chat_template)
    pairs = [
        ThinkingTags(tag.replace("/", ""), tag)
        for tag in TAG.findall(" ".join([source, *(token.content for token in added)]))
        if re.match(r"\W+/", tag) and _THINKING_WORD.search(tag)
    ]
    return max(pairs, key=lambda pair: pair.opening in source, default=None)


def _around(text: str, *patterns: str) -> Sequence[str] | None:
    """The texts before, between and after the patterns, if they are all there in this order."""
    match = re.fullmatch("(.*?)" + "(.*?)".join(patterns) + "(.*)", text, re.DOTALL)
    return match.groups() if match else None


def _common_start(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first), _UNIT.findall(second)))


def _common_end(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
