"""/v1/responses: OpenAI's Responses API."""

import asyncio
import time
import uuid
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Annotated, Literal

import fastapi

from server.api.call import MAY_STREAM, Call, Json, event_reply, json_reply, parsed_arguments
from server.api.errors import FieldError
from server.api.openai.response_events import UNFINISHED, Events
from server.api.openai.response_store import ResponseStore, StoredResponse
from server.api.openai.responses_body import ResponsesBody
from server.api.openai.responses_items import FullItem
from server.api.openai.responses_tools import Offer
from server.api.paging import page
from server.api.preparing import TEXTS, prepare_turn
from server.api.service import ReadyModels, ready_service
from server.chat.reply import Block, Event, Reply

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}


class _Response:
    """One response as it is written. Each block of the reply is an output item."""

    def __init__(self, call: Call, reply: Reply, settings: Json, offered: Sequence[Offer]) -> None:
        self._call, self._reply, self._offers = call, reply, {each.tool.name: each for each in offered}
        self.key, self.stream = uuid.uuid4().hex, Events()
        self.cuts: list[array[int]] = []
        self._output: list[Json] = []
        head = {"id": f"resp_{self.key}", "object": "response", "created_at": int(time.time()), "error": None}
        self.fields: Json = settings | head | {"model": call.model.name} | UNFINISHED

    async def events(self, on_finish: Callable[[], None]) -> AsyncIterator[Json | str]:
        for each in self.stream.opening(self.fields):
            yield each
        async for _, token in self._call.tokens():
            for event in self._call.read(self._reply, token):
                is_cut_off = token.finish_reason == "length" and event.block is self._reply.blocks[-1]
                for each in self._translate(event, "incomplete" if is_cut_off else "completed"):
                    yield each
        self._finish()
        on_finish()
        yield self.stream.closing(self.fields)

    def _translate(self, event: Event, final_status: str) -> Iterator[Json]:
        index = event.block.index
        if event.type == "start":
            self._output.append(self._item(event.block, "in_progress"))
            self.cuts.append(array("I"))
            return self.stream.start(index, self._output[index])
        if event.type == "text":
            ends = self.cuts[index]
            ends.append((ends[-1] if ends else 0) + len(event.text))
            return self.stream.delta(index, self._output[index], event.text)
        self._output[index] = self._item(event.block, final_status)
        return self.stream.end(index, self._output[index])

    def _item(self, block: Block, status: str) -> Json:
        offer = self._offers[block.name] if block.kind == "call" else None
        prefix = _ID_PREFIXES[offer.type if offer else block.kind]
        item: Json = {"id": f"{prefix}_{self.key}_{block.index}", "status": status}
        if offer:
            return item | {"call_id": f"call_{block.id}"} | _call_fields(offer, block.text)
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        answer = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [answer]}

    def _finish(self) -> None:
        counts, is_cut_off = self._call.usage(), self._call.completions[0].finish_reason == "length"
        self.fields = self.fields | {
            "status": "incomplete" if is_cut_off else "completed",
            "completed_at": None if is_cut_off else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": self._output,
            "usage": {
                "input_tokens": counts.prompt,
                "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
                "output_tokens": counts.output,
                "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
                "total_tokens": counts.prompt + counts.output,
            },
        }


def _call_fields(offer: Offer, text: str) -> Json:
    if offer.type == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": parsed_arguments(text)}
    named = {"name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
    if offer.type == "custom":
        return {"type": "custom_tool_call", **named, "input": text}
    return {"type": "function_call", **named, "arguments": text}


def _identified(items: Sequence[FullItem], key: str) -> list[FullItem]:
    """The items, each with an id of its own, by which a list of them is paged."""
    by_id: dict[str, FullItem] = {}
    for index, item in enumerate(items):
        id = item.id if item.id and item.id not in by_id else f"in_{key}_{index}"
        by_id[id] = item if id == item.id else item.model_copy(update={"id": id})
    return list(by_id.values())


def _store_of(http: fastapi.Request) -> ResponseStore:
    """The store of the request's API key. Each has its own, so that none can read or displace another's responses."""
    return http.app.state.responses[http.state.key_index]


def _stored(http: fastapi.Request, id: str) -> StoredResponse:
    if not (stored := _store_of(http).get(id)):
        raise FieldError("id", f"the response {id[:80]!r} is not stored, or no longer", "not_found", 404)
    return stored


def _previous(http: fastapi.Request, id: str | None) -> StoredResponse | None:
    param = "previous_response_id"
    if not id:
        return None
    if ready_service(http).is_one_of_many:
        message = f"replicas do not share their responses, so {param} is not supported; send the whole input"
        raise FieldError(param, message, "unsupported_parameter")
    if not (stored := _store_of(http).get(id)):
        raise FieldError(param, f"the response {id[:80]!r} is not stored, or no longer", "previous_response_not_found")
    return stored


def _history(http: fastapi.Request, body: ResponsesBody, earlier: StoredResponse | None) -> list[FullItem]:
    return [*(earlier.history() if earlier else ()), *body.items(_store_of(http).item)]


@router.post("/responses", responses=MAY_STREAM)
async def create_response(body: ResponsesBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    model, earlier = models.choose(body.model), _previous(http, body.previous_response_id)
    history = _history(http, body, earlier)
    turn = await prepare_turn(model, body.conversation(history))
    limit = body.length_that_fits(model.engine, turn.prompt, body.max_output_tokens)
    request = turn.complete(body.request(model.engine, turn.prompt, max_new_tokens=limit))
    call = Call(http, model, [request], senders=[body], streaming=bool(body.stream))
    response = _Response(call, turn.new_reply(), body.settings(model.engine.defaults), body.offered(history))

    def keep() -> None:
        if body.store is not False:
            _store_of(http).add(response.fields, earlier, _identified(history, response.key), response.cuts)

    if body.stream:
        return call.event_stream(response.events(keep), response.stream.error)
    async for _ in response.events(keep):
        pass
    return json_reply(response.fields)


@router.post("/responses/input_tokens")
async def count_input_tokens(body: ResponsesBody, models: ReadyModels, http: fastapi.Request) -> Json:
    """Counts the tokens of a request's prompt, even if it is longer than the context."""
    conversation = body.conversation(_history(http, body, _previous(http, body.previous_response_id)))
    count = await TEXTS.run(models.choose(body.model).chat.count_tokens, conversation)
    return {"object": "response.input_tokens", "input_tokens": count}


@router.get("/responses/{id}", responses=MAY_STREAM)
async def get_response(
    id: str, http: fastapi.Request, stream: bool = False, starting_after: int = -1
) -> fastapi.Response:
    """A stored response, or with `stream` the events that it was streamed as, or would have been."""
    stored = _stored(http, id)

    async def events() -> AsyncIterator[Json | str]:
        for event in Events().replay(stored.response, stored.cuts):
            await asyncio.sleep(0)  # Nothing else here waits, and other clients must have their turn.
            if event["sequence_number"] > starting_after:
                yield event

    return event_reply(events()) if stream else json_reply(stored.response)


@router.get("/responses/{id}/input_items")
async def list_input_items(
    id: str,
    http: fastapi.Request,
    after: str | None = None,
    limit: Annotated[int, fastapi.Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> fastapi.Response:
    items = [each.listed() for each in _stored(http, id).inputs]
    return json_reply(page(items if order == "asc" else items[::-1], limit, after))


@router.delete("/responses/{id}")
async def delete_response(id: str, http: fastapi.Request) -> Json:
    _store_of(http).remove(_stored(http, id).response["id"])
    return {"id": id, "object": "response", "deleted": True}
