"""Sweeps through two modules, and merges the values that are shown to be equal, until their outputs are one.

Two operations of one kind on merged operands are equal. Elsewhere a proposal names two values, and the piece that ends
in them is settled by the cheapest method that can: arithmetic modulo a prime, z3, or failing those a test.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from hlo.compare.constants import unit_roundoff
from hlo.compare.domain import Domain
from hlo.compare.guards import RealRanges
from hlo.compare.joint import JointGraph, Pair, all_values
from hlo.compare.place import Place
from hlo.compare.proof import modular
from hlo.compare.proof.cases import cases_of, holds_for_every_value, with_settled_rows
from hlo.compare.proof.piece import Cutter, Piece, Premises, compact
from hlo.compare.proof.prepare import argument_ranges
from hlo.compare.proof.smooth import is_smooth_and_agrees
from hlo.compare.proof.solver import solve
from hlo.compare.proof.valuation import ROUNDINGS
from hlo.compare.side import Source
from hlo.ir.analyses.moves import is_per_element
from hlo.ir.graph import PRODUCTS, Node, Value, ancestors, constant_values
from hlo.ir.views import VIEWING

OVER_THE_REALS = (
    "floats are real numbers: inputs are finite, results are defined, and conversions to 16 bits or more are exact",
    "each constant stands for a number within three times its rounding",
    "signed integers of 32 bits or more do not overflow",
)
_PATIENCE = 12  # Proposals in a row that may fail. A later one can still hold, as when a softmax's shift cancels.
_DEEP = 200  # Common operations in a piece at the second attempt, for how its arguments depend on each other.
_SHALLOW = 3  # The same, in a sweep that is not thorough.
_DESCENT = 200  # Operations of one kind that are followed back from a proposal.
_LARGE = 1 << 20  # Elements.
# In seconds by `cost`. Arithmetic modulo a prime takes up to 40 times as long.
_LARGEST_EXACT = 1.0  # Of a piece that is computed so.
_EXACT_BUDGET = 2.0  # Of all such pieces that fail.
_LARGEST_DEEP = 0.1  # Of a piece that is computed with common operations in it. Above this, z3 also goes first.


class _Standard(IntEnum):
    """What it takes for two values to be merged."""

    PROVED = 0
    TESTED = 1
    PROPOSED = 2  # Only to see what else is open behind them.


class Open(NamedTuple):
    """Two values that were merged without a proof."""

    pair: Pair
    guard: Place | None = None  # The first that one module has and the other lacks,
    is_left: bool = False  # and whose it is.
    numbers: tuple[float, ...] = ()  # Values at which z3 sees them differ.
    signature: Hashable = None


@dataclass
class Proof:
    tested: list[Open] = field(default_factory=list)  # Smooth, and equal in tests.
    unsettled: list[Open] = field(default_factory=list)


def prove(
    joint: JointGraph, outputs: Sequence[Pair], proposals: Mapping[Value, Value], domains: Mapping[Source, Domain]
) -> Proof:
    """`proposals` has, for some of the right's values in the joint graph, one of the left's."""
    sweep = _Sweep(joint, domains, Premises(), is_thorough=True)
    for standard in _Standard:
        if sweep.run([joint.values(each) for each in outputs], proposals, standard):
            break
    return sweep.proof


def unproved_nodes(
    joint: JointGraph,
    outputs: Sequence[Pair],
    proposals: Mapping[Value, Value],
    domains: Mapping[Source, Domain],
    premises: Premises,
) -> list[Node] | None:
    """Tries only proofs, and only at the proposals. None if all outputs are proved, or else the right's open nodes."""
    sweep, values = _Sweep(joint, domains, premises, is_thorough=False), [joint.values(each) for each in outputs]
    return None if sweep.run(values, proposals, _Standard.PROVED) else sweep.unmerged([right for _, right in values])


class _Sweep:
    """Unless `is_thorough`, it trusts the proposals to name the places to cut at, and gives up early."""

    def __init__(
        self, joint: JointGraph, domains: Mapping[Source, Domain], premises: Premises, *, is_thorough: bool
    ) -> None:
        self._joint, self._is_thorough, self.proof = joint, is_thorough, Proof()
        self._descent = _DESCENT if is_thorough else 0
        self._sides = [{joint.merged[x]: x for x in all_values(side.graph)} for side in (joint.left, joint.right)]
        self._equal: dict[Value, Value] = {}  # From the right's values to the left's.
        self._common = set(joint.shared)
        self._known: dict[Hashable, bool] = {}
        self._failed: set[tuple[Value, Value, _Standard]] = set()
        self._wasted = 0.0
        self._obstacles: dict[_Standard, set[Node | None]] = {each: set() for each in _Standard}
        firsts: dict[Source, Value] = {}
        for argument, source in joint.sources.items():  # One input, in the two modules' types.
            if firsts.setdefault(source, argument) is not argument:
                self._merge(firsts[source], argument)
        self._by_key = {self._key(node): node for node in joint.graph.nodes if node.result in self._sides[0]}
        weights = {each: own for each, own in joint.sources.items() if own.is_own and each not in self._common}
        dtypes = {
            joint.merged[x]: own
            for side in (joint.left, joint.right)
            for x, own in side.dtypes.items()
            if x in joint.merged
        }
        ranges = RealRanges(argument_ranges(joint.sources, domains))
        # Without a deep second attempt, a piece must see at once how positions and tables are made.
        given = [x for x, own in joint.sources.items() if own.is_own or own.domain]
        whole = joint.constants if is_thorough else constant_values(joint.graph, given)
        self._cutter = Cutter(joint.graph, ranges, weights, dtypes, whole, self._common, self._find, premises)

    def run(self, outputs: Sequence[Sequence[Value]], proposals: Mapping[Value, Value], standard: _Standard) -> bool:
        """Whether the outputs are one afterwards."""
        failures: dict[Value, int] = {}  # Since the last merged value, on the worst path to each.
        for node in self.unmerged([right for _, right in outputs]):
            twin = None if node.has_effect else self._by_key.get(self._key(node))
            before = max((failures.get(each, 0) for each in node.operands), default=0)
            for value in (each for each in node.results if each not in self._equal):
                if twin:
                    self._merge(twin.results[value.index], value)
                elif value not in proposals or before > _PATIENCE:
                    failures[value] = before
                elif not self._settle(proposals[value], value, standard, self._descent):
                    failures[value] = before + (node.name not in VIEWING)
        settled = [
            self._settle(left, right, standard, self._descent if failures.get(right, 0) <= _PATIENCE else 0)
            for left, right in outputs
        ]
        return all(settled)

    def unmerged(self, values: Sequence[Value]) -> list[Node]:
        """The right's nodes between these values and those that the left is known to have too."""
        return ancestors(values, stop=self._sides[0].keys() | self._equal.keys())

    def _find(self, value: Value) -> Value:
        while value in self._equal:
            value = self._equal[value]
        return value

    def _merge(self, left: Value, right: Value) -> None:
        """The later of the two gives way, so that each value still comes after all that it needs."""
        first, second = sorted(map(self._find, (left, right)), key=lambda x: (x.node.order if x.node else -1, x.index))
        if first is not second:
            self._equal[second] = first
        self._common.add(first)

    def _key(self, node: Node) -> Hashable:
        return node.key([id(self._find(each)) for each in node.operands]), tuple(each.shape for each in node.operands)

    def _settle(self, left: Value, right: Value, standard: _Standard, descent: int) -> bool:
        """Merges two values if they meet the standard. The smallest piece that will do is tried first."""
        if self._find(left) is self._find(right):
            return True
        if standard is _Standard.PROPOSED:
            if not self._settle(left, right, _Standard.TESTED, descent):
                self.proof.unsettled.append(self._open(left, right, is_suspect=True))
                self._merge(left, right)
            return True
        if (left, right, standard) in self._failed or left.type.size != right.type.size:
            return False
        if self._is_obstructed(left, right, standard):
            return False
        follows = descent and self._settle_operands(left, right, standard, descent - 1)
        if not follows and self._is_obstructed(left, right, standard):
            return False
        if not follows and not self._attempt(self._proves, left, right):
            if standard is _Standard.PROVED or not self._attempt(self._tests, left, right):
                self._failed.add((left, right, standard))
                if _has_a_large_bound(self._cutter.cut(left, right)):
                    self._obstacles[standard].update(each.node for each in (left, right))
                return False
            self.proof.tested.append(self._open(left, right))
        self._merge(left, right)
        return True

    def _is_obstructed(self, left: Value, right: Value, standard: _Standard) -> bool:
        """Whether the piece holds a large bound that has failed already. Each larger piece would take a minute."""
        obstacles = self._obstacles[standard]
        return bool(obstacles) and not obstacles.isdisjoint(ancestors([left, right], self._common | self._equal.keys()))

    def _settle_operands(self, left: Value, right: Value, standard: _Standard, descent: int) -> bool:
        ours, theirs = left.node, right.node
        if not ours or not theirs or (ours.form, left.index) != (theirs.form, right.index) or ours.has_effect:
            return False
        choices = [list(zip(ours.operands, order, strict=False)) for order in theirs.operand_orders]
        pairs = min(choices, key=lambda pairs: sum(self._distance(*each) for each in pairs))
        if len(ours.operands) != len(theirs.operands) or any(a.shape != b.shape for a, b in pairs):
            return False
        return all(self._settle(a, b, standard, descent) for a, b in pairs)

    def _distance(self, left: Value, right: Value) -> int:
        if self._find(left) is self._find(right):
            return 0
        return 2 if left.node and right.node and left.node.form == right.node.form else 3

    def _attempt(self, method: Callable[[Piece], bool], left: Value, right: Value) -> bool:
        for depth in (0, _DEEP if self._is_thorough else _SHALLOW):
            piece = self._cutter.cut(left, right, depth)
            if depth and piece.cost > _LARGEST_DEEP:  # It seldom holds, and only z3 is as fast at any size.
                method = self._solves
            if (key := (method, piece.signature)) not in self._known:
                self._known[key] = method(piece)
            if self._known[key]:
                return True
        return False

    def _proves(self, piece: Piece) -> bool:
        if not piece.graph.results[0].type.size:
            return True
        piece = with_settled_rows(piece.shrunk())
        if piece.cost > _LARGEST_DEEP and self._solves(piece):
            return True
        may_spend = self._wasted < (_EXACT_BUDGET if self._is_thorough else _LARGEST_DEEP)
        if piece.cost <= _LARGEST_EXACT and may_spend:
            if _are_equal_constants(piece) or modular.proves(piece):
                return True
            self._wasted += piece.cost
        if not self._is_thorough and holds_for_every_value(piece):
            return True
        return piece.cost <= _LARGEST_DEEP and (self._solves(piece) or (may_spend and _holds_in_each_case(piece)))

    def _solves(self, piece: Piece) -> bool:
        """To z3 each product is an unknown of its own, and nonlinear arithmetic can take its whole time limit."""
        nodes = piece.graph.nodes
        has_choices = piece.guards or any(node.name == "select" for node in nodes)
        if not has_choices or any(node.name in PRODUCTS for node in nodes):
            return False
        factors = (node.operands for node in nodes if node.name in ("multiply", "divide"))
        return (self._is_thorough or not any(map(piece.constants.isdisjoint, factors))) and solve(piece).is_proved

    def _tests(self, piece: Piece) -> bool:
        return is_smooth_and_agrees(piece, [self._joint.left.precisions, self._joint.right.precisions])

    def _open(self, left: Value, right: Value, *, is_suspect: bool = False) -> Open:
        ours, theirs = self._sides[0][left], self._sides[1][right]
        found = Open(Pair.inside(ours, theirs))
        if not is_suspect:
            return found
        piece = self._cutter.cut(left, right)
        found = found._replace(numbers=solve(self._cutter.cut(left, right, _DEEP)).numbers, signature=piece.signature)
        if guard := next(iter(piece.lone_guards or piece.guards), None):
            return found._replace(guard=Place(guard.origin, guard.name), is_left=guard in piece.left_nodes)
        return found


def _has_a_large_bound(piece: Piece) -> bool:
    """Whether one module alone clamps or compares the elements of a large float tensor."""
    guards = (each for each in piece.lone_guards if is_per_element(each) and each.operands[0].type.is_float)
    return any(each.result.type.size > _LARGE for each in guards)


def _holds_in_each_case(piece: Piece) -> bool:
    cases = cases_of(piece)
    return (first := next(cases, None)) is not None and modular.proves(first) and all(map(modular.proves, cases))


def _are_equal_constants(piece: Piece) -> bool:
    """Whether both results are tables that differ by no more than their rounding, as one does that was folded."""
    left, right = (piece.known.get(each) for each in piece.graph.results)
    if left is None or right is None or not piece.graph.results[0].type.is_float or compact(left).size == 1:
        return False
    error = ROUNDINGS * max(unit_roundoff(piece.rounded_to(each)) for each in piece.graph.results)
    return np.allclose(left.astype(np.float64), right.astype(np.float64), error, 0, equal_nan=True)
