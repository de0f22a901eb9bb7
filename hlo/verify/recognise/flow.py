"""Traces the activations from the embedding through the module's matrix products, and classifies each product.

Names, order and shapes do not tell wq from wk, but data flow does: two projections that meet make the attention scores,
the scores meet the values, and so on. The operations between the products are checked later, by running them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hlo.ir.graph import LOOKUPS, WHOLE_VIEWS, WRITES, Graph, Node, Value
from hlo.verify.layouts import is_quantised_type
from hloserve.model.errors import InputError

PRODUCTS = frozenset({"dot_general", "dot"})
_NONE: frozenset = frozenset()
_MAX_EMBEDDING_CANDIDATES = 16

ProductKind = Literal[
    "entry",  # Reads the residual stream: wq, wk, wv, the gate and up projections, and the head.
    "exit",  # Writes to the residual stream: the embedding, wo, and the down projection.
    "router",  # An entry whose results are ranked, to choose experts.
    "scores",  # Queries times keys.
    "mix",  # Attention weights times values.
    "irregular",  # One that no decoder has.
]
_BETWEEN_ACTIVATIONS: dict[tuple[str, ...], ProductKind] = {("entry", "entry"): "scores", ("entry", "scores"): "mix"}


@dataclass(eq=False)
class Product:
    """One matrix product of the model, or its embedding lookup.

    One that is computed in several parts, for devices or for blocks of tokens, has a node for each.
    """

    kind: ProductKind
    weight: Value | None
    inputs: tuple["Product", ...]  # The nearest products before it.
    nodes: list[Node] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # From it, until its result meets another product's.

    @property
    def node(self) -> Node:
        return self.nodes[0]


class Consumer(NamedTuple):
    """A node that computes with a value."""

    node: Node
    operand: int  # Which of its operands the value is.


@dataclass
class Flow:
    """What each value of a graph is made from."""

    graph: Graph
    tokens: Value
    # For each value that depends on the embedding: the nearest products before it. A choice of experts, or any
    # other integer, carries no activations, and so keeps only its routers.
    sources: dict[Value, frozenset[Product]]
    # For each value that carries no activations, such as a weight or a mask: the arguments that it is made from.
    side_inputs: dict[Value, frozenset[Value]]
    products: dict[Node, Product]  # In order, with the embedding first.

    @property
    def nodes(self) -> list[Node]:
        """The nodes that depend on the embedding."""
        return [node for node in self.graph.nodes if node.result in self.sources]

    def consumers(self, value: Value) -> list[Consumer]:
        """The nodes that compute with the value, however it was reshaped on the way."""
        found = []
        for node in self.graph.users.get(value, ()):
            if node.name in WHOLE_VIEWS:
                found += self.consumers(node.result)
            else:
                found.append(Consumer(node, node.operands.index(value)))
        return found

    def activation_operand(self, node: Node, by: Product | None = None) -> Value:
        """The node's first operand that carries activations, or the first that carries those of the product `by`."""
        operands = (each for each in node.operands if each not in self.side_inputs)
        return next(each for each in operands if by is None or by in self.sources[each])


def activations(sources: Iterable[Product]) -> list[Product]:
    """The sources other than routers, in the order of the graph."""
    return sorted((each for each in sources if each.kind != "router"), key=lambda each: each.node.order)


def trace_flow(graph: Graph) -> Flow:
    """Follows the activations through the graph, in one pass from the embedding."""
    (table, tokens), lookups = _find_embedding(graph)
    embedding = Product("exit", table, ())
    flow = Flow(graph, tokens, {}, {argument: frozenset([argument]) for argument in graph.arguments}, {})
    known: dict[tuple, Product] = {}
    caches: set[Value] = set()
    for node in graph.nodes:
        sources = _NONE.union(*(flow.sources.get(each, _NONE) for each in node.operands))
        arguments = _NONE.union(*(flow.side_inputs.get(each, _NONE) for each in node.operands))
        if node not in lookups and not any(each in flow.sources for each in node.operands):
            flow.side_inputs.update(dict.fromkeys(node.results, arguments))
            continue
        if node.name in WRITES:
            caches |= flow.side_inputs.get(node.operands[0], _NONE)
        if len(sources) == 1 and (only := next(iter(sources))).kind == "entry" and _is_ranking(node):
            only.kind = "router"
        product = embedding if node in lookups else _classify(flow, node, caches)
        if product:
            product = flow.products[node] = known.setdefault((product.weight, frozenset(product.inputs)), product)
            product.nodes.append(node)
            sources = frozenset([product])
        routers = frozenset(each for each in sources if each.kind == "router")
        for result in node.results:
            flow.sources[result] = sources if result.type.is_inexact or is_quantised_type(result.type) else routers
            if flow.sources[result] == routers:
                flow.side_inputs[result] = arguments
        owners = (sources - routers) or routers
        if len(owners) == 1:
            next(iter(owners)).path.append(node)
    return flow


def _is_ranking(node: Node) -> bool:
    """Whether the node looks for the largest elements. Among projections, only a router's and the head's are ranked."""
    if node.name != "reduce":
        return node.name in ("sort", "top_k", "topk") or "topk" in (node.target or "").lower()
    return len(node.results) > 1 or any(inner.name == "maximum" for inner in node.regions[0].nodes)


class _Lookup(NamedTuple):
    """A matrix argument, and the integer argument that picks its rows."""

    table: Value
    tokens: Value


def _find_embedding(graph: Graph) -> tuple[_Lookup, set[Node]]:
    """The lookup that the most products depend on, and the nodes that carry it out."""
    made_from = {argument: frozenset([argument]) for argument in graph.arguments}
    candidates: dict[_Lookup, set[Node]] = {}
    for node in graph.nodes:
        operands = [made_from.get(each, _NONE) for each in node.operands]
        if len(candidates) < _MAX_EMBEDDING_CANDIDATES and (lookup := _as_lookup(node, operands)):
            candidates.setdefault(lookup, set()).add(node)
        if node.name not in PRODUCTS:
            made_from.update(dict.fromkeys(node.results, _NONE.union(*operands)))
    if not candidates:
        raise InputError("no matrix is looked up by token ids, so this is not a language model")
    best = max(candidates, key=lambda each: (_products_after(graph, candidates[each]), each.table.type.size))
    return best, candidates[best]


def _as_lookup(node: Node, operands: list[frozenset[Value]]) -> _Lookup | None:
    """The lookup that the node is, if any. `operands` has the arguments that each of its operands is made from."""
    if node.name in PRODUCTS:  # A product with one-hot rows is a lookup too.
        table, indices = _matrix(operands[1]), operands[0]
    elif node.name in LOOKUPS:
        table, indices = _matrix(operands[0]), _NONE.union(*operands[1:])
    else:
        return None
    if table and indices and all(each.type.is_integer and not is_quantised_type(each.type) for each in indices):
        return _Lookup(table, _largest(indices))
    return None


def _largest(arguments: Iterable[Value]) -> Value:
    """The argument with the most elements, or the first of several such."""
    return max(arguments, key=lambda each: (each.type.size, -each.index))


def _matrix(arguments: frozenset[Value]) -> Value | None:
    """The weight among the arguments of an operand. Beside it may be its scales, or experts that it is stacked with."""
    weights = [
        each for each in arguments if (each.type.is_float or is_quantised_type(each.type)) and each.type.size > 1
    ]
    if not weights or len((largest := _largest(weights)).shape) < 2:
        return None
    return largest if is_quantised_type(largest.type) or all(each.type == largest.type for each in weights) else None


def _products_after(graph: Graph, lookups: set[Node]) -> int:
    reached, products = {node.result for node in lookups}, 0
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands):
            reached.update(node.results)
            products += node.name in PRODUCTS
    return products


def _classify(flow: Flow, node: Node, caches: set[Value]) -> Product | None:
    """The product that the node computes. None for any other node, and for a product that only sums or shuffles."""
    if node.name not in PRODUCTS:
        return None
    by_operand = [found for each in node.operands if (found := activations(flow.sources.get(each, _NONE)))]
    inputs = tuple(product for sources in by_operand for product in sources)
    kinds = sorted(product.kind for product in inputs)
    if len(by_operand) != 1:
        if set(kinds) <= {"exit"}:
            return None
        return Product(_BETWEEN_ACTIVATIONS.get(tuple(kinds), "irregular"), None, inputs)
    arguments = _NONE.union(*(flow.side_inputs.get(each, _NONE) for each in node.operands))
    if all(each.type.size == 1 for each in arguments):
        return None
    if not (weight := _matrix(arguments)) or weight in caches:
        return Product("irregular", None, inputs)
    if "exit" in kinds and set(kinds) <= {"exit", "irregular"}:  # A broken block must not hide those after it.
        return Product("entry", weight, inputs)
    return Product("exit" if kinds in (["mix"], ["entry"], ["entry", "entry"]) else "irregular", weight, inputs)
