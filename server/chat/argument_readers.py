"""Turns a call's arguments into JSON as they arrive. The grammar keeps them well formed, and nothing is evaluated."""

import re
from typing import Protocol

from server.chat.argument_syntax import BARE_KEY, WORDS, ArgumentTags, Literals, as_json, raw_text
from server.engine.sampling.detokeniser import open_end
from server.engine.sampling.schemas import Schema

_JSON_WORDS = {spelling: word for word, spellings in WORDS.items() for spelling in spellings}
_SCALAR = re.compile(r"[\w.+-]+")
_KEY = re.compile(BARE_KEY)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])")
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}


class Reader(Protocol):
    is_complete: bool

    def read(self, text: str) -> tuple[str, str]:
        """More JSON, and the text that is left. That must come again, before any further text."""


def new_reader(syntax: ArgumentTags | Literals | None, schema: Schema) -> Reader:
    if isinstance(syntax, ArgumentTags):
        return _TaggedArguments(syntax, schema)
    return _Literal(syntax.quote_tag) if syntax else _JsonArguments()


class _JsonArguments:
    """Passes on a JSON object, up to its closing brace."""

    def __init__(self) -> None:
        self.is_complete = self._is_in_string = self._is_escaped = False
        self._depth = 0

    def read(self, text: str) -> tuple[str, str]:
        for end, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._is_in_string:
                self._is_escaped, self._is_in_string = character == "\\", character != '"'
            else:
                self._is_in_string = character == '"'
                self._depth += {"{": 1, "}": -1}.get(character, 0)
                if not self._depth:
                    self.is_complete = True
                    return text[:end], text[end:]
        return text, ""


class _Stepwise:
    """A reader that takes one small step after another, until the text allows no more."""

    is_complete = False

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while text and not self.is_complete:
            more, rest = self._step(text)
            written += more
            if rest == text and not more:
                break
            text = rest
        return written, text

    def _step(self, text: str) -> tuple[str, str]:
        raise NotImplementedError


class _RawText(_Stepwise):
    """Reads text without escapes as a string, and takes the `end` that follows it."""

    def __init__(self, end: str, *, is_nullable: bool = False) -> None:
        self._end, self._quote = end, '"'
        self._nulls = [word + end for word in WORDS["null"]] if is_nullable else []

    def _step(self, text: str) -> tuple[str, str]:
        for null in self._nulls:
            if text.startswith(null):
                self.is_complete = True
                return "null", text.removeprefix(null)
            if null.startswith(text):
                return "", text
        value, end, rest = text.partition(self._end)
        if not end:
            rest = open_end(text, self._end)
            value = text[: len(text) - len(rest)]
        quote, self._quote, self._nulls, self.is_complete = self._quote, "", [], bool(end)
        return quote + as_json(value)[1 : None if end else -1], rest


class _QuotedText(_Stepwise):
    """Reads a string of Python's or JSON's, from after its opening quote."""

    def __init__(self, quote: str) -> None:
        self._plain, self._quote = re.compile(rf"[^\\{quote}]+"), '"'

    def _step(self, text: str) -> tuple[str, str]:
        quote, self._quote = self._quote, ""
        if plain := self._plain.match(text):
            return quote + as_json(plain[0])[1:-1], text[plain.end() :]
        if escape := _ESCAPE.match(text):
            return quote + _json_escape(escape[1]), text[escape.end() :]
        self.is_complete = text[0] != "\\"
        return (quote + '"', text[1:]) if self.is_complete else (quote, text)


def _json_escape(code: str) -> str:
    if code[0] in 'u"\\/bfnrt':
        return f"\\{code}"
    if code[0] == "x":
        return f"\\u00{code[1:]}"
    return code if code == "'" else as_json(f"\\{code}")[1:-1]  # Python keeps the backslash of an unknown escape.


class _Literal(_Stepwise):
    """Reads one value in JSON, in Python's syntax or with tags for quotes. A list of named arguments is an object."""

    def __init__(self, quote_tag: str | None = None) -> None:
        self._quote_tag, self._is_at_key = quote_tag, False
        self._open: list[str] = []  # The brackets, as in JSON.
        self._string: Reader | None = None

    def _step(self, text: str) -> tuple[str, str]:
        if self._string:
            written, rest = self._string.read(text)
            if self._string.is_complete:
                self._string, self.is_complete = None, not self._open
            return written, rest
        if text[0].isspace():
            return "", text.lstrip()
        if self._quote_tag and text.startswith(self._quote_tag):
            self._string = _RawText(self._quote_tag)
            return "", text.removeprefix(self._quote_tag)
        if self._quote_tag and self._quote_tag.startswith(text):
            return "", text
        if text[0] in "'\"":
            self._string = _QuotedText(text[0])
            return "", text[1:]
        if word := (_KEY if self._is_at_key else _SCALAR).match(text):
            if word[0] == text:  # It may go on.
                return "", text
            self.is_complete = not self._open
            return as_json(word[0]) if self._is_at_key else _JSON_WORDS.get(word[0], word[0]), text[word.end() :]
        return self._punctuate(_PUNCTUATION.get(text[0], text[0])), text[1:]

    def _punctuate(self, mark: str) -> str:
        if mark in "{[":
            self._open.append(mark)
        elif mark in "}]":
            del self._open[-1:]
            self.is_complete = not self._open
        self._is_at_key = mark in ("{", ", ") and self._open[-1:] == ["{"]
        return mark


class _TaggedArguments(_Stepwise):
    """Turns arguments that stand between tags into a JSON object."""

    def __init__(self, tags: ArgumentTags, schema: Schema) -> None:
        self._tags, self._schema = tags, schema
        self._value: Reader | None = None
        self._separator = "{"

    def _step(self, text: str) -> tuple[str, str]:
        if not self._value:
            return self._read_key(text)
        if self._value.is_complete:  # Only a literal leaves its closing tag.
            _, end, rest = text.partition(self._tags.after_value)
            self._value = None if end else self._value
            return "", rest if end else text
        written, rest = self._value.read(text)
        if isinstance(self._value, _RawText) and self._value.is_complete:
            self._value = None
        return written, rest

    def _read_key(self, text: str) -> tuple[str, str]:
        before_key, start = self._tags.before_key.lstrip(), text.lstrip()
        if not start.startswith(before_key):
            self.is_complete = not before_key.startswith(start)
            ending = "{}" if self._separator == "{" else "}"
            return (ending if self.is_complete else ""), text
        key, is_whole, rest = start.removeprefix(before_key).partition(self._tags.after_key)
        if not is_whole:
            return "", text
        raw = raw_text(self._schema.get("properties", {}).get(key), self._schema)
        self._value = _RawText(self._tags.after_value, is_nullable=raw[1]) if raw else _Literal()
        member, self._separator = f"{self._separator}{as_json(key)}: ", ", "
        return member, rest
