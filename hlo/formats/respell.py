"""Rewrites what older printers and other tools wrote into what today's parser takes. No line moves."""

import math
import re

import numpy as np

from hlo.formats.text import STRING

# StableHLO printed these as `dense<[1, 2]> : tensor<2xi64>` until 2024. MHLO still does.
_OLD_ARRAY = re.compile(
    r"""\b(?P<name> broadcast_(?:dimensions|sizes) | permutation | dimensions | (?:start|limit)_indices | strides
                  | slice_sizes | edge_padding_(?:low|high) | interior_padding | fft_length | [lr]hs_dilation
                  | window_(?:dimensions|strides|dilations|reversal) | base_dilations | known_\w+_dimensions )
        \s*=\s* dense<\[?(?P<values>[-\w,\s]*)\]?> \s*:\s* tensor<(?P<count>\d{1,2})x(?P<type>i64|i1)>""",
    re.VERBOSE,
)
_PLACE = rf"""(?:\[unknown\] | \#loc\d* | {STRING} | [^\s"(),\[\]]+?:\d+:\d+(?:\ to\ \d*:\d+)?)"""
_PRETTY_AT_END = re.compile(
    rf"(?:(?<=[>)}}])|(?<=return))\ (?:<{STRING}>)?\[*?{_PLACE}"
    rf"(?:{_PLACE} | [()\[\]] | \ at\ | ,\ )*+$",
    re.VERBOSE,
)
_PRETTY_ON_ARGUMENT = re.compile(rf"(?<=[>}}])\ {_PLACE} (?:\({_PLACE}\))? (?=[,)])", re.VERBOSE)
_TAIL = 20_000  # Characters of a line that may be a location. The rest may be a whole weight.

# These take their result's size from its bound. Other operations compute theirs.
_NEEDS_BOUNDS = re.compile(r"hlo\.(?:broadcast_in_dim|reshape|set_dimension_size)\b.*hlo\.bounds<")

_HEX_BOOLEANS = re.compile(r'dense<"0x(?P<data>[0-9A-Fa-f]*+)">(?P<type>\s*:\s*tensor<(?P<shape>(?:\d+x)+)i1>)')

_RESOURCE = re.compile(rf'(?P<name>[\w.$-]++|{STRING}):\s*"0x[0-9A-Fa-f]{{8}}(?P<data>[0-9A-Fa-f]*+)"')
_RESOURCE_USE = re.compile(rf"dense_resource<([\w.$-]+|{STRING})>")

_SYMBOL = rf"@(?:[\w.$]++|{STRING})"
_GLOBAL = re.compile(rf"util\.global (?:private |public )?({_SYMBOL}) (?:{{[^\n]*?}} )?= (dense.*) : (tensor<\w+>)")
_ADDRESS = re.compile(rf"(%[\w.$-]+) = util\.global\.address (?:immutable )?({_SYMBOL}).*")
_LOAD = re.compile(rf"util\.global\.load(?:\.indirect)? (?:immutable )?(%[\w.$-]+|{_SYMBOL}) : (?:!\S+ -> )?")


def without_pretty_locations(text: str) -> str:
    """Removes the locations that `--mlir-pretty-debuginfo` writes, which MLIR itself cannot read."""
    lines = []
    for line in text.split("\n"):
        if line.startswith(" at ") or re.match(r"#loc\d* = ", line):  # The rest of a call stack, or an alias.
            line = ""
        elif not line.endswith(">") and "loc(" not in line:
            line = line[:-_TAIL] + _PRETTY_AT_END.sub("", line[-_TAIL:])
        lines.append(_PRETTY_ON_ARGUMENT.sub("", line) if line.rstrip().endswith(("{", ":")) else line)
    return "\n".join(lines)


def respell(code: str) -> str:
    code = code.replace("sdy.constant ", "stablehlo.constant ")
    if "hlo.bounds<" in code and not _NEEDS_BOUNDS.search(code):  # Sizes are fixed before XLA sees them.
        code = re.sub(r",\s*#(?:stable|m)hlo\.bounds<[^>]*>", "", code)
    if "stablehlo." in code:
        code = "\n".join(map(_with_new_arrays, code.split("\n")))
    if "dialect_resources" in code:
        code = _with_resources_inline(code)
    if "xi1>" in code:
        code = _HEX_BOOLEANS.sub(_with_a_byte_each, code)
    return _with_globals_as_functions(code) if "util.global" in code else code


def _with_new_arrays(line: str) -> str:
    """Respells a line's `dense<[1, 2]>` attributes as `array<i64: 1, 2>`."""

    def array(match: re.Match[str]) -> str:
        values = match["values"] if "," in match["values"] else ", ".join([match["values"]] * int(match["count"]))
        return f"{match['name']} = array<{match['type']}{': ' if values else ''}{values}>"

    return line if "= dense<" not in line or '"mhlo.' in line or len(line) > _TAIL else _OLD_ARRAY.sub(array, line)


def _with_a_byte_each(constant: re.Match[str]) -> str:
    """Unpacks a constant of booleans. Older MLIR stored a bit for each, the first in the lowest bit."""
    count = math.prod(map(int, constant["shape"][:-1].split("x")))
    if count < 2 or len(constant["data"]) != 2 * math.ceil(count / 8):
        return constant[0]
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(constant["data"]), np.uint8), count=count, bitorder="little")
    return f'dense<"0x{bits.tobytes().hex()}">{constant["type"]}'


def _with_resources_inline(code: str) -> str:
    """Writes each resource as a dense constant, which XLA can read. A resource's first four bytes are an alignment."""
    start = code.rfind("{-#")
    resources = {match["name"]: match["data"] for match in _RESOURCE.finditer(code, max(start, 0))}
    if start < 0 or "#-}" not in code[start:]:
        return code
    return _RESOURCE_USE.sub(
        lambda use: f'dense<"0x{data}">' if (data := resources.get(use[1])) else use[0], code[:start]
    )


def _with_globals_as_functions(code: str) -> str:
    """Turns the immutable globals in which IREE keeps weights into functions that return a constant."""
    names = dict(_ADDRESS.findall(code))
    if len(names) != len(set(_ADDRESS.findall(code))):  # Two functions use one name for different pointers.
        return code
    code = _GLOBAL.sub(r"func.func private \1() -> \3 { %0 = stablehlo.constant \2 : \3 return %0 : \3 }", code)
    return _LOAD.sub(lambda load: f"func.call {names.get(load[1], load[1])}() : () -> ", _ADDRESS.sub("", code))
