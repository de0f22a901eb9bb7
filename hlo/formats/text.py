"""Finds the module in a text file. Lines keep their numbers, so that every message can cite the user's file."""

import re

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_NOT_CODE = re.compile(rf"{STRING}|//.*")
_TOP_LEVEL = re.compile(
    r"""\s*(?: (?:builtin\.)?module \s* (?:@\S+\s*)? (?:attributes\s*)? \{
             | (?:func\.func|vhlo\.func_v1) \s+ (?:\w+\s+)? @
             | "(?:builtin\.module|func\.func)"\(
             | \{-\#
             | (?P<alias> [#!][A-Za-z_][\w.]* \s*=\s )
             | (?P<rest> -> | \{\s*$ ) )""",
    re.VERBOSE,
)
_LOCATION_START = re.compile(rf"{STRING}|//.*|(?P<start>(?:\#\w+\s*=\s*)?(?<![\w.%@#$])loc\()")
_PARENTHESIS = re.compile(rf"{STRING}|[()]")


def module_text(text: str) -> str:
    """Only the module's code: titles, prose and code fences become blank lines, and locations are dropped.

    The parser then locates each operation by its line in this file, and not in the exporter's.
    """
    lines, depth, is_open = [], 0, False
    for line in text.split("\n"):
        start = None if depth > 0 else _TOP_LEVEL.match(line)
        if depth <= 0 and not (start and (is_open or not start["rest"])):
            lines.append("")
            continue
        code = _NOT_CODE.sub("", line)
        depth += code.count("{") + code.count("(") - code.count("}") - code.count(")")
        is_open = not code.rstrip().endswith("}") and not (start and start["alias"])
        lines.append(_without_locations(line) if "loc(" in line else line)
    return "\n".join(lines)


def _without_locations(line: str) -> str:
    kept, position = [], 0
    for match in _LOCATION_START.finditer(line):
        if not match["start"] or match.start() < position:
            continue
        kept.append(line[position : match.start()])
        depth, position = 1, len(line)
        for token in _PARENTHESIS.finditer(line, match.end()):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if not depth:
                position = token.end()
                break
    return "".join(kept) + line[position:]
