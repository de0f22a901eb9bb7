"""The items of a conversation in OpenAI's Responses API, and the messages that they stand for."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from server.api.agents import UNSEEN, found_text, without_billing_line
from server.api.body import Body, Items
from server.api.call import Json
from server.api.openai.responses_tools import SEARCH, Tools, full_name, offers
from server.chat.conversation import Message, ToolCall
from server.chat.text_tools import as_arguments


class ContentPart(Body):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


class MediaPart(Body):
    type: Literal["input_image", "input_file", "input_audio"]


class SealedPart(Body):
    """What one of Codex's agents wrote to another. OpenAI would have encrypted it, and this server did not."""

    type: Literal["encrypted_content"]
    encrypted_content: str


Part = ContentPart | MediaPart | SealedPart
Parts = Items[Annotated[Part, Field(discriminator="type")]]


def _texts(content: str | list[ContentPart] | list[Part]) -> list[str]:
    def text_of(part: Part) -> str:
        if isinstance(part, ContentPart):
            return part.text + part.refusal
        return part.encrypted_content if isinstance(part, SealedPart) else UNSEEN

    return [content] if isinstance(content, str) else list(map(text_of, content))


def _text_of(content: str | list[ContentPart] | list[Part]) -> str:
    return "".join(_texts(content))


class BaseItem(Body):
    id: str | None = None

    def message(self) -> Message | None:
        return None

    def listed(self) -> Json:
        """The item as a list of a response's input gives it."""
        return {"status": "completed"} | self.model_dump(exclude_none=True)


class MessageItem(BaseItem):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[ContentPart]

    def message(self) -> Message:
        if self.role == "system" or self.role == "developer":
            return Message("system", "".join(map(without_billing_line, _texts(self.content))))
        return Message(self.role, _text_of(self.content))

    def listed(self) -> Json:
        part = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return super().listed() | {"content": [part | {"text": text} for text in _texts(self.content)]}


class AgentMessageItem(BaseItem):
    type: Literal["agent_message"]
    author: str | None = None
    recipient: str | None = None
    content: Parts

    def message(self) -> Message:
        return Message("user", _text_of(self.content))


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    content: Items[ContentPart] | None = None
    summary: Items[ContentPart] | None = None

    def message(self) -> Message:
        return Message("assistant", reasoning=_text_of(self.content or self.summary or ""))

    def listed(self) -> Json:
        return super().listed() | {
            "content": [{"type": "reasoning_text", "text": text} for text in _texts(self.content or [])],
            "summary": [{"type": "summary_text", "text": text} for text in _texts(self.summary or [])],
        }


class CallItem(BaseItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def message(self) -> Message:
        return _calling(self.call_id, full_name(self.namespace, self.name), self.arguments)


class CustomCallItem(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def message(self) -> Message:
        return _calling(self.call_id, full_name(self.namespace, self.name), as_arguments(self.input))


class SearchCallItem(BaseItem):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"
    arguments: Any

    def message(self) -> Message:
        return _calling(self.call_id or "", SEARCH, json.dumps(self.arguments, ensure_ascii=False))


def _calling(id: str, name: str, arguments: str) -> Message:
    return Message("assistant", calls=(ToolCall(id, name, arguments),))


class CallOutputItem(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | Parts

    def message(self) -> Message:
        return Message("tool", _text_of(self.output), call_id=self.call_id)

    def listed(self) -> Json:
        return super().listed() | {"output": _text_of(self.output)}


class SearchOutputItem(BaseItem):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"
    tools: Tools

    def message(self) -> Message:
        return Message("tool", found_text(each.tool.name for each in offers(self.tools)), call_id=self.call_id)


class ToolsItem(BaseItem):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """The item with its type filled in, which a message and a reference may leave out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


FullItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | SearchCallItem
    | CallOutputItem
    | SearchOutputItem
    | ToolsItem
)
Item = Annotated[FullItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)]
FULL_ITEM: TypeAdapter[FullItem] = TypeAdapter(Annotated[FullItem, Field(discriminator="type")])
