"""A page of a list, as OpenAI's and Anthropic's clients walk through one."""

from collections.abc import Sequence

from server.api.call import Json
from server.api.errors import FieldError


def page(items: Sequence[Json], limit: int | None, after: str | None = None, before: str | None = None) -> Json:
    """Up to `limit` of the items that follow the one with the id `after`, or that lead up to the one named `before`."""
    ids = [item["id"] for item in items]
    for name, id in (("after", after), ("before", before)):
        if id is not None and id not in ids:
            raise FieldError(name, f"the list has no item {id[:80]!r} to start {name}")
    rest = items[0 if after is None else ids.index(after) + 1 : None if before is None else ids.index(before)]
    data = rest[-limit:] if limit and before else rest[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(data) < len(rest)}
