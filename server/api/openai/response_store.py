"""The most recent responses, kept in memory so that a request can continue from one."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from server.api.call import Json
from server.api.errors import FieldError
from server.api.openai.responses_items import FULL_ITEM, FullItem

MAX_RESPONSES = 1000
MAX_CHARACTERS = 50_000_000
_OVERHEAD = 100  # What an object of an item takes even when it is empty, in characters.


class StoredResponse(NamedTuple):
    response: Json
    inputs: Sequence[FullItem]  # With the items of the responses that it continues.
    cuts: Sequence[Sequence[int]]  # As `Events.replay` takes them.
    items_size: int  # Of its inputs.
    size: int

    def history(self) -> list[FullItem]:
        return [*self.inputs, *map(FULL_ITEM.validate_python, self.response["output"])]


class ResponseStore:
    """Responses by id, of which the least recently used are dropped. Only the event loop may use it."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._size = 0

    def add(
        self, response: Json, earlier: StoredResponse | None, inputs: Sequence[FullItem], cuts: Sequence[Sequence[int]]
    ) -> None:
        """Stores a response. `inputs` begin with the history of the `earlier` one, which is not measured again."""
        known, items_size = (len(earlier.inputs), earlier.items_size) if earlier else (0, 0)
        added = json.dumps([item.model_dump(exclude_none=True) for item in inputs[known:]], ensure_ascii=False)
        items_size += len(added) + _OVERHEAD * added.count('{"')
        size = len(json.dumps(response)) + items_size + 4 * sum(map(len, cuts))
        self._responses[response["id"]] = StoredResponse(response, inputs, cuts, items_size, size)
        self._size += size
        while len(self._responses) > MAX_RESPONSES or self._size > MAX_CHARACTERS:
            self._size -= self._responses.popitem(last=False)[1].size

    def get(self, id: str) -> StoredResponse | None:
        if id in self._responses:
            self._responses.move_to_end(id)
        return self._responses.get(id)

    def remove(self, id: str) -> None:
        self._size -= self._responses.pop(id).size

    def item(self, id: str) -> FullItem:
        """An item that this server named. Its id is PREFIX_RESPONSE_INDEX."""
        stored = self.get(f"resp_{id.partition('_')[2].partition('_')[0]}")
        for output in stored.response["output"] if stored else ():
            if output["id"] == id:
                return FULL_ITEM.validate_python(output)
        if found := next((item for item in (stored.inputs if stored else ()) if item.id == id), None):
            return found
        raise FieldError("input", f"the item {id[:80]!r} is not stored, or no longer", "not_found", 404)
