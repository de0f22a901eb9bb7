"""Makes large constants arguments, after the others."""

from collections.abc import Collection
from typing import NamedTuple

from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node

LARGE = 4096  # Elements.


class Lifted(NamedTuple):
    graph: Graph
    constants: list[Node]  # One for each new argument.


def lift(graph: Graph, chosen: Collection[Node] | None = None) -> Lifted:
    """Makes the `chosen` constants arguments. By default those are the large ones, and all whose values were elided."""
    builder = Builder(graph.module)
    values = {argument: builder.argument(argument) for argument in graph.arguments}
    lifted: dict[object, Node] = {}
    for node in sorted(filter(_is_lifted, graph.nodes) if chosen is None else chosen, key=lambda node: node.line):
        first = lifted.setdefault((node.form, node.is_elided and node.line), node)
        values[node.result] = builder.argument(node.result) if first is node else values[first.result]
    builder.splice_nodes(graph.nodes, values)
    return Lifted(builder.finish([values[result] for result in graph.results], graph.line), list(lifted.values()))


def _is_lifted(node: Node) -> bool:
    value = node.attributes.get("value") if node.name == "constant" else None
    is_large = isinstance(value, ir.DenseElementsAttr) and len(value) >= LARGE and not value.is_splat
    return is_large or node.is_elided
