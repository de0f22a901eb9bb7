"""Splits a piece into cases in which its choices are known: by the values of integers, or by the order of scores."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hlo.compare.proof.piece import Piece
from hlo.compare.trials import cost
from hlo.ir.builder import Builder
from hlo.ir.elementwise import name_of, reducer
from hlo.ir.graph import LAYOUT, LOOKUPS, WRITES, Node, Value, ancestors
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import Slice
from hlo.ir.views import scalar_of, view_of

_BUDGET = 1.0  # Seconds, by `cost`, of the cases for all values of the integers.
_ORDERS_BUDGET = 1.8  # The same, for all orders of the scores. Many of those come to one case.
_MOST_INTEGERS = 16
_SECONDS_A_RUN = 1e-4
MOST_RANKED = 5  # Scores. They have 120 orders.
_MOVING = LAYOUT | LOOKUPS | WRITES | {"select", "pad"}
_MONOTONIC = frozenset({"negate", "exponential", "logistic", "log", "tanh"})
_IN_A_COMPARATOR = frozenset({"compare", "select", "and", "or", "not", "constant"})


def cases_of(piece: Piece) -> Iterator[Piece]:
    """Pieces that together cover all its inputs. There are none if there would be too many."""
    if integers := [each for each in piece.graph.arguments if not each.type.is_inexact and each not in piece.weights]:
        for arrays in _all_values(piece, integers, _BUDGET / piece.cost):
            yield _with(piece, dict(zip(integers, arrays, strict=True)))
    elif not piece.premises.has_ties:
        few = (each for each in piece.graph.arguments if 1 < each.type.size <= MOST_RANKED)
        rankings = (_Ranking(piece, x) for x in few if math.factorial(x.type.size) * piece.cost <= _ORDERS_BUDGET)
        if ranking := next((each for each in rankings if each.chooses), None):
            yield from ranking.cases()


def holds_for_every_value(piece: Piece) -> bool:
    """For a piece of a few integers alone, such as a mask: whether both results are the same for all their values."""
    runs, floor = _runs(piece, piece.graph.results), piece.premises.hidden_below
    return runs is not None and all(((x == y) | ((x <= floor) & (y <= floor))).all() for x, y in runs)


def with_settled_rows(piece: Piece) -> Piece:
    """The piece with a constant for each "any" or "all" that comes out the same for every value of its integers."""
    outcomes: dict[Value, np.ndarray] = {}
    for node in piece.graph.nodes:
        is_open = reducer(node) in ("and", "or") and node.result not in piece.constants
        if is_open and (runs := _runs(piece, node.results)):
            (first,) = next(runs)
            outcomes |= {node.result: first} if all((each == first).all() for (each,) in runs) else {}
    return _with(piece, outcomes) if outcomes else piece


def _runs(piece: Piece, values: Sequence[Value]) -> Iterator[list[np.ndarray]] | None:
    """The values for every input, if only a few integers make them."""
    nodes = ancestors(values)
    arguments = list(dict.fromkeys(x for x in (*values, *(x for node in nodes for x in node.operands)) if not x.node))
    if any(each.type.is_inexact or each in piece.weights for each in arguments):
        return None
    inputs = list(_all_values(piece, arguments, _BUDGET / (_SECONDS_A_RUN + cost(nodes, 0))))
    return map(Slice(arguments, values), inputs) if inputs else None


def _all_values(piece: Piece, integers: Sequence[Value], most: float) -> Iterator[list[np.ndarray]]:
    """Every way to fill these arguments, or none if there are more than `most`."""
    spans = [piece.ranges[each] for each in integers for _ in range(min(each.type.size, _MOST_INTEGERS + 1))]
    if len(spans) > _MOST_INTEGERS or sum(math.log(each.high - each.low + 1) for each in spans) > math.log(most):
        return
    for numbers in map(iter, itertools.product(*(range(int(each.low), int(each.high) + 1) for each in spans))):
        yield [np.fromiter(numbers, each.type.dtype, each.type.size).reshape(each.shape) for each in integers]


class _Ranking:
    """The operations whose outcome turns only on the order of one argument's elements, as a choice of experts does.

    A family is the scores, or one strictly monotonic function of each of them, such as their softmax. Its members
    compare as the scores do. So one sample for each order of the scores gives all that a comparison of them can yield.
    """

    def __init__(self, piece: Piece, scores: Value) -> None:
        self._piece, self._scores = piece, scores
        self._family = {scores: scores}  # For each value whose elements are of one family: that family's first value.
        self._decided = set(piece.constants)  # These, and the integers and booleans that the order decides.
        self._rankings: list[Node] = []  # The operations that a case replaces by their outcomes.
        computable = {scores, *piece.constants}
        for node in piece.graph.nodes:
            if computable.issuperset(node.operands) and node.result not in piece.constants:
                computable.update(node.results)
                self._visit(node)

    @property
    def chooses(self) -> bool:
        return any(not each.type.is_inexact for node in self._rankings for each in node.results)

    def cases(self) -> Iterator[Piece]:
        wanted = [each for node in self._rankings for each in (*node.operands, *node.results)]
        results = [each for node in self._rankings for each in node.results]
        interpreter, type, seen = Interpreter(), self._scores.type, set()
        for order in itertools.permutations(np.linspace(0.1, 0.9, type.size)):
            load = {self._scores: np.reshape(order, type.shape).astype(type.dtype)}.__getitem__
            samples = dict(zip(wanted, interpreter.run(wanted, load), strict=True))
            case = _with(self._piece, {each: samples[each] for each in results}, samples)
            if case.graph.form not in seen:
                seen.add(case.graph.form)
                yield case

    def _visit(self, node: Node) -> None:
        # If a slice of a sort is replaced too, orders that differ only among the losers become one case.
        if node.name == "slice" and node.operands[0].node in self._rankings:
            self._rankings.append(node)
        others = [each for each in node.operands if each not in self._family]
        families = {self._family[each] for each in node.operands if each in self._family}
        if not families:
            if self._decided.issuperset(others) and not any(each.type.is_inexact for each in node.results):
                self._decided.update(node.results)
        elif self._is_monotonic(node):
            self._family[node.result] = node.result
        elif len(families) == 1 and all(self._keeps_order(each, *families) for each in others):
            if _is_ranking(node):
                self._rankings.append(node)
            elif node.name not in _MOVING or any(region.nodes for region in node.regions):
                return
            self._family |= dict.fromkeys((each for each in node.results if each.type.is_inexact), *families)
            self._decided.update(each for each in node.results if not each.type.is_inexact)

    def _is_monotonic(self, node: Node) -> bool:
        if node.name not in ("add", "subtract", "multiply", "divide"):
            return node.name in _MONOTONIC
        for x, other in node.operand_orders:
            is_uniform = scalar_of(other) is not None or view_of(other).base.type.size == 1
            span = self._piece.ranges[other]
            keeps_sign = span.low > 0 or span.high < 0 or (node.name == "divide" and span.low == 0)
            if x in self._family and is_uniform and (keeps_sign or node.name in ("add", "subtract")):
                return True
        return False

    def _keeps_order(self, other: Value, family: Value) -> bool:
        """Whether an operand is decided, or is a number that no member of the family passes."""
        if not other.type.is_inexact:
            return other in self._decided
        number, span = scalar_of(other), self._piece.ranges[family]
        return number is not None and (number <= span.low or number >= span.high)


def _is_ranking(node: Node) -> bool:
    """Whether it only compares its operands' elements with each other, and picks some."""
    if node.name not in ("sort", "reduce") or reducer(node):
        return (reducer(node) or name_of(node)) in ("compare", "maximum", "minimum", "top_k")
    body = node.regions[0]
    for inner in body.nodes:
        numbers = [number for each in inner.operands if (number := scalar_of(each)) is not None]
        # JAX's sort makes one zero of the two, and one NaN of all.
        is_harmless = inner.name != "compare" or not numbers or (inner.direction == "EQ" and numbers == [0])
        if inner.name not in _IN_A_COMPARATOR or not is_harmless or any(each for each in numbers if each == each):
            return False
    return True


def _with(piece: Piece, outcomes: Mapping[Value, np.ndarray], samples: Mapping[Value, np.ndarray] = {}) -> Piece:
    """The piece with these outcomes. A float is the element of an operand that has the same number in `samples`."""
    builder, values = Builder(piece.graph.module), dict[Value, Value]()

    def picked(node: Node, number: float) -> Value:
        source = next(each for each in node.operands if each.type.is_inexact and (samples[each] == number).any())
        flat = builder.reshape(values[source], [source.type.size])
        return builder.slice(flat, [int(np.argmax(samples[source] == number))], [1])

    def decided(value: Value) -> Value:
        if not value.type.is_inexact or not value.node:
            return builder.constant(outcomes[value])
        elements = [picked(value.node, number) for number in outcomes[value].flat]
        return builder.reshape(builder.concatenate(elements, 0), value.shape)

    for argument in piece.graph.arguments:
        values[argument] = decided(argument) if argument in outcomes else builder.argument(argument)
    for node in piece.graph.nodes:
        if node.result in outcomes:
            values |= {each: decided(each) for each in node.results}
        else:
            builder.splice_nodes([node], values)
    graph = builder.finish([values[each] for each in piece.graph.results])
    return piece.rebuilt(graph, {new: old for old, new in values.items()})
