"""The one form of a conversation. Each protocol translates its requests to this."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from hloserve.model.errors import InputError
from server.chat.text_tools import TextInput

MAX_OFFERED_TOOLS = 128  # Deferred ones do not count.

Role = Literal["system", "user", "assistant", "tool"]
ToolMode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut off.


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # The call that a tool's message answers.
    name: str | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    is_strict: bool = False  # Whether a schema that cannot be enforced in full is refused.
    text: TextInput | None = None  # If it takes free text.

    @classmethod
    def for_text(cls, name: str, description: str | None, text: TextInput) -> Self:
        return cls(name, description, text.described(), text=text)

    def renamed(self, name: str, preface: str | None) -> Self:
        """The tool under another name, with a line before its description."""
        return replace(self, name=name, description="\n".join(filter(None, [preface, self.description])) or None)


@dataclass(frozen=True)
class OutputFormat:
    """What the answer must match: a regular expression if there is one, or else a JSON schema."""

    schema: Any = None
    regex: str | None = None
    is_strict: bool = False


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()  # Those that may be called now.
    requires_call: bool = False
    allows_several_calls: bool = True
    output_format: OutputFormat | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.
    opens_reply: bool = True  # Whether the prompt ends by starting the assistant's turn.
    continues_last: bool = False  # Whether the model carries on inside the last message instead.
    drops_oldest: bool = False  # Whether the oldest exchanges make way when the prompt does not fit.
    thinking_budget: int | None = None  # In tokens.


def callable_tools(tools: Sequence[Tool], mode: ToolMode, names: Collection[str] | None = None) -> list[Tool]:
    """The tools that a request's `tool_choice` leaves."""
    known = {tool.name for tool in tools}
    if len(known) < len(tools):
        raise InputError("two of the tools have the same name")
    chosen = [tool for tool in tools if names is None or tool.name in names]
    if (mode == "required" and not chosen) or not known.issuperset(names or ()):
        raise InputError("tool_choice asks for a function that tools does not have, or for a hosted tool")
    if len(chosen) > MAX_OFFERED_TOOLS:
        raise InputError(f"tools has {len(chosen)} that are not deferred, and the limit is {MAX_OFFERED_TOOLS}")
    return [] if mode == "none" else chosen


def thinking_variables(is_on: bool) -> dict[str, Any]:
    """Switches thinking on or off, under both of the names that chat templates use for that."""
    return {"enable_thinking": is_on, "thinking": is_on}


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template's variables for OpenAI's reasoning effort."""
    return {} if effort is None else thinking_variables(effort != "none") | {"reasoning_effort": effort}


def join_turns(messages: Iterable[Message], roles: Collection[Role]) -> list[Message]:
    """Makes one message of each run of messages that share one of these roles."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message.role in roles and runs[-1][0].role == message.role:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        replace(
            run[0],
            content="\n\n".join(each.content for each in run if each.content),
            reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
            calls=tuple(call for each in run for call in each.calls),
        )
        for run in runs
    ]
