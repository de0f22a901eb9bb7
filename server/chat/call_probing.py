"""Learns the format of a model's tool calls: from how its template writes some, or else from the tags that it has."""

import re
from collections.abc import Callable
from dataclasses import replace

from server.chat.argument_syntax import ArgumentTags, Literals
from server.chat.call_format import CallFormat, after_tag, json_objects
from server.chat.message_shape import SHAPES, Fields, MessageShape
from server.chat.samples import NAME, Template, around, calls, common_start
from server.engine.sampling.grammar import TAG

_TEXTS = {"KeyA": "ValueA", "KeyB": "ValueB"}
_MIXED = {"amount": 1, "list": [2], "text": "a b"}
_JSON = r'\{\s*"KeyA":\s*"ValueA",\s*"KeyB":\s*"ValueB"\s*\}'
_LITERALS = re.compile(
    rf"""(?P<opening>[({{])KeyA(?P<assignment> ?[:=] ?)(?P<quote>['"]|{TAG.pattern})ValueA(?P=quote)"""
    r"(?P<separator>, ?)KeyB(?P=assignment)(?P=quote)ValueB(?P=quote)(?P<closing>[)}])"
)
_CALL_WORD = re.compile("tool.?call", re.IGNORECASE)

Writer = Callable[[Fields], str]  # Gives the template's text for one call with these arguments.


def expected_shape(template: Template) -> MessageShape:
    """The first shape of a message whose calls the template writes, other than by printing Python's dictionary."""
    for shape in SHAPES:
        text = template.reply(calls(shape, _TEXTS))
        if NAME in text and "ValueA" in text and str(_TEXTS) not in text:
            return shape
    return SHAPES[0]


def written_format(template: Template, shape: MessageShape) -> CallFormat | None:
    """The format in which the template writes calls, if it writes them in a way that a `CallFormat` can describe."""

    def write(*arguments: Fields) -> str:
        return template.reply(calls(shape, *arguments))

    one, two = write(_TEXTS), write(_TEXTS, _TEXTS)
    format = _with_json(one) or _with_literals(one, write) or _with_tags(one, write)
    if not format or NAME in format.middle or not (format.opening or shape.arguments == "content"):
        return None
    # With two calls, the text is the first without its closing, then what is between, and the second.
    first, closing = one.removesuffix(format.closing), format.closing
    between, name, second = two.removeprefix(first).partition(NAME)
    if name and two.startswith(first):
        format = replace(format, between=between)
        if (name + second).startswith(one.removeprefix(format.opening)):  # A template may forget to close one call.
            closing = (name + second).removeprefix(first.removeprefix(format.opening))
    # A turn that ends in calls may have an end token of its own, which is never part of the output's text.
    for end in template.end_tokens:
        closing = closing.partition(end)[0]
    return replace(format, closing=closing)


def _with_json(text: str) -> CallFormat | None:
    parts = around(text, NAME, _JSON)
    return CallFormat(parts[0], parts[1], parts[2]) if parts else None


def _with_literals(text: str, write: Writer) -> CallFormat | None:
    found = _LITERALS.search(text)
    if not found or not (parts := around(text, NAME, re.escape(found[0]))):
        return None
    syntax = Literals(
        brackets=found["opening"] + found["closing"],
        assignment=found["assignment"],
        separator=found["separator"],
        quote_tag=found["quote"] if TAG.match(found["quote"]) else None,
        has_bare_inner_keys="{KeyB:" in write({"KeyA": {"KeyB": 1}}),
        sorts_keys=write(dict(reversed(_TEXTS.items()))) == text,
    )
    return CallFormat(parts[0], parts[1], parts[2], syntax=syntax)


def _with_tags(text: str, write: Writer) -> CallFormat | None:
    if not (parts := around(text, NAME, "KeyA", "ValueA", "KeyB", "ValueB")):
        return None
    opening, to_key, after_key, to_next_key, _, to_end = parts
    after_value = common_start(to_next_key, to_end)
    before_key = to_next_key.removeprefix(after_value)
    has_python_values = "True" in write({"KeyA": True, "KeyB": [True]})
    syntax = ArgumentTags(before_key, after_key, after_value, has_python_values)
    format = CallFormat(opening, to_key.removesuffix(before_key), to_end.removeprefix(after_value), syntax=syntax)
    is_whole = all(part.strip() for part in (before_key, after_key, after_value))
    return format if is_whole and format.write([(NAME, _MIXED)]) == write(_MIXED) else None


def described_formats(prompt: str) -> tuple[CallFormat, ...]:
    """The formats for a template that writes no calls, from the tags that its instructions to the model name."""
    tags = TAG.findall(prompt)
    opening = next((tag for tag in tags if _CALL_WORD.search(tag) and "/" not in tag), None)
    if not opening:
        return ()
    closing = next((tag for tag in tags if tag != opening and tag.replace("/", "") == opening), None)
    return after_tag(opening, closing)


def vocabulary_formats(template: Template) -> tuple[CallFormat, ...]:
    """The formats for a model that has tokens for the start and the end of calls: a list, in Python or in JSON."""
    for start in filter(_CALL_WORD.search, template.vocabulary_tags):
        if (end := start.replace("start", "end")) != start and end in template.vocabulary_tags:
            return CallFormat(f"{start}[", "", f"]{end}", ", ", Literals()), json_objects(f"{start}[", f"]{end}", ", ")
    return ()
