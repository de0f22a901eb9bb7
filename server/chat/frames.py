"""Replies that are a series of messages, each with a header that says whether it is a thought, an answer or a call."""

import re
from dataclasses import dataclass, replace

from server.chat.call_format import CallFormat
from server.engine.sampling.grammar import TAG


@dataclass(frozen=True)
class Frames:
    """The text around the parts of such a reply.

    It reads: `thought_header` `body` THOUGHT `separator` `answer_header` `body` ANSWER.
    """

    thought_header: str
    answer_header: str
    body: str  # The tag that ends a header.
    separator: str

    @property
    def end(self) -> str:
        """The tag that ends a message."""
        return TAG.findall(self.separator)[0]

    @property
    def markup(self) -> str:
        return self.thought_header + self.answer_header + self.body + self.separator


def channel_of(format: CallFormat) -> str:
    """The tag and the word that name a call's channel, where its header has them after the function's name."""
    found = re.match(rf"{TAG.pattern}\w+", format.middle)
    return found[0] if found else ""


def recipient_mark(format: CallFormat) -> str:
    """The start of a call's opening, such as `to=`. It is short, so that the grammar holds before the name begins."""
    found = re.match(r"\w*\W", format.opening)
    return found[0] if found else format.opening


def header_variants(format: CallFormat, frames: Frames, type_tag: str | None) -> tuple[CallFormat, ...]:
    """The ways to finish a call's header.

    Its fields come in any order, so the channel may have come before the name. The content's type may be left out, or
    have a tag of its own.
    """
    channel = channel_of(format)
    content_type = format.middle.removeprefix(channel).removesuffix(frames.body)
    types = [content_type, "", *([f" {type_tag}{content_type.strip()}"] if type_tag else [])]
    return tuple(replace(format, middle=first + second + frames.body) for first in (channel, "") for second in types)
