"""Joins the products that devices make with their shards of a weight, so that they meet an unsharded module's one."""

from dataclasses import replace

import numpy as np

from hlo.compare.side import Side
from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import Node, Value
from hlo.ir.patterns import Op, Rules, behind
from hlo.ir.views import VIEWING, Step, view_of

_rules = Rules()


def join_shards(side: Side) -> Side:
    return replace(side, graph=rewrite(side.graph, _rules, merge=True, in_regions=False))


@_rules.on(Op("dot", "x", "shard"))
def _with_the_whole_matrix(builder: Builder, node: Node, x: Value, shard: Value) -> Value | None:
    """The product's columns, from one with the whole matrix and with zeros for the rows that the shard lacks."""
    view = view_of(shard)
    whole, steps = view.base, view.axes(shard.shape)
    sizes = [size for size in whole.shape if size > 1]
    if whole.node or len(sizes) != 2 or len(x.shape) != 2 or shard.type.size == whole.type.size:
        return None
    strides = {(sizes[1], 1): [0, 1], (1, sizes[1]): [1, 0]}
    order = next((x for key, x in strides.items() if steps == [(each,) for each in map(Step, shard.shape, key)]), None)
    if not order:
        return None
    matrix = builder.transpose(builder.reshape(whole, sizes), order)
    row, column = (divmod(view.offset, sizes[1])[axis] for axis in order)
    if row + shard.shape[0] > matrix.shape[0] or column + shard.shape[1] > matrix.shape[1]:
        return None
    zero, gaps = np.zeros((), x.type.dtype), (row, matrix.shape[0] - row - shard.shape[0])
    before, after = ([builder.constant(zero, (x.shape[0], gap))] if gap else [] for gap in gaps)
    padded = builder.concatenate([*before, x, *after], 1)
    product = builder.op("dot", [padded, matrix], node.result.type.with_size(1, matrix.shape[1]))
    return builder.slice_axis(product, 1, column, shard.shape[1])


@_rules.on(Op("add", "first", "second"))
def _sum_of_products(builder: Builder, node: Node, first: Value, second: Value) -> Value | None:
    """x W + y W is (x + y) W, also behind two equal views."""
    ours, theirs = (behind(each, VIEWING).node for each in (first, second))
    if not (ours and theirs and ours.name == theirs.name == "dot" and ours.operands[1] is theirs.operands[1]):
        return None
    if ours.form != theirs.form or view_of(first)[1:] != view_of(second)[1:] or view_of(first).base is not ours.result:
        return None
    total = builder.op("add", [ours.operands[0], theirs.operands[0]], ours.operands[0])

    def viewed(value: Value) -> Value:
        if not value.node or value.node is ours:
            return builder.copy(ours, [total, ours.operands[1]])[0]
        return builder.copy(value.node, [viewed(value.node.operands[0])])[0]

    return viewed(first) if view_of(second).base is theirs.result else None
