"""Where an axis of the inputs goes, through a whole graph."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hlo.ir.analyses.moves import carried_axes, summed_axes
from hlo.ir.analyses.sizes import Size, Sizes
from hlo.ir.graph import SIZE_QUERIES, Graph, Node, Value


class Placement(NamedTuple):
    """Where the followed axis lies in a value. Reshapes merge axes, so `axis` may hold it `outer` times over."""

    axis: int
    outer: Size = 1


class FollowedAxis:
    """One axis of some arguments, such as their batch, in each value that is computed from them.

    An element of a value with a placement depends only on the index that it has there.
    """

    def __init__(self, graph: Graph, axes: Mapping[Value, int]) -> None:
        self.placements = {argument: Placement(axis) for argument, axis in axes.items()}
        self.mixing: Node | None = None  # The first operation that combines indices, or computes with their number.
        self.lost: Node | None = None  # The first that the axis cannot be followed through.
        self._sizes = Sizes(graph, same={argument: [axis] for argument, axis in axes.items()})
        self._size = next(self._sizes.shape(argument)[axis] for argument, axis in axes.items())
        self._counts: set[Value] = set()  # What is computed from a symbolic size of the axis.
        for node in graph.nodes:
            self._follow_count(node)
            if node.name not in SIZE_QUERIES and not self.placements.keys().isdisjoint(node.operands):
                self._follow(node)

    def _follow(self, node: Node) -> None:
        placed = {at: self.placements[each] for at, each in enumerate(node.operands) if each in self.placements}
        if any(placement.axis in summed_axes(node, at) for at, placement in placed.items()):
            self.mixing = self.mixing or node
            return
        for result in node.results:
            found = {self._after(node, at, result) for at in placed}
            if len(found) == 1 and (placement := found.pop()):
                self.placements[result] = placement
            else:
                self.lost = self.lost or node

    def _after(self, node: Node, operand: int, result: Value) -> Placement | None:
        (axis, outer), shape = self.placements[node.operands[operand]], self._sizes.shape(node.operands[operand])
        if node.name not in ("reshape", "dynamic_reshape"):
            to = carried_axes(node, operand, result.index).get(axis)
            return Placement(to, outer) if to is not None and self._sizes.shape(result)[to] == shape[axis] else None
        before = math.prod(shape[:axis]) * outer
        for to, size in enumerate(self._sizes.shape(result)):
            if 0 in (size, before, self._size):
                break
            if size % (before * self._size) == 0:
                return Placement(to, before)
            if before % size != 0:
                break
            before //= size
        return None

    def _follow_count(self, node: Node) -> None:
        if isinstance(self._size, int):
            return
        if node.name == "get_dimension_size":
            if self._sizes.shape(node.operands[0])[node.number("dimension")] % self._size == 0:
                self._counts.add(node.result)
        elif not self._counts.isdisjoint(self._sizes.data_operands(node)):
            # As an index's limit or a trip count it may be harmless.
            if node.name == "convert" and node.result.type.is_inexact and node.operands[0] in self._sizes.numbers:
                self.mixing = self.mixing or node
            elif not self.placements.keys().isdisjoint(node.operands):
                self.lost = self.lost or node
            else:
                self._counts.update(node.results)
