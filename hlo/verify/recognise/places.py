"""Says which part of which block each operation belongs to, so that a finding can name it."""

from collections import defaultdict
from typing import Literal, NamedTuple

from hlo.ir.graph import WRITES, Node, Value
from hlo.verify.finding import Finding
from hlo.verify.recognise.blocks import Block, Blocks, Role
from hlo.verify.recognise.flow import Product, activations
from hlo.verify.recognise.stages import Stage
from hlo.verify.signature import BlockKind

AttentionPart = Literal[
    "projection wq",
    "projection wk",
    "projection wv",
    "projection wo",
    "q/k norm",
    "RoPE",
    "values",
    "cache write",
    "KV heads",  # Their repetition for grouped-query attention.
    "scores",
    "softmax",
    "attention output",
]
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
        is_of_a_layer = self.part == "norm" and self.block.layer is not None
        norm = f"{'after' if self.after else 'before'} {self.block.kind}" if is_of_a_layer else None
        return Finding(message=message, part=self.part, layer=self.block.layer, norm=norm, line=line)


def place_nodes(blocks: Blocks, stages: list[Stage]) -> dict[Node, Place]:
    """The place of every operation that depends on the embedding."""
    return _Placer(blocks, stages).place_all()


class _Placer:
    """Goes through the graph in order, and places each node by the latest product before it."""

    def __init__(self, blocks: Blocks, stages: list[Stage]) -> None:
        self._flow = blocks.flow
        self._block_of: dict[Product, Block] = {}
        self._role_of: dict[Product, Role] = {}
        for block in reversed(blocks.all):  # A product that two blocks share belongs to the first.
            for role, product in block.products.items():
                self._block_of[product], self._role_of[product] = block, role
        # For each block that begins a stage: the order of the last node before the cut.
        self._cut_before = {
            stage.blocks[0]: max(each.node.order for each in stage.stream if each.node) for stage in stages[1:]
        }
        self._next_blocks = self._find_next_blocks()
        self._normed = {product for product in self._block_of if any(map(_is_float_reduction, product.path))}
        self._past_qk_norm: set[Node] = set()
        self._places: dict[Node, Place] = {}

    def place_all(self) -> dict[Node, Place]:
        for node in self._flow.nodes:
            self._places[node] = self._place(node)
        return self._places

    def _find_next_blocks(self) -> dict[Value, set[Block]]:
        """For each value, the blocks of the next products that it reaches. It is only complete where there is one."""
        found: dict[Value, set[Block]] = defaultdict(set)
        for node in reversed(self._flow.nodes):
            product = self._flow.products.get(node)
            reached = {self._block_of[product]} if product else set().union(*(found[each] for each in node.results))
            for operand in node.operands:
                if len(found[operand]) < 2:  # Or the early stream would list every block.
                    found[operand] |= reached
        return found

    def _place(self, node: Node) -> Place:
        earlier = [each.node for each in node.operands if each.node and each.node in self._places]
        sources = activations(self._flow.sources[node.result]) or list(self._flow.sources[node.result])
        if not sources:  # An integer, such as the best token.
            return self._places[earlier[0]]
        latest = sources[-1]
        block, role = self._block_of[latest], self._role_of[latest]
        if node in self._flow.products:
            return Place(block, _PRODUCT_PARTS.get(role.name, block.kind), role)
        if latest.kind == "exit" and (following := self._block_that_it_norms_for(node, sources)):
            return Place(following, "norm")
        if latest.kind == "exit" and block.layer is not None:
            return Place(block, self._part_after_block(sources), role)
        if block.kind == "attention":
            return Place(block, self._part_of_attention(node, latest, earlier), role)
        return Place(block, "router" if role.name == "router" else block.kind, role)

    def _block_that_it_norms_for(self, node: Node, sources: list[Product]) -> Block | None:
        """The next block, if the node has branched off the residual stream and leads to that block alone."""
        if len(self._next_blocks[node.result]) != 1:
            return None
        (block,) = self._next_blocks[node.result]
        if block in self._cut_before:
            return block if node.order > self._cut_before[block] else None
        # No cut tells where the block begins, so it is after the last block's result has joined the stream.
        has_joined_stream = len(sources) > 1 or self._block_of[sources[-1]].layer is None
        return block if has_joined_stream else None

    def _part_after_block(self, sources: list[Product]) -> BlockPart:
        """The part for a node between a block's last product and the residual stream."""
        block = self._block_of[sources[-1]]
        if any(self._block_of[each] is not block for each in sources):
            return "residual"
        if block.is_routed:  # The experts' results are still being mixed.
            return block.kind
        return "norm" if sources[-1] in self._normed else "residual"

    def _part_of_attention(self, node: Node, latest: Product, earlier: list[Node]) -> BlockPart:
        role, before = self._role_of[latest], {self._places[each].part for each in earlier}
        if role.name == "scores":
            return "softmax" if node.name in ("reduce", "exponential") or "softmax" in before else "scores"
        if not latest.weight:
            return "attention output"
        if latest in self._normed and self._past_qk_norm.isdisjoint(earlier):
            if node.name == "multiply" and self._takes_a_tensor(node):  # The norm ends with its weight.
                self._past_qk_norm.add(node)
            return "q/k norm"
        self._past_qk_norm.add(node)
        return self._part_before_scores(node, role, before)

    def _part_before_scores(self, node: Node, role: Role, before: set[BlockPart]) -> BlockPart:
        """The part for a node on the way from the projection of q, k or v to attention itself."""
        if node.name in WRITES or (node.name == "concatenate" and self._takes_a_tensor(node)):
            return "cache write"
        operands = {each for each in node.operands if each not in self._flow.side_inputs}
        is_repeat = node.name != "pad" and node.result.type.size > sum(each.type.size for each in operands)
        if role.name != "wq" and (is_repeat or "KV heads" in before):
            return "KV heads"
        if "cache write" in before:
            return "cache write"
        return "values" if role.name == "wv" else "RoPE"

    def _takes_a_tensor(self, node: Node) -> bool:
        """Whether an operand is made from an argument that is more than a scalar, such as a weight or a cache."""
        side_inputs = self._flow.side_inputs
        return any(argument.type.size > 1 for each in node.operands for argument in side_inputs.get(each, ()))


def _is_float_reduction(node: Node) -> bool:
    return node.name == "reduce" and node.result.type.is_float
