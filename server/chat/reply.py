"""Reads a model's output into the blocks of a reply: thinking, text and tool calls. Each protocol writes those out."""

import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from server.chat.argument_readers import Reader, new_reader
from server.chat.argument_syntax import ArgumentTags
from server.chat.call_format import ANY_CALL_ID, CALL_ID, CallFormat
from server.chat.sections import Layout
from server.chat.text_tools import TextReader
from server.engine.request import Token

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One part of a reply: its thinking, its text, or one tool call."""

    kind: Kind
    index: int
    name: str = ""  # A call's function.
    text: str = ""  # So far. For a call, its arguments as JSON.
    takes_text: bool = False  # Whether it is a call to a tool that takes free text, which `text` then is.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])


class Event(NamedTuple):
    """A block starts, grows by some text, or ends. Only one block is open at a time."""

    type: Literal["start", "text", "end"]
    block: Block
    text: str = ""


class Reply:
    """Builds a reply's blocks from its tokens. `parameters` has the schema of each tool that may be called."""

    def __init__(
        self,
        layout: Layout,
        formats: Sequence[CallFormat],
        parameters: Mapping[str, dict[str, Any]],
        text_tools: Collection[str],
    ) -> None:
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._splitter, self._calls = layout.new_splitter(), _CallReader(formats, parameters)
        self._has_answer, self._text_tools, self._text_reader = layout.has_answer, text_tools, TextReader()

    @property
    def has_calls(self) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == "call"

    def add(self, token: Token, *, is_constrained: bool) -> Iterator[Event]:
        """Takes one token. What looks like a call counts as one only if the grammar holds it to a schema.

        Markup is never text: a tag that the length limit cuts off is left out, and so is a call that ends before its
        arguments begin.
        """
        was_thinking, is_cut_off = self._splitter.place == "reasoning", token.finish_reason == "length"
        is_constrained |= is_cut_off and self._splitter.place != "calls"  # No grammar is told of the last token.
        parts = list(self._splitter.add(token.text))
        if token.finish_reason and not (is_cut_off and self._splitter.holds_markup):
            parts += self._splitter.add("", is_last=True)
        for section, part in parts:
            if section == "calls" and is_constrained:
                yield from self._add_to_calls(part)
            elif section == "reasoning":
                yield from self._extend("reasoning", part)
            elif self._has_answer:
                yield from self._extend("text", part)
        self.reasoning_tokens += was_thinking or self._splitter.place == "reasoning"
        if token.finish_reason and self.blocks:
            yield Event("end", self.blocks[-1])

    def _add_to_calls(self, text: str) -> Iterator[Event]:
        for name, arguments in self._calls.add(text):
            if name:
                self._text_reader = TextReader()
                yield from self._start("call", name)
            if arguments and self.blocks[-1].takes_text:
                arguments = self._text_reader.add(arguments)
            if arguments:
                yield from self._extend("call", arguments)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Event]:
        if self.blocks:
            yield Event("end", self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), name, takes_text=name in self._text_tools))
        yield Event("start", self.blocks[-1])

    def _extend(self, kind: Kind, text: str) -> Iterator[Event]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(kind)
        self.blocks[-1].text += text
        yield Event("text", self.blocks[-1], text)


class _CallReader:
    """Finds the names and arguments in calls that the grammar keeps well formed."""

    def __init__(self, formats: Sequence[CallFormat], parameters: Mapping[str, dict[str, Any]]) -> None:
        self._formats, self._parameters = formats, parameters
        self._text, self._is_first = "", True
        self._arguments: Reader | None = None

    def add(self, text: str) -> Iterator[tuple[str, str]]:
        """Gives the name of each call that starts, and more of the open call's arguments. Either may be empty."""
        self._text += text
        while self._text:
            if not self._arguments:
                if not (name := self._read_name()):
                    return
                yield name, ""
            assert self._arguments
            arguments, self._text = self._arguments.read(self._text)
            yield "", arguments
            if not self._arguments.is_complete:
                return
            self._arguments = None

    def _read_name(self) -> str | None:
        names = "|".join(map(re.escape, sorted(self._parameters, key=len, reverse=True)))
        for format in self._formats:
            lead = format.opening if self._is_first else format.between
            # The next character shows that the name and the whitespace after it are complete.
            following = r"(?=[^\w\s.:/-])" if isinstance(format.syntax, ArgumentTags) else r"(?=[({])"
            if lead is None:
                continue
            if head := re.match(rf"{_loosely(lead)}({names}){_loosely(format.middle)}{following}", self._text):
                self._text, self._is_first = self._text[head.end() :], False
                self._arguments = new_reader(format.syntax, self._parameters[head[1]])
                return head[1]
        return None


def _loosely(text: str) -> str:
    """A pattern for this text with any whitespace, and with any id in place of the sample."""
    parts = (r"\s*".join(map(re.escape, "".join(part.split()))) for part in text.split(CALL_ID))
    return r"\s*" + rf"\s*{ANY_CALL_ID}\s*".join(parts) + r"\s*"
