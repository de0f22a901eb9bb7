"""A request to Anthropic's Messages API, and its translation to a conversation."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from server.api.body import MAX_TOOLS, Body, Items, ToolName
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


class TextBlock(Body):
    type: Literal["text"]
    text: str


Text = str | Items[Annotated[TextBlock, Field(discriminator="type")]]


def _text_of(content: Text | None) -> str:
    return content if isinstance(content, str) else "\n\n".join(block.text for block in content or ())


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
    content: Text | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class InputMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"clear_at": ("never",)}

    def messages(self) -> Iterator[Message]:
        """A message of the conversation for each of its blocks."""
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in blocks:
            match block:
                case TextBlock():
                    yield Message(self.role, block.text)
                case ThinkingBlock():
                    yield Message("assistant", reasoning=block.thinking)
                case ToolUseBlock():
                    arguments = json.dumps(block.input, ensure_ascii=False)
                    yield Message("assistant", calls=(ToolCall(block.id, block.name, arguments),))
                case ToolResultBlock():
                    text = _text_of(block.content)  # No chat template has a flag for a tool that failed.
                    has_failed = block.is_error or block.status == "failed"
                    yield Message("tool", f"Error: {text}" if has_failed else text, call_id=block.tool_use_id)


class ClientTool(Body):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        """The tool, with any examples in its description, since no chat template has another place for them."""
        examples = f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
        description = f"{self.description or ''}\n{examples}".lstrip() if self.input_examples else self.description
        return Tool(self.name, description, self.input_schema, bool(self.strict))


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


class CountBody(SamplingBody):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: Text | None = None
    tools: Annotated[Items[ClientTool], Field(max_length=MAX_TOOLS)] | None = None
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
        system = [Message("system", text)] if (text := _text_of(self.system)) else []
        blocks = [message for each in self.messages for message in each.messages()]
        messages = join_turns([*system, *blocks], ["system", "user", "assistant"])
        choice, config = self.tool_choice or ToolChoice(type="auto"), self.output_config or OutputConfig()
        tools = [each.tool() for each in self.tools or ()]
        mode, names = _TOOL_MODES[choice.type], [choice.name or ""] if choice.type == "tool" else None
        thinking, output = self.thinking or Thinking(type="disabled"), config.format or self.output_format
        effort = {"reasoning_effort": config.effort} if config.effort else {}
        return Conversation(
            messages=messages,
            tools=callable_tools(tools, mode, names),
            requires_call=mode == "required",
            allows_several_calls=not choice.disable_parallel_tool_use and not names,
            output_format=OutputFormat(output.value) if output else None,
            variables=thinking_variables(thinking.type != "disabled") | effort | (self.chat_template_kwargs or {}),
            continues_last=bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls,
            thinking_budget=thinking.budget_tokens,
        )


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Items[str] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {**CountBody.unsupported, "compaction": ()}
