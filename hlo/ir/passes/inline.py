"""Replaces calls, composites and fusions with their bodies."""

from functools import cache

from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.patterns import Op, Rules
from hloserve.model.errors import InputError

MAX_OPERATIONS = 2_000_000
CALLS = frozenset({"call", "composite", "fusion", "named_computation", "assuming"})

_rules = Rules()


def inline(graph: Graph, limit: int = MAX_OPERATIONS) -> Graph:
    @cache
    def size(graph: Graph) -> int:
        return sum(1 + sum(map(size, node.regions)) for node in graph.nodes)

    if size(graph) > limit:
        raise InputError(f"with its calls expanded, it has more than the limit of {limit:,} operations")
    return rewrite(graph, _rules)


@_rules.on(Op(CALLS))
def _body(builder: Builder, node: Node) -> list[Value]:
    (body,) = node.regions
    # The operand of shape.assuming is only a witness that sizes agree, which fixing them will show.
    operands = node.operands[1:] if node.name == "assuming" else node.operands
    return builder.splice(body, operands, (node.line, *node.origin.calls))
