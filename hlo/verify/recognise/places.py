"""The place of each operation in the model: its block, and the part of that block.

A finding names the place, and `roles` tells an argument by the places where it is used.
"""

from collections import defaultdict
from typing import Literal, NamedTuple

from hlo.ir.graph import Node, Value
from hlo.verify.finding import Finding
from hlo.verify.recognise.attention_parts import AttentionPart, AttentionParts
from hlo.verify.recognise.blocks import Block, Blocks, Role
from hlo.verify.recognise.flow import Flow, Product, activations
from hlo.verify.recognise.stages import Stage
from hlo.verify.signature import BlockKind

BlockPart = BlockKind | AttentionPart | Literal["norm", "router", "residual"]

# The products that are parts of their own, by role. Any other product counts as its whole block.
_PRODUCT_PARTS: dict[str, BlockPart] = {
    "wq": "projection wq",
    "wk": "projection wk",
    "wv": "projection wv",
    "wo": "projection wo",
    "scores": "scores",
    "mix": "attention output",
    "router": "router",
}


class Place(NamedTuple):
    """Where an operation is in the model."""

    block: Block
    part: BlockPart
    after: Role | None = None  # The product whose result it works on. None in the norm before a block.

    def finding(self, message: str, line: int | None) -> Finding:
        norm = None
        if self.part == "norm" and self.block.layer is not None:  # A layer has several, so it is told which.
            norm = f"{'after' if self.after else 'before'} {self.block.kind}"
        return Finding(message=message, part=self.part, layer=self.block.layer, norm=norm, line=line)


def place_nodes(blocks: Blocks, stages: list[Stage]) -> dict[Node, Place]:
    """The place of every operation that depends on the embedding."""
    return _Placer(blocks, stages).place_all()


class _Placer:
    """Goes through the graph in order, and places each node by its sources: the nearest products before it."""

    def __init__(self, blocks: Blocks, stages: list[Stage]) -> None:
        self._flow = blocks.flow
        self._block_of: dict[Product, Block] = {}
        self._role_of: dict[Product, Role] = {}
        for block in reversed(blocks.all):  # A product that two blocks share belongs to the first.
            for role, product in block.products.items():
                self._block_of[product], self._role_of[product] = block, role
        # For each block that begins a stage: the order of the last node of the stage before.
        self._previous_stage_end = {
            stage.blocks[0]: max(each.node.order for each in stage.stream if each.node) for stage in stages[1:]
        }
        self._next_blocks = _find_next_blocks(self._flow, self._block_of)
        self._followed_by_norm = set(filter(_is_followed_by_norm, self._block_of))
        self._attention_parts = AttentionParts(self._flow, self._followed_by_norm)
        self._places: dict[Node, Place] = {}

    def place_all(self) -> dict[Node, Place]:
        for node in self._flow.nodes:
            self._places[node] = self._place(node)
        return self._places

    def _place(self, node: Node) -> Place:
        # The operands' places, by the nodes that make them. A weight or a mask has none.
        before = {each.node: self._places[each.node] for each in node.operands if each.node in self._places}
        all_sources = self._flow.sources[node.result]
        sources = activations(all_sources) or list(all_sources)  # Routers count only where there is nothing else.
        if not sources:  # An integer, such as the best token, stays with its operand.
            return next(iter(before.values()))

        latest = sources[-1]
        block, role = self._block_of[latest], self._role_of[latest]
        if node in self._flow.products:
            return Place(block, _PRODUCT_PARTS.get(role.name, block.kind), role)
        if latest.kind == "exit":
            if next_block := self._block_of_norm(node, sources):
                return Place(next_block, "norm")
            if block.layer is not None:
                return Place(block, self._part_after_block(sources), role)
        if block.kind == "attention":
            parts_before = {each: place.part for each, place in before.items()}
            return Place(block, self._attention_parts.part_of(node, latest, role, parts_before), role)
        return Place(block, "router" if role.name == "router" else block.kind, role)

    def _block_of_norm(self, node: Node, sources: list[Product]) -> Block | None:
        """The next block, if the node is in the norm before it: off the residual stream, and leading there alone."""
        if len(self._next_blocks[node.result]) != 1:
            return None
        (block,) = self._next_blocks[node.result]
        if block in self._previous_stage_end:
            return block if node.order > self._previous_stage_end[block] else None
        # Inside a stage, a block begins once the result of the one before has joined the stream.
        follows_embedding = self._block_of[sources[-1]].layer is None
        has_joined_stream = len(sources) > 1 or follows_embedding
        return block if has_joined_stream else None

    def _part_after_block(self, sources: list[Product]) -> BlockPart:
        """The part for a node between a block's last product and the residual stream."""
        latest = sources[-1]
        block = self._block_of[latest]
        if any(self._block_of[each] is not block for each in sources):
            return "residual"
        if block.is_routed:  # The experts' results are still being mixed.
            return block.kind
        return "norm" if latest in self._followed_by_norm else "residual"


def _find_next_blocks(flow: Flow, block_of: dict[Product, Block]) -> dict[Value, set[Block]]:
    """For each value, the blocks of the next products that it reaches. Of several blocks, some may be left out."""
    next_blocks: dict[Value, set[Block]] = defaultdict(set)
    for node in reversed(flow.nodes):
        if product := flow.products.get(node):
            reached = {block_of[product]}
        else:
            reached = {block for result in node.results for block in next_blocks[result]}
        for operand in node.operands:
            if len(next_blocks[operand]) <= 1:  # Otherwise the early residual stream would list every block.
                next_blocks[operand] |= reached
    return next_blocks


def _is_followed_by_norm(product: Product) -> bool:
    """Whether its result is reduced before it meets another product's."""
    return any(node.name == "reduce" and node.result.type.is_float for node in product.path)
