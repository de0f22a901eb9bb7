"""The ways in which a model writes a call's arguments, other than as a JSON object."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from server.engine.sampling.schemas import Schema

BARE_KEY = r"""[^\s:=,'"<(){}\[\]][^\n:=,'"<(){}\[\]]*"""  # Any other key needs quotes.
WORDS = {"true": ("true", "True"), "false": ("false", "False"), "null": ("null", "None")}  # JSON's and Python's.
_LONGEST_REPLY = 2**24
# In characters. With greater lengths, llguidance gives up following a text and its end at once.
_MOST_COUNTED = {"minLength": 16, "maxLength": 1024}
_TEXT_KEYWORDS = {"type", "pattern", "minLength", "maxLength"}


@dataclass(frozen=True)
class Literals:
    """Arguments as in a program, with bare keys: `(city="Paris")` or `{city:<|"|>Paris<|"|>}`."""

    brackets: str = "()"
    assignment: str = "="
    separator: str = ", "
    quote_tag: str | None = None  # Stands around a string, which has no escapes. Without one, strings are Python's.
    has_bare_inner_keys: bool = False
    sorts_keys: bool = False

    @property
    def markup(self) -> str:
        return self.quote_tag or ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = (key + self.assignment + self._literal(value) for key, value in arguments.items())
        return self.separator.join(members).join(self.brackets)

    def _literal(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._literal, value))}]"
        if isinstance(value, dict):
            key_of = "{}:".format if self.has_bare_inner_keys else lambda key: f"{as_json(key)}: "
            return f"{{{self.separator.join(key_of(key) + self._literal(each) for key, each in value.items())}}}"
        if self.quote_tag:
            return self.quote_tag + value + self.quote_tag if isinstance(value, str) else as_json(value)
        return as_json(value) if isinstance(value, str) else repr(value)


@dataclass(frozen=True)
class ArgumentTags:
    """The text around each argument, for a model that writes them one by one. A string stands there as it is."""

    before_key: str
    after_key: str
    after_value: str
    has_python_values: bool = False  # Whether other values may be spelt as in Python, and not only as in JSON.

    @property
    def markup(self) -> str:
        return self.before_key + self.after_key + self.after_value

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.before_key + key + self.after_key + text_of(value) + self.after_value
            for key, value in arguments.items()
        )


def resolved(schema: Any, root: Schema) -> Any:
    """What a schema refers to, if it is only a reference to a part of the root. Otherwise the schema itself."""
    if not isinstance(schema, dict) or set(schema) != {"$ref"} or not str(schema["$ref"]).startswith("#"):
        return schema
    target: Any = root
    for key in schema["$ref"].split("/")[1:]:
        if not isinstance(target, dict) or key not in target:
            return schema
        target = target[key]
    return target


def raw_text(schema: Any, root: Schema) -> tuple[Schema, bool] | None:
    """A string's own schema, and whether it may be null, if it can stand without quotes. Other values cannot."""
    schema, is_nullable = resolved(schema, root), False
    if isinstance(schema, dict) and set(schema) == {"anyOf"} and isinstance(schema["anyOf"], list):
        others = [each for each in schema["anyOf"] if each != {"type": "null"}]
        is_nullable = len(others) < len(schema["anyOf"])
        schema = resolved(others[0], root) if len(others) == 1 else None
    if not isinstance(schema, dict):
        return None
    if schema.get("type") in (["string", "null"], ["null", "string"]):
        is_nullable |= None in schema["enum"] if isinstance(schema.get("enum"), list) else "const" not in schema
        schema = schema | {"type": "string"}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        texts = [each for each in values if each is not None]
        is_nullable |= None in values and "type" not in schema
        return ({"enum": texts}, is_nullable) if texts and all(isinstance(each, str) for each in texts) else None
    is_plain = schema.get("type") == "string" and set(schema) <= _TEXT_KEYWORDS
    return (schema, is_nullable) if is_plain and text_patterns(schema) is not None else None


def text_patterns(schema: Schema) -> list[str] | None:
    """The regular expressions that a string must match as a whole, or None if they cannot say what its schema does."""
    anchored = re.fullmatch(r"\^((?:\\.|\[\^|[^\\^$])+)\$", str(schema.get("pattern")), re.DOTALL)
    if "format" in schema or ("pattern" in schema and not anchored):
        return None
    patterns = [anchored[1]] if anchored else []
    if any(most < schema.get(key, 0) <= _LONGEST_REPLY for key, most in _MOST_COUNTED.items()):
        return None
    if _MOST_COUNTED.keys() & schema:
        patterns.append(f"(?s:.{repetition(schema.get('minLength', 0), schema.get('maxLength'))})")
    return patterns


def repetition(least: float, most: float | None) -> str:
    """The suffix that repeats a regular expression or a rule. A bound that no reply could reach is left out."""
    return f"{{{int(least)},{'' if most is None or most > _LONGEST_REPLY else int(most)}}}"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)
