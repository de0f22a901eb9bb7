"""Makes values of a graph its arguments, in place of those that they were computed from."""

from collections.abc import Sequence
from typing import NamedTuple

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Value


class Factored(NamedTuple):
    """A graph in two parts. The results of `prologue`, on the old arguments, are the arguments of `body`."""

    prologue: Graph
    body: Graph


def factor(graph: Graph, values: Sequence[Value]) -> Factored:
    """Splits the graph at `values`, which become arguments of the body.

    Old arguments that only they used are dropped.
    """
    builder = Builder(graph.module)
    copies = {each: builder.argument(each) for each in (*graph.arguments, *values)}
    builder.splice_nodes(graph.nodes, copies)
    draft = builder.finish([copies[each] for each in graph.results], graph.line)
    used = {*draft.users, *draft.results}
    kept = [each for each in graph.arguments if copies[each] in used or each not in graph.users] + list(values)

    builder = Builder(graph.module)
    arguments = {copies[each]: builder.argument(each) for each in kept}
    builder.splice_nodes(draft.nodes, arguments)
    body = builder.finish([arguments[each] for each in draft.results], graph.line)

    builder = Builder(graph.module)
    originals = builder.splice_nodes(graph.nodes, {each: builder.argument(each) for each in graph.arguments})
    return Factored(builder.finish([originals[each] for each in kept], graph.line, keep_effects=False), body)
