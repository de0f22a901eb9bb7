"""The engine's tokens as seen from the event loop, and as a stream of server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import fastapi
import pydantic_core
from fastapi.responses import StreamingResponse

from server.api.errors import failure_of
from server.api.identity import IdentifiedBody, cache_scope_of
from server.api.service import TextModel
from server.chat.reply import Event, Reply
from server.engine.request import Completion, GenerationError, Request, Token

Json = dict[str, Any]
MAY_STREAM: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # For the OpenAPI document.


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int  # Of the prompt's.
    output: int


class _Mailbox:
    """Takes events on the engine's thread, and hands them to the event loop.

    It is apart from the `Call` so that the two form no cycle with their generations. A finished request would then
    keep its grammar, whose memory the garbage collector cannot see, until the next full collection.
    """

    def __init__(self, *, streaming: bool) -> None:
        self.batches: asyncio.Queue[list[tuple[int, Token | GenerationError]]] = asyncio.Queue()
        self._held: list[tuple[int, Token | GenerationError]] = []
        self._event_loop, self._streaming = asyncio.get_running_loop(), streaming

    def deliver(self, index: int, event: Token | GenerationError) -> None:
        # Waking the event loop takes a core from the kernels, so it is done only when someone is waiting.
        self._held.append((index, event))
        if self._streaming or not isinstance(event, Token) or event.finish_reason:
            batch, self._held = self._held, []
            if not self._event_loop.is_closed():
                self._event_loop.call_soon_threadsafe(self.batches.put_nowait, batch)


class Call:
    """The engine's requests for one HTTP request.

    Creating it submits them, so that a bad one fails before the reply begins. `senders` are the parts of the body that
    may say whom it is from.
    """

    def __init__(
        self,
        http: fastapi.Request,
        model: TextModel,
        requests: Sequence[Request],
        *,
        senders: Sequence[IdentifiedBody],
        streaming: bool,
    ) -> None:
        self.model, self._path, self._mailbox = model, http.scope["path"], _Mailbox(streaming=streaming)
        http.state.model = model.name
        delivers = [partial(self._mailbox.deliver, index) for index in range(len(requests))]
        scope = cache_scope_of(http, *senders)
        requests = [replace(each, adapter=model.adapter, cache_scope=scope) for each in requests]
        self.generations = model.engine.submit(requests, delivers)
        self.completions = [Completion([]) for _ in requests]
        http.state.generations = self.generations  # The gate cancels them however the reply ends.

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Yields the tokens as they come, each with the index of its request."""
        unfinished = len(self.generations)
        while unfinished:
            for index, event in await self._mailbox.batches.get():
                if not isinstance(event, Token):
                    raise event
                unfinished -= bool(event.finish_reason)
                if self.generations[index].request.max_new_tokens:
                    self.completions[index].tokens.append(event)
                yield index, event

    async def finish(self) -> None:
        async for _ in self.tokens():
            pass

    def read(self, reply: Reply, token: Token, index: int = 0) -> list[Event]:
        """Adds a token to the reply of its request."""
        constraint = self.generations[index].constraint
        is_constrained = bool(constraint and constraint.is_engaged)
        return list(reply.add(token, is_constrained=is_constrained))

    def usage(self, choices: int = 1) -> Usage:
        """The token counts so far. A prompt counts once, however many `choices` it has."""
        firsts = self.generations[::choices]
        return Usage(
            prompt=sum(len(each.request.prompt) for each in firsts),
            cached=sum(each.sequence.reused or 0 for each in firsts),
            output=sum(len(each.tokens) for each in self.completions),
        )

    def event_stream(
        self, events: AsyncIterator[Json | str], error_event: Callable[[Json], Json] = lambda body: body
    ) -> StreamingResponse:
        """A stream of the events. A failure becomes the last, which `error_event` makes from its usual body."""

        async def ending_in_any_error() -> AsyncIterator[Json | str]:
            try:
                async for event in events:
                    yield event
            except GenerationError as error:
                yield error_event(failure_of(error, self._path).body(self._path))

        return event_reply(ending_in_any_error())


def event_reply(events: AsyncIterator[Json | str]) -> StreamingResponse:
    """A response of server-sent events. An event that has a `type` is named by it."""

    def line(event: Json | str) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse((line(each) async for each in events), media_type="text/event-stream", headers=headers)


def parsed_arguments(text: str) -> Any:
    """A call's arguments as an object, as far as they got."""
    try:
        return pydantic_core.from_json(text or "{}", allow_partial=True)  # The length limit may have cut them off.
    except ValueError:  # They are nested more deeply than the parser allows.
        return {}


def json_reply(content: Any) -> fastapi.Response:
    """A JSON response. It is ASCII, because it may repeat text of the request that UTF-8 cannot encode."""
    return fastapi.Response(json.dumps(content, separators=(",", ":")), media_type="application/json")
