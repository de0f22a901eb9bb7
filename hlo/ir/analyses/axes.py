"""Where an axis of the inputs goes, through a whole graph."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hlo.ir.analyses.moves import carried_axes, summed_axes
from hlo.ir.analyses.sizes import Size, Sizes
from hlo.ir.graph import SIZE_QUERIES, Graph, Node, Value, constant_values
from hlo.ir.slice import constant_array, evaluate

_RESHAPES = ("reshape", "dynamic_reshape")
_BROADCASTS = ("broadcast_in_dim", "dynamic_broadcast_in_dim")
_MOST_EVALUATED = 1 << 24  # Elements of a constant expression, such as a mask, that is computed to compare its rows.


class Placement(NamedTuple):
    """Where the followed axis lies in a value. Reshapes merge axes, so `axis` may hold it `outer` times over."""

    axis: int
    outer: Size = 1


class FollowedAxis:
    """One axis of some arguments, such as their batch, in each value that is computed from them.

    An element of a value with a placement depends only on the index that it has there, and is computed in the same way
    at every index.
    """

    def __init__(self, graph: Graph, axes: Mapping[Value, int]) -> None:
        self.placements = {argument: Placement(axis) for argument, axis in axes.items()}
        self.mixing: Node | None = None  # The first operation that combines indices, or computes with their number.
        self.lost: Node | None = None  # The first that the axis cannot be followed through.
        self._sizes = Sizes(graph, same={argument: [axis] for argument, axis in axes.items()})
        self._size = next(self._sizes.shape(argument)[axis] for argument, axis in axes.items())
        self._counts: set[Value] = set()  # What is computed from a symbolic size of the axis.
        self._constants = constant_values(graph)
        self._uniform: set[tuple[Value, Placement]] = set()  # What `is_uniform` has shown so far.
        for node in graph.nodes:
            self._follow_count(node)
            if node.name not in SIZE_QUERIES and not self.placements.keys().isdisjoint(node.operands):
                self._follow(node)

    def is_uniform(self, value: Value, placement: Placement) -> bool:
        """Whether a value that is not computed from the arguments is known to be the same at every index there."""
        pending, seen = [(value, placement)], set()
        while pending:
            if (each := pending.pop()) in seen or each in self._uniform:
                continue
            if (sources := self._uniform_if(*each)) is None:
                return False
            seen.add(each)
            pending += sources
        self._uniform |= seen
        return True

    def _uniform_if(self, value: Value, placement: Placement) -> list[tuple[Value, Placement]] | None:
        """The operands that make the value uniform if they are. None if none would."""
        node, shape, (axis, outer) = value.node, self._sizes.shape(value), placement
        if self._size == 1 or 0 in shape:
            return []
        if not node or value in self._counts:
            return None
        if node.name in ("iota", "dynamic_iota"):
            return [] if node.number("iota_dimension") != axis else None
        if node.name in _RESHAPES and (before := self._reshaped(shape, placement, self._sizes.shape(node.operands[0]))):
            return [(node.operands[0], before)]
        sources = self._sources(node, value, placement)
        if node.name in _BROADCASTS:
            return [(each, own) for each, own in sources if each.shape[own.axis] != 1]
        is_small = value.type.is_static and (node.name == "constant" or value.type.size <= _MOST_EVALUATED)
        if value in self._constants and is_small and isinstance(outer * self._size, int):
            # Its operands may well differ by row: transformers looks each row's mask up by the row's index.
            array = constant_array(node) if node.name == "constant" else evaluate([value])[0]
            rows = np.reshape(array, (math.prod(shape[:axis]) * outer, self._size, -1))
            return [] if (rows == rows[:, :1]).all() else None
        is_whole = all(self._sizes.shape(each)[own.axis] == shape[axis] for each, own in sources)
        return sources if sources and is_whole else None

    def _sources(self, node: Node, result: Value, placement: Placement) -> list[tuple[Value, Placement]]:
        """The operands with an axis that the operation carries to this place in its result."""
        return [
            (operand, Placement(axis, placement.outer))
            for at, operand in enumerate(self._sizes.data_operands(node))
            for axis, to in carried_axes(node, at, result.index).items()
            if to == placement.axis
        ]

    def _treats_alike(self, node: Node, result: Value, placement: Placement) -> bool:
        """Whether the other operands give each index the same. A bias for each row would make its place matter."""
        size = self._sizes.shape(result)[placement.axis]
        return all(
            each in self.placements or (self._sizes.shape(each)[own.axis] == size and self.is_uniform(each, own))
            for each, own in self._sources(node, result, placement)
        )

    def _follow(self, node: Node) -> None:
        placed = {at: self.placements[each] for at, each in enumerate(node.operands) if each in self.placements}
        if any(placement.axis in summed_axes(node, at) for at, placement in placed.items()):
            self.mixing = self.mixing or node
            return
        for result in node.results:
            found = {self._after(node, at, result) for at in placed}
            if len(found) == 1 and (placement := found.pop()) and self._treats_alike(node, result, placement):
                self.placements[result] = placement
            else:
                self.lost = self.lost or node

    def _after(self, node: Node, operand: int, result: Value) -> Placement | None:
        (axis, outer), shape = self.placements[node.operands[operand]], self._sizes.shape(node.operands[operand])
        if node.name not in _RESHAPES:
            to = carried_axes(node, operand, result.index).get(axis)
            return Placement(to, outer) if to is not None and self._sizes.shape(result)[to] == shape[axis] else None
        return self._reshaped(shape, Placement(axis, outer), self._sizes.shape(result))

    def _reshaped(self, shape: Sequence[Size], placement: Placement, new_shape: Sequence[Size]) -> Placement | None:
        before = math.prod(shape[: placement.axis]) * placement.outer
        for to, size in enumerate(new_shape):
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
