"""A request to Anthropic's Messages API, and its translation to a conversation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hloserve.model.errors import InputError
from server.api.agents import MAX_DECLARED_TOOLS, UNSEEN, found_text, without_billing_line, without_hosted
from server.api.body import Body, Item, Items, ToolName
from server.api.sampling_body import SamplingBody
from server.chat.conversation import (
    Conversation,
    Message,
    OutputFormat,
    Tool,
    ToolCall,
    ToolMode,
    callable_tools,
    join_turns,
    thinking_variables,
)

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_HOSTED = "web_search|web_fetch|code_execution|tool_search|advisor"
_HOSTED_TOOLS = without_hosted(rf"({_HOSTED})_\w+")
_HOSTED_BLOCKS = without_hosted(rf"server_tool_use|\w*({_HOSTED})_tool_result")


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ClientTool(Body):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        """The tool, with any examples in its description, since no chat template has another place for them."""
        examples = f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
        description = f"{self.description or ''}\n{examples}".lstrip() if self.input_examples else self.description
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class ToolReference(Body):
    """A deferred tool that the client's search has found."""

    type: Literal["tool_reference"]
    tool_name: str


class MediaBlock(Body):
    type: Literal["image", "document"]


class NamedTool(Body):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Body):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[NamedTool | DefinedTool, Field(discriminator="type")]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ToolReference | MediaBlock, Field(discriminator="type")]] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def found_tools(self) -> list[str]:
        return [each.tool_name for each in self.content or () if isinstance(each, ToolReference)]

    def text(self) -> str:
        blocks = _blocks(self.content or [])
        texts = [each.text if each.type == "text" else UNSEEN for each in blocks if each.type != "tool_reference"]
        text = "\n\n".join([*texts, found_text(found)] if (found := self.found_tools()) else texts)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text  # No template has a flag for it.


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock, Field(discriminator="type")
]


def _blocks(content: str | Sequence[Item]) -> Sequence[Item | TextBlock]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


class InputMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[Items[Block], _HOSTED_BLOCKS]

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"clear_at": ("never",)}

    def messages(self) -> Iterator[Message]:
        """A message of the conversation for each of its blocks."""
        for block in _blocks(self.content):
            match block:
                case TextBlock():
                    yield Message(self.role, without_billing_line(block.text) if self.role == "system" else block.text)
                case ThinkingBlock():
                    yield Message("assistant", reasoning=block.thinking)
                case ToolUseBlock():
                    arguments = json.dumps(block.input, ensure_ascii=False)
                    yield Message("assistant", calls=(ToolCall(block.id, block.name, arguments),))
                case ToolResultBlock():
                    yield Message("tool", block.text(), call_id=block.tool_use_id)


class ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class JsonFormat(Body):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: JsonFormat | None = None
    effort: str | None = None


def _undeferred(tools: Any) -> Any:
    """The tools with none deferred, if they are for a hosted search to find. That is left out, so it never would."""
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        return tools
    has_search = any(str(each.get("type")).startswith("tool_search_tool") for each in tools)
    return [each | {"defer_loading": None} for each in tools] if has_search else tools


class CountBody(SamplingBody):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: str | Items[Annotated[TextBlock, Field(discriminator="type")]] | None = None
    tools: (
        Annotated[Items[ClientTool], Field(max_length=MAX_DECLARED_TOOLS), _HOSTED_TOOLS, BeforeValidator(_undeferred)]
        | None
    ) = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: JsonFormat | None = None  # Where older clients put output_config.format.
    chat_template_kwargs: dict[str, Any] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingBody.unsupported,
        "container": (),
        "mcp_servers": ([],),
        "thread": (),
    }

    def conversation(self) -> Conversation:
        texts = (without_billing_line(block.text) for block in _blocks(self.system or ""))
        system = [Message("system", text) for text in texts if text]
        blocks = [message for each in self.messages for message in each.messages()]
        messages = join_turns([*system, *blocks], ["system", "user", "assistant"])
        choice, config = self.tool_choice or ToolChoice(type="auto"), self.output_config or OutputConfig()
        mode, names = _TOOL_MODES[choice.type], [choice.name or ""] if choice.type == "tool" else None
        thinking, output = self.thinking or Thinking(type="disabled"), config.format or self.output_format
        effort = {"reasoning_effort": config.effort} if config.effort else {}
        return Conversation(
            messages=messages,
            tools=callable_tools(self._loaded_tools(names or ()), mode, names),
            requires_call=mode == "required",
            allows_several_calls=not choice.disable_parallel_tool_use and not names,
            output_format=OutputFormat(output.value) if output else None,
            variables=thinking_variables(thinking.type != "disabled") | effort | (self.chat_template_kwargs or {}),
            continues_last=bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls,
            thinking_budget=thinking.budget_tokens,
        )

    def _loaded_tools(self, chosen: Sequence[str]) -> list[Tool]:
        """The tools that the model knows of by the end of the conversation, in the order in which it learnt of them."""
        declared = {each.name: each for each in self.tools or ()}
        if len(declared) < len(self.tools or ()):
            raise InputError("two of the tools have the same name")
        loaded = {name: True for name, each in declared.items() if not each.defer_loading}
        for block in (block for each in self.messages for block in _blocks(each.content)):
            match block:
                case ToolResultBlock():
                    loaded |= dict.fromkeys(block.found_tools(), True)
                case ToolChangeBlock(tool=DefinedTool(definition=tool)):
                    declared[tool.name], loaded[tool.name] = tool, block.type == "tool_addition"
                case ToolChangeBlock(tool=NamedTool(name=name)):
                    loaded[name] = block.type == "tool_addition"
        loaded |= dict.fromkeys(chosen, True)
        return [declared[name].tool() for name, is_loaded in loaded.items() if is_loaded and name in declared]


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Items[str] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {**CountBody.unsupported, "compaction": ()}
