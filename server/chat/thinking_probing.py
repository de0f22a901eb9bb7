"""Learns how a model's thinking is set apart from its answer, and how its template switches that off."""

import re
from typing import NamedTuple

from server.chat.call_format import CallFormat
from server.chat.frames import Frames
from server.chat.message_shape import MessageShape
from server.chat.samples import ANSWER, QUESTION, SAMPLE, TOOLS, Template, around, calls, common_end
from server.engine.sampling.grammar import TAG

_THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)


class ThinkingTags(NamedTuple):
    opening: str
    closing: str


def thinking_tags(template: Template, shape: MessageShape) -> ThinkingTags | None:
    """The tags that the template puts around a thought, or else a pair that it or the vocabulary names."""
    # Some templates keep only a thought that led to a call.
    for reply in ([ANSWER | {"reasoning_content": SAMPLE}], calls(shape, {}, reasoning_content=SAMPLE)):
        text = template.render([QUESTION, *reply], TOOLS if "tool_calls" in reply[0] else None)
        found = re.search(rf"({TAG.pattern}(?:[a-z]+(?=\s))?)\s*{SAMPLE}\s*{TAG.pattern}", text)
        if found and _THINKING_WORD.search(found[1]):  # Some templates frame every kind of message with the same tags.
            return ThinkingTags(found[1], found[3])
    pairs = [
        ThinkingTags(tag.replace("/", ""), tag)
        for tag in [*TAG.findall(template.source), *template.vocabulary_tags]
        if re.match(r"\W+/", tag) and _THINKING_WORD.search(tag)
    ]
    return max(pairs, key=lambda pair: pair.opening in template.source, default=None)


def reply_frames(template: Template, format: CallFormat | None) -> Frames | None:
    """The frames of a template that writes a thought, an answer and a call each as a message with a header."""
    parts = around(template.output(ANSWER | {"reasoning_content": SAMPLE}), SAMPLE, ANSWER["content"])
    answer_head = template.output(ANSWER).partition(ANSWER["content"])[0]
    if not parts or not parts[1].endswith(answer_head):
        return None
    thought_head, separator = parts[0], parts[1].removesuffix(answer_head)
    tags = TAG.findall(common_end(thought_head, answer_head))
    if not tags or not answer_head.endswith(tags[-1]) or not TAG.match(separator) or thought_head == answer_head:
        return None
    if not format or not format.middle.endswith(tags[-1]):
        return None
    return Frames(thought_head.removesuffix(tags[-1]), answer_head.removesuffix(tags[-1]), tags[-1], separator)


def off_command(template: Template, thinking: ThinkingTags | None) -> str | None:
    """A command for the user's message, such as /no_think, if only that has the template end the thinking."""

    def is_off(content: str) -> bool:
        question = QUESTION | {"content": content}
        prompt = template.render([question], opens_reply=True, enable_thinking=False, thinking=False)
        return bool(thinking and prompt.rstrip().endswith(thinking.closing))

    found = re.search(r"/no_?think\b", template.source)
    return found[0] if found and is_off(found[0]) and not is_off(QUESTION["content"]) else None
