"""Rewrites a client's JSON schema into the form that llguidance compiles."""

import json
import math
from collections.abc import Callable
from typing import Any

from hloserve.model.errors import InputError

Schema = dict[str, Any]

MAX_PROPERTIES = 1000  # Of one object. The time to compile it grows with the square of this.

# Given free whitespace, a small model may write nothing else.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
_FRAGILE = ("pattern", "patternProperties", "multipleOf")  # llguidance fails on some of their values, even if lenient.
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum")
_LARGEST_BOUND = 2**63 - 1024  # llguidance holds bounds as float64, then as int64. This is the largest in both.
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # Which way is inwards.


def json_rule(schema: Schema, *, is_strict: bool) -> str:
    """The schema as the body of a Lark rule. Unless it is strict, keywords that llguidance lacks are skipped."""
    # Our options replace any of the schema's own, some of which would switch checks off.
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE | {'lenient': not is_strict}})}"


def simplified(schema: Any) -> Schema:
    """The schema without annotations, and with its bounds moved inwards to values that llguidance holds exactly."""
    if not isinstance(schema, dict):
        raise InputError("a JSON schema must be an object")
    try:
        return _rewrite(schema, _simplify)
    except RecursionError as error:
        raise InputError("the schema is nested too deeply") from error


def without_fragile_keywords(schema: Schema) -> Schema:
    return _rewrite(schema, lambda part: {key: value for key, value in part.items() if key not in _FRAGILE})


def _simplify(schema: Schema) -> Schema:
    for key in ("properties", "required"):
        if isinstance(schema.get(key), dict | list) and len(schema[key]) > MAX_PROPERTIES:
            raise InputError(f"an object in the schema has more than the limit of {MAX_PROPERTIES:,} properties")
    return {
        key: _representable(value, _BOUNDS[key]) if key in _BOUNDS and type(value) in (int, float) else value
        for key, value in schema.items()
        if key not in _ANNOTATIONS
    }


def _representable(bound: float, inwards: int) -> float:
    if abs(bound) <= 2**53:
        return bound
    if bound * inwards < -_LARGEST_BOUND:
        return -inwards * _LARGEST_BOUND
    if not abs(bound) <= _LARGEST_BOUND:
        return bound
    nearest = float(bound)
    return int(nearest if (int(nearest) - bound) * inwards >= 0 else math.nextafter(nearest, inwards * math.inf))


def _rewrite(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """Applies `change` to a schema and to each schema inside it, but not to property names or literal values."""
    if isinstance(node, list):
        return [_rewrite(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    rewritten = {}
    for key, value in change(node).items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            rewritten[key] = {name: _rewrite(each, change) for name, each in value.items()}
        else:
            rewritten[key] = value if key in _VALUES else _rewrite(value, change)
    return rewritten
