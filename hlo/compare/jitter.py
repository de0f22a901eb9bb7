"""Measures how much of a difference the modules' own rounded constants explain.

In float64, two modules that compute the same function with the same constants agree to about 1e-14. But a rewrite
folds constants, and rounds the result. So a run is repeated with each constant that the modules do not have in
common moved by about its rounding. How far that moves a value is its noise. A wrong epsilon moves the outputs
very little, but far more than the rounding of that epsilon does.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from hlo.compare.constants import is_exact, unit_roundoff
from hlo.compare.joint import JointGraph, WideSide, all_values
from hlo.compare.uses import VIEWS
from hlo.ir.graph import LAYOUT, Node, Value
from hlo.ir.magnitudes import HUGE
from hlo.ir.patterns import behind
from hlo.ir.slice import Array

_FLOAT64 = np.dtype(np.float64)
_SMALL = 1 << 18  # Elements of an input that is moved by float64's own rounding, to show a module's conditioning.


class Jitter:
    """Finds the values of a joint graph that one module has rounded, and perturbs each by about that rounding."""

    def __init__(self, joint: JointGraph) -> None:
        self._joint = joint
        sides = joint.left, joint.right
        # Where one module is the narrower, the other's constant may have been rounded to a short one such as 1.
        floors = {min(side.precisions, key=lambda each: each.itemsize, default=_FLOAT64) for side in sides}
        self._coarsest = max(floors, key=unit_roundoff) if len(floors) > 1 else _FLOAT64
        ours, theirs = (Counter((value, user.name) for value, user in set(self._constant_uses(side))) for side in sides)
        # Constants that the two modules use in different operations. One module may have folded them.
        regrouped = {value for value, _ in (ours - theirs) + (theirs - ours)}
        self.dtypes: dict[Value, np.dtype] = {}  # The values to move, each with the type that it was rounded to.
        for side in sides:
            for value in all_values(side.graph):
                merged = joint.merged[value]
                if value.type.is_float and (merged in regrouped or self._is_rounded(merged)):
                    self.dtypes[merged] = side.dtypes.get(value, value.type.dtype)
        # A loop that stays rolled has its constants inside.
        for node in (node for node in joint.graph.nodes if node.results and node.result not in joint.shared):
            for inner in (inner for region in node.regions for inner in region.walk()):
                if inner.name == "constant" and inner.result.type.is_float:
                    self.dtypes[inner.result] = max(floors, key=unit_roundoff)

    def largest(self) -> float:
        """The most that any value is moved, as a share of it."""
        return max(map(unit_roundoff, (*self.dtypes.values(), self._coarsest if self.dtypes else _FLOAT64)))

    def new_run(self, load: Callable[[Value], Array], seed: int) -> "JitteredRun":
        return JitteredRun(self, load, np.random.default_rng(seed))

    def move(self, value: Value, array: Array, random: np.random.Generator) -> Array:
        """The array perturbed by about its rounding, if the value is one to move. Exact elements, such as 2, stay."""
        if not (dtype := self.dtypes.get(value)):
            return array
        array = np.asarray(array)
        is_splat = not array.size or array.min() == array.max()
        shown = array.flat[:1].reshape(()) if is_splat and array.size else array
        # Rounding errors of one sign add up, where those of either sign cancel. Both kinds are drawn.
        shift = random.choice([-1, 1]) * random.uniform(0.5, 1)
        if not is_splat:
            shift = shift + random.uniform(-1, 1, array.shape)
        size = max(unit_roundoff(dtype), unit_roundoff(self._coarsest))
        stays = is_exact(shown, dtype) | (shown <= -HUGE)  # A mask's value stands for an infinity.
        return (array * np.where(stays, 1, 1 + size * shift)).astype(array.dtype, copy=False)

    def _is_rounded(self, value: Value) -> bool:
        """Whether it is a weight or a constant expression of one module only, or is still rounded as it runs."""
        joint, node = self._joint, value.node
        if value in joint.shared:
            return False
        if not node:
            return joint.sources[value].is_own
        if value in joint.constants:
            return node.name not in LAYOUT
        # A conversion to 8 bits is a quantisation, not a rounding.
        types = [each.type for each in (value, *node.operands)]
        return node.name == "convert" and all(each.is_float and each.dtype.itemsize > 1 for each in types)

    def _constant_uses(self, side: WideSide) -> Iterator[tuple[Value, Node]]:
        for node in (node for node in side.graph.nodes if node.name not in VIEWS):
            for value in (behind(operand, VIEWS) for operand in node.operands):
                if value.node and value.node.name == "constant" and (user := self._joint.merged[node.result].node):
                    yield self._joint.merged[value], user


class JitteredRun:
    """The interpreter's callbacks for one run in which rounded values are perturbed."""

    def __init__(self, jitter: Jitter, load: Callable[[Value], Array], random: np.random.Generator) -> None:
        self._jitter, self._load, self._random = jitter, load, random

    def load(self, argument: Value) -> Array:
        array = self._jitter.move(argument, self._load(argument), self._random)
        if argument.type.dtype != _FLOAT64 or argument.type.size > _SMALL:
            return array
        # A mask must stay exactly 0 and 1.
        shifts = self._random.uniform(-4, 4, argument.shape) * ~is_exact(np.asarray(array), np.dtype(np.float32))
        return np.asarray(array * (1 + unit_roundoff(_FLOAT64) * shifts))

    def observe(self, node: Node, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[Array]:
        return [self._jitter.move(*each, self._random) for each in zip(node.results, results, strict=True)]
