"""Infers each argument's role from the place where it meets the activations."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hlo.ir.graph import WHOLE_VIEWS, WRITES, Node, Value, ancestors
from hlo.ir.views import scalar_of
from hlo.verify.layouts import is_quantised_type
from hlo.verify.recognise.flow import Flow, Product
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.sizes import Sizes
from hlo.verify.signature import CACHE_OF, SHARED_ROLES, Port

EXTRA = "extra"  # A weight that no family has.
_NORMS = {"attention": "attention_norm", "feed-forward": "ffn_norm", "head": "final_norm"}
# The roles of vectors that multiply a product's result, or are added to it, by the role of that product.
_GAINS = {"wq": "q_norm", "wk": "k_norm", "wo": "attention_post_norm", "w_down": "ffn_post_norm"}
_BIASES = {f"w{name}": f"b{name}" for name in ("q", "k", "v", "o", "_gate", "_up", "_down")}


class Use(NamedTuple):
    """One place where an argument meets the activations, and the role that this suggests for it."""

    argument: Value
    node: Node
    place: Place
    port: Port  # With no role if that cannot be told.


class RoleFinder:
    """Lists every use of every argument. `bind` then takes a vote among each argument's uses."""

    def __init__(self, flow: Flow, sizes: Sizes, places: dict[Node, Place]) -> None:
        self._flow, self._sizes, self._places = flow, sizes, places
        self._meetings = [
            (argument, operand, node)
            for node in places
            if node.result not in flow.side_inputs
            for operand in node.operands
            for argument in sorted(flow.side_inputs.get(operand, ()), key=lambda argument: argument.index)
        ]
        self._after: dict[Value, set[str]] = defaultdict(set)  # The products whose results each argument meets.
        for argument, _, node in self._meetings:
            if role := places[node].after:
                self._after[argument].add(role.name)
        self._scales: dict[Product, Value] = {}

    def uses(self) -> Iterator[Use]:
        for argument, operand, node in self._meetings:
            place = self._places[node]
            if not (port := self._matrix(argument, node, place)):
                role = self._role(argument, operand, node)
                port = Port(argument.type, role, None if role in SHARED_ROLES else place.block.layer)
            yield Use(argument, node, place, port)

    def consumers(self, value: Value) -> list[tuple[Node, int]]:
        """The nodes that compute with the value, however it was reshaped on the way, and as which operand."""
        found = []
        for node in self._flow.graph.users.get(value, ()):
            found += self.consumers(node.result) if node.name in WHOLE_VIEWS else [(node, node.operands.index(value))]
        return found

    def _past_constants(self, value: Value, end: Node) -> list[tuple[Node, int]]:
        """Its consumers, or for one that only changes it by a known number before `end`, that one's."""
        found = []
        for node, index in self.consumers(value):
            are_known = all(scalar_of(each) is not None for at, each in enumerate(node.operands) if at != index)
            is_passed = node is not end and node.name in ("multiply", "divide", "negate", "reverse") and are_known
            found += self._past_constants(node.result, end) if is_passed else [(node, index)]
        return found

    def _matrix(self, argument: Value, node: Node, place: Place) -> Port | None:
        """The port of an argument that is a product's weight, or its scales or zeros.

        Scales may be applied before the product or after it.
        """
        if not place.after or not (weight := (product := place.block.products[place.after]).weight):
            return None
        port = Port(argument.type, place.after.name, place.block.layer, place.after.expert)
        if argument is weight and node in product.nodes:
            return port
        if not is_quantised_type(weight.type) or not (argument.type.is_float or is_quantised_type(argument.type)):
            return None
        if node in product.nodes and any(each.name == "subtract" for each, _ in self.consumers(argument)):
            return replace(port, part="zeros")
        is_factor = node in product.nodes or node.name == "multiply"
        if is_factor and self._scales.setdefault(product, argument) is argument:  # Only the first factor is the scales.
            return replace(port, part="scales")
        return None

    def _role(self, argument: Value, operand: Value, node: Node) -> str | None:
        place, type = self._places[node], argument.type
        after = place.after and place.after.name
        if argument is self._flow.tokens:
            return "tokens"
        if type.is_integer:
            return self._integer_role(argument, place)
        if type.size == 1 and not (type.dtype.kind == "c" or len(type.shape) > 1):
            return "true" if type.dtype == bool else self._scalar_role(argument, node, place)
        if after == "scores":
            return self._mask_role(argument)
        if {"wq", "wk"} <= self._after[argument]:
            return self._rope_role(argument, operand)
        if not type.is_float:
            return None
        if not after:
            return _NORMS[place.block.kind] if type.size == self._sizes.config.hidden_size else EXTRA
        if after in CACHE_OF and (node.name in WRITES | {"concatenate", "select"} or len(type.shape) > 2):
            return CACHE_OF[after] if self._sizes.cache_slots(type.size) else None
        return (_GAINS if node.name in ("multiply", "divide") else _BIASES).get(after, EXTRA)

    def _integer_role(self, argument: Value, place: Place) -> str | None:
        sizes, shape, size = self._sizes, argument.type.shape, argument.type.size
        if size == 1 and self._only_wraps_negative_indices(argument):
            return "index_wrap"
        is_summed = any(node.name == "reduce_window" for node, _ in self.consumers(argument))  # Into positions.
        if is_summed or not self._after[argument] & {"wq", "wk", "wv"}:
            if place.block.kind == "head" and size in (1, sizes.batch):
                return "logit_position"
            if shape in ((sizes.batch, sizes.slots), (sizes.batch, sizes.length)) and shape[-1] > 1:
                return "padding_mask"
        if shape[-1:] == (sizes.length,) and size in (sizes.length, sizes.batch * sizes.length):
            return "positions"
        return "start" if size in (1, sizes.batch) else None

    def _only_wraps_negative_indices(self, argument: Value) -> bool:
        """Whether the argument is only ever the `size` in select(index < 0, index + size, index)."""
        return all(
            node.name == "add"
            and all((user.name, index) == ("select", 1) for user, index in self.consumers(node.result))
            for node, _ in self.consumers(argument)
        )

    def _scalar_role(self, argument: Value, node: Node, place: Place) -> str | None:
        consumers, after = self._past_constants(argument, node), place.after and place.after.name
        names, is_direct = {each.name for each, _ in consumers}, any(each is node for each, _ in consumers)
        if place.part.endswith("norm"):
            return "epsilon" if node.name == "add" and is_direct else None
        if after == "scores" and "select" in names:
            operand = next(index for each, index in consumers if each.name == "select")
            return "mask_open" if operand == 1 else "mask_closed"
        if after in ("wq", "wk", "scores") and names <= {"multiply", "divide"}:
            if is_direct:
                return "scale"
            return "mask_closed" if after == "scores" else "rope_scale"
        return "embedding_scale" if after == "embedding" and names == {"multiply"} else None

    def _rope_role(self, argument: Value, operand: Value) -> str | None:
        type, head_dim = argument.type, self._sizes.config.head_dim
        if not type.is_inexact or type.shape[-1] > head_dim:
            return None
        if type.dtype.kind == "c":
            return "rope_table"
        if any(each.name in ("cosine", "sine", "exponential") for each in ancestors([operand])):
            return "rope_frequencies" if 2 * type.size <= head_dim else None
        if type.shape[-2:] == (head_dim // 2, 2) and len(type.shape) > 2:
            return "rope_cos_sin"
        return "rope_cos"  # A table of sines looks the same. `bind` and `conventions` decide between them.

    def _mask_role(self, argument: Value) -> str | None:
        sizes, shape = self._sizes, argument.type.shape
        if len(shape) < 2 or shape[-1] < sizes.slots:
            return EXTRA if argument.type.is_float else None
        if shape[-2] == sizes.length or shape[-2] >= sizes.slots:
            return "mask"
        return "padding_mask" if shape == (sizes.batch, sizes.slots) else None
