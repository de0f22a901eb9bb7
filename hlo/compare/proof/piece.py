"""A piece: the operations by which two modules come from values that they have in common to two that should agree."""

import heapq
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlo.compare.constants import is_exact, unit_roundoff
from hlo.compare.guards import RealRanges, is_guard
from hlo.compare.proof.valuation import Valuation, valuations
from hlo.compare.shrink import shrink
from hlo.compare.side import Source
from hlo.compare.trials import cost
from hlo.ir.builder import Builder
from hlo.ir.graph import PRODUCTS, Graph, Node, Value, ancestors, constant_values
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import constant_array
from hlo.ir.views import VIEWING, scalar_of

_FEW = 16  # Distinct numbers in a constant that are matched with others one by one, as those of a mask are.


class Premises(NamedTuple):
    """What a proof may take for granted, beyond what holds over the reals."""

    hidden_below: float = -math.inf  # A score that a constant makes this low has no weight in a softmax.
    has_ties: bool = True  # Whether two scores that are ranked may be equal.


@dataclass(frozen=True, eq=False)
class Piece:
    """A graph with two results of one shape, the left's and the right's. Its arguments may hold anything in range."""

    graph: Graph
    ranges: RealRanges
    weights: Mapping[Value, Source]  # The arguments that are one module's own weights, and so hold just those.
    dtypes: Mapping[Value, np.dtype]  # The type that each value has in its module.
    premises: Premises

    def rebuilt(self, graph: Graph, originals: Mapping[Value, Value]) -> "Piece":
        """The same question about another graph. `originals` has the value that each of its own stands for."""
        ranges = RealRanges({each: self.ranges[originals[each]] for each in graph.arguments})
        weights = {new: self.weights[old] for new, old in originals.items() if old in self.weights}
        dtypes = {new: self.dtypes[old] for new, old in originals.items() if old in self.dtypes}
        return Piece(graph, ranges, weights, dtypes, self.premises)

    def shrunk(self) -> "Piece":
        """The same question about one row, or one head, if it treats all alike."""
        return self.rebuilt(*shrink(self.graph, lambda graph: False, self.weights))

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for two pieces that pose the same question, as those of two layers do."""
        ranges = [self.ranges[each] for each in self.graph.arguments]
        bounds = tuple((float(each.low), float(each.high)) for each in ranges)
        return self.graph.form, bounds, tuple(map(self.weights.get, self.graph.arguments))

    @cached_property
    def cost(self) -> float:
        return cost([node for node in self.graph.nodes if node.name not in VIEWING])

    @cached_property
    def constants(self) -> set[Value]:
        return constant_values(self.graph)

    @cached_property
    def guards(self) -> list[Node]:
        return [node for node in self.graph.nodes if is_guard(node, self.constants, self.ranges)]

    @cached_property
    def left_nodes(self) -> set[Node]:
        return set(ancestors(self.graph.results[:1]))

    @cached_property
    def lone_guards(self) -> list[Node]:
        """The guards of a form that only one module has here."""
        ours, theirs = ({x.form for x in self.guards if (x in self.left_nodes) == is_left} for is_left in (True, False))
        return [node for node in self.guards if node.form not in ours & theirs]

    @cached_property
    def known(self) -> dict[Value, np.ndarray]:
        """The arrays that are the same for all inputs, where the rest of the piece takes them."""
        arrays = known_arrays(self.graph)
        return arrays | {each: np.asarray(source.read()) for each, source in self.weights.items() if source.read}

    @cached_property
    def valuations(self) -> list[Valuation]:
        """The ways to read its float constants as exact numbers."""
        errors: dict[float, float] = {}
        for value, array in self.known.items():
            few = value.type.is_float and compact(array).size <= 1 << 24 and np.unique(compact(array))
            if isinstance(few, np.ndarray) and few.size <= _FEW:
                dtype = self.rounded_to(value)
                for number in np.abs(few[np.isfinite(few) & (few != 0)].astype(np.float64)).tolist():
                    is_meant = is_exact(np.array(number), dtype) or (number.is_integer() and number < 1 << 16)
                    errors[number] = max(errors.get(number, 0), 0 if is_meant else unit_roundoff(dtype))
        return valuations(errors)

    def rounded_to(self, known: Value) -> np.dtype:
        """The coarsest float type on the way to a known value."""
        values = [known, *(node.result for node in ancestors([known]))]
        types = [self.dtypes.get(each, each.type.dtype) for each in values if each.type.is_float]
        return max((each for each in types if each.itemsize > 1), key=unit_roundoff, default=np.dtype(np.float64))


def known_arrays(graph: Graph) -> dict[Value, np.ndarray]:
    """The constant expressions that the rest of a graph takes.

    Views and masks of them are left to the reader, since they can be large.
    So are sums of integers, which relate one to another.
    """
    constants = constant_values(graph)
    taken = [operand for node in graph.nodes if constants.isdisjoint(node.results) for operand in node.operands]
    pending, wanted = [each for each in (*graph.results, *taken) if each in constants], dict[Value, None]()
    while pending:
        node = (value := pending.pop()).node
        is_mask = node and node.name == "select" and None not in map(scalar_of, node.operands[1:])
        if node and (node.name in VIEWING or is_mask or (node.name in ("add", "subtract") and value.type.is_integer)):
            pending += node.operands
        elif value.type.dtype != object:
            wanted[value] = None
    computed = [each for each in wanted if each.node and each.node.name != "constant"]
    arrays = dict(zip(computed, Interpreter().run(computed, np.asarray), strict=True))
    return {each: arrays[each] if each in arrays else constant_array(each.node) for each in wanted if each.node}


def compact(array: np.ndarray) -> np.ndarray:
    """The array with one place along each axis that it is broadcast over."""
    array = np.asarray(array)
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


@dataclass(frozen=True)
class Cutter:
    """Cuts pieces out of a joint graph."""

    graph: Graph
    ranges: RealRanges
    weights: Mapping[Value, Source]
    dtypes: Mapping[Value, np.dtype]
    kept_whole: Collection[Value]  # Those that a piece holds with all that makes them, as it does constants.
    common: Collection[Value]  # The values that both modules are known to have.
    equal: Callable[[Value], Value]  # Gives the value that stands for all that are known to equal this one.
    premises: Premises

    def cut(self, left: Value, right: Value, depth: int = 0) -> Piece:
        """With a `depth`, it has up to that many of the common operations too: the latest, and no products."""
        nodes = self._nodes([left, right], depth)
        builder, copies = Builder(self.graph.module), dict[Value, Value]()

        def copy_of(value: Value) -> Value:
            if (same := self.equal(value)) not in copies:
                copies[same] = builder.argument(same)
            return builder.reshape(copies[same], value.shape)

        for node in nodes:
            builder.origin = node.origin
            copies.update(zip(node.results, builder.keep(node, list(map(copy_of, node.operands))), strict=True))
        graph = builder.finish([copy_of(left), builder.reshape(copy_of(right), left.shape)])
        leaves = {copy: value for value, copy in copies.items() if not copy.node}
        return Piece(
            graph,
            RealRanges({copy: self.ranges[value] for copy, value in leaves.items()}),
            {copy: self.weights[value] for copy, value in leaves.items() if value in self.weights},
            {copy: self.dtypes[value] for value, copy in copies.items() if value in self.dtypes},
            self.premises,
        )

    def _nodes(self, ends: list[Value], depth: int) -> list[Node]:
        nodes, seen, pending = set[Node](), set[Value](), list[tuple[int, int, Value, Node]]()

        def reach(value: Value) -> None:
            if (value := self.equal(value)) not in seen and value.node:
                seen.add(value)
                heapq.heappush(pending, (-value.node.order, value.index, value, value.node))

        for each in ends:
            reach(each)
        while pending:
            *_, value, node = heapq.heappop(pending)
            is_view = node.name in VIEWING and self.equal(node.operands[0]) in self.common
            if value in self.common and value not in self.kept_whole and not is_view:
                if not depth or node.name in PRODUCTS or node.name == "while":
                    continue
                depth -= 1
            nodes.add(node)
            for each in node.operands:
                reach(each)
        return sorted(nodes, key=lambda node: node.order)
