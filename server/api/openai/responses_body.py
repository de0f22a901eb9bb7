"""A request to OpenAI's Responses API, and its translation to a conversation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hloserve.model.sampling import GenerationDefaults
from server.api.agents import without_billing_line, without_hosted
from server.api.body import Body, Items
from server.api.call import Json
from server.api.errors import FieldError
from server.api.openai.responses_items import FullItem, Item, ItemReference, MessageItem, SearchOutputItem, ToolsItem
from server.api.openai.responses_tools import HOSTED, SEARCH, Offer, Tools, full_name, offers
from server.api.sampling_body import SamplingBody
from server.chat.conversation import (
    Conversation,
    Message,
    OutputFormat,
    ToolMode,
    callable_tools,
    effort_variables,
    join_turns,
)

_HOSTED_ITEMS = without_hosted(rf"({HOSTED})_\w+")


class ChosenTool(Body):
    type: Literal["function", "custom", "namespace", "tool_search"]
    name: str | None = None
    namespace: str | None = None

    def names(self, offered: Sequence[Offer]) -> list[str]:
        """The model's names for the tools that this means. A name that is in only one namespace can do without it."""
        if self.type == "namespace":
            return [each.tool.name for each in offered if each.namespace == self.name]
        name = SEARCH if self.type == "tool_search" else full_name(self.namespace, self.name or "")
        alike = [each.tool.name for each in offered if name in (each.name, each.tool.name)]
        return alike if len(alike) == 1 else [name]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[Items[ChosenTool], without_hosted(rf"({HOSTED})\w*")] | None = None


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
    input: str | Annotated[Items[Item], _HOSTED_ITEMS] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    tools: Tools | None = None
    tool_choice: ToolMode | Annotated[ChosenTool | AllowedTools, Field(discriminator="type")] | None = None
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

    def items(self, find_item: Callable[[str], FullItem]) -> list[FullItem]:
        """The items of `input`. `find_item` looks up a reference among the stored responses' items."""
        if isinstance(self.input, str):
            return [MessageItem(type="message", role="user", content=self.input)]
        return [find_item(item.id) if isinstance(item, ItemReference) else item for item in self.input or ()]

    def offered(self, history: Sequence[FullItem]) -> list[Offer]:
        """The request's tools, and then those that its items add, which replace any of the same name."""
        added = {
            each.tool.name: each._replace(is_deferred=each.is_deferred and isinstance(item, ToolsItem))
            for item in history
            if isinstance(item, ToolsItem | SearchOutputItem)
            for each in offers(item.tools)
        }
        return [*(each for each in offers(self.tools or ()) if each.tool.name not in added), *added.values()]

    def conversation(self, history: Sequence[FullItem]) -> Conversation:
        if "message.output_text.logprobs" in (self.include or ()):
            raise FieldError("include", "include: message.output_text.logprobs is not supported", "unsupported_value")
        offered = self.offered(history)
        mode, names = self._tool_choice(offered)
        is_named = isinstance(self.tool_choice, ChosenTool)
        if names is None and any(each.type == "tool_search" for each in offered):  # Or nothing could ever load them.
            offered = [each for each in offered if not each.is_deferred]
        instructions = [Message("system", text)] if (text := without_billing_line(self.instructions or "")) else []
        messages = filter(None, (item.message() for item in history))
        effort = self.reasoning.effort if self.reasoning else None
        return Conversation(
            # One turn of the assistant's is several items: its reasoning, its text and each of its calls.
            messages=join_turns([*instructions, *messages], ["system", "assistant"]),
            tools=callable_tools([each.tool for each in offered], mode, names),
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

    def _tool_choice(self, offered: Sequence[Offer]) -> tuple[ToolMode, list[str] | None]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, None
        if isinstance(choice, ChosenTool):
            return "required", choice.names(offered)
        return choice.mode or "auto", [name for each in choice.tools or () for name in each.names(offered)]
