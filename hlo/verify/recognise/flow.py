"""Follows the tokens through the module's matrix products.

Names, order and shapes do not tell wq from wk. What a product is fed by does: two projections that meet make
the scores, the scores meet the values, and so on. Everything between the products is left to the numbers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hlo.ir.cuts import WRITES
from hlo.ir.graph import Graph, Node, Value
from hlo.verify.layouts import is_codes
from model.errors import InputError

PRODUCTS = frozenset({"dot_general", "dot"})
_LOOKUPS = frozenset({"gather", "torch_index_select", "dynamic_slice"})
_NONE: frozenset = frozenset()


@dataclass(eq=False)
class Product:
    """An "entry" is a projection out of the residual stream, and an "exit" is whatever adds to it.

    One that is computed in several parts, for devices or for blocks of tokens, has a node for each.
    """

    kind: Literal["entry", "exit", "router", "scores", "mix", "irregular"]
    weight: Value | None
    inputs: tuple["Product", ...]
    nodes: list[Node] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # From it, until its result meets another's.

    @property
    def node(self) -> Node:
        return self.nodes[0]


@dataclass
class Flow:
    graph: Graph
    tokens: Value
    # For each value that depends on the embedding: the nearest products before it. A choice of experts, or any
    # other integer, carries no activations, and so keeps only its routers.
    sources: dict[Value, frozenset[Product]]
    leaves: dict[Value, frozenset[Value]]  # For each value that carries no activations: its arguments.
    products: dict[Node, Product]  # In order, with the embedding first.

    @property
    def nodes(self) -> list[Node]:
        """Those that depend on the embedding."""
        return [node for node in self.graph.nodes if node.result in self.sources]

    def fed_operand(self, node: Node, by: Product | None = None) -> Value:
        """The first operand that carries activations."""
        fed = (each for each in node.operands if each not in self.leaves)
        return next(each for each in fed if by is None or by in self.sources[each])


def activations(sources: Iterable[Product]) -> list[Product]:
    return sorted((each for each in sources if each.kind != "router"), key=lambda each: each.node.order)


def trace_flow(graph: Graph) -> Flow:
    lookups, table, tokens = _find_embedding(graph)
    embedding = Product("exit", table, ())
    flow = Flow(graph, tokens, {}, {argument: frozenset([argument]) for argument in graph.arguments}, {})
    known: dict[tuple, Product] = {}
    caches: set[Value] = set()
    for node in graph.nodes:
        sources = _NONE.union(*(flow.sources.get(each, _NONE) for each in node.operands))
        leaves = _NONE.union(*(flow.leaves.get(each, _NONE) for each in node.operands))
        if node not in lookups and not any(each in flow.sources for each in node.operands):
            flow.leaves.update(dict.fromkeys(node.results, leaves))
            continue
        if node.name in WRITES:
            caches |= flow.leaves.get(node.operands[0], _NONE)
        if len(sources) == 1 and (only := next(iter(sources))).kind == "entry" and _ranks(node):
            only.kind = "router"
        if product := embedding if node in lookups else node.name in PRODUCTS and _classify(flow, node, caches):
            product = flow.products[node] = known.setdefault((product.weight, frozenset(product.inputs)), product)
            product.nodes.append(node)
            sources = frozenset([product])
        routers = frozenset(each for each in sources if each.kind == "router")
        for result in node.results:
            flow.sources[result] = sources if result.type.is_inexact or is_codes(result.type) else routers
            if flow.sources[result] == routers:
                flow.leaves[result] = leaves
        if len(fed := sources - routers or routers) == 1:
            next(iter(fed)).path.append(node)
    return flow


def _ranks(node: Node) -> bool:
    """Whether it looks for the largest elements, as only a router's scores and the logits are searched."""
    if node.name != "reduce":
        return node.name in ("sort", "top_k", "topk") or "topk" in (node.target or "").lower()
    return len(node.results) > 1 or any(inner.name == "maximum" for inner in node.regions[0].nodes)


def _find_embedding(graph: Graph) -> tuple[set[Node], Value, Value]:
    """Of the lookups in a matrix argument by an integer argument, those that most products depend on."""
    leaves = {argument: frozenset([argument]) for argument in graph.arguments}
    candidates: dict[tuple[Value, Value], set[Node]] = {}
    for node in graph.nodes:
        own = [leaves.get(each, _NONE) for each in node.operands]
        if node.name in _LOOKUPS | PRODUCTS and (table := _matrix(own[node.name in PRODUCTS])) and len(candidates) < 16:
            # A product with one-hot rows is a lookup too.
            by = own[0] if node.name in PRODUCTS else _NONE.union(*own[1:])
            if by and all(each.type.is_integer and not is_codes(each.type) for each in by):
                tokens = max(by, key=lambda each: (each.type.size, -each.index))
                candidates.setdefault((table, tokens), set()).add(node)
        if node.name not in PRODUCTS:
            leaves.update(dict.fromkeys(node.results, _NONE.union(*own)))
    if not candidates:
        raise InputError("no matrix is looked up by token ids, so this is not a language model")
    table, tokens = max(candidates, key=lambda key: (_products_after(graph, candidates[key]), key[0].type.size))
    return candidates[table, tokens], table, tokens


def _matrix(arguments: frozenset[Value]) -> Value | None:
    """The weight among the arguments of an operand. Beside it may be its scales, or experts that it is stacked with."""
    weights = [each for each in arguments if (each.type.is_float or is_codes(each.type)) and each.type.size > 1]
    if not weights or len((largest := max(weights, key=lambda each: (each.type.size, -each.index))).shape) < 2:
        return None
    return largest if is_codes(largest.type) or all(each.type == largest.type for each in weights) else None


def _products_after(graph: Graph, lookups: set[Node]) -> int:
    reached, products = {node.result for node in lookups}, 0
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands):
            reached.update(node.results)
            products += node.name in PRODUCTS
    return products


def _classify(flow: Flow, node: Node, caches: set[Value]) -> Product | None:
    """None for a product that is only a way to write a sum or a shuffle."""
    fed = [found for each in node.operands if (found := activations(flow.sources.get(each, _NONE)))]
    inputs = tuple(product for sources in fed for product in sources)
    kinds = sorted(product.kind for product in inputs)
    if len(fed) != 1:
        if set(kinds) <= {"exit"}:
            return None
        between: Mapping = {("entry", "entry"): "scores", ("entry", "scores"): "mix"}
        return Product(between.get(tuple(kinds), "irregular"), None, inputs)
    leaves = _NONE.union(*(flow.leaves.get(each, _NONE) for each in node.operands))
    if all(each.type.size == 1 for each in leaves):
        return None
    if not (weight := _matrix(leaves)) or weight in caches:
        return Product("irregular", None, inputs)
    if "exit" in kinds and set(kinds) <= {"exit", "irregular"}:  # A broken block must not hide those after it.
        return Product("entry", weight, inputs)
    return Product("exit" if kinds in (["mix"], ["entry"], ["entry", "entry"]) else "irregular", weight, inputs)
