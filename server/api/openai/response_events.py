"""The events of a streamed response. They are made from its output items, so a stored response can give them again."""

import itertools
from collections.abc import Iterator, Sequence

from server.api.call import Json

# For each type of item that streams: the name of its events, and the field that has its text.
_STREAMS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
UNFINISHED: Json = {
    "status": "in_progress",
    "completed_at": None,
    "incomplete_details": None,
    "output": [],
    "usage": None,
}


class Events:
    """Makes the events of one stream, and numbers them. `index` is an item's place in the output."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def opening(self, response: Json) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=response | UNFINISHED)

    def start(self, index: int, item: Json) -> Iterator[Json]:
        empty: Json = {"content": [], "input": "", "arguments": "" if item["type"] in _STREAMS else {}}
        begun = {key: empty.get(key, value) for key, value in item.items()} | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=begun)
        for part in item.get("content", ()):
            yield self._event("content_part.added", **_place(index, item), part=part | {"text": ""})

    def delta(self, index: int, item: Json, text: str) -> Iterator[Json]:
        if stream := _STREAMS.get(item["type"]):
            yield self._event(f"{stream[0]}.delta", **_place(index, item), **_scores(item), delta=text)

    def end(self, index: int, item: Json) -> Iterator[Json]:
        if stream := _STREAMS.get(item["type"]):
            name = {"name": item["name"]} if item["type"] == "function_call" else {}
            fields = _place(index, item) | _scores(item) | name | {stream[1]: _text_of(item)}
            yield self._event(f"{stream[0]}.done", **fields)
        for part in item.get("content", ()):
            yield self._event("content_part.done", **_place(index, item), part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def closing(self, response: Json) -> Json:
        return self._event(response["status"], response=response)

    def error(self, body: Json) -> Json:
        # The documented event has these fields at its top, but the clients raise only if it has an `error`.
        return body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}

    def replay(self, response: Json, cuts: Sequence[Sequence[int]]) -> Iterator[Json]:
        """All the events of a finished response. `cuts` has the offsets at which each item's deltas ended."""
        yield from self.opening(response)
        for index, (item, ends) in enumerate(zip(response["output"], cuts, strict=True)):
            yield from self.start(index, item)
            for start, end in itertools.pairwise([0, *ends]):
                yield from self.delta(index, item, _text_of(item)[start:end])
            yield from self.end(index, item)
        yield self.closing(response)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _place(index: int, item: Json) -> Json:
    return {"item_id": item["id"], "output_index": index} | ({"content_index": 0} if "content" in item else {})


def _scores(item: Json) -> Json:
    return {"logprobs": []} if item["type"] == "message" else {}


def _text_of(item: Json) -> str:
    stream = _STREAMS.get(item["type"])
    return item.get("content", [item])[0][stream[1]] if stream else ""
