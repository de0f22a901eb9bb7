"""Tools that take free text, as OpenAI's custom tools do. To a template the text is a function's one argument."""

import contextlib
import json
import re
from typing import Any, Literal, NamedTuple

import pydantic_core

from server.chat.lark_regex import regex_of

_ARGUMENT = "input"
_ANCHORS = re.compile(r"\A\^|(\\.)|\$\Z", re.DOTALL)  # An escaped character is matched only to be kept.


class TextInput(NamedTuple):
    """The text that a tool takes: any, or what a grammar describes."""

    syntax: Literal["lark", "regex"] | None = None
    grammar: str = ""

    def described(self) -> dict[str, Any]:
        """The function's parameters, for the prompt."""
        rules = f" It must follow this {self.syntax} grammar:\n{self.grammar.strip()}" if self.syntax else ""
        return _parameters(description=f"The tool's whole input.{rules}")

    def enforced(self) -> dict[str, Any]:
        """The function's parameters, for the reply's grammar."""
        regex = regex_of(self.grammar) if self.syntax == "lark" else _ANCHORS.sub(r"\1", self.grammar)
        return _parameters(pattern=f"^(?:{regex})$") if regex else _parameters()


def _parameters(**text: str) -> dict[str, Any]:
    properties = {_ARGUMENT: {"type": "string", **text}}
    return {"type": "object", "properties": properties, "required": [_ARGUMENT], "additionalProperties": False}


def as_arguments(text: str) -> str:
    return json.dumps({_ARGUMENT: text}, ensure_ascii=False)


class TextReader:
    """Takes the text out of a call's arguments as they arrive."""

    def __init__(self) -> None:
        self._arguments, self._length = "", 0

    def add(self, arguments: str) -> str:
        self._arguments += arguments
        text = ""
        with contextlib.suppress(ValueError):  # They may end inside an escape.
            parsed = pydantic_core.from_json(self._arguments, allow_partial="trailing-strings")
            text = parsed.get(_ARGUMENT, "")[self._length :]
        self._length += len(text)
        return text
