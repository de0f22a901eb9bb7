"""The locator: traces a difference between two values back to the first operation that causes it.

It walks back from the two values, through both modules at once. Where they have the same operation, it follows the
operands that differ. Where they do not, each side goes back by itself through the values that have no counterpart in
the other.
"""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from hlo.compare.counterparts import Counterparts
from hlo.compare.intermediates import Intermediates
from hlo.compare.joint import JointGraph, Pair, WideSide
from hlo.compare.place import Divergence, Place
from hlo.compare.probes import Trial
from hlo.compare.trials import Trials
from hlo.compare.uses import VIEWS
from hlo.ir.graph import Node, Origin, Value
from hlo.ir.interpreter import depths
from hlo.ir.patterns import behind


def locate(trials: Trials, pair: Pair, trial: Trial) -> Divergence:
    """Where the modules part, for a pair that differs on this trial. The trial is run again."""
    return _Locator(trials.joint, Intermediates(trials, pair, trial)).walk_back(pair.left, pair.right)


class _Operands(NamedTuple):
    """The operands that an operation takes in one position, in the two modules."""

    left: Value
    right: Value
    excess: float  # Their error as a multiple of its tolerance.

    @property
    def differ(self) -> bool:
        return self.excess > 1


class _Misuse(NamedTuple):
    """An operation that both modules have, and that is given the wrong operand in one."""

    left: Place
    right: Place
    cause: str


class _Locator:
    def __init__(self, joint: JointGraph, intermediates: Intermediates) -> None:
        self._joint, self._intermediates = joint, intermediates
        self._depths = depths(joint.left.graph.nodes) | depths(joint.right.graph.nodes)
        self._left_counterparts = Counterparts(joint, joint.left, intermediates)
        self._right_counterparts = Counterparts(joint, joint.right, intermediates)

    def walk_back(self, left: Value, right: Value) -> Divergence:
        """Steps back from two values that differ, until it finds a misuse or neither side moves any more."""
        visited = set()
        while (left, right) not in visited:
            visited.add((left, right))
            left_node, right_node = left.node, right.node
            if not left_node or not right_node:  # An argument.
                break
            if _operations_differ(left, right):
                left = self._earliest_unmatched(left, self._left_counterparts)
                right = self._earliest_unmatched(right, self._right_counterparts)
            elif operands := self._operands_to_follow(left_node, right_node):
                if misuse := self._find_misuse(left_node, right_node, operands):
                    return self._divergence(left, right, *misuse)
                left, right = operands.left, operands.right
        return self._blame_operations(left, right)

    def _earliest_unmatched(self, value: Value, counterparts: Counterparts) -> Value:
        """Goes back through one module, to the earliest value that has no counterpart in the other."""
        while value.node and not counterparts.is_matched(value):
            computed = filter(self._is_computed_from_arguments, value.node.operands)
            unmatched = [operand for operand in computed if not counterparts.is_matched(operand)]
            if not unmatched:
                break
            value = max(unmatched, key=self._depth)
        return value

    def _operands_to_follow(self, left: Node, right: Node) -> _Operands | None:
        """For one operation whose results differ: the deepest operands that differ, or else those that come nearest."""
        pairs = self._pair_operands(left, right)
        if differing := [each for each in pairs if each.differ]:
            return max(differing, key=lambda each: self._depth(each.right))
        merged = self._joint.merged
        not_identical = [each for each in pairs if merged[each.left] is not merged[each.right]]
        return max(not_identical, key=lambda each: each.excess, default=None)

    def _pair_operands(self, left: Node, right: Node) -> list[_Operands]:
        """Those of a commutative operation are paired in the order in which they match best."""

        def in_order(right_operands: Sequence[Value]) -> list[_Operands]:
            pairs = zip(left.operands, right_operands, strict=True)
            return [_Operands(*pair, excess=self._intermediates.excess(*pair)) for pair in pairs]

        def mismatches(pairs: list[_Operands]) -> tuple[int, int]:
            in_values = sum(each.differ for each in pairs)
            in_operations = sum(_operations_differ(each.left, each.right) for each in pairs)
            return in_values, in_operations

        return min(map(in_order, right.operand_orders), key=mismatches)

    def _find_misuse(self, left: Node, right: Node, operands: _Operands) -> _Misuse | None:
        """None if the two nodes take the right operands, and the fault lies further back in how those are computed."""
        left_place, right_place = _place_of_use(left, operands.left), _place_of_use(right, operands.right)
        if _is_constant(operands.left) and _is_constant(operands.right):
            left_users = self._joint.left.graph.users[operands.left]
            right_users = self._joint.right.graph.users[operands.right]
            if len(left_users) == len(right_users):  # Then it is one constant, whose value was changed.
                return None
            return _Misuse(left_place, right_place, "it is given another constant")
        is_computed = operands.right.node and not _is_constant(operands.right)
        if is_computed and not self._left_also_computes(operands.right):
            return None
        extra = operands.left.node
        if extra and any(self._intermediates.agree(before, operands.right) for before in extra.operands):
            return _Misuse(Place(extra.origin, extra.name), right_place, f"the right lacks the {extra.name} before it")
        return _Misuse(left_place, right_place, "it is given another operand")

    def _left_also_computes(self, right: Value) -> bool:
        """Whether the left module makes the same value somewhere, by the same operation."""
        return self._joint.is_shared(right) or any(
            not _operations_differ(left, right) and self._intermediates.agree(left, right)
            for left in self._right_counterparts.of(right)
        )

    def _blame_operations(self, left: Value, right: Value) -> Divergence:
        """The divergence where the operations that make these two values are themselves at fault."""
        left_node, right_node = _innermost_difference(left.node, right.node)
        left_place = Place.of(self._joint.left.graph, left_node)
        right_place = Place.of(self._joint.right.graph, right_node)
        if left_place.operation == right_place.operation:
            cause = f"this {left_place.operation} gives other values"
        else:
            cause = f"the left has {left_place.operation}, and the right {right_place.operation}"
        return self._divergence(left, right, left_place, right_place, cause)

    def _divergence(self, left: Value, right: Value, left_place: Place, right_place: Place, cause: str) -> Divergence:
        weight = self._own_weight(self._joint.right, right) or self._own_weight(self._joint.left, left)
        return Divergence(left_place, right_place, cause, self._intermediates.error(left, right), weight)

    def _own_weight(self, side: WideSide, value: Value) -> str | None:
        """The name of a weight that the value is or that its operation takes, and that the other module lacks."""
        operands = value.node.operands if value.node else [value]
        for operand in operands:
            viewed = behind(operand, VIEWS)
            if not viewed.node and side.sources[viewed].is_own and not self._joint.is_shared(viewed):
                return side.sources[viewed].name
        return None

    def _is_computed_from_arguments(self, value: Value) -> bool:
        return value.node is not None and self._joint.merged[value] not in self._joint.constants

    def _depth(self, value: Value) -> int:
        return self._depths.get(value.node, 0) if value.node else 0


def _is_constant(value: Value) -> bool:
    return value.node is not None and value.node.name == "constant"


def _operations_differ(left: Value, right: Value) -> bool:
    """Whether two values are made by different operations, or from operands of different types."""

    def operation(node: Node | None) -> Hashable:
        return node and (node.form, tuple(operand.type for operand in node.operands))

    return operation(left.node) != operation(right.node)


def _place_of_use(node: Node, operand: Value) -> Place:
    """The node's own line, or that of the inlined call through which the operand reaches it."""
    origin = node.origin
    operand_calls = operand.node.origin.calls if operand.node else ()
    # Leaves one call after another, until it is in a function that the operand is made in too.
    while origin.calls and origin.calls != operand_calls[-len(origin.calls) :]:
        origin = Origin(origin.calls[0], origin.calls[1:], origin.device)
    return Place(origin, node.name)


def _innermost_difference(left: Node | None, right: Node | None) -> tuple[Node | None, Node | None]:
    """The first nodes that differ inside the regions of two otherwise equal nodes, or else those two themselves."""
    if not left or not right or not _differ_only_in_regions(left, right):
        return left, right
    for left_region, right_region in zip(left.regions, right.regions, strict=False):
        for left_inner, right_inner in zip_longest(left_region.nodes, right_region.nodes):
            if not left_inner or not right_inner:
                return left_inner or left, right_inner or right
            if left_inner.form != right_inner.form:
                return _innermost_difference(left_inner, right_inner)
    return left, right


def _differ_only_in_regions(left: Node, right: Node) -> bool:
    def without_regions(node: Node) -> tuple:
        return node.kind, dict(node.attributes), [result.ir_type for result in node.results]

    return left.form != right.form and without_regions(left) == without_regions(right)
