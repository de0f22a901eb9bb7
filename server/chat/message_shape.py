"""The fields in which a chat template expects calls and their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from server.chat.argument_syntax import text_of

Fields = dict[str, Any]


class CallFields(NamedTuple):
    id: str
    name: str
    arguments: Any


@dataclass(frozen=True)
class MessageShape:
    """Where a message has its calls.

    They are in `tool_calls`, with the arguments as an `object` or as JSON `text`. Or each is a message of its own, with
    the function in `metadata` and the arguments as its content.
    """

    arguments: Literal["object", "text", "content"] = "object"
    has_null_content: bool = False  # Whether a message with calls must have no text.

    @property
    def result_role(self) -> str:
        return "observation" if self.arguments == "content" else "tool"

    def with_calls(self, message: Fields, calls: Sequence[CallFields]) -> list[Fields]:
        """The assistant's message with these calls, as one message or several."""
        if self.arguments == "content":
            own = [{"role": "assistant", "metadata": each.name, "content": text_of(each.arguments)} for each in calls]
            return [message, *own] if message["content"] else own
        entries = []
        for id, name, arguments in calls:
            function = {"name": name, "arguments": text_of(arguments) if self.arguments == "text" else arguments}
            entries.append({"id": id, "type": "function", "function": function})
        return [message | {"tool_calls": entries} | ({"content": None} if self.has_null_content else {})]


# From the most usual. A template that takes an object may also take text, and write it wrongly.
SHAPES = (
    MessageShape(),
    MessageShape("text"),
    MessageShape(has_null_content=True),
    MessageShape("text", has_null_content=True),
    MessageShape("content"),
)
