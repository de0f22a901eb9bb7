"""What completions and chat completions share: their sampling fields, and the envelope of their replies."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Protocol

import fastapi
from fastapi.responses import JSONResponse
from pydantic import Field, field_validator

from model.errors import InputError
from model.sampling import Sampling
from server.api.preparing import prepare
from server.api.service import MAX_CHOICES, Body, Call, Penalty, RepetitionPenalty, Strings
from server.engine.engine import Engine
from server.engine.generation import Generation
from server.engine.grammar import Grammar
from server.engine.request import Request, Token

_MAX_BIASES = 1024


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # The schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    regex: str | None = None

    def compile(self, engine: Engine) -> Grammar | None:
        for name, value in (("json_schema", self.json_schema), ("regex", self.regex)):
            if (self.type == name) != (value is not None):
                raise InputError(f"response_format.{name} goes with the type {name}, and only with it")
        if self.regex is not None:
            return engine.grammars.from_regex(self.regex)
        schema = self.json_schema.value if self.json_schema else {"type": "object"}
        return None if self.type == "text" else engine.grammars.from_schema(schema)


class CommonBody(Body):
    model: str | None = None  # One model is served, whatever it is called here.
    user: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # Other servers take 0 or -1 for no limit.
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: (
        dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,12}$")], Annotated[float, Field(ge=-100, le=100)]] | None
    ) = None
    stop: str | Strings | None = None
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_reading(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"it has more than the limit of {_MAX_BIASES} entries")
        return biases

    async def grammar(self, engine: Engine) -> Grammar | None:
        return await prepare(self.response_format.compile, engine) if self.response_format else None

    def requests(self, prompt: list[int], **fields: Any) -> list[Request]:
        sampling = Sampling(
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=max(self.top_k or 0, 0) or None,
            top_p=self.top_p or 1.0,
            repetition_penalty=self.repetition_penalty or 1,
            frequency_penalty=self.frequency_penalty or 0,
            presence_penalty=self.presence_penalty or 0,
            logit_bias={int(id): bias for id, bias in (self.logit_bias or {}).items()},
        )
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        seeds = [None if self.seed is None else (self.seed + choice) % 2**64 for choice in range(self.n or 1)]
        return [
            Request(
                prompt=prompt,
                sampling=replace(sampling, seed=seed),
                stop=stop,
                ignore_eos=bool(self.ignore_eos),
                **fields,
            )
            for seed in seeds
        ]


class Choice(Protocol):
    def describe(self, generation: Generation, tokens: Sequence[Token]) -> dict[str, Any]:
        """The choice's fields for its next tokens: all of them, or in a stream one."""


def finish_reason(token: Token) -> str | None:
    return token.finish_reason and ("length" if token.finish_reason == "length" else "stop")


async def respond(
    http: fastapi.Request,
    engine: Engine,
    body: CommonBody,
    requests: list[Request],
    choices: Sequence[Choice],
    kind: str,
) -> fastapi.Response:
    call = Call(http, engine, requests, streaming=bool(body.stream))
    is_chat = kind.startswith("chat")
    envelope = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": kind + ".chunk" * (is_chat and bool(body.stream)),
        "created": int(time.time()),
        "model": engine.name,
    }

    def choice(index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        return {"index": index} | choices[index].describe(call.generations[index], tokens)

    def usage() -> dict[str, Any]:
        firsts = call.generations[:: body.n or 1]
        prompt, output = (
            sum(len(each.request.prompt) for each in firsts),
            sum(each.generated for each in call.generations),
        )
        cached = {"cached_tokens": sum(each.sequence.reused or 0 for each in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": cached,
        }

    async def events() -> AsyncIterator[dict[str, Any] | str]:
        async for index, token in call.tokens():
            yield envelope | {"choices": [choice(index, [token])]}
        if body.stream_options and body.stream_options.include_usage:
            yield envelope | {"choices": [], "usage": usage()}
        yield "[DONE]"

    if body.stream:
        return call.event_stream(events())
    completions = await call.finish()
    return JSONResponse(
        envelope
        | {"choices": [choice(*pair) for pair in enumerate(each.tokens for each in completions)], "usage": usage()}
    )
