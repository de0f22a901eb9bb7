"""A value's counterparts: the values of the other module that have the same elements, in any order."""

import numpy as np

from hlo.compare.intermediates import Intermediates, tolerance
from hlo.compare.joint import JointGraph, WideSide, all_values
from hlo.compare.sketch import MOMENTS, distances, together
from hlo.ir.graph import LAYOUT, Graph, Origin, Value


class Counterparts:
    """Finds counterparts for the values of one side by their moments, which do not depend on layout."""

    def __init__(self, joint: JointGraph, side: WideSide, intermediates: Intermediates) -> None:
        self._joint, self._intermediates = joint, intermediates
        self._unsharded = _unsharded_moments(side.graph, intermediates)
        other = joint.right if side is joint.left else joint.left
        candidates = [
            (value, sketch.moments) for value in all_values(other.graph) if (sketch := intermediates.sketch(value))
        ]
        candidates += _unsharded_moments(other.graph, intermediates).items()
        self._candidates = [value for value, _ in candidates]
        self._candidate_moments = np.array([moments for _, moments in candidates]).reshape(-1, MOMENTS)
        self._candidate_noise = np.array([intermediates.noise(value) for value in self._candidates])
        self._is_matched: dict[Value, bool] = {}

    def of(self, value: Value) -> list[Value]:
        sketch = self._intermediates.sketch(value)
        return self._with_moments(sketch.moments, value) if sketch else []

    def is_matched(self, value: Value) -> bool:
        """Whether the value has a counterpart or needs none, so that a difference does not come from it."""
        if value not in self._is_matched:
            self._is_matched[value] = self._match(value)
        return self._is_matched[value]

    def _match(self, value: Value) -> bool:
        if not value.node or self._joint.is_shared(value) or not self._intermediates.sketch(value):
            return True
        if self.of(value):
            return True
        if value in self._unsharded and self._with_moments(self._unsharded[value], value):
            return True
        # A slice or a concatenation has moments of its own, although it computes nothing.
        return value.node.name in LAYOUT and all(map(self.is_matched, value.node.operands))

    def _with_moments(self, moments: np.ndarray, value: Value) -> list[Value]:
        """The candidates that have these moments, within their own noise and that of `value`."""
        noise = self._candidate_noise + self._intermediates.noise(value)
        is_close = distances(moments, self._candidate_moments) <= tolerance(noise)
        return [self._candidates[index] for index in np.flatnonzero(is_close)]


def _unsharded_moments(graph: Graph, intermediates: Intermediates) -> dict[Value, np.ndarray]:
    """For each device's share of a value, the moments of all the shares together."""
    operations: list[dict[Value, np.ndarray]] = []  # For each operation, the moments of its shares.
    previous: Origin | None = None
    for node in graph.nodes:
        if node.origin.device is None or not (sketch := intermediates.sketch(node.result)):
            continue
        if not previous or not _is_later_share(node.origin, previous):
            operations.append({})
        operations[-1][node.result] = sketch.moments
        previous = node.origin
    unsharded: dict[Value, np.ndarray] = {}
    for shares in operations:
        unsharded |= dict.fromkeys(shares, together(list(shares.values())))
    return unsharded


def _is_later_share(origin: Origin, previous: Origin) -> bool:
    """Whether both are one operation, on devices in rising order. Where that starts again, a loop was unrolled."""
    return origin.site == previous.site and (origin.device or 0) > (previous.device or 0)
