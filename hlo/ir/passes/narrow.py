"""Computes only the part of each value that is read later.

A classifier keeps the first token of its last layer, and a decoder may keep the last. Following that slice backwards
leaves that layer's queries, attention and feed-forward one token to compute.
"""

import math
from collections.abc import Mapping

import numpy as np

from hlo.ir.analyses.moves import carried_axes, is_per_element
from hlo.ir.builder import Builder
from hlo.ir.graph import PRODUCTS, Graph, Node, Value
from hlo.ir.simplify import simplify

Box = tuple[range, ...]  # Some elements of a tensor, by their indices along each axis.

# Beside the elementwise ones. Their attributes do not hold sizes, so they apply to smaller operands as they are.
_SIZELESS = frozenset({"transpose", "broadcast_in_dim", "reduce", "dot", "dot_general", "reshape"})
# A value of which more is read stays whole. That saves little, and the layer would differ from its siblings.
_LARGEST_SHARE = 0.5
_MOST_ELEMENTS = 1 << 22  # Of a box that is followed through a reshape, which lists them.


def narrow(graph: Graph) -> Graph:
    """An equal graph, or the same one if no product would become smaller."""
    computed, reads = _plan(graph)
    if not any(node.name in PRODUCTS for node in reads):
        return graph
    builder = Builder(graph.module)
    values = {argument: builder.argument(argument) for argument in graph.arguments}
    for node in graph.nodes:
        builder.origin = node.origin
        if node not in reads:
            results = builder.copy(node, [values[each] for each in node.operands])
        else:
            operands = [
                _cut(builder, values[each], computed.get(each, _whole(each)), box)
                for each, box in zip(node.operands, reads[node], strict=True)
            ]
            type = node.result.type._replace(shape=tuple(map(len, computed[node.result])))
            results = operands if node.name == "slice" else builder.copy(node, operands, [type])
        values.update(zip(node.results, results, strict=True))
    return simplify(builder.finish([values[each] for each in graph.results], graph.line))


def _plan(graph: Graph) -> tuple[Mapping[Value, Box], Mapping[Node, list[Box]]]:
    """For the slices and for each node that shrinks: the box of its result, and the boxes of its operands."""
    needed = {each: _whole(each) for each in graph.results}
    computed: dict[Value, Box] = {}
    reads: dict[Node, list[Box]] = {}
    for node in reversed(graph.nodes):
        boxes = None
        if len(node.results) == 1 and node.result in needed and (boxes := _operand_boxes(node, needed[node.result])):
            computed[node.result], reads[node] = needed[node.result], boxes
        for operand, box in zip(node.operands, boxes or map(_whole, node.operands), strict=True):
            # Where two users differ, they get the whole axis.
            axes = zip(box, needed.get(operand, box), _whole(operand), strict=True)
            needed[operand] = tuple(own if own == other else whole for own, other, whole in axes)
    return computed, reads


def _operand_boxes(node: Node, box: Box) -> list[Box] | None:
    """What the node reads for this box of its result. None if it is to stay whole."""
    if node.captures or not all(each.type.is_static and each.type.size for each in (node.result, *node.operands)):
        return None
    size = math.prod(map(len, box))
    if node.name == "slice":
        taken = map(range, *map(node.numbers, ("start_indices", "limit_indices", "strides")))
        return [tuple(axis[part.start : part.stop : part.step] for axis, part in zip(taken, box, strict=True))]
    if size > _LARGEST_SHARE * node.result.type.size or not (node.name in _SIZELESS or is_per_element(node)):
        return None
    if node.name == "reshape":
        found = _before_reshape(box, node.result.shape, node.operands[0].shape) if size <= _MOST_ELEMENTS else None
        return None if found is None else [found]
    boxes = []
    for index, operand in enumerate(node.operands):
        moves = carried_axes(node, index, 0).items()
        carried = {axis: box[to] for axis, to in moves if operand.shape[axis] == node.result.shape[to]}
        boxes.append(tuple(carried.get(axis, whole) for axis, whole in enumerate(_whole(operand))))
    return boxes


def _before_reshape(box: Box, shape: tuple[int, ...], source: tuple[int, ...]) -> Box | None:
    """The same elements in the shape `source`, if they form a box there."""
    places = np.ravel_multi_index(np.ix_(*box), shape).ravel()
    axes = [np.unique(each).tolist() for each in np.unravel_index(places, source)]
    found = tuple(range(each[0], each[-1] + 1, each[1] - each[0] if each[1:] else 1) for each in axes)
    return found if axes == list(map(list, found)) and math.prod(map(len, found)) == len(places) else None


def _cut(builder: Builder, value: Value, held: Box, wanted: Box) -> Value:
    """The `wanted` box, from a value that has the `held` one. Each axis that differs is held whole."""
    if held == wanted:
        return value
    parts = [range(len(own)) if own == part else part for own, part in zip(held, wanted, strict=True)]
    return builder.op(
        "slice",
        [value],
        value.type._replace(shape=tuple(map(len, parts))),
        start_indices=[each[0] for each in parts],
        limit_indices=[each[-1] + 1 for each in parts],
        strides=[each.step if each[1:] else 1 for each in parts],
    )


def _whole(value: Value) -> Box:
    return tuple(map(range, value.shape))
