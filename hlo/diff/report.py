"""The report of `diff`, and its forms as JSON and as text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from hlo.command import json_safe
from hlo.compare.place import Divergence
from hlo.compare.rounding import PrecisionLoss
from hlo.compare.witness import Witness
from hlo.diff.reduce import Reduction
from hlo.ir.module import Module

_MOST_LINES = 8  # Of those that are unproved, in the text.


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    tolerance: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first operation that differs, in each file."""

    message: str
    left_line: int
    right_line: int
    left_operation: str
    right_operation: str
    left_text: str  # The line itself.
    right_text: str
    left_source: str | None = None  # In the program that exported it.
    right_source: str | None = None
    left_calls: tuple[int, ...] = ()  # The lines of the calls that lead to it, innermost first.
    right_calls: tuple[int, ...] = ()
    error: float | None = None
    weight: str | None = None  # A weight of the modules' own that differs here.

    @classmethod
    def of(cls, found: Divergence, left: Module, right: Module) -> "Difference":
        ours, theirs = found.left.origin, found.right.origin
        return cls(
            message=f"the weight {found.weight} differs" if found.weight else found.cause,
            left_line=ours.line,
            right_line=theirs.line,
            left_operation=found.left.operation,
            right_operation=found.right.operation,
            left_text=left.excerpt(ours.line),
            right_text=right.excerpt(theirs.line),
            left_source=left.source_location(ours.line),
            right_source=right.source_location(theirs.line),
            left_calls=ours.calls,
            right_calls=theirs.calls,
            error=found.error,
            weight=found.weight,
        )


@dataclass(frozen=True)
class Unproved:
    """Two values that agreed in tests only."""

    left_line: int
    right_line: int
    left_operation: str
    right_operation: str
    is_smooth: bool  # Whether no guard can part them on other inputs.


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """What the module with the narrower types loses against its own run in float64."""

    side: Literal["left", "right"]
    error: float
    until_line: int | None  # Where the measurement stopped, in a module too large to run whole.
    line: int | None  # Where the error grows the most,
    operation: str | None
    before: float | None  # from this
    after: float | None  # to this.

    @classmethod
    def of(cls, loss: PrecisionLoss, is_left: bool) -> "Rounding":
        return cls(
            side="left" if is_left else "right",
            error=loss.error,
            until_line=loss.until.line if loss.until else None,
            line=loss.node.line if loss.node else None,
            operation=loss.node.name if loss.node else None,
            before=loss.before,
            after=loss.after,
        )


@dataclass(frozen=True)
class Reduced:
    """The smallest case that shows the difference."""

    folder: str
    left_operations: int
    right_operations: int


@dataclass
class DiffReport:
    left: str
    right: str
    method: str | None = None  # What was run.
    outputs: list[OutputError] = field(default_factory=list)
    first_difference: Difference | None = None
    differing_weights: list[str] = field(default_factory=list)
    rounding: Rounding | None = None
    assumed: list[str] = field(default_factory=list)
    unproved: list[Unproved] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)  # In a folder of dumps: those of which one makes the difference.
    error: str | None = None  # Why it cannot tell.
    seconds: float = 0.0
    reduced: Reduced | None = None
    witness: Witness | None = None
    reduction: Reduction | None = None

    @property
    def verdict(self) -> Literal["same", "different", "error"]:
        if self.first_difference:
            return "different"
        return "same" if self.method and not self.error else "error"

    @property
    def is_proved(self) -> bool:
        return self.verdict == "same" and not self.unproved

    def assume(self, *sentences: str) -> None:
        self.assumed = list(dict.fromkeys([*self.assumed, *sentences]))

    def to_json(self) -> dict[str, Any]:
        fields = json_safe(asdict(replace(self, witness=None, reduction=None, seconds=round(self.seconds, 2))))
        del fields["witness"], fields["reduction"]
        return {"verdict": self.verdict, "proved": self.is_proved, **fields}

    def headline(self) -> str:
        if found := self.first_difference:
            return (
                f"DIFFERENT at line {found.left_line} of the left and line {found.right_line} of the right: "
                f"{found.message}."
            )
        if self.verdict == "error":
            return f"CANNOT TELL: {self.error}"
        start = f"SAME{' up to rounding' if self.rounding else ''}"
        if self.is_proved:
            return f"{start}, proved: the modules compute the same for all inputs and weights."
        if all(each.is_smooth for each in self.unproved):
            return f"{start}, tested only: all that is not proved is smooth arithmetic."
        return f"{start} on the inputs that were run. Others may part them."

    def unproved_text(self) -> str:
        lines = list(dict.fromkeys(f"{each.left_line} with {each.right_line}" for each in self.unproved))
        more = f", and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
        return f"the left's line with the right's: {', '.join(lines[:_MOST_LINES])}{more}" if lines else ""

    def rounding_text(self) -> str | None:
        if not (found := self.rounding):
            return None
        extent = f"by its line {found.until_line}" if found.until_line else "at its outputs"
        text = f"The {found.side} module's types cost it {found.error:.1e} {extent}."
        if found.line is None:
            return text
        place = f"at the {found.operation} on line {found.line}"
        return f"{text} The error grows most {place}, from {found.before:.1e} to {found.after:.1e}."

    def __str__(self) -> str:
        return "\n".join("".join(x if x.isprintable() else " " for x in line) for line in self._lines())

    def _lines(self) -> Iterator[str]:
        if self.verdict == "error":
            yield self.headline()
            return
        weights = ", ".join(self.differing_weights[:8]) + (", ..." if len(self.differing_weights) > 8 else "")
        rows: list[tuple[str, str | None]] = [("Left", self.left), ("Right", self.right)]
        rows += [("Pass", " or ".join(self.passes)), ("Method", self.method), ("Rounding", self.rounding_text())]
        rows += [("Unproved", self.unproved_text())]
        rows += [("Weights", weights and f"with other values: {weights}"), *(("Assumed", x) for x in self.assumed)]
        yield from (f"{label:<10}{text}" for label, text in rows if text)
        if self.outputs:
            shown = sorted(self.outputs, key=lambda each: each.error <= each.tolerance)[:12]
            width = max(8, *(len(each.name) + 2 for each in shown))
            yield from ("", f"{'Value':<{width}}{'Error':>9}{'Tolerance':>11}")
            for each in shown:
                mark = "ok" if each.error <= each.tolerance else "DIFFERS"
                yield f"{each.name:<{width}}{each.error:>9.1e}{each.tolerance:>11.1e}  {mark}"
            if len(shown) < len(self.outputs):
                yield f"and {len(self.outputs) - len(shown)} more"
        yield from ("", self.headline())
        if found := self.first_difference:
            if found.error is not None:
                yield f"The error there is {found.error:.1e} of the values' size."
            yield from _quoted("left", found.left_line, found.left_text, found.left_calls, found.left_source)
            yield from _quoted("right", found.right_line, found.right_text, found.right_calls, found.right_source)
        if case := self.reduced:
            yield f"{case.folder} has it in {case.left_operations} and {case.right_operations} operations."


def _quoted(side: str, line: int, text: str, calls: tuple[int, ...], source: str | None) -> Iterator[str]:
    yield f"  {side:<5} {line:>6} | {text}"
    for call in calls:
        yield f"{'':>17}called on line {call}"
    if source:
        yield f"{'':>17}from {source}"
