"""Asks the mask, and not the masked scores, which of them are -inf. PyTorch does that to find rows that see nothing."""

import math
from dataclasses import replace

import numpy as np

from hlo.compare.side import Side
from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import PRODUCTS, Node, Value
from hlo.ir.patterns import Op, Rules, behind
from hlo.ir.views import VIEWING, scalar_of

_rules = Rules()


def ask_the_masks(side: Side) -> Side:
    """It takes the results of products to be finite."""
    return replace(side, graph=rewrite(side.graph, _rules, merge=True, in_regions=False))


@_rules.on(Op("compare", "scores", "lowest"))
def _without_the_scores(builder: Builder, node: Node, scores: Value, lowest: Value) -> Value | None:
    if scalar_of(lowest) != -math.inf or not (source := scores.node):
        return None
    inner = source.operands[0] if source.operands else scores
    if source.name in ("reshape", "convert") and inner.type.is_float and inner.type.nbytes <= scores.type.nbytes:
        lowest = builder.constant(np.array(-np.inf, inner.type.dtype), inner.shape)
        return builder.reshape(builder.compare(node.direction, inner, lowest), scores.shape)
    if source.name not in ("add", "select") or not any(map(_is_a_product, source.operands)):
        return None
    zeros = builder.constant(np.zeros((), scores.type.dtype), scores.shape)  # Any finite number gives the same answer.
    (masked,) = builder.copy(source, [zeros if _is_a_product(each) else each for each in source.operands])
    return builder.copy(node, [masked, lowest])[0]


def _is_a_product(value: Value) -> bool:
    """Whether it is a product's result, scaled or capped."""
    if not (node := behind(value, VIEWING | {"tanh"}).node):
        return False
    if node.name in ("multiply", "divide"):
        return any(_is_a_product(x) and 0 < abs(scalar_of(y) or 0) < math.inf for x, y in node.operand_orders)
    return node.name in PRODUCTS
