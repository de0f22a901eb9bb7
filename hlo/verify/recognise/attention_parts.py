"""The parts of an attention block, and which of them an operation between its products belongs to.

After their projections, q, k and v pass these parts in order. A model need not have all of them.

    q   q/k norm, RoPE
    k   q/k norm, RoPE, cache write, KV heads
    v   values, cache write, KV heads

Then come the scores, the softmax and the attention output.
"""

from collections.abc import Collection, Mapping
from typing import Literal

from hlo.ir.graph import WRITES, Node
from hlo.verify.recognise.blocks import Role
from hlo.verify.recognise.flow import Flow, Product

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


class AttentionParts:
    """Tells each node's part. It must be asked in the order of the graph, since it notes where each norm ends."""

    def __init__(self, flow: Flow, followed_by_norm: Collection[Product]) -> None:
        self._flow, self._followed_by_norm = flow, followed_by_norm
        self._past_norm: set[Node] = set()

    def part_of(self, node: Node, product: Product, role: Role, before: Mapping[Node, str]) -> AttentionPart:
        """The node works on the result of `product`, which has `role`. `before` has the parts of its operands."""
        if role.name == "scores":
            is_in_softmax = node.name in ("reduce", "exponential") or "softmax" in before.values()
            return "softmax" if is_in_softmax else "scores"
        if not product.weight:  # It is the softmax's result times the values.
            return "attention output"
        if product in self._followed_by_norm and self._past_norm.isdisjoint(before):
            if node.name == "multiply" and self._takes_tensor_argument(node):  # The norm ends with its gain.
                self._past_norm.add(node)
            return "q/k norm"
        self._past_norm.add(node)
        return self._part_past_norm(node, role, before.values())

    def _part_past_norm(self, node: Node, role: Role, parts_before: Collection[str]) -> AttentionPart:
        if node.name in WRITES or (node.name == "concatenate" and self._takes_tensor_argument(node)):
            return "cache write"
        if role.name != "wq" and (self._repeats_activations(node) or "KV heads" in parts_before):
            return "KV heads"
        if "cache write" in parts_before:
            return "cache write"
        return "values" if role.name == "wv" else "RoPE"

    def _repeats_activations(self, node: Node) -> bool:
        """Whether its result is larger than the activations that it takes, other than by padding."""
        activations = {operand for operand in node.operands if operand not in self._flow.side_inputs}
        return node.name != "pad" and node.result.type.size > sum(each.type.size for each in activations)

    def _takes_tensor_argument(self, node: Node) -> bool:
        """Whether an operand is made from an argument that is more than a scalar, such as a weight or a cache."""
        arguments = (argument for operand in node.operands for argument in self._flow.side_inputs.get(operand, ()))
        return any(argument.type.size > 1 for argument in arguments)
