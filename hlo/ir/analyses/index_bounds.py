"""The least and the most of each integer or boolean tensor that is made of sizes and counts, in terms of those sizes.

That shows, for one, that the guard on an index which counts along an axis of open size never acts.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from jax.core import max_dim, min_dim

from hlo.ir.analyses.sizes import Size, Sizes, is_at_most
from hlo.ir.elementwise import reducer
from hlo.ir.graph import DYNAMIC_LAYOUT, LAYOUT, Graph, Node, Value


class Bounds(NamedTuple):
    low: Size
    high: Size

    @classmethod
    def around(cls, sizes: list[Size]) -> "Bounds":
        return cls(reduce(min_dim, sizes), reduce(max_dim, sizes))

    @property
    def number(self) -> int | None:
        """The value of every element, if that is the same for all sizes."""
        return self.low if isinstance(self.low, int) and self.low == self.high else None

    def is_below(self, other: "Bounds", by: int = 0) -> bool:
        return is_at_most(self.high + by, other.low)


def _product(left: Bounds, right: Bounds) -> Bounds | None:
    are_positive = is_at_most(0, left.low) and is_at_most(0, right.low)
    return Bounds(left.low * right.low, left.high * right.high) if are_positive else None


_RULES: dict[str, Callable[..., Bounds | None]] = {
    "add": lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    "subtract": lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    "multiply": _product,
    "maximum": lambda a, b: Bounds(*map(max_dim, a, b)),
    "minimum": lambda a, b: Bounds(*map(min_dim, a, b)),
    "clamp": lambda low, x, high: Bounds(*map(min_dim, map(max_dim, x, low), high)),
    "select": lambda _, a, b: Bounds.around([*a, *b]),
}
_OF_BOOLEANS = {"and": _RULES["minimum"], "or": _RULES["maximum"], "not": lambda a: Bounds(1 - a.high, 1 - a.low)}


class IndexBounds(dict[Value, Bounds]):
    """A value whose bounds are unknown has no entry. Sizes are taken to be too small for any overflow."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._sizes = sizes
        for node in graph.nodes:
            if len(node.results) == 1 and node.result.type.dtype.kind in "ib" and (bounds := self._find(node)):
                self[node.result] = bounds

    def passed_operand(self, node: Node) -> Value | None:
        """The operand that a select, a minimum, a maximum or a clamp always gives, if there is one."""
        bounds = [self.get(each) for each in node.operands]
        if node.name == "select" and bounds[0] and bounds[0].number is not None:
            return node.operands[1 if bounds[0].number else 2]
        known = list(filter(None, bounds))
        if len(known) < len(bounds):
            return None
        if node.name == "clamp" and known[0].is_below(known[1]) and known[1].is_below(known[2]):
            return node.operands[1]
        for lower in (0, 1) if node.name in ("minimum", "maximum") else ():
            if known[lower].is_below(known[1 - lower]):
                return node.operands[lower if node.name == "minimum" else 1 - lower]
        return None

    def _find(self, node: Node) -> Bounds | None:
        is_boolean = node.result.type.dtype == bool
        if numbers := self._sizes.numbers.get(node.result):
            is_cast = is_boolean and node.name == "convert"
            return None if is_cast else Bounds.around([+each if isinstance(each, bool) else each for each in numbers])
        if node.name in ("iota", "dynamic_iota"):
            return Bounds(0, self._sizes.shape(node.result)[node.number("iota_dimension")] - 1)
        if passed := self.passed_operand(node):
            return self.get(passed)
        operands = [self[each] for each in Sizes.data_operands(node) if each in self]
        if not operands or len(operands) < len(Sizes.data_operands(node)):
            return None
        if node.name == "reduce" and is_boolean and (combine := _OF_BOOLEANS.get(reducer(node) or "")):
            return combine(*operands)
        if node.name in LAYOUT | DYNAMIC_LAYOUT or (node.name == "convert" and node.result.type.dtype.itemsize >= 4):
            return Bounds.around([end for each in operands for end in each])
        if node.name == "compare":
            return _compare(node.direction, *operands)
        rule = (_OF_BOOLEANS if is_boolean else _RULES).get(node.name)
        return rule(*operands) if rule else None


def _compare(direction: str, left: Bounds, right: Bounds) -> Bounds:
    if direction in ("GT", "GE"):
        left, right = right, left
    is_strict = direction in ("LT", "GT")
    if direction not in ("EQ", "NE") and left.is_below(right, by=is_strict):
        return Bounds(1, 1)
    if direction not in ("EQ", "NE") and right.is_below(left, by=not is_strict):
        return Bounds(0, 0)
    return Bounds(0, 1)
