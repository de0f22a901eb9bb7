"""Splits an argument that is only ever sliced into its slices: stacked layers and caches, and fused weights."""

from collections.abc import Sequence

import numpy as np

from hlo.ir.builder import Builder, rewrite
from hlo.ir.dimensions import dot_axes
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.passes.arguments import Factored, factor
from hlo.ir.passes.fold import fold
from hlo.ir.patterns import Op, Rules, behind

_WEIGHT_VIEWS = frozenset({"transpose", "convert", "slice", "reshape"})

_rules = Rules()


def split(graph: Graph) -> Factored:
    """Slices are first moved back towards the arguments, which turns a fused product into one for each part."""
    graph = fold(rewrite(fold(graph), _rules, merge=True, in_regions=False))
    parts = []
    for argument in graph.arguments:
        users = graph.users.get(argument, ())
        if len(users) > 1 and argument not in graph.results and _are_disjoint_slices(users):
            parts += [node.result for node in sorted(users, key=lambda node: node.numbers("start_indices"))]
    return factor(graph, parts)


def _are_disjoint_slices(nodes: Sequence[Node]) -> bool:
    if not all(node.name == "slice" for node in nodes):
        return False
    starts, limits = (np.array([node.numbers(key) for node in nodes]) for key in ("start_indices", "limit_indices"))
    overlaps = ((starts[:, None] < limits) & (starts < limits[:, None])).all(axis=2)
    return bool(overlaps.sum() == len(nodes))


def _is_weight(value: Value) -> bool:
    return not behind(value, _WEIGHT_VIEWS).node


def _only_axis(node: Node) -> tuple[int, int, int] | None:
    """The axis, start and size of a slice that cuts along one axis."""
    cut = [axis for axis, size in enumerate(node.result.shape) if size != node.operands[0].shape[axis]]
    if len(cut) != 1 or set(node.numbers("strides")) != {1}:
        return None
    return cut[0], node.numbers("start_indices")[cut[0]], node.result.shape[cut[0]]


@_rules.on(Op("slice", Op(("dot_general", "dot"), "x", "weight", bind="product")))
def _part_of_a_product(builder: Builder, node: Node, x: Value, weight: Value, product: Value) -> list[Value] | None:
    assert product.node
    if not (cut := _only_axis(node)) or not _is_weight(weight):
        return None
    axis, start, size = cut
    free = dot_axes(product.node)[1].free
    if (among_free := axis - (len(product.shape) - len(free))) < 0:
        return None
    part = builder.slice_axis(weight, free[among_free], start, size)
    builder.origin = product.node.origin
    return builder.copy(product.node, [x, part], node.results)


@_rules.on(Op("slice", Op("transpose", "weight", bind="transposed")))
def _part_of_a_transpose(builder: Builder, node: Node, weight: Value, transposed: Value) -> Value | None:
    assert transposed.node
    if not (cut := _only_axis(node)) or not _is_weight(weight):
        return None
    permutation = transposed.node.numbers("permutation")
    return builder.transpose(builder.slice_axis(weight, permutation[cut[0]], *cut[1:]), permutation)


@_rules.on(Op("slice", Op("convert", "x")))
def _part_of_a_conversion(builder: Builder, node: Node, x: Value) -> Value | None:
    cut = _only_axis(node)
    return builder.convert(builder.slice_axis(x, *cut), node.result.type.dtype) if cut else None


@_rules.on(Op("slice", Op("reshape", "x")))
def _part_of_a_reshape(builder: Builder, node: Node, x: Value) -> Value | None:
    """Where the axis that is cut goes through the reshape whole."""
    if not (cut := _only_axis(node)):
        return None
    shape = node.operands[0].shape
    for axis, size in enumerate(x.shape):
        if size == shape[cut[0]] and np.prod(x.shape[:axis]) == np.prod(shape[: cut[0]]):
            return builder.reshape(builder.slice_axis(x, axis, *cut[1:]), node.result.shape)
    return None
