"""Parses model.mil, the text of a compiled Core ML program."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import lark

from hlo.formats.coreml.operations import OPERATIONS
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError, about

_GRAMMAR = r"""
start: "program" "(" NUMBER ")" attributes "{" function+ "}"
function: "func" NAME "<" NAME ">" "(" results ")" attributes "{" statements "}" "->" value ";"
statements: statement*
statement: results "=" operation "(" fields ")" attributes ";"
         | operation "(" fields ")" attributes ";"
operation: NAME
results: (result ("," result)*)?
result: type NAME
attributes: ("[" fields "]")?
fields: (field ("," field)*)?
field: NAME "=" value

type: NAME ("<" _parameter ("," _parameter)* ">")?
_parameter: type | size | sizes
sizes: "[" (size ("," size)*)? "]"
size: NUMBER | UNKNOWN

?value: NAME | NUMBER | STRING | group | literal | blob
group: "(" _values ")" | "[" _values "]" | "{" _values "}"
_values: (value ("," value)*)?
literal: type "(" value ")"
blob: "BLOBFILE" "(" fields ")"

UNKNOWN: "?"
NAME: /[A-Za-z_][\w@]*/
NUMBER: /[-+]?(0x[\dA-Fa-f.]+(p[-+]?\d+)?|\d[\d.]*(e[-+]?\d+)?)|-(inf|nan)/
STRING: /"([^"\\\n]|\\.)*"/
%ignore /\s+/
%ignore /\/\/[^\n]*/
"""
SUPPORTED = frozenset({*OPERATIONS, "const", "read_state", "write_state"})
_START = re.compile(r"^[ \t]*program\s*\(", re.MULTILINE)
_FENCE = re.compile(r"^```.*", re.MULTILINE | re.DOTALL)


class Type(NamedTuple):
    element: str  # Such as fp16. Of a list or a dictionary, just that word.
    shape: tuple[int, ...] = ()
    is_state: bool = False


class Blob(NamedTuple):
    path: str
    offset: int


class Literal(NamedTuple):
    type: Type
    value: Any  # A Blob, or nested lists of tokens.


@dataclass(frozen=True)
class Statement:
    line: int
    operation: str
    name: str | None  # Of its result.
    type: Type | None
    arguments: dict[str, str | list[str]]  # The names of values.
    literal: Literal | None = None  # Of a `const`.

    def uses(self) -> list[tuple[str, str]]:
        """Each parameter, with a name that it is given."""
        given = self.arguments.items()
        return [(key, name) for key, names in given for name in ([names] if isinstance(names, str) else names)]


@dataclass(frozen=True)
class MilFunction:
    name: str
    line: int
    inputs: dict[str, Type]
    statements: list[Statement]
    outputs: list[str]
    default_shapes: dict[str, tuple[int, ...]]
    ranges: dict[str, list[tuple[int, ...]]]  # The least and the greatest of each size. -1 is no limit.

    def declared(self) -> dict[str, Type]:
        return self.inputs | {each.name: each.type for each in self.statements if each.name and each.type}


def parse_mil(text: str) -> list[MilFunction]:
    """The functions of a program. Whatever stands above `program(` is taken for a title."""
    if not (start := _START.search(text)):
        hint = "; it is binary or UTF-16, and text must be UTF-8" if "\0" in text else ""
        raise InputError(f"no Core ML program was found in it{hint}")
    code = "\n" * text.count("\n", 0, start.start()) + _FENCE.sub("", text[start.start() :])
    try:
        return _PARSER.parse(code)  # type: ignore[return-value]
    except lark.UnexpectedCharacters as error:
        raise InputError(f"line {error.line}: {error.char!r} was not expected") from error
    except lark.UnexpectedToken as error:
        found = "the file is cut off" if error.token.type == "$END" else f"{error.token[:40]!r} was not expected"
        raise InputError(f"line {error.line}: {found}") from error


def _integer(token: object) -> int:
    if not (isinstance(token, str) and re.fullmatch(r"-?\d{1,18}", token)):
        raise InputError(f"line {getattr(token, 'line', 0)}: an integer was expected")
    return int(token)


@lark.v_args(inline=True)
class _Builder(lark.Transformer):
    """Builds the functions from the parse tree. Each method is named after its rule in the grammar."""

    def start(self, version: str, attributes: dict, *functions: MilFunction) -> list[MilFunction]:
        if len({function.name for function in functions}) < len(functions):
            raise InputError("two functions have the same name")
        return list(functions)

    def function(self, name: lark.Token, opset: str, inputs: list, attributes: dict, body: list, outputs: Any) -> Any:
        line, known = name.line or 0, {each for each, _ in inputs}
        for statement in body:
            with about(f"line {statement.line}"):
                if missing := [each for _, each in statement.uses() if each not in known]:
                    raise InputError(f"{missing[0]} is not defined")
                if statement.name and statement.name in known:
                    raise InputError(f"{statement.name} is defined twice")
            known.add(statement.name)
        if not isinstance(outputs, list) or not all(isinstance(each, str) and each in known for each in outputs):
            raise InputError(f"line {line}: {name} returns a value that is not defined")
        shapes = _flexible_shapes(attributes.get("FlexibleShapeInformation"), line)
        return MilFunction(str(name), line, dict(inputs), body, list(map(str, outputs)), *shapes)

    def statements(self, *groups: list[Statement]) -> list[Statement]:
        return [statement for group in groups for statement in group]

    def statement(self, *parts: Any) -> list[Statement]:
        """The statement, after a `const` for each value that is written in place among its arguments."""
        *assigned, operation, fields, attributes = parts
        line, results = operation.line, assigned[0] if assigned else []
        if len(results) != (0 if operation == "write_state" else 1):
            raise InputError(f"line {line}: {operation} does not have {len(results)} results")
        name, type = results[0] if results else (None, None)
        if operation == "const":
            if not isinstance(attributes.get("val"), Literal):
                raise InputError(f"line {line}: the constant has no value")
            return [Statement(line, "const", name, type, {}, attributes["val"])]
        constants: list[Statement] = []

        def named(value: Any) -> str:
            if isinstance(value, Literal):
                own = f"{line}:{operation.column}:{len(constants)}"
                constants.append(Statement(line, "const", own, value.type, {}, value))
                return own
            if not isinstance(value, str):
                raise InputError(f"line {line}: an argument of {operation} is neither a name nor a typed value")
            return str(value)

        if operation.startswith("constexpr_") and not fields:
            raise InputError(f"line {line}: {operation} is supported as iOS 18 writes it; convert for that target")
        arguments = {
            key: list(map(named, each)) if isinstance(each, list) else named(each) for key, each in fields.items()
        }
        return [*constants, Statement(line, str(operation), name, type, arguments)]

    def operation(self, name: lark.Token) -> lark.Token:
        """Refuses an unknown operation at its name, before any blocks of its own, which the grammar does not know."""
        if name not in SUPPORTED:
            raise InputError(f"line {name.line}: the Core ML operation {name[:80]} is not supported")
        return name

    def type(self, name: lark.Token, *parameters: Any) -> Type:
        match name, parameters:
            case "tensor", (Type() as element, list() as sizes):
                return Type(element.element, tuple(sizes))
            case "state", (Type() as held,):
                return held._replace(is_state=True)
        return Type(str(name))

    def size(self, token: str) -> int:
        return ANY if token == "?" else max(_integer(token), ANY)

    def blob(self, fields: dict) -> Blob:
        match fields:
            case {"path": Literal(value=str() as path), "offset": Literal(value=offset)}:
                return Blob(path.strip('"'), _integer(offset))
        raise InputError("a BLOBFILE has no path or no offset")

    def result(self, type: Type, name: str) -> tuple[str, Type]:
        return str(name), type

    def field(self, name: str, value: Any) -> tuple[str, Any]:
        return str(name), value

    def fields(self, *pairs: tuple[str, Any]) -> dict[str, Any]:
        return dict(pairs)

    def attributes(self, fields: dict | None = None) -> dict[str, Any]:
        return fields or {}

    def literal(self, type: Type, value: Any) -> Literal:
        return Literal(type, value)

    def group(self, *items: Any) -> list:
        return list(items)

    results = sizes = group


def _flexible_shapes(information: Any, line: int) -> tuple[dict, dict]:
    try:
        sections = {title.strip('"'): entries for title, entries in information.value} if information else {}
        defaults, ranges = (
            {name.strip('"'): sizes for name, sizes in sections.get(title, ())}
            for title in ("DefaultShapes", "RangeDims")
        )
        return (
            {name: tuple(map(_integer, sizes)) for name, sizes in defaults.items()},
            {name: [(_integer(low), _integer(high)) for low, high in sizes] for name, sizes in ranges.items()},
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"line {line}: the FlexibleShapeInformation is malformed") from error


_PARSER = lark.Lark(_GRAMMAR, parser="lalr", transformer=_Builder())
