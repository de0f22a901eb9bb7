"""Prepares the assistant's next turn in a conversation: its prompt, its grammar, and how its output is read."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from server.chat.conversation import Conversation
from server.chat.frames import recipient_mark
from server.chat.probing import Conventions, probe
from server.chat.prompt import render_prompt
from server.chat.reply import Reply
from server.chat.reply_grammar import reply_grammar, tool_schemas
from server.chat.sections import Layout, Place
from server.engine.engine import Engine
from server.engine.request import Request
from server.engine.sampling.detokeniser import Detokeniser
from server.engine.sampling.grammar import TAG, Grammar

_PROMPT_SHARE = 7 / 8  # Of the context, for a prompt that is shortened to fit. The rest is for the reply.


class Chat:
    """An engine's chat template, with what has been learnt about it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @cached_property
    def conventions(self) -> Conventions:
        return probe(self.engine.tokenizer)

    def render(self, conversation: Conversation) -> str:
        fitting = self._shortened(conversation) if conversation.drops_oldest else conversation
        return render_prompt(self.engine.tokenizer, self.conventions, fitting)

    def count_tokens(self, conversation: Conversation) -> int:
        return len(self.engine.tokenizer.encode(self.render(conversation), add_special_tokens=False))

    def _shortened(self, conversation: Conversation) -> Conversation:
        """The conversation without as many of its oldest exchanges as it takes to fit. System messages stay."""
        messages = conversation.messages

        def starting_at(start: int) -> Conversation:
            kept = [each for index, each in enumerate(messages) if index >= start or each.role == "system"]
            return replace(conversation, messages=kept, drops_oldest=False)

        def fits(start: int) -> bool:
            return self.count_tokens(starting_at(start)) <= self.engine.limits.max_context * _PROMPT_SHARE

        starts = [0, *(index for index, each in enumerate(messages) if each.role == "user")]
        return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


class Turn:
    """The assistant's next turn.

    Creating it renders and tokenises the prompt. If it `needs_grammar`, call `compile_grammar` next.
    """

    def __init__(self, chat: Chat, conversation: Conversation) -> None:
        self._engine, self._conversation = chat.engine, conversation
        text = chat.render(conversation)
        self.prompt = chat.engine.encode(text, is_templated=True)
        self.needs_grammar = bool(conversation.tools or conversation.output_format)
        # Where the whole reply is constrained, a bare call would compete with the model's own format and with JSON.
        formats = chat.conventions.call_formats if conversation.tools else ()
        is_forced = conversation.requires_call or conversation.output_format
        self._formats = [each for each in formats if not is_forced or each.marker or each.opening == formats[0].opening]
        self._layout = self._lay_out(chat.conventions, text)
        self._grammar: Grammar | None = None
        self._schemas: dict[str, Any] = {}

    def compile_grammar(self) -> None:
        compiler = self._engine.grammars
        self._schemas = tool_schemas(compiler, self._conversation.tools)
        self._grammar = reply_grammar(compiler, self._conversation, self._layout, self._formats, self._schemas)

    def complete(self, request: Request) -> Request:
        """Adds what the conversation asks of the engine to a request for its prompt."""
        thinking, frames = self._layout.thinking, self._layout.frames
        texts = [*(thinking or ()), frames.markup if frames else "", *(each.markup for each in self._formats)]
        backend = self._engine.tokenizer.backend
        ids = map(backend.token_to_id, TAG.findall(" ".join(texts))) if backend else ()
        shown_ids = frozenset(id for id in ids if id is not None)
        return replace(request, grammar=self._grammar, shown_ids=shown_ids, steer=self._budget_keeper())

    def new_reply(self) -> Reply:
        text_tools = {tool.name for tool in self._conversation.tools if tool.text}
        return Reply(self._layout, self._formats, self._schemas, text_tools)

    def _lay_out(self, conventions: Conventions, prompt: str) -> Layout:
        """Where in its sections the reply starts, and what marks its calls."""
        conversation, thinking = self._conversation, conventions.thinking
        if conventions.frames:
            return Layout(
                start="text" if conversation.continues_last else "start",
                frames=conventions.frames,
                markers=tuple({recipient_mark(each) for each in self._formats}),
                has_answer=not conversation.requires_call,
            )
        begun = conversation.messages[-1].content if conversation.continues_last else ""
        start: Place = "text" if begun else "start"
        if thinking and (
            prompt.rstrip().endswith(thinking.opening) or begun.rfind(thinking.opening) > begun.rfind(thinking.closing)
        ):
            start = "reasoning"
        elif thinking and prompt.rstrip().endswith(thinking.closing):
            start = "after reasoning"
        markers = tuple({each.marker for each in self._formats if each.marker})
        heads = tuple(each.head(tool.name) for each in self._formats if not each.marker for tool in conversation.tools)
        if conversation.output_format:  # Inside such an answer, a marker is only a string.
            markers, heads = (), markers + heads
        if start == "text" and self._formats and (conversation.requires_call or conversation.output_format):
            start = "after reasoning"  # The grammar starts afresh, whatever the message has so far.
        return Layout(
            start=start,
            thinking=thinking,
            starts_with_space=conventions.starts_with_space and not begun and not prompt[-1:].isspace(),
            markers=markers,
            heads=heads,
            has_answer=not conversation.requires_call,
        )

    def _budget_keeper(self) -> Callable[[Sequence[int]], int | None] | None:
        """Writes the thinking's closing tag for a model that is still thinking when its budget is spent."""
        budget, tokenizer = self._conversation.thinking_budget, self._engine.tokenizer
        ending = self._layout.thinking.closing if self._layout.thinking else ""
        if frames := self._layout.frames:  # Without tools, only the answer can follow.
            ending = frames.separator + ("" if self._formats else frames.answer_header + frames.body)
        if not budget or not ending:
            return None
        closing = self._engine.grammars.vocabulary.encode(ending)
        splitter, detokeniser = self._layout.new_splitter(), Detokeniser((), keep_stop=False)
        dictated: list[int] = []

        def steer(output: Sequence[int]) -> int | None:
            text = detokeniser.add(tokenizer.token_bytes(output[-1])) if output else ""
            list(splitter.add(text))
            # Without new text, the output ends in half a character.
            if len(output) >= budget and splitter.place == "reasoning" and text and not dictated:
                dictated.extend(closing)
            return dictated.pop(0) if dictated else None

        return steer
