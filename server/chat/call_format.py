"""How a model writes tool calls: the fixed text around each call's name and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from server.chat.argument_syntax import ArgumentTags, Literals, text_of
from server.engine.sampling.grammar import TAG

CALL_ID = "CallId000"  # Stands for any id, in the formats that have the model write one.
ANY_CALL_ID = "[A-Za-z0-9_]{1,40}"


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around a model's tool calls.

    Two calls read: `opening` NAME `middle` ARGUMENTS `between` NAME `middle` ARGUMENTS `closing`.
    """

    opening: str
    middle: str
    closing: str
    between: str | None = None  # None if a reply holds only one call.
    syntax: ArgumentTags | Literals | None = None  # Of the arguments, unless they are JSON.

    @property
    def marker(self) -> str | None:
        """The tag that announces calls anywhere in a reply. Without one, calls can only be a whole reply."""
        tag = TAG.match(self.opening)
        return tag[0] if tag else None

    @property
    def markup(self) -> str:
        """All of its fixed text."""
        return " ".join(
            [self.opening, self.middle, self.between or "", self.closing, self.syntax.markup if self.syntax else ""]
        )

    def head(self, name: str) -> str:
        """The text, without whitespace, by which a call is known if it has no marker. A name alone is not enough."""
        bracket = self.syntax.brackets[0] if isinstance(self.syntax, Literals) else "" if self.syntax else "{"
        return "".join((self.opening + name + (self.middle.strip() or bracket)).split())

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of some calls, each given as its name and its arguments."""
        between = f"{self.closing}\n{self.opening}" if self.between is None else self.between
        bodies = (name + self.middle + self._write_arguments(values) for name, values in calls)
        return self.opening + between.join(bodies) + self.closing

    def _write_arguments(self, values: Any) -> str:
        if self.syntax and isinstance(values, dict):
            return self.syntax.write(values)
        return text_of(values).join(self.syntax.brackets) if isinstance(self.syntax, Literals) else text_of(values)

    def without_id(self) -> "CallFormat":
        """The format without the id that a template may add to a call's JSON, and that the model never writes."""
        member = re.compile(rf', ?"\w+": ?"{CALL_ID}"')
        return replace(
            self,
            middle=member.sub("", self.middle),
            closing=member.sub("", self.closing),
            between=self.between and member.sub("", self.between),
        )


def json_objects(before: str, after: str, separator: str | None, key: str = "arguments") -> CallFormat:
    """Calls as {"name": NAME, "arguments": ARGUMENTS}, with this text before the first, after the last and between."""
    between = None if separator is None else f'}}{separator}{{"name": "'
    return CallFormat(f'{before}{{"name": "', f'", "{key}": ', f"}}{after}", between)


def after_tag(opening: str, closing: str | None) -> tuple[CallFormat, ...]:
    """The ways to put calls' JSON after a tag: each between a pair of them, or all in one list."""
    listed = json_objects(f"{opening}[", "]", ", ")
    if not closing:
        return (listed,)
    paired = json_objects(f"{opening}\n", f"\n{closing}", f"\n{closing}\n{opening}\n")
    return paired, listed, replace(listed, closing=f"{listed.closing}\n{closing}")


# The most widespread format. A model whose template shows no call may write this, whatever it was told.
COMMON = after_tag("<tool_call>", "</tool_call>")
# Small models often leave out their tags, and reply with nothing but the call.
BARE = tuple(json_objects("", "", None, key) for key in ("arguments", "parameters"))
