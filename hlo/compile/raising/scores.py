"""Reads what attention does to its scores between the product and the softmax: scales, biases, masks and caps.

The kernel applies the same operations in the same order, so nothing is assumed about the numbers that a mask writes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hlo.compile.kernel import FLOAT32, are_float32
from hlo.ir.builder import Builder
from hlo.ir.editor import Editor
from hlo.ir.graph import Node, Value
from hlo.ir.views import VIEWING, broadcast, scalar_of
from hloserve.model.kernels.scores import MAX_SCORE_CHANGES, ScoreChange

DOTS = ("dot", "dot_general")
# The kernel scales the queries, and not their products. A scale up to this large or small cannot make those overflow.
_MILD_SCALE = 2.0**12


class Scores(NamedTuple):
    """changes(scale * product). The changes' tensors have the shape of the product's result."""

    product: Node
    scale: float = 1.0
    changes: tuple[ScoreChange, ...] = ()

    def then(self, change: ScoreChange) -> "Scores":
        if change.name == "multiply" and not (change.tensor or self.changes) and _is_mild(self.scale * change.number):
            return self._replace(scale=self.scale * change.number)
        return self._replace(changes=(*self.changes, change))


def read_scores(editor: Editor, value: Value, depth: int = 0) -> Scores | None:
    node = value.node
    if not node or value in editor.resident or depth > MAX_SCORE_CHANGES or not are_float32(value):
        return None
    if node.name in DOTS:
        return Scores(node) if are_float32(*node.operands) else None
    for side, operand in enumerate(node.operands):
        rule = _RULES.get((node.name, side))
        if rule and editor.sole_user(operand) and (scores := read_scores(editor, operand, depth + 1)):
            others = [_spread(editor.builder, each, value) for each in node.operands if each is not operand]
            for change in rule(editor.builder, *others):
                scores = scores.then(change)
            return scores if len(scores.changes) <= MAX_SCORE_CHANGES else None
    return None


def can_change_scores(node: Node) -> bool:
    return node.name in VIEWING or any(name == node.name for name, _ in _RULES)


def unscaled(builder: Builder, value: Value) -> tuple[Value, float]:
    """Queries or keys without the number that they were multiplied by, which the kernel applies for free."""
    node = value.node
    if node and node.name in VIEWING:
        inner, scale = unscaled(builder, node.operands[0])
        return (value, scale) if inner is node.operands[0] else (builder.copy(node, [inner])[0], scale)
    if node and node.name in ("multiply", "divide"):
        for x, other in node.operand_orders:
            if (number := scalar_of(other)) and _is_mild(number):
                return x, number if node.name == "multiply" else 1 / number
    return value, 1.0


def _is_mild(scale: float) -> bool:
    return 1 / _MILD_SCALE <= abs(scale) <= _MILD_SCALE


def _spread(builder: Builder, operand: Value, scores: Value) -> Value:
    """A select's condition and a clamp's limits may have no axes."""
    return operand if operand.shape == scores.shape else broadcast(builder, operand, scores.shape, [])


def _with(name: str, operand: Value) -> ScoreChange:
    number = scalar_of(operand)
    return ScoreChange(name, operand) if number is None else ScoreChange(name, None, number)


def _subtract(builder: Builder, term: Value) -> list[ScoreChange]:
    if (number := scalar_of(term)) is not None:
        return [ScoreChange("add", None, -number)]
    return [ScoreChange("add", builder.op("negate", [term], term))]


def _divide(builder: Builder, divisor: Value) -> list[ScoreChange]:
    if number := scalar_of(divisor):
        return [ScoreChange("multiply", None, 1 / number)]
    one = builder.constant(np.ones(1, FLOAT32), divisor.shape)
    return [ScoreChange("multiply", builder.op("divide", [one, divisor], divisor))]


def _keep(builder: Builder, mask: Value, fill: Value) -> list[ScoreChange]:
    kept = builder.convert(mask, FLOAT32)
    if (number := scalar_of(fill)) is not None:
        return [ScoreChange("keep", kept, number)]
    zero = builder.constant(np.zeros(1, FLOAT32), fill.shape)
    return [ScoreChange("keep", kept), ScoreChange("add", builder.op("select", [mask, zero, fill], fill))]


# For an operation, and which of its operands the scores are: the changes that it makes, given its other operands.
_RULES: dict[tuple[str, int], Callable[..., list[ScoreChange]]] = {
    **{
        (name, side): lambda builder, other, name=name: [_with(name, other)]
        for name in ("add", "multiply", "maximum", "minimum")
        for side in (0, 1)
    },
    ("subtract", 0): _subtract,
    ("divide", 0): _divide,
    ("negate", 0): lambda builder: [ScoreChange("multiply", None, -1)],
    ("tanh", 0): lambda builder: [ScoreChange("tanh")],
    ("clamp", 1): lambda builder, low, high: [_with("maximum", low), _with("minimum", high)],
    ("select", 1): _keep,
    ("select", 2): lambda builder, mask, fill: _keep(builder, builder.op("not", [mask], mask), fill),
}
