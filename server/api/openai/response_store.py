"""The most recent responses, kept in memory so that a request can continue from one."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from server.api.call import Json
from server.api.errors import FieldError
from server.chat.conversation import Message

MAX_RESPONSES = 1000
MAX_CHARACTERS = 50_000_000
_OVERHEAD = 200  # What a message or a call takes even when it is empty, in characters.


class StoredResponse(NamedTuple):
    response: Json
    history: Sequence[Message]  # Up to and including the response, without any instructions.
    size: int


class ResponseStore:
    """Responses by id, of which the least recently used are dropped. Only the event loop may use it."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._size = 0

    def add(self, response: Json, history: Sequence[Message]) -> None:
        size = len(json.dumps(response)) + sum(map(_size_of, history))
        self._responses[response["id"]] = StoredResponse(response, history, size)
        self._size += size
        while len(self._responses) > MAX_RESPONSES or self._size > MAX_CHARACTERS:
            self._size -= self._responses.popitem(last=False)[1].size

    def get(self, id: str) -> StoredResponse | None:
        if id in self._responses:
            self._responses.move_to_end(id)
        return self._responses.get(id)

    def remove(self, id: str) -> None:
        self._size -= self._responses.pop(id).size

    def item(self, id: str) -> Json:
        """An output item. Its id is PREFIX_RESPONSE_INDEX."""
        stored = self.get(f"resp_{id.partition('_')[2].partition('_')[0]}")
        for item in stored.response["output"] if stored else ():
            if item["id"] == id:
                return item
        raise FieldError("input", f"the item {id[:80]!r} is not stored, or no longer", "not_found", 404)


def _size_of(message: Message) -> int:
    calls = sum(_OVERHEAD + len(call.id) + len(call.name) + len(call.arguments) for call in message.calls)
    return _OVERHEAD + len(message.content) + len(message.reasoning) + len(message.call_id or "") + calls
