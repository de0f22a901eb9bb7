"""Sample conversations, and what a chat template makes of them."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from server.chat.call_format import CALL_ID
from server.chat.message_shape import CallFields, Fields, MessageShape
from server.engine.sampling.grammar import TAG

SAMPLE = "SampleText"
NAME = "sample_function"
QUESTION = {"role": "user", "content": "Question"}
ANSWER = {"role": "assistant", "content": "Answer"}
_TOOL = {"name": NAME, "description": "A sample.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _TOOL}]
_UNIT = re.compile(r"<[^<>\s]*>?|\[/?[A-Z_]+\]|.", re.DOTALL)  # Texts are compared by whole tags.


class Template:
    """Renders samples with the chat template. Whatever the template refuses gives an empty text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        added = tokenizer.backend.get_added_tokens_decoder().values() if tokenizer.backend else ()
        self.vocabulary_tags: list[str] = TAG.findall(" ".join(token.content for token in added))
        self.end_tokens = [text for text in map(tokenizer.token_text, tokenizer.end_ids) if text]

    def render(
        self, messages: list[Fields], tools: list[Fields] | None = None, *, opens_reply: bool = False, **variables: Any
    ) -> str:
        try:
            return render_chat(self._tokenizer, messages, tools, add_generation_prompt=opens_reply, variables=variables)
        except InputError:
            return ""

    def reply(self, messages: list[Fields]) -> str:
        """What is written for the assistant's messages, without the frame that a plain answer has too."""
        plain = self.render([QUESTION, ANSWER | {"content": SAMPLE}], TOOLS)
        before, _, after = plain.partition(SAMPLE)
        text = self.render([QUESTION, *messages], TOOLS)
        text = text.removeprefix(common_start(text, before))
        return text.removesuffix(common_end(text, after)).strip()

    def output(self, message: Fields) -> str:
        """What the model would have written for this message: all that follows the prompt, if that is its start."""
        prompt, text = self.render([QUESTION], opens_reply=True), self.render([QUESTION, message])
        return text.removeprefix(prompt) if prompt and text.startswith(prompt) else ""


def calls(shape: MessageShape, *arguments: Fields, id: str = CALL_ID, **fields: str) -> list[Fields]:
    message = {"role": "assistant", "content": ""} | fields
    return shape.with_calls(message, [CallFields(id, NAME, each) for each in arguments])


def around(text: str, *patterns: str) -> Sequence[str] | None:
    """The texts before, between and after the patterns, if they are all there in this order."""
    match = re.fullmatch("(.*?)" + "(.*?)".join(patterns) + "(.*)", text, re.DOTALL)
    return match.groups() if match else None


def common_start(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first), _UNIT.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
