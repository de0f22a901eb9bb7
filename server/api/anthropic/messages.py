"""/v1/messages and /v1/messages/count_tokens: Anthropic's Messages API."""

import hashlib
import uuid
from collections.abc import AsyncIterator, Iterator

import fastapi

from server.api.anthropic.messages_body import CountBody, MessagesBody
from server.api.call import MAY_STREAM, Call, Json, json_reply, parsed_arguments
from server.api.preparing import TEXTS, prepare_turn
from server.api.service import ReadyModels
from server.chat.reply import Block, Event, Reply

router = fastapi.APIRouter(prefix="/v1", tags=["Anthropic"])

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message:
    """Writes one reply in Anthropic's form, whole or as events. Each of its blocks is a content block."""

    def __init__(self, call: Call, reply: Reply, max_tokens: int | None) -> None:
        self._call, self._reply, self._max_tokens = call, reply, max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": call.model.name}

    async def whole(self) -> Json:
        async for _, token in self._call.tokens():
            self._call.read(self._reply, token)
        content = [_content(block, block.text) for block in self._reply.blocks]
        return self._head | {"content": content, "usage": self._usage()} | self._ending()

    async def events(self) -> AsyncIterator[Json | str]:
        has_started = False
        async for _, token in self._call.tokens():
            if not has_started:  # Only now is it known how much of the prompt was cached.
                has_started = True
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
                yield {"type": "message_start", "message": self._head | empty}
            for event in self._call.read(self._reply, token):
                for each in _translate(event):
                    yield each
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        generation = self._call.generations[0]
        if generation.outcome == "length":
            is_full = len(generation.sequence.tokens) == self._call.model.engine.limits.max_context
            reason = (
                "model_context_window_exceeded"
                if is_full and generation.generated != self._max_tokens
                else "max_tokens"
            )
        elif generation.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._reply.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": generation.stop_string}

    def _usage(self) -> Json:
        counts = self._call.usage()
        return {
            "input_tokens": counts.prompt - counts.cached,  # In this protocol the three add up to the prompt.
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.output,
            "output_tokens_details": {"thinking_tokens": self._reply.reasoning_tokens},
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": parsed_arguments(text)}


def _signature(thinking: str) -> str:
    """A signature for a thinking block. Clients send the block back only if it has one. It is never checked."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def _translate(event: Event) -> Iterator[Json]:
    block, index = event.block, event.block.index
    if event.type == "start":
        yield {"type": "content_block_start", "index": index, "content_block": _content(block, "")}
    elif event.type == "text":
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: event.text}}
    else:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _signature(block.text)}
            yield {"type": "content_block_delta", "index": index, "delta": signature}
        yield {"type": "content_block_stop", "index": index}


@router.post("/messages", responses=MAY_STREAM)
async def create_message(body: MessagesBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    model = models.choose(body.model)
    turn = await prepare_turn(model, body.conversation())
    # Clients must name a limit, and name one for a hosted model's context. So it is cut to fit, not refused.
    limit = body.length_that_fits(model.engine, turn.prompt, body.max_tokens)
    request = body.request(model.engine, turn.prompt, max_new_tokens=limit, stop=tuple(body.stop_sequences or ()))
    call = Call(http, model, [turn.complete(request)], senders=[body], streaming=bool(body.stream))
    message = _Message(call, turn.new_reply(), body.max_tokens)
    return call.event_stream(message.events()) if body.stream else json_reply(await message.whole())


@router.post("/messages/count_tokens")
async def count_tokens(body: CountBody, models: ReadyModels) -> Json:
    """Counts a conversation's tokens, even if it is longer than the context."""
    return {"input_tokens": await TEXTS.run(models.choose(body.model).chat.count_tokens, body.conversation())}
