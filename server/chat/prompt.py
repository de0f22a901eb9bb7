"""Renders a conversation with the model's chat template. What the template cannot write is put into plain words."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pydantic_core

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from server.chat.call_format import CALL_ID
from server.chat.conversation import Conversation, Message, Tool, ToolCall, join_turns
from server.chat.message_shape import CallFields, Fields
from server.chat.probing import Conventions

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\nTo call one, reply with {example} and nothing else. "
    "Otherwise answer as usual."
)
# For a template that passes any effort on to its model, which knows only low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_CUT = "END_OF_THE_OPEN_MESSAGE"


def render_prompt(tokenizer: Tokenizer, conventions: Conventions, conversation: Conversation) -> str:
    messages, tools = list(conversation.messages), [_tool_fields(tool) for tool in conversation.tools]
    if not messages:
        raise InputError("the conversation has no messages")
    if conversation.continues_last:
        # A template closes every message, so the text is cut at a mark. The space shows whether the template trims.
        messages[-1] = replace(messages[-1], content=f"{messages[-1].content}{_CUT} ")

    messages, variables = _with_thinking_set(_with_calls_apart(messages, conventions), conversation, conventions)

    def render(messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        messages = _with_system_placed(_with_calls_as_text(messages, conventions), conventions)
        return render_chat(
            tokenizer,
            [fields for message in messages for fields in _message_fields(message, conventions)],
            tools,
            add_generation_prompt=conversation.opens_reply and not conversation.continues_last,
            variables=variables,
        )

    prompt = None
    if tools and conventions.writes_tools:  # A template may still fail on a field or a schema that it did not expect.
        for spelling in (tools, map(_with_optional_fields, tools)):
            with contextlib.suppress(InputError):
                prompt = render(messages, list(spelling))
                break
    if prompt is None:
        prompt = render(_with_tools_described(messages, tools, conventions) if tools else messages, None)
    if not conversation.continues_last:
        return prompt
    kept, mark, rest = prompt.rpartition(_CUT)
    if not mark:
        raise InputError("the model's chat template leaves out the last message, so that cannot be continued")
    return kept if rest.startswith(" ") else kept.rstrip()


def _with_thinking_set(
    messages: list[Message], conversation: Conversation, conventions: Conventions
) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the template's variables, with the wish for thinking in a form that the template heeds."""
    variables = dict(conversation.variables)
    is_off = variables.get("enable_thinking") is False
    effort = variables.get("reasoning_effort", "none" if is_off and conventions.frames else None)
    if conventions.writes_effort and isinstance(effort, str):
        variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
    questions = [index for index, each in enumerate(messages) if each.role == "user"]
    if is_off and conventions.off_command and questions:
        messages, last = list(messages), questions[-1]
        messages[last] = replace(messages[last], content=f"{messages[last].content} {conventions.off_command}")
    return messages, variables


def _with_calls_apart(messages: list[Message], conventions: Conventions) -> list[Message]:
    """Gives each call a message of its own, followed by its result, for a template that writes one call at a time."""
    if (
        not conventions.writes_calls
        or not conventions.writes_results
        or conventions.call_formats[0].between is not None
    ):
        return messages
    rewritten: list[Message] = []
    waiting: list[ToolCall] = []  # Calls whose message is still to be written.
    caller = Message("assistant")
    for message in [*messages, None]:
        if message and message.role == "tool":
            due = [next((each for each in waiting if each.id == message.call_id), waiting[0])] if waiting else []
        else:
            due = list(waiting)
        for call in due:
            waiting.remove(call)
            rewritten.append(replace(caller, calls=(call,)))
            caller = Message("assistant")
        if message and message.calls:
            caller, waiting = message, list(message.calls)
        elif message:
            rewritten.append(message)
    return rewritten


def _with_tools_described(
    messages: list[Message], tools: Sequence[dict[str, Any]], conventions: Conventions
) -> list[Message]:
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=conventions.call_formats[0].write([("NAME", "ARGUMENTS")]),
    )
    place = int(messages[0].role == "system")
    return join_turns([*messages[:place], Message("system", instructions), *messages[place:]], ["system"])


def _with_calls_as_text(messages: list[Message], conventions: Conventions) -> list[Message]:
    """Turns calls and results into ordinary text, where the template would drop or refuse them."""
    own_format, rewritten = conventions.call_formats[0], []
    for message in messages:
        if message.calls and (not conventions.writes_calls or (len(message.calls) > 1 and own_format.between is None)):
            calls = own_format.write([(call.name, _arguments(call, conventions)) for call in message.calls])
            message = replace(message, content=message.content + calls, calls=())
        if message.role == "tool" and not conventions.writes_results:
            message = Message("user", f"<tool_response>{message.content}</tool_response>")
        rewritten.append(message)
    has_new_user_messages = not conventions.writes_results and any(each.role == "tool" for each in messages)
    return join_turns(rewritten, ["user"]) if has_new_user_messages else rewritten  # Roles may have to alternate.


def _with_system_placed(messages: list[Message], conventions: Conventions) -> list[Message]:
    """Moves system messages to the start, or into the first user's message, where the template needs that."""
    if not conventions.writes_later_system:
        messages = join_turns(sorted(messages, key=lambda message: message.role != "system"), ["system"])
    if messages[0].role == "system" and not conventions.writes_system:
        return [*join_turns([replace(messages[0], role="user"), *messages[1:2]], ["user"]), *messages[2:]]
    return messages


def _tool_fields(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _with_optional_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool with empty values for what the protocols let a client leave out, and some templates take for granted."""
    function = {"name": tool["function"]["name"], "description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function.get("parameters", {})
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": ""} | each if isinstance(each, dict) else each for name, each in properties.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _message_fields(message: Message, conventions: Conventions) -> list[Fields]:
    def id_of(given: str) -> str:
        if not conventions.needs_short_ids:
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[: len(CALL_ID)]

    content, reasoning = message.content, message.reasoning
    if message.calls and not conventions.writes_text_before_calls:  # It would be refused, or follow the results.
        content, reasoning = "", "\n\n".join(filter(None, [reasoning, content]))
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,
        "tool_call_id": message.call_id and id_of(message.call_id),
    }
    role = conventions.shape.result_role if message.role == "tool" else message.role
    fields = {"role": role, "content": content} | {key: value for key, value in optional.items() if value}
    calls = [CallFields(id_of(call.id), call.name, _arguments(call, conventions)) for call in message.calls]
    return conventions.shape.with_calls(fields, calls) if calls else [fields]


def _arguments(call: ToolCall, conventions: Conventions) -> Any:
    """A call's arguments as the object that templates expect.

    If they were cut off, a format in JSON gets their text, and any other those that are whole.
    """
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(call.arguments or "{}")
    if not conventions.call_formats[0].syntax:
        return call.arguments
    with contextlib.suppress(ValueError):
        return pydantic_core.from_json(call.arguments, allow_partial=True)
    return {}
