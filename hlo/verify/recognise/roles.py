"""The role of each argument, inferred from the places where it meets the activations.

A layer's own weights and caches are told here. `shared_roles` tells the arguments that all layers may use.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from hlo.ir.graph import WRITES, Node, Value
from hlo.verify.layouts import is_quantised_type
from hlo.verify.recognise.flow import Flow, Product
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.shared_roles import integer_role, mask_role, rope_role, scalar_role
from hlo.verify.recognise.sizes import Sizes
from hlo.verify.signature import CACHE_OF, EXTRA, SHARED_ROLES, Port

_NORM_BEFORE = {"attention": "attention_norm", "feed-forward": "ffn_norm", "head": "final_norm"}
# The roles of vectors that multiply a product's result, or are added to it, by the role of that product.
_GAIN_AFTER = {"wq": "q_norm", "wk": "k_norm", "wo": "attention_post_norm", "w_down": "ffn_post_norm"}
_BIAS_AFTER = {"wq": "bq", "wk": "bk", "wv": "bv", "wo": "bo", "w_gate": "b_gate", "w_up": "b_up", "w_down": "b_down"}
_CACHE_UPDATES = WRITES | {"concatenate", "select"}


class Use(NamedTuple):
    """One place where an argument meets the activations, and the role that this suggests for it."""

    argument: Value
    node: Node
    place: Place
    port: Port  # With no role if that cannot be told.


def find_uses(flow: Flow, sizes: Sizes, places: dict[Node, Place]) -> list[Use]:
    """Every use of every argument, in the order of the graph. `bind` then takes a vote among an argument's uses."""
    meetings = list(_find_meetings(flow, places))
    finder = _PortFinder(flow, sizes, meetings)
    return [Use(each.argument, each.node, each.place, finder.port(each)) for each in meetings]


class _Meeting(NamedTuple):
    """A node that computes activations, and an argument that one of its other operands is made from."""

    argument: Value
    operand: Value
    node: Node
    place: Place


def _find_meetings(flow: Flow, places: dict[Node, Place]) -> Iterator[_Meeting]:
    for node, place in places.items():
        if node.result in flow.side_inputs:  # An integer, which carries no activations.
            continue
        for operand in node.operands:
            for argument in sorted(flow.side_inputs.get(operand, ()), key=lambda each: each.index):
                yield _Meeting(argument, operand, node, place)


class _PortFinder:
    """Says what each meeting suggests. It must be asked in order, since a product's first factor is its scales."""

    def __init__(self, flow: Flow, sizes: Sizes, meetings: list[_Meeting]) -> None:
        self._flow, self._sizes = flow, sizes
        self._scales: dict[Product, Value] = {}
        # For each argument, the roles of the products whose results it meets anywhere.
        self._products_met: dict[Value, set[str]] = defaultdict(set)
        for meeting in meetings:
            if meeting.place.after:
                self._products_met[meeting.argument].add(meeting.place.after.name)

    def port(self, meeting: _Meeting) -> Port:
        if port := self._matrix_port(meeting):
            return port
        role = self._role(meeting)
        layer = None if role in SHARED_ROLES else meeting.place.block.layer
        return Port(meeting.argument.type, role, layer)

    def _matrix_port(self, meeting: _Meeting) -> Port | None:
        """The port of an argument that is a product's weight, or the scales or zeros of a quantised one."""
        argument, _, node, place = meeting
        if not place.after:
            return None
        product = place.block.products[place.after]
        if not product.weight:
            return None
        port = Port(argument.type, place.after.name, place.block.layer, place.after.expert)
        is_operand_of_product = node in product.nodes
        if is_operand_of_product and argument is product.weight:
            return port

        may_dequantise = argument.type.is_float or is_quantised_type(argument.type)
        if not is_quantised_type(product.weight.type) or not may_dequantise:
            return None
        if is_operand_of_product and any(each.node.name == "subtract" for each in self._flow.consumers(argument)):
            return replace(port, part="zeros")
        # Scales may be applied before the product or after it. A later factor is something else, such as a norm's gain.
        if is_operand_of_product or node.name == "multiply":
            first_factor = self._scales.setdefault(product, argument)
            if argument is first_factor:
                return replace(port, part="scales")
        return None

    def _role(self, meeting: _Meeting) -> str | None:
        """The role of an argument that is no part of a matrix, or None if it cannot be told."""
        argument, operand, node, place = meeting
        type, products_met = argument.type, self._products_met[argument]
        if argument is self._flow.tokens:
            return "tokens"
        if type.is_integer:
            return integer_role(self._flow, self._sizes, argument, place, products_met)
        is_real_scalar = type.size == 1 and len(type.shape) <= 1 and type.dtype.kind != "c"
        if is_real_scalar:
            return scalar_role(self._flow, argument, node, place)
        if place.after and place.after.name == "scores":
            return mask_role(self._sizes, argument)
        if {"wq", "wk"} <= products_met:  # Only RoPE applies one tensor to both.
            return rope_role(self._sizes, argument, operand)
        return self._vector_or_cache_role(meeting) if type.is_float else None

    def _vector_or_cache_role(self, meeting: _Meeting) -> str | None:
        """The role of a norm's gain, a bias or a cache."""
        type, node, place = meeting.argument.type, meeting.node, meeting.place
        if not place.after:
            return _NORM_BEFORE[place.block.kind] if type.size == self._sizes.config.hidden_size else EXTRA
        product = place.after.name
        # The gain of a norm on k has at most an axis of heads and one within a head.
        may_be_cache = node.name in _CACHE_UPDATES or len(type.shape) > 2
        if product in CACHE_OF and may_be_cache:
            return CACHE_OF[product] if self._sizes.cache_slots(type.size) else None
        roles = _GAIN_AFTER if node.name in ("multiply", "divide") else _BIAS_AFTER
        return roles.get(product, EXTRA)
