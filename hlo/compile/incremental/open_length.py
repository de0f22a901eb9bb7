"""Rewrites a graph with a symbolic length, so that at its longest it computes what it would for a shorter text."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

import numpy as np

from hlo.compile.incremental.cut import INDEX, Index
from hlo.compile.incremental.length_uses import LengthUses, is_open
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.ir.analyses.moves import is_per_element
from hlo.ir.analyses.sizes import Size, Sizes
from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value

_TAKES_A_NUMBER = ("broadcast_in_dim", "dynamic_broadcast_in_dim", "reshape")


def with_length(
    graph: Graph,
    axes: Mapping[Value, Sequence[int]],
    texts: Collection[Value],
    limits: tuple[int, int],
    *,
    is_known: bool,
) -> Graph:
    """The graph with the text's length as one more argument. The others are as in `LengthUses`.

    Only where the length `is_known` may the graph compute with it: a step that generates does not know it.
    """
    uses, builder = LengthUses(graph, axes, texts, limits), Builder(graph.module)
    values = {each: builder.argument(each) for each in graph.arguments}
    length, rewritten = builder.argument(INDEX), set(uses.nodes)

    def refusal(node: Node) -> NotIncrementalError:
        return NotIncrementalError(node, f"this {node.target or node.name} changes with the length of the text")

    def true_size(size: Size, node: Node) -> Value:
        if is_open(offset := size - uses.sizes.shared):
            raise refusal(node)
        return Index(length, offset).value(builder)

    @cache
    def true_number(value: Value) -> Value:
        if not (node := value.node) or value not in uses.counts:
            return values[value]
        if node.name == "get_dimension_size":
            return true_size(uses.sizes.numbers[value][0], node)
        return builder.copy(node, list(map(true_number, node.operands)))[value.index]

    def without_the_rest(node: Node, x: Value, fill: Value) -> Value:
        """An operand of a reduction, with its initial value in the places that a shorter text lacks."""
        result = values[x]
        for axis in set(uses.open_axes(x)) & set(node.numbers("dimensions")):
            shape, indices = _shape_of(builder, result), x.type._replace(dtype=INDEX.dtype)
            size = _spread(builder, true_size(uses.sizes.shape(x)[axis], node), shape, x)
            is_inside = builder.compare("LT", builder.op("dynamic_iota", [shape], indices, iota_dimension=axis), size)
            result = builder.op("select", [is_inside, result, _spread(builder, values[fill], shape, x)], x)
        return result

    for node in graph.nodes:
        builder.origin, operands = node.origin, [values[each] for each in node.operands]
        if node in rewritten:
            data, count = Sizes.data_operands(node), len(node.results)
            if is_known and node.name == "reduce":
                operands[:count] = [without_the_rest(node, *pair) for pair in zip(data, data[count:], strict=False)]
            elif (
                is_known and not uses.counts.isdisjoint(data) and (is_per_element(node) or node.name in _TAKES_A_NUMBER)
            ):
                operands[: len(data)] = map(true_number, data)
            else:
                raise refusal(node)
        values.update(zip(node.results, builder.copy(node, operands), strict=True))
    return builder.finish([values[each] for each in graph.results], graph.line)


def _shape_of(builder: Builder, value: Value) -> Value:
    sizes = (builder.op("get_dimension_size", [value], INDEX, dimension=axis) for axis in range(len(value.shape)))
    return builder.concatenate([builder.reshape(each, [1]) for each in sizes], 0)


def _spread(builder: Builder, scalar: Value, shape: Value, like: Value) -> Value:
    type = like.type._replace(dtype=np.dtype(scalar.type.dtype))
    return builder.op("dynamic_broadcast_in_dim", [scalar, shape], type, broadcast_dimensions=[])
