"""Where a difference was found in each module, and how a report gives that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hlo.diff.report import Difference
from hlo.ir.graph import Graph, Node, Origin
from hlo.ir.module import Module


@dataclass(frozen=True)
class Place:
    origin: Origin
    operation: str

    @classmethod
    def of(cls, graph: Graph, node: Node | None) -> "Place":
        return cls(node.origin, node.name) if node else cls(Origin(graph.line), "argument")


@dataclass(frozen=True)
class Located:
    places: Sequence[Place]  # In the left and in the right.
    error: float | None
    cause: str
    weight: str | None = None  # One of the modules' own, which differs here.

    def describe(self, modules: Sequence[Module]) -> Difference:
        fields: dict[str, Any] = {}
        for side, module, place in zip(("left", "right"), modules, self.places, strict=True):
            line = place.origin.line
            fields |= {
                f"{side}_line": line,
                f"{side}_operation": place.operation,
                f"{side}_text": module.excerpt(line),
                f"{side}_source": module.source_location(line),
                f"{side}_calls": place.origin.calls,
            }
        message = f"the weight {self.weight} differs" if self.weight else self.cause
        return Difference(message=message, error=self.error, weight=self.weight, **fields)
