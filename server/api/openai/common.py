"""What completions and chat completions share: some fields, and the envelope of their replies."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal, Protocol

import fastapi
from pydantic import Field

from hloserve.checkpoints.tokenizer import Tokenizer
from server.api.body import MAX_CHOICES, Body, Items
from server.api.call import Call, Json, json_reply
from server.api.errors import FieldError
from server.api.preparing import TEXTS
from server.api.sampling_body import SamplingBody
from server.chat.conversation import OutputFormat
from server.engine.engine import Engine
from server.engine.request import Request, Token

TokenLimit = Annotated[int, Field(ge=-1)]  # 0 only scores the prompt, and -1 fills the context.


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: NamedSchema | None = None
    regex: str | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")  # Where llama-server takes it,
    hub_value: dict[str, Any] | None = Field(None, alias="value")  # and where huggingface_hub moves it.

    def output_format(self) -> OutputFormat | None:
        schema = self.json_schema.value if self.json_schema else self.value or self.hub_value
        has_schema = self.json_schema is not None or schema is not None
        if (self.type == "regex") != (self.regex is not None):
            raise FieldError("response_format", "response_format.regex goes with the type regex, and only with it")
        if self.type != "json_object" and (self.type == "json_schema") != has_schema:
            raise FieldError("response_format", "response_format.json_schema goes with the type json_schema")
        if self.type == "text":
            return None
        is_strict = bool(self.json_schema and self.json_schema.strict)
        return OutputFormat({"type": "object"} if schema is None else schema, self.regex, is_strict)


class CommonBody(SamplingBody):
    max_tokens: TokenLimit | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: str | Items[str] | None = None
    include_stop_str_in_output: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    def output_format(self) -> OutputFormat | None:
        return self.response_format.output_format() if self.response_format else None

    def requests(self, engine: Engine, prompt: list[int], default: int | None = None, **fields: Any) -> list[Request]:
        """The engine's request for each choice. `default` is the protocol's limit if the client gives none."""
        limit = self.token_limit()
        if limit is None:
            limit = engine.default_length(prompt, default, self.min_tokens)
        elif limit == -1:
            limit = engine.length_that_fits(prompt)
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        fields |= {"max_new_tokens": limit, "stop": stop, "keep_stop": bool(self.include_stop_str_in_output)}
        return [self.request(engine, prompt, choice=choice, **fields) for choice in range(self.n or 1)]

    def token_limit(self) -> int | None:
        return self.max_tokens


class Choice(Protocol):
    @property
    def reasoning_tokens(self) -> int: ...

    def describe(self, call: Call, index: int, tokens: Sequence[Token]) -> Json:
        """The choice's fields for its next tokens: all of them, or in a stream one."""


def finish_reason(token: Token) -> str | None:
    return token.finish_reason and ("length" if token.finish_reason == "length" else "stop")


def token_name(tokenizer: Tokenizer, id: int) -> str:
    """A token's text. Parts of a character would all read as U+FFFD, so they are written as their bytes."""
    piece = tokenizer.token_bytes(id)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


async def respond(
    call: Call, body: CommonBody, choices: Sequence[Choice], *, id_prefix: str, kind: str, opening: Json | None = None
) -> fastapi.Response:
    """The reply to a completion or a chat completion, whole or streamed.

    A stream's choices begin with any `opening`.
    """
    envelope = {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": call.model.name,
    }
    options = body.stream_options or StreamOptions()

    def choice(index: int, tokens: Sequence[Token]) -> Json:
        return {"index": index} | choices[index].describe(call, index, tokens)

    def usage() -> Json:
        counts = call.usage(body.n or 1)
        fields = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.output,
            "total_tokens": counts.prompt + counts.output,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in choices)},
        }
        return {"usage": fields}

    def chunk(choice: Json) -> Json:
        return envelope | {"choices": [choice]} | (usage() if options.continuous_usage_stats else {})

    async def events() -> AsyncIterator[Json | str]:
        if opening:
            for index in range(len(choices)):
                yield chunk({"index": index, **opening})
        async for index, token in call.tokens():
            yield chunk(choice(index, [token]))
        if options.include_usage:
            yield envelope | {"choices": []} | usage()
        yield "[DONE]"

    if body.stream:
        return call.event_stream(events())
    outputs: list[list[Token]] = [[] for _ in choices]
    async for index, token in call.tokens():
        outputs[index].append(token)

    def whole() -> fastapi.Response:
        return json_reply(envelope | {"choices": [choice(*pair) for pair in enumerate(outputs)]} | usage())

    # Scores are the bulk of a reply: a long prompt has hundreds of thousands.
    return whole() if call.generations[0].request.logprobs is None else await TEXTS.run(whole)
