"""/v1/chat/completions."""

import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field

from checkpoints.chat_template import render_chat
from checkpoints.tokenizer import Tokenizer
from model.errors import InputError
from server.api.openai.common import CommonBody, finish_reason, respond
from server.api.openai.tools import CallReader, Tool, call_grammar, in_plain_words
from server.api.preparing import prepare
from server.api.service import MAX_LOGPROBS, Body, ReadyEngine
from server.engine.engine import Engine
from server.engine.generation import Generation
from server.engine.request import Token

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    # Clients send our own replies back with these.
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None
    parsed: Any = None

    def for_template(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message |= {"role": "system" if self.role == "developer" else self.role, "content": text}
        for call in self.tool_calls or ():
            function: dict[str, Any] = {"name": call.function.name, "arguments": call.function.arguments}
            with contextlib.suppress(ValueError, RecursionError):  # Templates expect an object.
                function["arguments"] = json.loads(call.function.arguments)
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class ChatBody(CommonBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None  # It allows several calls, and one is made at most.
    store: Literal[False] | None = None

    def callable_tools(self) -> list[Tool]:
        choice, tools = self.tool_choice, self.tools or []
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if tool.function.name == choice.function.name]
        if self.requires_call and not tools:
            raise InputError("tool_choice asks for a function that tools does not have")
        return [] if choice == "none" else tools

    @property
    def requires_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, Tool)

    def prompt(self, engine: Engine) -> list[int]:
        tokenizer = engine.tokenizer
        messages = [message.for_template() for message in self.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in self.callable_tools()] or None
        if "tool_call" not in (tokenizer.chat_template or ""):
            messages, tools = in_plain_words(messages, tools), None
        return engine.encode(render_chat(tokenizer, messages, tools), is_templated=True)


class _Choice:
    def __init__(self, tokenizer: Tokenizer, tools: list[Tool], *, streaming: bool) -> None:
        self._tokenizer, self._streaming, self._is_first = tokenizer, streaming, True
        self._reader = CallReader(tools) if tools else None

    def describe(self, generation: Generation, tokens: Sequence[Token]) -> dict[str, Any]:
        text, reason = "".join(token.text for token in tokens), finish_reason(tokens[-1])
        message: dict[str, Any] = {"role": "assistant"} if self._is_first else {}
        self._is_first = False
        if self._reader:
            text = self._reader.add(text)
            was_checked = bool(generation.constraint and generation.constraint.is_engaged)
            rest, call = self._reader.finish(was_checked) if reason else ("", None)
            text += rest
            if call:
                message["tool_calls"], reason = [call | {"index": 0} if self._streaming else call], "tool_calls"
        message["content"] = (text or None) if "tool_calls" in message else text
        logprobs = None
        if generation.request.logprobs is not None:
            shown = [token for token in tokens if token.finish_reason != "eos_token"]
            logprobs = {"content": [self._scored(token) for token in shown], "refusal": None}
        return {"delta" if self._streaming else "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _scored(self, token: Token) -> dict[str, Any]:
        def entry(id: int, logprob: float | None) -> dict[str, Any]:
            return {
                "token": self._tokenizer.token_text(id),
                "bytes": list(self._tokenizer.token_bytes(id)),
                "logprob": logprob,
            }

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest]}


@router.post("/chat/completions")
async def chat_completions(body: ChatBody, engine: ReadyEngine, http: fastapi.Request) -> fastapi.Response:
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    tools, grammar = body.callable_tools(), await body.grammar(engine)
    if tools and grammar:
        raise InputError("response_format is not supported together with tools, unless tool_choice is none")
    if tools:
        grammar = await prepare(call_grammar, engine.grammars, tools, is_required=body.requires_call)
    prompt = await prepare(body.prompt, engine)
    requests = body.requests(
        prompt,
        max_new_tokens=body.max_completion_tokens or body.max_tokens or engine.default_length(prompt),
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        grammar=grammar,
    )
    choices = [_Choice(engine.tokenizer, tools, streaming=bool(body.stream)) for _ in requests]
    return await respond(http, engine, body, requests, choices, "chat.completion")
