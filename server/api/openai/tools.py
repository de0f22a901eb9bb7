"""Tool calls for any model: how tools are shown to it, how a call is kept valid, and how it is read back."""

import json
import re
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field

from model.errors import InputError, about
from server.api.service import Body
from server.engine.detokeniser import open_end
from server.engine.grammar import MAX_GRAMMAR_BYTES, Grammar, GrammarCompiler, strict_schema

_TAG = "<tool_call>"
_BARE = '{"name"'  # How Llama 3 starts a call: with no tag, at the start of its turn.
_START = re.compile(rf"{_TAG}|\A\s*(?={re.escape(_BARE)})")
_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n"
    'To call one, reply with {tag}{{"name": NAME, "arguments": ARGUMENTS}}</tool_call> and nothing else. '
    "Otherwise answer as usual."
)


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # The parameters are always enforced.


class Tool(Body):
    type: Literal["function"]
    function: Function


def call_grammar(compiler: GrammarCompiler, tools: list[Tool], *, is_required: bool) -> Grammar:
    """One call to one of the tools. Unless a call is required, the model is free until it starts one."""
    text = _lark(tools, is_required)
    try:
        return compiler.from_lark(text, None if is_required else re.compile(_START.pattern.encode()))
    except InputError:
        for tool in tools if len(text) <= MAX_GRAMMAR_BYTES else ():  # llguidance does not say whose schema it was.
            with about(f"the parameters of {tool.function.name}"):
                compiler.from_lark(_lark([tool], is_required))
        raise


def _lark(tools: list[Tool], is_required: bool) -> str:
    calls = " | ".join(f"call{index}" for index in range(len(tools)))
    rules = [f"start: {calls}" if is_required else f'start: /[ \\n]{{1,4}}/? ({calls} | "[" ({calls}) "]")']
    for index, tool in enumerate(tools):
        schema = {"type": "object"} | (tool.function.parameters or {"additionalProperties": False})
        name = json.dumps(json.dumps(tool.function.name))
        key = r'("\"arguments\"" | "\"parameters\"")'
        rules.append(f'call{index}: {json.dumps(_BARE)} ":" " "? {name} "," " "? {key} ":" " "? arguments{index} "}}"')
        rules.append(f"arguments{index}: %json {json.dumps(strict_schema(schema))}")
    return "\n".join(rules)


def in_plain_words(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """For a chat template that knows nothing of tools: they, their calls and their results become text."""
    plain = []
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += f"{_TAG}{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        plain.append({"role": role, "content": content})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        earlier = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": earlier + _INSTRUCTIONS.format(tools=listed, tag=_TAG)})
    return plain


class CallReader:
    """Passes text through until a call starts, and keeps the rest."""

    def __init__(self, tools: list[Tool]) -> None:
        self._names = [tool.function.name for tool in tools]
        self._text, self._released = "", 0

    def add(self, text: str) -> str:
        self._text += text
        if start := _START.search(self._text):
            end = start.start()
        else:
            end = 0 if _BARE.startswith(self._text.lstrip()) else len(self._text) - len(open_end(self._text, _TAG))
        begin, self._released = self._released, max(end, self._released)
        return self._text[begin : self._released]

    def finish(self, was_checked: bool) -> tuple[str, dict[str, Any] | None]:
        """The call, if the grammar held for it, or else the text that was kept."""
        start = _START.search(self._text) if was_checked else None
        try:
            parsed = json.loads(self._text[start.end() :]) if start else None
        except (ValueError, RecursionError):
            parsed = None
        match parsed[0] if isinstance(parsed, list) and parsed else parsed:
            case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments} if (
                name in self._names
            ):
                function = {"name": name, "arguments": json.dumps(arguments)}
                return "", {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        return self._text[self._released :], None
