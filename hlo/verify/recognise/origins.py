"""What each value of a decoder depends on, and where the values that depend on positions alone meet the others."""

from functools import cached_property
from typing import NamedTuple

from hlo.ir.algebra.ranges import Range
from hlo.ir.analyses.ranges import Ranges
from hlo.ir.graph import Node, Value
from hlo.ir.patterns import behind
from hlo.verify.finding import MismatchError
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.stages import Stage
from hlo.verify.signature import CACHE_ROLES

_COPIES = frozenset({"reshape", "transpose", "broadcast_in_dim"})


class Term(NamedTuple):
    """A value that depends on positions at most, such as a mask, RoPE's factors or a constant, at one of its uses."""

    value: Value  # From before it is reshaped and broadcast for that use.
    node: Node
    operand: int
    place: Place

    @property
    def after(self) -> str | None:
        """The role of the product whose result it meets."""
        return self.place.after and self.place.after.name


class Origins:
    """A module's values, by what they depend on. `context` is the length of the longest text to reason about.

    With a `stage`, only its operations are looked at.
    """

    def __init__(self, binding: Binding, context: int, stage: Stage | None = None) -> None:
        self.blocks, self._nodes = (
            (stage.blocks, stage.nodes) if stage else (binding.blocks.all, binding.flow.graph.nodes)
        )
        self.binding, self.context, self._flow = binding, context, binding.flow
        ports = {each: binding.port(each) for each in binding.flow.graph.arguments}
        self._stored = {each for each, port in ports.items() if port.is_weight or port.role in CACHE_ROLES}
        signature = binding.signature
        by_role = {
            "tokens": Range.between(0, signature.config.vocab_size - 1),
            "positions": Range.between(0, context - 1),
            "start": Range.between(0, context - signature.length),
            "padding_mask": Range.at(1),
        }
        if signature.logits in ("index", "count", "position"):
            last = context if signature.logits == "position" else signature.length
            first = int(signature.logits == "count")
            by_role["logit_position"] = Range.between(first, first + last - 1)
        given = {each: by_role[port.role] for each, port in ports.items() if port.role in by_role}
        given |= {each: Range.at(port.value) for each, port in ports.items() if port.value is not None}
        self.ranges = Ranges(given, are_reals=True)

    def is_data(self, value: Value) -> bool:
        """Whether it depends on activations, weights or caches, and so can have any value."""
        return value in self._flow.sources or not self._stored.isdisjoint(self._flow.side_inputs[value])

    def is_positional(self, value: Value) -> bool:
        """Whether it depends neither on data nor on the token ids."""
        return not self.is_data(value) and self._flow.tokens not in self._flow.side_inputs[value]

    def depends_on(self, value: Value, *roles: str) -> bool:
        """Whether a value that carries no activations is made from an argument with one of these roles."""
        return any(self.binding.port(each).role in roles for each in self._flow.side_inputs.get(value, ()))

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that depend on more than positions."""
        return [node for node in self._nodes if not self.is_positional(node.result)]

    @cached_property
    def terms(self) -> list[Term]:
        return [
            self._term(node, index)
            for node in self.nodes
            for index, operand in enumerate(node.operands)
            if self.is_positional(operand)
        ]

    def _term(self, node: Node, index: int) -> Term:
        term = Term(node.operands[index], node, index, self.place(node))
        # A mask keeps the order of axes that the scores have.
        return term._replace(value=behind(term.value, _COPIES - {"transpose"} if term.after == "scores" else _COPIES))

    def place(self, node: Node) -> Place:
        """The node's place, or else that of the first operation on activations that it leads to."""
        places, users = self.binding.places, self._flow.graph.users
        while node not in places and (later := [user for each in node.results for user in users.get(each, ())]):
            node = later[0]
        return places.get(node) or Place(self.binding.blocks.all[-1], "head")

    def mismatch(self, node: Node, message: str, start: int = 0) -> MismatchError:
        return MismatchError(self.place(node).finding(message, node.line), start)
