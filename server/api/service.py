"""What the routes share: the models once they are ready, and the engine's tokens as seen from the event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import fastapi
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator

from model.errors import InputError
from server.api.errors import error_body, status_of
from server.api.preparing import prepare
from server.engine.engine import Engine
from server.engine.request import Completion, GenerationError, Request, Token
from server.modules.served import ModuleMetrics, ServedModel

MAX_CHOICES = 32
MAX_LOGPROBS = 20
_LONG_TEXT = 2000  # Characters. Longer prompts are tokenised off the event loop.

# Otherwise a long list of wrong items would be answered with as many errors.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


class Body(BaseModel):
    """A field that we do not know is refused by name, and "5" is not 5."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, body: Any) -> Any:
        """One is enough to refuse the body, and thousands take long to report. A null asks for nothing."""
        if not isinstance(body, dict):
            return body
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = next((key for key, value in body.items() if key not in known and value is not None), None)
        return {key: value for key, value in body.items() if key in known or key == unknown}


@dataclass
class Service:
    is_loaded: bool = False
    is_one_of_many: bool = False  # Replicas.
    device: str = ""
    engine: Engine | None = None
    no_engine: str = ""  # Why nothing generates.
    module: dict[str, Any] | None = None  # The verdict on the module that generates, or fails to.
    models: dict[str, ServedModel] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # Why other models cannot run.
    metrics: ModuleMetrics = field(default_factory=ModuleMetrics)

    @property
    def trouble(self) -> str | None:
        if not self.is_loaded:
            return "the model is still loading"
        return "the engine has stopped" if self.engine and not self.engine.loop.is_running else None

    def close(self) -> bool:
        """False if a module is still running."""
        if self.engine:
            self.engine.close()
        return all([model.worker.stop(seconds=1) for model in self.models.values()])  # noqa: C419


def ready_service(http: fastapi.Request) -> Service:
    service: Service = http.app.state.service
    if service.trouble:
        raise fastapi.HTTPException(503, service.trouble, None if service.is_loaded else {"Retry-After": "1"})
    return service


async def ready_engine(http: fastapi.Request) -> Engine:
    if not (service := ready_service(http)).engine:
        raise InputError(service.no_engine)
    return service.engine


ReadyEngine = Annotated[Engine, fastapi.Depends(ready_engine)]


async def encode(engine: Engine, prompt: str | list[int]) -> list[int]:
    if isinstance(prompt, str) and len(prompt) > _LONG_TEXT:
        return await prepare(engine.encode, prompt)
    return engine.encode(prompt)


class Call:
    """The engine's requests for one HTTP request. Creating it submits them, so bad ones fail before a reply begins."""

    def __init__(self, http: fastapi.Request, engine: Engine, requests: Sequence[Request], *, streaming: bool) -> None:
        self._http, self._streaming = http, streaming
        self._batches: asyncio.Queue[list[tuple[int, Token | GenerationError]]] = asyncio.Queue()
        self._held: list[tuple[int, Token | GenerationError]] = []
        self._event_loop = asyncio.get_running_loop()
        self.generations = engine.submit(requests, [partial(self._deliver, index) for index in range(len(requests))])
        self.completions = [Completion([]) for _ in requests]
        http.state.generations = self.generations  # The gate cancels them however the reply ends, and logs them.

    def _deliver(self, index: int, event: Token | GenerationError) -> None:
        # Waking the event loop takes a core from the kernels, so it is done only when someone is waiting.
        self._held.append((index, event))
        if self._streaming or not isinstance(event, Token) or event.finish_reason:
            batch, self._held = self._held, []
            if not self._event_loop.is_closed():
                self._event_loop.call_soon_threadsafe(self._batches.put_nowait, batch)

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Each with the index of its request."""
        unfinished = len(self.generations)
        while unfinished:
            for index, event in await self._batches.get():
                if not isinstance(event, Token):
                    raise event
                unfinished -= bool(event.finish_reason)
                self.completions[index].tokens.append(event)
                yield index, event

    async def finish(self) -> list[Completion]:
        async def drain() -> None:
            async for _ in self.tokens():
                pass

        # The body has been read, so the next message from the client can only say that it has gone.
        working, leaving = asyncio.ensure_future(drain()), asyncio.ensure_future(self._http.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise fastapi.HTTPException(499, "the client has gone")
            working.result()
            return self.completions
        finally:
            working.cancel()
            leaving.cancel()

    def event_stream(self, events: AsyncIterator[dict[str, Any] | str]) -> StreamingResponse:
        async def lines() -> AsyncIterator[str]:
            try:
                async for event in events:
                    yield f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
            except GenerationError as error:
                yield f"data: {json.dumps(error_body(self._http.scope['path'], status_of(error), str(error)))}\n\n"

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)
