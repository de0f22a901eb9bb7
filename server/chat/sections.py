"""Splits a model's output, as it arrives, into its thinking, its answer and its tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from server.chat.frames import Frames
from server.chat.thinking_probing import ThinkingTags
from server.engine.sampling.detokeniser import open_end
from server.engine.sampling.grammar import TAG, Trigger

Section = Literal["reasoning", "text", "calls"]
Place = Literal["start", "reasoning", "after reasoning", "text", "calls"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the sections of one reply can be told apart."""

    start: Place = "start"  # The prompt may have opened the thinking, or the answer.
    thinking: ThinkingTags | None = None
    frames: Frames | None = None
    starts_with_space: bool = False  # Whether the model's first whitespace is markup.
    markers: tuple[
        str, ...
    ] = ()  # Each starts the calls, wherever it stands in the answer, or with frames in a header.
    heads: tuple[str, ...] = ()  # Each does so only at the answer's start. They are compared without whitespace.
    has_answer: bool = True  # If not, the grammar allows only calls after the thinking.

    def new_splitter(self) -> "Splitter":
        return FrameSplitter(self, self.frames) if self.frames else Splitter(self)

    def new_trigger(self) -> Trigger:
        splitter = self.new_splitter()
        return lambda text: dict(splitter.add(text)).get("calls")


class Splitter:
    """Assigns streamed text to its section, and drops the thinking's tags.

    It holds back only what may turn out to be a tag, or the whitespace beside one.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._held, self._has_thought = layout, "", False
        self.place = layout.start

    def add(self, text: str, *, is_last: bool = False) -> Iterator[tuple[Section, str]]:
        self._held += text
        if self.place == "start":
            self._look_for_thinking(is_last)
        if self.place == "reasoning" and (thought := self._read_thinking(is_last)):
            yield "reasoning", thought
        if self.place == "after reasoning":
            self._held = self._held.lstrip()
            self._look_for_calls(is_last)
        if self.place == "text" and (answer := self._read_answer(is_last)):
            yield "text", answer
        if self.place == "calls" and self._held:
            calls, self._held = self._held, ""
            yield "calls", calls

    @property
    def holds_markup(self) -> bool:
        """Whether the text so far ends in what may be the start of a tag or of a call."""
        return bool(self._held.strip())

    def _look_for_thinking(self, is_last: bool) -> None:
        thinking, text = self._layout.thinking, self._held.lstrip()
        if self._layout.starts_with_space:
            self._held = text
        if thinking and text.startswith(thinking.opening):
            self.place, self._held = "reasoning", text.removeprefix(thinking.opening)
        elif is_last or not (thinking and thinking.opening.startswith(text)):
            self._look_for_calls(is_last)

    def _look_for_calls(self, is_last: bool) -> None:
        heads, text = self._layout.heads, "".join(self._held.split())
        if text.startswith(heads):
            self.place, self._held = "calls", self._held.lstrip()
        elif is_last or not (any(head.startswith(text) for head in heads) or not self._held):
            self.place = "text"

    def _read_thinking(self, is_last: bool) -> str:
        assert self._layout.thinking
        closing = self._layout.thinking.closing
        thought, tag = self._read_until((closing,), is_last)
        if tag:
            self.place, self._held = "after reasoning", self._held.removeprefix(closing)
        thought = thought if self._has_thought else thought.lstrip()
        self._has_thought = self._has_thought or bool(thought)
        return thought

    def _read_answer(self, is_last: bool) -> str:
        answer, tag = self._read_until(self._layout.markers, is_last)
        if tag:
            self.place = "calls"
        return answer

    def _read_until(self, tags: tuple[str, ...], is_last: bool) -> tuple[str, bool]:
        """Takes the text that surely comes before any of the tags, and says whether one is next."""
        text = self._held
        if places := [text.find(tag) for tag in tags if tag in text]:
            self._held = text[min(places) :]
            return text[: min(places)].rstrip(), True
        end = len(text)
        if tags and not is_last:
            end = len(text[: end - max(len(open_end(text, tag)) for tag in tags)].rstrip())
        self._held = text[end:]
        return text[:end], False


class FrameSplitter(Splitter):
    """Splits a reply that is a series of messages, and drops their headers. At "start", it is in a header."""

    def __init__(self, layout: Layout, frames: Frames) -> None:
        super().__init__(layout)
        self._frames, self._gap = frames, ""
        self._last: Section | None = None

    def add(self, text: str, *, is_last: bool = False) -> Iterator[tuple[Section, str]]:
        self._held += text
        while self.place != "calls":
            if self.place == "start" and not self._read_header(is_last):
                return
            if self.place in ("reasoning", "text"):
                section: Section = "reasoning" if self.place == "reasoning" else "text"
                body, has_ended = self._read_until((self._frames.end,), is_last)
                if body:
                    gap, self._gap = self._gap if section == self._last else "", ""
                    self._last = section
                    yield section, gap + body
                if not has_ended:
                    return
                self.place, self._gap = "start", "\n\n"
        if self._held:
            calls, self._held = self._held, ""
            yield "calls", calls

    def _read_header(self, is_last: bool) -> bool:
        """Leaves the header if what follows it is known, and says whether it did."""
        header, body, rest = self._held.partition(self._frames.body)
        start = header.lstrip()
        if places := [header.find(each) for each in self._layout.markers if each in header]:
            self.place, self._held = "calls", self._held[min(places) :]
        elif body:
            self.place, self._held = "reasoning" if self._frames.thought_header in header else "text", rest
        elif not TAG.match(start):  # A model that leaves out the header is answering.
            leads = (self._frames.thought_header, self._frames.answer_header, self._frames.end, *self._layout.markers)
            if is_last or not any(each.lstrip().startswith(start) for each in leads):
                self.place = "text"
        return self.place != "start"
