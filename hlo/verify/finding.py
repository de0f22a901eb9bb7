"""A way in which a module is not the decoder that it appears to be."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    message: str
    part: str
    layer: int | None = None
    line: int | None = None
    error: float | None = None  # For a numerical difference.
    tolerance: float | None = None
    differing_lines: tuple[int, ...] = ()  # Operations that a sibling layer, which matches, does not have.
    sibling_lines: tuple[int, ...] = ()  # What that layer has instead.
    sibling: int | None = None


class MismatchError(Exception):
    """The finding leaves nothing else to check."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class NoFamilyError(MismatchError):
    """The module is built as no family is."""
