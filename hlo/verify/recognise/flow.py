"""Finds the model's blocks by following the tokens through the module's matrix products.

Names, order and shapes do not tell wq from wk. What a product is fed by does: two projections that meet make
the scores, the scores meet the values, and so on. Everything between the products is left to the numbers.
"""

from dataclasses import dataclass, field

from hlo.ir.graph import Graph, Node, Value
from hlo.verify.finding import Finding, MismatchError
from model.errors import InputError

PRODUCTS = frozenset({"dot_general", "dot"})
CACHE_WRITES = frozenset({"scatter", "dynamic_update_slice"})
_NONLINEAR = frozenset({"logistic", "exponential", "tanh", "maximum", "erf", "erfc", "custom_call"})


@dataclass(eq=False)
class Product:
    """`kind` is "entry" for a projection out of the residual stream and "exit" for whatever adds to it."""

    kind: str
    node: Node
    weight: Value | None = None
    inputs: tuple["Product", ...] = ()


@dataclass(eq=False)
class Block:
    kind: str  # embedding, attention, feed-forward or head
    products: dict[str, Product]  # By the role of their weight, or "scores" and "mix".
    layer: int | None = None

    @property
    def first(self) -> Node:
        return min((product.node for product in self.products.values()), key=lambda node: node.order)


@dataclass
class Flow:
    graph: Graph
    tokens: Value
    logits: Value
    leaves: dict[Value, frozenset[Value]]  # For a value that does not depend on the embedding: its arguments.
    sources: dict[Value, frozenset[Product]]  # For one that does: the nearest products before it.
    products: dict[Node, Product]
    paths: dict[Product, list[Node]] = field(default_factory=dict)  # From each product until it meets another.
    blocks: list[Block] = field(default_factory=list)
    finding: Finding | None = None

    @property
    def nodes(self) -> list[Node]:
        """Those that depend on the embedding."""
        return [node for node in self.graph.nodes if node.results[0] in self.sources]


def trace_flow(graph: Graph) -> Flow:
    leaves = {argument: frozenset([argument]) for argument in graph.arguments}
    for node in graph.nodes:
        leaves.update(dict.fromkeys(node.results, frozenset().union(*(leaves[each] for each in node.operands))))
    lookup, table, tokens = _find_embedding(graph, leaves)
    embedding = Product("exit", lookup, table)
    logits = max(graph.results, key=lambda value: len(leaves[value]))
    flow = Flow(graph, tokens, logits, leaves, {lookup.results[0]: frozenset([embedding])}, {lookup: embedding})
    flow.blocks.append(Block("embedding", {"embedding": embedding}))

    # A product that was split into several is still one.
    known: dict[tuple, Product] = {}
    irregular = []
    written = (node.operands[0] for node in graph.nodes if node.name in CACHE_WRITES)
    caches = frozenset().union(*(leaves[each] for each in written if len(leaves[each]) == 1))
    for node in graph.nodes:
        fed = [flow.sources[operand] for operand in node.operands if operand in flow.sources]
        if not fed:
            continue
        sources = frozenset().union(*fed)
        if node.name in PRODUCTS and (product := _classify(flow, node, fed, caches)):
            if product.kind == "irregular":
                irregular.append(node)
            product = flow.products[node] = known.setdefault((product.weight, sources), product)
            sources = frozenset([product])
        flow.sources.update(dict.fromkeys(node.results, sources))
        if len(sources) == 1:
            flow.paths.setdefault(next(iter(sources)), []).append(node)
    flow.leaves = {value: arguments for value, arguments in leaves.items() if value not in flow.sources}
    _refuse_stacks(flow)
    _assemble(flow, list(known.values()), irregular)
    return flow


def _find_embedding(graph: Graph, leaves: dict[Value, frozenset[Value]]) -> tuple[Node, Value, Value]:
    """Of the lookups in a matrix argument by an integer argument, the one that most products depend on."""
    candidates: list[tuple[Node, Value, Value]] = []
    for node in graph.nodes:
        if node.name in ("gather", "torch_index_select", "dynamic_slice") and len(candidates) < 16:
            tables = [each for each in leaves[node.operands[0]] if each.type.is_float and len(each.type.shape) == 2]
            indices = [each for each in leaves[node.operands[1]] if each.type.is_integer]
            if len(tables) == 1 and indices:
                candidates.append((node, tables[0], max(indices, key=lambda each: (each.type.size, -each.index))))
    if not candidates:
        raise InputError(
            "no argument is looked up by token ids, so this is not a language model that takes its weights as "
            "arguments; export the whole model, without its weights inlined"
        )

    def reach(lookup: Node) -> int:
        reached, products = set(lookup.results), 0
        for node in graph.nodes:
            if not reached.isdisjoint(node.operands):
                reached.update(node.results)
                products += node.name in PRODUCTS
        return products

    return max(candidates, key=lambda candidate: (reach(candidate[0]), candidate[1].type.size))


def _classify(flow: Flow, node: Node, fed: list[frozenset[Product]], caches: frozenset[Value]) -> Product | None:
    """None for a product that is only a way to write a sum or a shuffle."""
    inputs = tuple(product for sources in fed for product in sorted(sources, key=lambda each: each.node.order))
    kinds = [product.kind for product in inputs]
    if len(fed) == 1 and "exit" in kinds:  # A broken block that has joined the stream must not hide those after it.
        kinds = [kind for kind in kinds if kind != "irregular"]
    if len(fed) == 2:
        if set(kinds) == {"exit"}:
            return None
        kind = {("entry", "entry"): "scores", ("entry", "scores"): "mix"}.get(tuple(sorted(kinds)), "irregular")  # type: ignore[arg-type]
        return Product(kind, node, None, inputs)
    side = next(operand for operand in node.operands if operand not in flow.sources)
    weights = [argument for argument in flow.leaves[side] if argument.type.size > 1]
    if not weights:
        return None
    if len(weights) > 1 or not weights[0].type.is_float or weights[0] in caches:
        return Product("irregular", node, side, inputs)
    is_exit = kinds in (["mix"], ["entry"], ["entry", "entry"])
    return Product("entry" if set(kinds) == {"exit"} else "exit" if is_exit else "irregular", node, weights[0], inputs)


def _refuse_stacks(flow: Flow) -> None:
    for node in flow.graph.nodes:
        whole = node.operands[0] if node.name in CACHE_WRITES | {"slice", "dynamic_slice"} else None
        if not whole or whole.node or not whole.type.is_float or whole.type.shape[0] == 1:
            continue
        is_layer = node.name not in CACHE_WRITES and node.results[0].type.shape == (1, *whole.type.shape[1:])
        is_weight = any(product.weight is whole for product in flow.products.values())
        if len(whole.type.shape) > 4 or (is_layer and is_weight and len(whole.type.shape) > 2):
            raise InputError(
                f"line {node.line}: argument {whole.index} stacks several weights or caches in one array, "
                "which is not supported; pass each by itself"
            )


def _assemble(flow: Flow, products: list[Product], irregular: list[Node]) -> None:
    for product in products:
        if product.kind == "exit":
            is_attention = product.inputs[0].kind == "mix"
            flow.blocks.append(_attention(flow, product) if is_attention else _feed_forward(flow, product))
    attention = [block for block in flow.blocks if block.kind == "attention"]
    feed_forward = [block for block in flow.blocks if block.kind == "feed-forward"]
    _refuse_other_architectures(attention, feed_forward, irregular)

    findings = []
    layer, previous = -1, "feed-forward"
    for block in flow.blocks[1:]:
        layer += block.kind == "attention" or previous == block.kind
        block.layer, line = layer, block.first.line
        if block.kind == previous:
            missing, where = ("attention", layer) if previous == "feed-forward" else ("feed-forward", layer - 1)
            message = f"no {missing} block reaches the result here"
            findings.append((block.first.order, Finding(message=message, part=missing, layer=where, line=line)))
        elif len(set(block.products.values())) < (6 if block.kind == "attention" else 3):
            message = "the block uses fewer projections than a Llama's"
            findings.append((block.first.order, Finding(message=message, part=block.kind, layer=layer, line=line)))
        previous = block.kind
    if previous == "attention":
        end = flow.blocks[-1].products["wo"].node
        message = "no feed-forward block reaches the result here"
        findings.append((end.order, Finding(message=message, part="feed-forward", layer=layer, line=end.line)))

    head = list(flow.sources.get(flow.logits, ()))
    if len(head) == 1 and head[0].kind == "entry":
        flow.blocks.append(Block("head", {"head": head[0]}))
    elif not irregular and all(product.kind == "exit" for product in head):
        raise InputError("the module returns no logits; export the model with its output head")
    else:
        irregular.append(flow.logits.node or flow.graph.nodes[-1])
    placed = {product for block in flow.blocks for product in block.products.values()}
    for node in irregular or [product.node for product in products if product not in placed]:
        before = [block for block in flow.blocks[1:] if block.first.order < node.order]
        message = f"this {node.name} combines values that a Llama never combines"
        done = sum(block.kind == "feed-forward" for block in before)
        findings.append((node.order - 10**9, Finding(message=message, part="wiring", layer=done, line=node.line)))
    flow.finding = min(findings, key=lambda each: each[0], default=(0, None))[1]


def _refuse_other_architectures(attention: list[Block], feed_forward: list[Block], irregular: list[Node]) -> None:
    def is_ungated(block: Block) -> bool:
        gate, up, down = (block.products[role] for role in ("w_gate", "w_up", "w_down"))
        return gate is up and _size(gate) == _size(down)

    if attention and feed_forward and all(map(is_ungated, feed_forward)):
        message = "the feed-forward block has two matrices and no gate, as in GPT-2; a Llama's SwiGLU has three"
        raise MismatchError(Finding(message=message, part="feed-forward", layer=0, line=feed_forward[0].first.line))
    if not attention or not feed_forward:
        where = f"; the first product that could not be placed is at line {irregular[0].line}" if irregular else ""
        raise InputError(f"no {'feed-forward' if attention else 'attention'} block was recognised{where}")
    for blocks, first, second in ((attention, "wq", "wk"), (attention, "wk", "wv"), (feed_forward, "w_gate", "w_up")):
        if all(block.products[first] is block.products[second] for block in blocks):
            line = blocks[0].products[first].node.line
            raise InputError(f"line {line}: {first} and {second} are fused into one matrix, which is not supported")


def _size(product: Product) -> int:
    return product.weight.type.size if product.weight else 0


def _attention(flow: Flow, output: Product) -> Block:
    (mix,) = output.inputs
    values, scores = sorted(mix.inputs, key=lambda product: product.kind)

    def likeness_to_keys(product: Product) -> tuple[bool, int]:
        is_written = any(node.name in CACHE_WRITES for node in flow.paths[product])
        return is_written, -_size(product)

    queries, keys = sorted(scores.inputs, key=likeness_to_keys)
    return Block("attention", {"wq": queries, "wk": keys, "wv": values, "scores": scores, "mix": mix, "wo": output})


def _feed_forward(flow: Flow, down: Product) -> Block:
    def likeness_to_gate(product: Product) -> int:
        """The gate goes through a function of its own before the two meet."""
        return sum(node.name in _NONLINEAR for node in flow.paths[product])

    ranked = sorted(down.inputs, key=likeness_to_gate)
    return Block("feed-forward", {"w_gate": ranked[-1], "w_up": ranked[0], "w_down": down})
