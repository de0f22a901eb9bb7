"""A way in which a module is not the decoder that it appears to be."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One mismatch: what is wrong, and where in the model and in the file."""

    message: str
    part: str
    layer: int | None = None
    norm: str | None = None  # Which of the layer's norms the part is, as in "before attention".
    line: int | None = None
    error: float | None = None  # For a numerical difference.
    tolerance: float | None = None
    differing_lines: tuple[int, ...] = ()  # Operations that a sibling layer, which matches, does not have.
    sibling_lines: tuple[int, ...] = ()  # What that layer has instead.
    sibling: int | None = None


class MismatchError(Exception):
    """Raised at a finding, which ends the verification. `start` is a position of the first token at which it shows."""

    def __init__(self, finding: Finding, start: int = 0) -> None:
        super().__init__(finding.message)
        self.finding, self.start = finding, start


class NoFamilyError(MismatchError):
    """Raised for an architecture that no known family has, such as a feed-forward block without a gate."""
