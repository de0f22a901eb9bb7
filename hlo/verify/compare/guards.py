"""Accounts for each guard of a stage without a proof: a clamp, a comparison, or any operation that only sometimes acts.

Samples cannot show that a guard is harmless, so the burden of proof is on the match. An operation that is not plain
arithmetic must be dead by its operands' ranges, or have a part in the model. A select is judged by its comparison.
Guards on positions alone are left to `terms`, which evaluates what they lead to.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp

from hlo.ir.algebra.ranges import Range
from hlo.ir.dimensions import index_limits
from hlo.ir.elementwise import reducer, squared
from hlo.ir.graph import LAYOUT, LOOKUPS, WHOLE_VIEWS, WRITES, Node, Value, ancestors
from hlo.ir.magnitudes import HUGE, MASKED
from hlo.ir.patterns import behind
from hlo.verify.recognise.flow import PRODUCTS, activations
from hlo.verify.recognise.origins import Origins
from hloserve.model.errors import InputError
from hloserve.model.spec import LayerSpec

AFFINE = LAYOUT | {"pad", "select", "add", "subtract", "negate", "multiply"}
ARITHMETIC = AFFINE | PRODUCTS | LOOKUPS | WRITES | {"square", "complex", "real", "imag"}
_ROOTS = frozenset({"sqrt", "rsqrt", "power"})
_EXPONENTIALS = frozenset({"exponential", "exponential_minus_one", "log", "log_plus_one"})
_SIGMOIDS = frozenset({"tanh", "logistic"})  # With a large scale, one of these is a smooth clamp.
_CURVES = _EXPONENTIALS | _SIGMOIDS
_BOUNDS = frozenset({"clamp", "maximum", "minimum"})
_RANKINGS = frozenset({"reduce", "sort", "top_k", "topk", "custom_call", "compare", "maximum", "minimum"})
_FLOOR_DIVISION = frozenset({"divide", "remainder", "sign"})  # JAX writes it with these, and comparisons of them.
_SATURATED = 30  # Past this, a sigmoid is within 1e-13 of its limit.
_ABSORBING = 1e4  # Adding this much rounds an activation. Taking it off again is a known way to do that on purpose.


class Suspect(NamedTuple):
    """An operation that may make the module another model on rare inputs."""

    node: Node
    reason: str

    def unsettled(self) -> InputError:
        return InputError(
            f"line {self.node.line}: {self.reason}, and neither a proof nor an input that shows a difference was found"
        )


def find_unaccounted(origins: Origins) -> Suspect | None:
    """The first operation that is not accounted for."""
    accounts, deciding = _Accounts(origins), origins.ranges.deciding_nodes(origins.binding.flow.graph)
    for node in origins.nodes:
        if node in deciding and not accounts.explains(node):
            return Suspect(node, f"this {node.name} has no counterpart in the model")
    return accounts.missing_clip()


def rounds_by_adding(origins: Origins, node: Node) -> bool:
    """Whether it may add so much to an activation that its digits are lost. A mask may, to hide a score."""
    if node.name not in ("add", "subtract") or not node.result.type.is_float or not origins.is_data(node.result):
        return False
    is_on_scores = origins.place(node).part in ("scores", "softmax")
    for at, operand in enumerate(node.operands):
        if not origins.is_data(operand):
            added = -origins.ranges[operand] if at and node.name == "subtract" else origins.ranges[operand]
            if any(_ABSORBING <= each < math.inf for each in (added.high, 0 if is_on_scores else -added.low)):
                return True
    return False


class _Accounts:
    """The reasons for which an operation may be in a decoder."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._ranges, self._binding = origins, origins.ranges, origins.binding
        self._flow, self._config = origins.binding.flow, origins.binding.signature.config
        self._before_logits = set(ancestors([origins.binding.blocks.logits]))
        self._clips: dict[tuple[int | None, str], set[bool]] = defaultdict(set)  # Whether from below, and from above.

    def explains(self, node: Node) -> bool:
        if not self._origins.is_data(node.result):
            return self._explains_on_tokens(node)
        if self._is_arithmetic(node):
            return not rounds_by_adding(self._origins, node) and not self._patches_embedding(node)
        if self._ranges.is_dead(node) or _is_logic(node) or self._is_for_non_finite(node):
            return True
        if node.name == "abs" and all(squared(user.result) for user in self._flow.graph.users.get(node.result, ())):
            return True
        if node not in self._binding.places:  # It works on a weight or a cache.
            return False
        if node.name in _ROOTS:
            return self._binding.places[node].part.endswith("norm")
        role = self._role(node)
        if role in ("w_gate", "expert_gate"):
            return self._is_in_activation(node)
        if role in ("wq", "wk", "wv"):
            return self._is_clip(node, role)
        if role == "scores":
            return self._is_cap(node, self._layer(node).score_cap) or self._is_in_softmax(node)
        if role == "router":
            is_on_choice = self._is_choice(node) or self._is_bookkeeping(node) or self._finds_a_block(node)
            return node.name in _EXPONENTIALS or is_on_choice or self._spares_the_shares(node)
        if node not in self._before_logits:  # The search for the best token.
            return self._binding.places[node].part == "head" and self._is_choice(node)
        return role == "head" and self._is_cap(node, self._config.logit_cap)

    def missing_clip(self) -> Suspect | None:
        """A model that clips q, k and v must do so on both sides of each. A bound may be too far out for the trials."""
        for block in (each for each in self._origins.blocks if each.kind == "attention"):
            clip = self._config.layers[block.layer or 0].qkv_clip
            for role in ("wq", "wk", "wv") if clip else ():
                if len(self._clips[block.layer, role]) < 2:
                    return Suspect(block[role].node, f"this result is not clipped at ±{clip:g}")
        return None

    def _role(self, node: Node) -> str | None:
        """The role of the one product that the node works on. None if it combines several."""
        place = self._binding.places[node]
        sources = frozenset().union(*(self._flow.sources.get(each, ()) for each in node.operands))
        return place.after.name if place.after and len(activations(sources)) < 2 else None

    def _layer(self, node: Node) -> LayerSpec:
        return self._config.layers[self._binding.places[node].block.layer or 0]

    def _path(self, node: Node) -> list[Node]:
        """The operations on the result of the node's product, before that meets another's."""
        place = self._binding.places[node]
        return place.block.products[place.after].path if place.after else []

    def _constants(self, node: Node) -> list[Range]:
        return [self._ranges[each] for each in node.operands if not self._origins.is_data(each)]

    def _is_arithmetic(self, node: Node) -> bool:
        type = node.result.type
        if node.name == "convert":  # A rounding to 16 bits or more shows in every sample, where it is a fault.
            return node.operands[0].type.dtype.kind == "b" or (type.is_inexact and type.dtype.itemsize > 1)
        if node.name == "reduce_precision":
            return node.number("exponent_bits") >= jnp.finfo(jnp.float16).nexp
        if node.name == "power":
            return self._ranges[node.operands[1]].number in (2, 3)
        is_plain = node.name in ARITHMETIC or reducer(node) == "add" or (node.name == "divide" and type.is_inexact)
        return is_plain and all(inner.name in AFFINE | {"constant"} for each in node.regions for inner in each.walk())

    def _patches_embedding(self, node: Node) -> bool:
        """Whether it treats some rows of the table differently. The trials may not look those up."""
        if node.result in self._flow.sources or not self._origins.depends_on(node.result, "embedding"):
            return False
        return node.name in WRITES or not all(each.is_point for each in self._constants(node))

    def _is_for_non_finite(self, node: Node) -> bool:
        """Whether it acts only on NaN, on an infinity or on the end of the type's range, as a mask's values are."""
        if node.name == "is_finite" or (node.name == "compare" and node.operands[0] is node.operands[1]):
            return True
        if node.name not in _BOUNDS | {"compare"} or not (type := node.operands[0].type).is_float:
            return False
        ends, largest = self._constants(node), float(jnp.finfo(type.dtype).max)
        return len(ends) == len(node.operands) - 1 and all(x.is_point and abs(x.low) >= largest for x in ends)

    def _is_cap(self, node: Node, cap: float | None) -> bool:
        return bool(cap) and node.name in _SIGMOIDS and self._is_only(node, _SIGMOIDS)

    def _is_only(self, node: Node, names: frozenset[str]) -> bool:
        """Whether none of the named operations comes before or after it, on the way from its product."""
        path = set(self._path(node))
        others = [each for each in path if each.name in names and each is not node]
        return not any(node in _within(each, path) or each in _within(node, path) for each in others)

    def _is_in_softmax(self, node: Node) -> bool:
        """Whether it is the exponential, the row's maximum, or a floor that only masked scores reach."""
        if node.name == "maximum" and (floors := self._constants(node)):
            terms = (each for earlier in _within(node, set(self._path(node))) for each in self._constants(earlier))
            follows_mask = not all(each.is_point for each in terms)
            return floors[0].high <= (MASKED if follows_mask else -HUGE)
        if node.name in _EXPONENTIALS:
            return self._binding.places[node].part == "softmax"
        return self._is_row_maximum(node.result)

    def _is_row_maximum(self, value: Value) -> bool:
        node = behind(value, WHOLE_VIEWS).node
        if node and node.name == "maximum":
            return all(self._ranges[each].high <= MASKED or self._is_row_maximum(each) for each in node.operands)
        return node is not None and node.name == "reduce" and reducer(node) == "maximum"

    def _is_in_activation(self, node: Node) -> bool:
        """Whether it is the activation's curve, or one of the ways to keep that curve from overflowing."""
        if node.name in _CURVES:
            return self._is_only(node, _CURVES if node.name in _SIGMOIDS else _SIGMOIDS)
        limits = self._constants(node)
        if node.name in _BOUNDS and limits and all(each.is_point and abs(each.low) >= _SATURATED for each in limits):
            return self._feeds_only_curves(node)
        # A switch at a gate of zero has half of every sample on each side.
        is_at_zero = len(limits) == len(node.operands) - 1 and all(each.number == 0 for each in limits)
        before = _within(node, set(self._path(node))) - {node}
        is_shifted = any(
            each.name in _CURVES
            or (each.name in ("add", "subtract") and any(x.number != 0 for x in self._constants(each)))
            for each in before
        )
        return node.name in ("compare", "maximum", "minimum", "abs", "sign") and is_at_zero and not is_shifted

    def _feeds_only_curves(self, node: Node) -> bool:
        return all(
            user.name in _SIGMOIDS | {"exponential"}
            or (user.name in WHOLE_VIEWS | _BOUNDS | {"negate"} and self._feeds_only_curves(user))
            for user in self._flow.graph.users.get(node.result, ())
        )

    def _is_clip(self, node: Node, role: str) -> bool:
        """Whether it is the model's clip on q, k or v, after any norm and before RoPE."""
        clip, limits, path = self._layer(node).qkv_clip, self._constants(node), self._path(node)
        if not clip or node.name not in _BOUNDS or len(limits) != len(node.operands) - 1:
            return False
        tolerance, before = 0.01 if self._binding.is_widened else 1e-4, _within(node, set(path))
        is_bound = all(each.is_point and math.isclose(abs(each.low), clip, rel_tol=tolerance) for each in limits)
        is_rotated = any(each.name == "multiply" and not x.is_point for each in before for x in self._constants(each))
        is_normed_later = any(each.name == "reduce" and node in _within(each, set(path)) for each in path)
        self._clips[self._binding.places[node].block.layer, role] |= {each.low > 0 for each in limits}
        return is_bound and not is_rotated and not is_normed_later

    def _is_choice(self, node: Node) -> bool:
        """Whether it ranks values or their indices among themselves, with no threshold."""
        if node.name not in _RANKINGS:
            return False
        if node.name not in ("compare", "maximum", "minimum"):
            return True
        if node.operands[0].type.is_float:
            return not self._constants(node)
        return not any(each.is_point for each in self._constants(node))  # One of several, as in a one-hot.

    def _spares_the_shares(self, node: Node) -> bool:
        """Whether it tests a share for 0, or is a floor that the sum of the best shares is always above."""
        limits, routing = [each.number for each in self._constants(node)], self._layer(node).routing
        data = [each for each in node.operands if self._origins.is_data(each)]
        if not routing or len(limits) != 1 or limits[0] is None:
            return False
        if node.name == "compare":
            return limits[0] == 0 and self._ranges[data[0]].low >= 0
        total = behind(data[0], WHOLE_VIEWS).node
        is_sum = total is not None and reducer(total) == "add" and total.operands[0].shape[-1] >= routing.chosen
        return (
            node.name == "maximum" and is_sum and limits[0] * routing.experts <= 1 and self._only_divides(node.result)
        )

    def _only_divides(self, value: Value) -> bool:
        return all(
            self._only_divides(user.result) if user.name in WHOLE_VIEWS else user.name == "divide"
            for user in self._flow.graph.users.get(value, ())
        )

    def _is_bookkeeping(self, node: Node) -> bool:
        """Whether it works on an expert's number, or wraps a negative index. The trials choose every expert."""
        routing = self._layer(node).routing
        if not routing or not all(each.type.is_integer for each in node.operands):
            return False
        limits = [each.number for each in self._constants(node)]
        is_wrap = node.name == "compare" and node.direction in ("LT", "GE") and limits == [0]
        numbers = Range.between(
            -routing.experts, 2 * routing.experts
        )  # With room for a wrap, or for a device's offset.
        return is_wrap or all(numbers.holds(self._ranges[each]) for each in node.operands)

    def _finds_a_block(self, node: Node) -> bool:
        """Whether it is part of a whole division that only gives indices, as when rows are grouped by expert."""
        steps = (
            [each.node for each in node.operands if self._origins.is_data(each)] if node.name == "compare" else [node]
        )
        is_division = all(each and each.name in _FLOOR_DIVISION and each.result.type.is_integer for each in steps)
        return is_division and self._only_indexes(node.result)

    def _only_indexes(self, value: Value) -> bool:
        """Whether it reaches floats only as the place at which they are read or written."""
        pending, seen = [value], {value}
        while pending:
            for user in self._flow.graph.users.get(value := pending.pop(), ()):
                if not user.result.type.is_inexact:
                    pending += (new := [each for each in user.results if each not in seen])
                    seen.update(new)
                elif not all(index_limits(user, at) for at, each in enumerate(user.operands) if each is value):
                    return False
        return True

    def _explains_on_tokens(self, node: Node) -> bool:
        """Token ids may be moved about on their way to the lookup, and tested only as the lookup itself needs."""
        if node.name in AFFINE or _is_logic(node) or self._ranges.is_dead(node):
            return True
        lookup, vocabulary = self._binding.blocks.all[0]["embedding"], self._config.vocab_size
        spans = [self._ranges[each] for each in node.operands]
        if node.name == "compare" and node.direction == "EQ":  # A one-hot row, for a product with the table.
            rows = node.result.type.size // self._flow.tokens.type.size
            return lookup.node.name in PRODUCTS and rows >= vocabulary // len(lookup.nodes)
        # Where each device has some of the rows, ids are tested against the edges of those.
        rows = max(1, vocabulary // len(lookup.nodes))
        if len(lookup.nodes) < 2 or node.name not in _BOUNDS | {"compare"}:
            return False
        ids, *others = sorted(spans, key=lambda each: each.is_point)
        is_at_edge = all(each.is_point and (each.low - ids.low) % rows in (0, rows - 1) for each in others)
        return is_at_edge and (node.name != "compare" or node.direction != "NE")


def _is_logic(node: Node) -> bool:
    """Whether it only combines booleans, which are judged where they are made."""
    return all(each.type.dtype.kind == "b" for each in node.operands)


def _within(node: Node, among: set[Node]) -> set[Node]:
    """The node, and those of `among` that lead to it."""
    found, pending = {node}, [node]
    while pending:
        earlier = {each.node for each in pending.pop().operands if each.node and each.node in among} - found
        found |= earlier
        pending += earlier
    return found
