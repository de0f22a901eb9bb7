"""Holds a call's arguments to their JSON schema, in the syntax that the model writes.

What that syntax cannot hold to its schema must be written as JSON, which llguidance can, and the readers take too.
"""

import json
import re
from typing import Any

from server.chat.argument_syntax import (
    BARE_KEY,
    WORDS,
    ArgumentTags,
    Literals,
    as_json,
    raw_text,
    repetition,
    resolved,
    text_patterns,
)
from server.chat.lark_rules import Rules
from server.engine.sampling.schemas import Schema, json_rule

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_DEFINITIONS = ("$defs", "definitions")
_NEEDS_JSON = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_NEEDS_JSON |= {"prefixItems", "additionalItems", "patternProperties", "minProperties", "maxProperties"}
_PYTHON_STRING = " | ".join(
    rf"/{quote}([^{quote}\\]|\\([^ux]|u[0-9a-fA-F]{{4}}|x[0-9a-fA-F]{{2}}))*{quote}/" for quote in "\"'"
)
_QUOTED_KEY = r"""/"[^"\\]*"|'[^'\\]*'/"""
_COMMA = '("," | ", ")'
_COLON = '(":" | ": ")'


def arguments_rule(rules: Rules, syntax: ArgumentTags | Literals | None, schema: Schema) -> str:
    if isinstance(syntax, ArgumentTags):
        return _tagged(rules, syntax, schema)
    if syntax and not _NEEDS_JSON & set(schema):
        return _LiteralRules(rules, syntax, schema).arguments()
    return _json(rules, schema, schema)


def _json(rules: Rules, schema: Any, root: Schema) -> str:
    schema = schema if isinstance(schema, dict) else {}
    definitions = {key: root[key] for key in _DEFINITIONS if key in root and "$ref" in json.dumps(schema)}
    return rules.add(json_rule(schema | definitions, is_strict=False))


def _tagged(rules: Rules, tags: ArgumentTags, root: Schema) -> str:
    def value(schema: Any) -> str:
        if not (raw := raw_text(schema, root)):
            is_python = tags.has_python_values
            literal = _LiteralRules(rules, Literals(), root).value(schema) if is_python else _json(rules, schema, root)
            return f"{literal} {rules.literal(tags.after_value)}"
        text, is_nullable = raw
        choices = [*text.get("enum", ()), *(WORDS["null"] if is_nullable else ())]
        free = [] if "enum" in text else [rules.text_until(tags.after_value, text_patterns(text) or ())]
        if free and not text_patterns(text):  # That has the words for null too.
            return free[0]
        return _one_of([*free, *(rules.literal(each + tags.after_value) for each in choices)])

    members = []
    for key, schema in root.get("properties", {}).items():
        member = f"{rules.literal(tags.before_key + key + tags.after_key)} {value(schema)}"
        members.append(member if key in root.get("required", ()) else f"({member})?")
    return " ".join(members)


class _LiteralRules:
    """Gives the rules for the literals that fit the parts of one tool's schema."""

    def __init__(self, rules: Rules, syntax: Literals, root: Schema) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root

    def arguments(self) -> str:
        opening, closing = map(as_json, self._syntax.brackets)
        assignment = _COLON if self._syntax.assignment.strip() == ":" else as_json(self._syntax.assignment)
        return self._rules.add(f"{opening} {self._members(self._root, assignment, has_bare_keys=True)} {closing}")

    def value(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        text = json.dumps(schema)
        key = self._syntax, text, id(self._root) if "$ref" in text else None
        return self._rules.deferred(key, lambda: self._choices(schema))

    def _choices(self, schema: Schema) -> str:
        if (target := resolved(schema, self._root)) is not schema:
            return self.value(target)
        if set(schema) == {"anyOf"}:
            return _one_of([self.value(each) for each in schema["anyOf"] if each is not False])
        types = schema.get("type", _TYPES)
        types = [types] if isinstance(types, str) else types
        if set(schema) - {"type"} in ({"enum"}, {"const"}):
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            kinds = [{str: "string", bool: "boolean", type(None): "null"}.get(type(each)) for each in values]
            if values and all(kind in types for kind in kinds):
                return _one_of([self._constant(each) for each in values])
        if _NEEDS_JSON & set(schema) or _forbids_parts(schema):
            return _json(self._rules, schema, self._root)
        return _one_of([self._of_type(schema | {"type": each}) for each in types])

    def _constant(self, value: str | bool | None) -> str:
        if not isinstance(value, str):
            return _one_of([as_json(each) for each in WORDS[as_json(value)]])
        if (quote := self._syntax.quote_tag) and quote not in value:
            return self._rules.literal(quote + value + quote)
        return _quoted(value)

    def _of_type(self, schema: Schema) -> str:
        patterns, quote = text_patterns(schema), self._syntax.quote_tag
        match schema["type"]:
            case "null":
                return self._constant(None)
            case "boolean":
                return f"{self._constant(True)} | {self._constant(False)}"
            case "string" if quote and patterns is not None:
                return f"{self._rules.literal(quote)} {self._rules.text_until(quote, patterns)}"
            case "string" if patterns == []:
                return self._rules.terminal(_PYTHON_STRING)
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema, _COLON, has_bare_keys=self._syntax.has_bare_inner_keys)} "}}"'
        return _json(self._rules, schema, self._root)

    def _items(self, schema: Schema) -> str:
        item, least, most = self.value(schema.get("items")), int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return ""
        more = f"({_COMMA} {item}){repetition(max(least - 1, 0), most and most - 1)}" if most != 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    def _members(self, schema: Schema, assignment: str, *, has_bare_keys: bool) -> str:
        """The listed properties in order, then any others if the schema lists none or says what they are."""
        required, listed = schema.get("required", []), schema.get("properties", {})
        others = schema.get("additionalProperties", not listed)
        listed = listed | {key: others for key in required if key not in listed}
        names = [key for key in listed if listed[key] is not False or key in required]
        names = sorted(names, key=str.lower) if self._syntax.sorts_keys else names

        def key_rule(key: str) -> str:
            return as_json(key) if has_bare_keys and re.fullmatch(BARE_KEY, key) else _quoted(key)

        # From the last property backwards: what may follow an earlier member, and what may stand first.
        rest = first = '""'
        if others is not False:
            any_key = f"/{BARE_KEY}/" if has_bare_keys else _QUOTED_KEY
            key = self._rules.terminal(f"{any_key} & ~{_one_of([*map(key_rule, listed)])}" if listed else any_key)
            member = f"{key} {assignment} {self.value(others)}"
            rest = self._rules.add(f"({_COMMA} {member})*")
            first = self._rules.add(f"({member} {rest})?")
        for name in reversed(names):
            member = f"{key_rule(name)} {assignment} {self.value(listed[name])}"
            first = self._rules.add(f"{member} {rest}" if name in required else f"{member} {rest} | {first}")
            rest = self._rules.add(f"({_COMMA} {member}){'' if name in required else '?'} {rest}")
        return first


def _forbids_parts(schema: Schema) -> bool:
    """Whether an array's items are a list of schemas, or may not be there at all."""
    return isinstance(schema.get("items"), list) or schema.get("items") is False


def _quoted(text: str) -> str:
    """A string between either of Python's quotes."""
    double = as_json(text)
    single = "'" + double[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
    return _one_of([as_json(double), as_json(single)])


def _one_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"
