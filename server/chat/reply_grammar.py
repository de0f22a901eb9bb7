"""The Lark grammar of a reply: its thinking, then an answer in the asked format or calls in the model's own."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from hloserve.model.errors import InputError, about
from server.chat.call_format import ANY_CALL_ID, CALL_ID, ArgumentTags, CallFormat, is_raw_text, whole_pattern
from server.chat.conversation import Conversation, OutputFormat, Tool
from server.chat.sections import Layout
from server.engine.sampling.grammar import TAG, Grammar, GrammarCompiler, Vocabulary, check_size, regex_rule
from server.engine.sampling.schemas import Schema, json_rule, simplified

_SPACE = "SPACE?"
_ANY_TEXT = "(?s:.*)"
# Separators and strings are cut as llguidance cuts JSON. Its lexer could not otherwise follow a call and an answer
# that start alike.
_LEXEME = re.compile(rf'{TAG.pattern}|"[^\s"{{}}\[\],]+"|: ?|, ?|\s+|\w+|.', re.DOTALL)
_SEPARATORS = {":": '(":" | ": ")', ",": f'("," | ", ") {_SPACE}'}


def output_grammar(compiler: GrammarCompiler, output: OutputFormat) -> Grammar:
    """The grammar of a plain completion, which has no thinking and no calls."""
    return compiler.from_lark(f"start: {_answer_rule(compiler, output)}")


def tool_schemas(compiler: GrammarCompiler, tools: Sequence[Tool]) -> dict[str, Schema]:
    """The schema that each tool's arguments are held to."""
    wanted = {}
    for tool in tools:
        with about(f"the parameters of {tool.name}"):
            parameters = tool.text.enforced() if tool.text else tool.parameters
            wanted[tool.name] = simplified((parameters or {"additionalProperties": False}) | {"type": "object"})
    check_size(json.dumps(wanted))
    schemas = {}
    for tool in tools:
        try:
            with about(f"the parameters of {tool.name}"):
                schemas[tool.name] = compiler.enforceable(wanted[tool.name], is_strict=tool.is_strict)
        except InputError:
            if tool.is_strict:
                raise
            schemas[tool.name] = {"type": "object"}
    return schemas


def reply_grammar(
    compiler: GrammarCompiler,
    conversation: Conversation,
    layout: Layout,
    formats: Sequence[CallFormat],
    schemas: Mapping[str, Schema],
) -> Grammar:
    rules, choices = _Rules(compiler.vocabulary), []
    if schemas:
        choices += [rules.calls(format, schemas, conversation.allows_several_calls) for format in formats]
    if not conversation.requires_call and not conversation.output_format:
        return compiler.from_lark(rules.grammar(" | ".join(choices)), layout.new_trigger)
    if conversation.output_format and not conversation.requires_call:
        choices.append(rules.add(_answer_rule(compiler, conversation.output_format)))
    return compiler.from_lark(rules.grammar(f"{rules.thinking(layout)} ({' | '.join(choices)})"))


def _answer_rule(compiler: GrammarCompiler, output: OutputFormat) -> str:
    if output.regex is not None:
        return regex_rule(output.regex)
    return json_rule(compiler.enforceable(output.schema, is_strict=output.is_strict), is_strict=output.is_strict)


class _Rules:
    """Collects a grammar's rules. Its methods return Lark expressions that may refer to them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._literal, self._control_id = vocabulary.literal, vocabulary.control_id
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", r"SPACE: /[ \t\n]{1,8}/", *rules])

    def add(self, body: str, options: str = "") -> str:
        return self._names.setdefault((body, options), f"rule{len(self._names)}")

    def thinking(self, layout: Layout) -> str:
        if not layout.thinking or layout.start not in ("start", "reasoning"):
            return ""
        rest = f"{self._text_until(layout.thinking.closing)} {_SPACE}"
        return rest if layout.start == "reasoning" else f"({self._literal(layout.thinking.opening)} {rest})?"

    def calls(self, format: CallFormat, schemas: Mapping[str, Schema], allows_several: bool) -> str:
        quote = '"' if format.opening.endswith('"') else ""  # It belongs to the name's lexeme.
        call = self.add(
            " | ".join(
                f"{self._loosely(quote + name + format.middle)} {self._arguments(format.tags, schema)}"
                for name, schema in schemas.items()
            )
        )
        more = ""
        if allows_several and format.between is not None:
            more = f"({self._loosely(format.between.removesuffix(quote))} {call})*"
        closing = self._loosely(format.closing).removesuffix(_SPACE)
        return self.add(f"{self._loosely(format.opening.removesuffix(quote))} {call} {more} {closing}")

    def _arguments(self, tags: ArgumentTags | None, schema: Schema) -> str:
        if not tags:
            return self.add(json_rule(schema, is_strict=False))
        definitions: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        members = []
        for key, value in schema.get("properties", {}).items():
            member = f"{self._literal(tags.before_key + key + tags.after_key)} {self._value(value, definitions, tags)}"
            members.append(member if key in schema.get("required", ()) else f"({member})?")
        return " ".join(members)

    def _value(self, schema: Any, definitions: Schema, tags: ArgumentTags) -> str:
        if not is_raw_text(schema):
            value = json_rule((schema if isinstance(schema, dict) else {}) | definitions, is_strict=False)
            return f"{self.add(value)} {self._literal(tags.after_value)}"
        if "enum" in schema:
            return f"({' | '.join(self._literal(each + tags.after_value) for each in schema['enum'])})"
        return self._text_until(tags.after_value, whole_pattern(schema))

    def _text_until(self, end: str, pattern: str | None = None) -> str:
        """Any text, or text that matches a pattern, and then `end`."""
        control = next((tag for tag in TAG.finditer(end) if self._control_id(tag[0]) is not None), None)
        cut = control.start() if control else len(end)
        text = f"/{_ANY_TEXT}{llguidance.regex_to_lark(_escaped(end[:cut]), '')}/"
        if pattern:  # The reader ends the text at the first `end`, so the pattern must not run past one.
            # As in a JSON schema, \d and \w are ASCII.
            matching = f"/{llguidance.regex_to_lark(f'(?:{pattern}){_escaped(end[:cut])}', 'dw')}/"
            text = matching if control else f"{matching} & ~({text} /(?s:.+)/)"
        return f"{text} {self._literal(end[cut:])}" if control else self.add(text, "[lazy]")

    def _loosely(self, text: str) -> str:
        """This text, give or take the whitespace that models vary, and with any id in place of the sample."""
        items = []
        for number, part in enumerate(text.split(CALL_ID)):
            if number:
                items.append(f"/{ANY_CALL_ID}/")
            for lexeme in (match[0] for match in _LEXEME.finditer(part)):
                if not lexeme.isspace():
                    items.append(_SEPARATORS.get(lexeme.strip()) or self._literal(lexeme))
                allows_space = lexeme.isspace() or lexeme in ("{", "[") or TAG.fullmatch(lexeme)
                if allows_space and not (items and items[-1].endswith(_SPACE)):
                    items.append(_SPACE)
        return " ".join(items)


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
