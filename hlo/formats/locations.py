"""Reads `loc(...)` in a module's text: where in the exporter's program an operation or an argument came from."""

import re
from collections.abc import Callable
from functools import cached_property

from hlo.formats.text import STRING

_ALIAS = re.compile(r"\s*(#\w+) = loc\((.*)\)\s*$")
_PART = re.compile(rf"(?P<alias>#\w+)|(?P<text>{STRING})(?::(?P<line>\d+))?")
_ARGUMENT = re.compile(rf"%[\w.$-]+:(?:(?:{STRING}|[^%\"])*? loc\((#\w+|{STRING})\))?")
_MAX_LINES = 1000  # Of one operation with its regions, or one signature.
_MAX_DEPTH = 50


class Locations:
    """The locations in one module's text. The text is fetched only when a location is first asked for."""

    def __init__(self, lines: Callable[[], list[str]]) -> None:
        self._read = lines

    def source(self, line: int) -> str | None:
        """Where a line came from, such as "model.py:12 (aten__rsqrt)": the innermost place, and the outermost name."""
        depth, text = 0, ""
        for text in self._lines[line - 1 : line - 1 + _MAX_LINES]:  # The location follows any regions.
            depth += text.count("{") - text.count("}")
            if depth <= 0:
                break
        name, place = self._describe(text.rpartition(" loc(")[2] if " loc(" in text else "", set())
        return f"{place} ({name})" if place and name else place or name or None

    def argument_names(self, line: int) -> list[str]:
        """The names of the arguments of the function on this line, where their locations are names."""
        signature = ""
        for text in self._lines[line - 1 : line - 1 + _MAX_LINES]:
            signature += text
            if text.rstrip().endswith("{"):
                break
        described = [self._describe(each, set()) for each in _ARGUMENT.findall(signature)]
        return ["" if place else name for name, place in described]

    def _describe(self, location: str, seen: set[str]) -> tuple[str, str]:
        """A location's name and its file:line, following aliases. Either may be empty."""
        name = ""
        for part in _PART.finditer(location):
            if part["line"] and part["text"] != '"-"':  # Which is MLIR's name for a text that it parsed.
                return name, f"{part['text'][1:-1]}:{part['line']}"
            if part["text"] and not part["line"]:
                name = name or part["text"][1:-1]
            elif part["alias"] and part["alias"] not in seen and len(seen) < _MAX_DEPTH:
                seen.add(part["alias"])
                inner, place = self._describe(self._aliases.get(part["alias"], ""), seen)
                name = name or inner
                if place:
                    return name, place
        return name, ""

    @cached_property
    def _lines(self) -> list[str]:
        return self._read()

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {found[1]: found[2] for line in self._lines if (found := _ALIAS.match(line))}
