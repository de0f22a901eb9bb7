"""The exponential of a value modulo a prime, from those of the terms that it is a sum of.

Then a softmax's shift cancels, and a mask that is added to the scores does what one that selects them does.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compare.guards import RealRanges, is_flag
from hlo.compare.proof.piece import compact
from hlo.compare.proof.residue import Residue
from hlo.ir.graph import LAYOUT, LOOKUPS, Node, Value
from hlo.ir.patterns import behind
from hlo.ir.views import VIEWING, scalar_of

_LOWEST = float(jnp.finfo(jnp.bfloat16).min)


class _Factor(NamedTuple):
    """A constant that multiplies an exponent: as the number that it is, and as the residue that it stands for."""

    number: float
    residue: int


@dataclass
class Exponentials:
    """Those of one graph's values. A term that is `hidden_below` or less has the exponential 0."""

    values: Mapping[Value, Residue]
    known: Mapping[Value, np.ndarray]
    constants: Collection[Value]
    ranges: RealRanges
    hidden_below: float
    move: Callable[[Node, Sequence[Residue]], Residue | None]  # Carries out an operation that only moves elements.
    _found: dict[tuple[Value, _Factor], Residue] = field(default_factory=dict)

    def of(self, value: Value) -> Residue:
        return self._exp(value, _Factor(1, 1))

    def _exp(self, value: Value, factor: _Factor) -> Residue:
        if (value, factor) not in self._found:
            expanded = None if value in self.known or not value.node else self._expanded(value.node, factor)
            self._found[value, factor] = expanded or self._atom(value, factor)
        return self._found[value, factor]

    @np.errstate(all="ignore")
    def _atom(self, value: Value, factor: _Factor) -> Residue:
        own = self.values[value]
        whole = (own * own.new(factor.residue)).apply("exp")
        if value not in self.known:
            return whole
        return whole * own.new(~(compact(self.known[value]) * factor.number <= self.hidden_below))

    def _expanded(self, node: Node, factor: _Factor) -> Residue | None:
        operands, prime = node.operands, self.values[node.result].prime
        if node.name in ("add", "subtract", "negate"):
            opposite = _Factor(-factor.number, -factor.residue % prime)
            last = self._exp(operands[-1], factor if node.name == "add" else opposite)
            return last if node.name == "negate" else self._exp(operands[0], factor) * last
        if node.name == "select":
            return self.values[operands[0]].select(*(self._exp(each, factor) for each in operands[1:]))
        if node.name in LAYOUT | {"pad"}:
            return self.move(node, [self._exp(each, factor) for each in operands])
        if node.name in LOOKUPS and operands[0] in self.constants:  # In a table of masks.
            return self.move(node, [self._exp(operands[0], factor), *(self.values[each] for each in operands[1:])])
        if node.name == "log" and factor.residue in (1, prime - 1):
            return self.values[operands[0]] ** (1 if factor.residue == 1 else -1)
        for x, other in node.operand_orders if node.name in ("multiply", "divide", "maximum") else ():
            if (number := scalar_of(other)) and (found := self._with_constant(node.name, x, other, number, factor)):
                return found
        return None

    def _with_constant(self, name: str, x: Value, constant: Value, number: float, factor: _Factor) -> Residue | None:
        if name == "maximum":  # A floor at the lowest float, which only hidden scores reach.
            return self._exp(x, factor) if number <= min(self.hidden_below, _LOWEST) and factor.number == 1 else None
        own = self.values[constant] ** (1 if name == "multiply" else -1)
        if name == "multiply" and is_flag(behind(x, VIEWING | {"convert"}), self.ranges):
            return self.values[x].select(self._exp(constant, factor), own.constant(1))
        if not np.isfinite(number):
            return None
        number = number if name == "multiply" else 1 / number
        return self._exp(x, _Factor(factor.number * number, factor.residue * int(own.array.flat[0]) % own.prime))
