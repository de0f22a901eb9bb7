"""Where a difference was found in each module, and how a report gives that."""

from dataclasses import dataclass

from hlo.diff.report import Difference
from hlo.ir.graph import Graph, Node, Origin
from hlo.ir.module import Module


@dataclass(frozen=True)
class Place:
    """An operation in one module's file."""

    origin: Origin
    operation: str

    @classmethod
    def of(cls, graph: Graph, node: Node | None) -> "Place":
        return cls(node.origin, node.name) if node else cls(Origin(graph.line), "argument")


@dataclass(frozen=True)
class Divergence:
    """Where the two modules first differ, and how."""

    left: Place
    right: Place
    cause: str
    error: float | None = None
    weight: str | None = None  # One of the modules' own, which differs here.

    def describe(self, left: Module, right: Module) -> Difference:
        """The report's record of it, with each line's text and its place in the exporter's source."""
        ours, theirs = self.left.origin, self.right.origin
        return Difference(
            message=f"the weight {self.weight} differs" if self.weight else self.cause,
            left_line=ours.line,
            right_line=theirs.line,
            left_operation=self.left.operation,
            right_operation=self.right.operation,
            left_text=left.excerpt(ours.line),
            right_text=right.excerpt(theirs.line),
            left_source=left.source_location(ours.line),
            right_source=right.source_location(theirs.line),
            left_calls=ours.calls,
            right_calls=theirs.calls,
            error=self.error,
            weight=self.weight,
        )
