"""Both modules as one graph in float64, in which whatever they have in common is there once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlo.compare.constants import restore_constants
from hlo.compare.pairing import Output
from hlo.compare.side import Side, Source
from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Value, constant_values
from hlo.ir.passes.widen import widen_values


@dataclass(frozen=True, eq=False)
class WideSide:
    """One module widened to float64."""

    graph: Graph
    sources: dict[Value, Source]  # By argument.
    dtypes: Mapping[Value, np.dtype]  # The type that each value had before.
    precisions: list[np.dtype]  # The float types in which the module stores its constants.

    @classmethod
    def of(cls, side: Side, other: Side) -> "WideSide":
        """Its constants are restored from the other's, where those are more precise."""
        native = restore_constants(side.graph, other.graph)
        graph, widened = widen_values(native, np.float64)
        # Where conversions have made several values one, the first counts.
        dtypes = {new: old.type.dtype for old, new in reversed(widened.items())}
        return cls(graph, dict(zip(graph.arguments, side.sources, strict=True)), dtypes, _precisions(native))


def _precisions(graph: Graph) -> list[np.dtype]:
    stored = {node.result for node in graph.walk() if node.name == "constant"}
    restored = [node.result for node in graph.nodes if node.name == "convert" and node.operands[0] in stored]
    types = (each.type for each in (*stored, *restored))
    return sorted({each.dtype for each in types if each.is_float and each.dtype.itemsize > 1}, key=str)


class Pair(NamedTuple):
    """Two values that should be equal: one of the left's wide graph, and one of the right's."""

    name: str
    left: Value
    right: Value

    @classmethod
    def inside(cls, left: Value, right: Value) -> "Pair":
        """Of two values that are no outputs, and have no name."""
        return cls(f"the value of line {right.node.line if right.node else 0} of the right", left, right)

    @property
    def order(self) -> int:
        return self.right.node.order if self.right.node else -1


class JointGraph:
    """The two modules' graphs merged: one operation on the same operands is one node, whichever module has it.

    `stand_ins` are values of either side that are drawn instead of computed.
    """

    def __init__(self, left: WideSide, right: WideSide, stand_ins: Mapping[Value, Source] | None = None) -> None:
        self.left, self.right = left, right
        builder = Builder(left.graph.module, merge=True)
        arguments: dict[tuple[Source, object], Value] = {}
        self.merged: dict[Value, Value] = {}  # What each value of the two sides is here.
        for value, source in {**left.sources, **right.sources, **(stand_ins or {})}.items():
            if (source, value.type) not in arguments:
                arguments[source, value.type] = builder.argument(value)
            self.merged[value] = arguments[source, value.type]
        self.sources = {argument: source for (source, _), argument in arguments.items()}
        for side in (left, right):
            builder.splice_nodes(side.graph.nodes, self.merged)
        self.graph = builder.finish(list(self.merged.values()))

    @classmethod
    def of(cls, left: Side, right: Side) -> "JointGraph":
        return cls(WideSide.of(left, right), WideSide.of(right, left))

    @classmethod
    def as_written(cls, *sides: Side) -> "JointGraph":
        """In the modules' own types, for a difference that float64 does not show."""
        left, right = (WideSide(x.graph, dict(zip(x.graph.arguments, x.sources, strict=True)), {}, []) for x in sides)
        return cls(left, right)

    def outputs(self, outputs: Sequence[Output]) -> list[Pair]:
        ours, theirs = self.left.graph.results, self.right.graph.results
        return [Pair(name, ours[left], theirs[right]) for name, left, right in outputs]

    def is_identical(self, pair: Pair) -> bool:
        """Whether both modules compute the pair by the same operations, so that nothing need be run."""
        return self.merged[pair.left] is self.merged[pair.right]

    def is_shared(self, value: Value) -> bool:
        """Whether the other module computes this value of one side too, by the same operations."""
        return self.merged[value] in self.shared

    def values(self, pair: Pair) -> list[Value]:
        return [self.merged[pair.left], self.merged[pair.right]]

    @cached_property
    def shared(self) -> set[Value]:
        """The values that both modules compute, by the same operations."""
        ours, theirs = ({self.merged[each] for each in all_values(side.graph)} for side in (self.left, self.right))
        return ours & theirs

    @cached_property
    def constants(self) -> set[Value]:
        return constant_values(self.graph)


def all_values(graph: Graph) -> list[Value]:
    return graph.arguments + [result for node in graph.nodes for result in node.results]
