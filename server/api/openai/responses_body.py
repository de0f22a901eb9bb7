"""A request to OpenAI's Responses API, and its translation to a conversation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from model.sampling import GenerationDefaults
from server.api.body import MAX_TOOLS, Body, Items
from server.api.call import Json
from server.api.errors import FieldError
from server.api.openai.chat import Function
from server.api.sampling_body import SamplingBody
from server.chat.conversation import (
    Conversation,
    Message,
    OutputFormat,
    ToolCall,
    ToolMode,
    callable_tools,
    effort_variables,
    join_turns,
)


class ContentPart(Body):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


def _text_of(content: str | list[ContentPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text + part.refusal for part in content)


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[ContentPart]

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _text_of(self.content))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ContentPart] | None = None
    summary: Items[ContentPart] | None = None

    def message(self) -> Message:
        return Message("assistant", reasoning=_text_of(self.content or self.summary or ""))


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Message:
        return Message("assistant", calls=(ToolCall(self.call_id, self.name, self.arguments),))


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | Items[ContentPart]

    def message(self) -> Message:
        return Message("tool", _text_of(self.output), call_id=self.call_id)


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """The item with its type filled in, which a message and a reference may leave out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


FullItem = MessageItem | ReasoningItem | CallItem | CallOutputItem
Item = Annotated[FullItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)]
_FULL_ITEM: TypeAdapter[FullItem] = TypeAdapter(Annotated[FullItem, Field(discriminator="type")])


class FunctionTool(Function):
    type: Literal["function"]


class ResponsesToolChoice(Body):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Items[FunctionTool] | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    def output_format(self) -> OutputFormat | None:
        schema = self.value if self.type == "json_schema" and self.value is not None else {"type": "object"}
        return None if self.type == "text" else OutputFormat(schema, is_strict=bool(self.strict))


class TextOptions(Body):
    format: TextFormat | None = None


class ReasoningOptions(Body):
    effort: str | None = None


class CacheOptions(Body):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"prewarm": (False,)}


class ResponsesBody(SamplingBody):
    input: str | Items[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    tools: (
        Annotated[Items[Annotated[FunctionTool, Field(discriminator="type")]], Field(max_length=MAX_TOOLS)] | None
    ) = None
    tool_choice: ToolMode | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_options: CacheOptions | None = None
    include: Items[str] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    def messages(self, find_item: Callable[[str], Json]) -> list[Message]:
        """The messages of `input`. `find_item` looks up a reference among the stored responses' items."""
        if isinstance(self.input, str):
            return [Message("user", self.input)]
        return [
            (_FULL_ITEM.validate_python(find_item(item.id)) if isinstance(item, ItemReference) else item).message()
            for item in self.input or ()
        ]

    def conversation(self, history: Sequence[Message]) -> Conversation:
        if "message.output_text.logprobs" in (self.include or ()):
            raise FieldError("include", "include: message.output_text.logprobs is not supported", "unsupported_value")
        mode, names = self._tool_choice()
        is_named = isinstance(self.tool_choice, ResponsesToolChoice) and self.tool_choice.type == "function"
        instructions = [Message("system", self.instructions)] if self.instructions else []
        effort = self.reasoning.effort if self.reasoning else None
        return Conversation(
            # One turn of the assistant's is several items: its reasoning, its text and each of its calls.
            messages=join_turns([*instructions, *history], ["system", "assistant"]),
            tools=callable_tools([each.tool() for each in self.tools or ()], mode, names),
            requires_call=mode == "required",
            allows_several_calls=self.parallel_tool_calls is not False and not is_named,
            output_format=self.text.format.output_format() if self.text and self.text.format else None,
            variables=effort_variables(effort) | (self.chat_template_kwargs or {}),
            drops_oldest=self.truncation == "auto",
        )

    def settings(self, model: GenerationDefaults) -> Json:
        """The fields that a response repeats."""
        defaults: Json = {
            "instructions": None,
            "previous_response_id": None,
            "store": True,
            "max_output_tokens": None,
            "truncation": "disabled",
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
            "reasoning": None,
            "metadata": {},
            "temperature": 1.0 if model.temperature is None else model.temperature,
            "top_p": 1.0 if model.top_p is None else model.top_p,
        }
        return defaults | self.model_dump(include=set(defaults), by_alias=True, exclude_none=True)

    def _tool_choice(self) -> tuple[ToolMode, list[str] | None]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, None
        if choice.type == "function":
            return "required", [choice.name or ""]
        return choice.mode or "auto", [each.name for each in choice.tools or ()]
