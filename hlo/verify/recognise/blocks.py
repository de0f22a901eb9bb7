"""Assembles a module's products into the blocks of a decoder, and finds those that fit into none."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo.ir.graph import WRITES, Node, Value, ancestors
from hlo.verify.finding import Finding, NoFamilyError
from hlo.verify.recognise.flow import Flow, Product
from hlo.verify.signature import BlockKind
from hloserve.model.errors import InputError

_CURVES = frozenset({"logistic", "exponential", "tanh", "erf", "erfc", "custom_call"})


class Role(NamedTuple):
    """What a product does in its block."""

    name: str  # Of a product's weight, or "scores" or "mix".
    expert: int | None = None


@dataclass(eq=False)
class Block:
    """The products of the embedding, of one attention or feed-forward block, or of the head."""

    kind: BlockKind
    products: dict[Role, Product]
    layer: int | None = None

    def __getitem__(self, name: str) -> Product:
        """The first product of this role. An expert's matrix stands in for a dense one."""
        names = (name, name.replace("w_", "expert_"))
        return next(product for role, product in self.products.items() if role.name in names)

    @property
    def first(self) -> Node:
        return min((product.node for product in self.products.values()), key=lambda node: node.order)

    @property
    def is_routed(self) -> bool:
        return Role("router") in self.products


@dataclass
class Blocks:
    """A module's blocks in order, and the first way in which they are not wired as a decoder's, if any."""

    flow: Flow
    logits: Value
    all: list[Block] = field(default_factory=list)
    finding: Finding | None = None

    def of(self, kind: BlockKind) -> list[Block]:
        return [block for block in self.all if block.kind == kind]


def assemble(flow: Flow) -> Blocks:
    """Builds each block backwards from the product that writes its result to the residual stream."""
    embedding, *products = dict.fromkeys(flow.products.values())
    irregular = [product.node for product in products if product.kind == "irregular"]
    head, logits = _find_head(flow, products, irregular)
    blocks = Blocks(flow, logits, [Block("embedding", {Role("embedding"): embedding})])
    routers = {each.inputs: each for each in products if each.kind == "router" and each is not head}
    for product in (each for each in products if each.kind == "exit"):
        if product.inputs[0].kind == "mix":
            blocks.all.append(_attention(product))
        else:
            _add_feed_forward(blocks.all, product, routers.get(product.inputs[0].inputs))
    _refuse_other_architectures(blocks, irregular)

    layer, previous = -1, "feed-forward"
    for block in blocks.all[1:]:
        if block.kind in ("attention", previous):  # Two feed-forward blocks in a row: a layer lacks its attention.
            layer += 1
        block.layer, previous = layer, block.kind
    placed = {head, *(product for block in blocks.all for product in block.products.values())}
    strays = irregular or [product.node for product in products if product not in placed]
    blocks.finding = _stray(blocks, strays[0]) if strays else next(_gaps(blocks), None)
    if head:
        blocks.all.append(Block("head", {Role("head"): head}))
    return blocks


def _find_head(flow: Flow, products: list[Product], irregular: list[Node]) -> tuple[Product | None, Value]:
    """The last projection, and its logits. A module may return those, or only the best token."""
    last = max(products, key=lambda each: (len(each.inputs), each.node.order), default=None)
    results = [each for each in flow.graph.results if flow.sources.get(each) == {last}]
    if last and last.kind in ("entry", "router") and results and len(last.inputs) > 1:
        last.kind = "entry"
        if floats := [each for each in results if each.type.is_float]:
            return last, max(floats, key=lambda each: each.type.size)
        search = next(node for node in ancestors(results) if node in last.path and node.name in ("reduce", "sort"))
        return last, search.operands[0]
    deepest = max(flow.graph.results, key=lambda each: each.node.order if each.node else 0)
    if not irregular and all(each.kind == "exit" for each in flow.sources.get(deepest, ())):
        raise InputError("it returns no logits, so it is no decoder with its output head")
    irregular.append(deepest.node or flow.graph.nodes[-1])
    return None, deepest


def _attention(output: Product) -> Block:
    """The attention block that ends in this output projection."""
    (mix,) = output.inputs
    values, scores = sorted(mix.inputs, key=lambda product: product.kind)

    def likeness_to_keys(product: Product) -> tuple[bool, int]:
        """A sort key that tells k from q: keys are written to a cache, or else have the smaller matrix."""
        return any(node.name in WRITES for node in product.path), -_size(product)

    queries, keys = sorted(scores.inputs, key=likeness_to_keys)
    products = {"wq": queries, "wk": keys, "wv": values, "scores": scores, "mix": mix, "wo": output}
    return Block("attention", {Role(name): product for name, product in products.items()})


def _add_feed_forward(blocks: list[Block], down: Product, router: Product | None) -> None:
    """Adds the feed-forward block that ends in `down`, or adds one more expert to the last block.

    The gate is the projection that goes through an activation before it meets the other. Experts are numbered in the
    order of the file.
    """

    def likeness_to_a_gate(product: Product) -> tuple[int, int]:
        names = [node.name for node in product.path]
        return sum(name in _CURVES for name in names), names.count("maximum")

    ranked = sorted(down.inputs, key=likeness_to_a_gate)
    products = {"gate": ranked[-1], "up": ranked[0], "down": down}
    if not router:
        blocks.append(Block("feed-forward", {Role(f"w_{name}"): each for name, each in products.items()}))
        return
    if blocks[-1].products.get(Role("router")) is not router:
        blocks.append(Block("feed-forward", {Role("router"): router}))
    is_stack = down.weight and sum(size > 1 for size in down.weight.shape) > 2
    expert = None if is_stack and len(blocks[-1].products) == 1 else len(blocks[-1].products) // 3
    blocks[-1].products |= {Role(f"expert_{name}", expert): each for name, each in products.items()}


def _size(product: Product) -> int:
    return product.weight.type.size if product.weight else 0


def _refuse_other_architectures(blocks: Blocks, irregular: list[Node]) -> None:
    attention, feed_forward = blocks.of("attention"), blocks.of("feed-forward")
    if not attention or not feed_forward:
        found = f"{len(attention)} attention and {len(feed_forward)} feed-forward blocks were recognised"
        raise InputError(
            found + (f"; the first product that was not is on line {irregular[0].line}" if irregular else "")
        )
    if all(each["w_gate"] is each["w_up"] and _size(each["w_up"]) == _size(each["w_down"]) for each in feed_forward):
        found = f"{len(attention)} attention blocks were recognised"
        message = f"{found}, but the feed-forward block has two matrices and no gate, as in GPT-2 and BERT"
        raise NoFamilyError(Finding(message=message, part="feed-forward", layer=0, line=feed_forward[0].first.line))
    for alike, first, second in ((attention, "wq", "wk"), (attention, "wk", "wv"), (feed_forward, "w_gate", "w_up")):
        if all(block[first] is block[second] for block in alike):
            line = alike[0][first].node.line
            raise InputError(f"line {line}: {first} and {second} are one matrix, and no plain slices take them apart")


def _stray(blocks: Blocks, node: Node) -> Finding:
    """The finding for a product that belongs to no block."""
    node = _reaching_back(blocks, node) or node
    done = sum(block.first.order < node.order for block in blocks.of("feed-forward"))
    message = f"this {node.name} combines values that a decoder never combines"
    return Finding(message=message, part="wiring", layer=done, line=node.line)


def _reaching_back(blocks: Blocks, stray: Node) -> Node | None:
    """The first operation before a stray product that takes a value from inside a block which has ended."""
    ends = {
        x: max(each.node.order for each in block.products.values())
        for block in blocks.all
        for x in block.products.values()
    }
    products = [node.result for node in blocks.flow.products if node is not stray]
    for node in ancestors([stray.result], stop=products):
        for operand in (each for each in node.operands if each.node):
            inner = [ends[x] for x in blocks.flow.sources.get(operand, ()) if x.kind != "exit" and x in ends]
            if operand.node and any(operand.node.order < end < node.order for end in inner):
                return node
    return None


def _gaps(blocks: Blocks) -> Iterator[Finding]:
    """Findings for layers that lack a block, and for blocks that use one projection in two roles."""
    previous = "feed-forward"
    for block in blocks.all[1:]:
        layer, line = block.layer or 0, block.first.line
        if block.kind == previous:
            missing, where = ("attention", layer) if previous == "feed-forward" else ("feed-forward", layer - 1)
            yield Finding(message=f"no {missing} block reaches the result here", part=missing, layer=where, line=line)
        elif len(set(block.products.values())) < len(block.products):
            yield Finding(message="the block uses one projection twice", part=block.kind, layer=layer, line=line)
        previous = block.kind
    if previous == "attention":
        message, last = "no feed-forward block reaches the result here", blocks.all[-1]
        yield Finding(message=message, part="feed-forward", layer=last.layer, line=last["wo"].node.line)
