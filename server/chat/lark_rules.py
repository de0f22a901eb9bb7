"""The rules of a Lark grammar, collected as it is built."""

import re
from collections.abc import Callable, Hashable, Sequence

import llguidance

from server.chat.call_format import ANY_CALL_ID, CALL_ID
from server.engine.sampling.grammar import TAG, Vocabulary

SPACE = "SPACE?"
_ANY_TEXT = "(?s:.*)"
# Separators and strings are cut as llguidance cuts JSON. Its lexer could not otherwise follow a call and an answer
# that start alike.
_LEXEME = re.compile(rf'{TAG.pattern}|"[^\s"{{}}\[\],]+"|: ?|, ?|\s+|\w+|.', re.DOTALL)
_SEPARATORS = {":": '(":" | ": ")', ",": f'("," | ", ") {SPACE}'}


class Rules:
    """Collects a grammar's rules. Its methods return Lark expressions that may refer to them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.literal, self._control_id = vocabulary.literal, vocabulary.control_id
        self._names: dict[Hashable, str] = {}
        self._lines = [r"SPACE: /[ \t\n]{1,8}/"]
        self._waiting: list[tuple[str, Callable[[], str]]] = []

    def grammar(self, start: str) -> str:
        while self._waiting:
            head, body = self._waiting.pop()
            self._lines.append(f"{head}: {body()}")
        return "\n".join([f"start: {start}", *self._lines])

    def deferred(self, key: Hashable, body: Callable[[], str], prefix: str = "rule", options: str = "") -> str:
        """One rule for each key. Its body is made at the end, so it may refer to itself."""
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._waiting.append((self._names[key] + options, body))
        return self._names[key]

    def add(self, body: str, options: str = "") -> str:
        return self.deferred((body, options), lambda: body, options=options)

    def terminal(self, body: str) -> str:
        """One lexeme, whose body may intersect and negate regular expressions."""
        return self.deferred(body, lambda: body, prefix="TERMINAL")

    def text_until(self, end: str, patterns: Sequence[str] = ()) -> str:
        """Any text that matches all the patterns, and then `end`. A reader stops at the first, so the text has none."""
        control = next((tag for tag in TAG.finditer(end) if self._control_id(tag[0]) is not None), None)
        cut = control.start() if control else len(end)
        text = _regex(_ANY_TEXT + _escaped(end[:cut]))
        matching = [_regex(f"(?:{each}){_escaped(end[:cut])}") for each in patterns]
        if not control:
            return self.add(" & ".join([*matching, f"~({text} /(?s:.+)/)"]) if patterns else text, "[lazy]")
        # Ordinary tokens could spell the control token's name.
        unspelt = f"~{_regex(_ANY_TEXT + _escaped(control[0]) + _ANY_TEXT)}"
        return f"{self.terminal(' & '.join([*(matching or [text]), unspelt]))} {self.literal(end[cut:])}"

    def loosely(self, text: str) -> str:
        """This text, give or take the whitespace that models vary, and with any id in place of the sample."""
        items = []
        for number, part in enumerate(text.split(CALL_ID)):
            if number:
                items.append(f"/{ANY_CALL_ID}/")
            for lexeme in (match[0] for match in _LEXEME.finditer(part)):
                if not lexeme.isspace():
                    items.append(_SEPARATORS.get(lexeme.strip()) or self.literal(lexeme))
                allows_space = lexeme.isspace() or lexeme in ("{", "[") or TAG.fullmatch(lexeme)
                if allows_space and not (items and items[-1].endswith(SPACE)):
                    items.append(SPACE)
        return " ".join(items)


def _regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"  # As in a JSON schema, \d and \w are ASCII.


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
