"""The calling conventions to try: RoPE layout, matrix and cache axis order, positions, and the choice of logits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from hlo.ir.graph import LAYOUT
from hlo.verify.layouts import EXITS, hidden_axis
from hlo.verify.recognise.bind import Binding
from hlo.verify.signature import CACHE_ROLES, SLOTS_FIRST, Axes, Port, Signature
from model.families.nearest import majority

_MAX_CACHE_ORDERS = 2


def candidate_conventions(binding: Binding, start: int) -> Iterator[Signature]:
    """Every valid set of conventions that the structure allows, the likeliest first. One holds for all layers."""
    signature, config = binding.signature, binding.signature.config
    rope = [node for node, place in binding.places.items() if place.part == "RoPE" and node.name in LAYOUT]
    in_pairs = any(node.result.shape[-1:] == (1,) or set(node.numbers("strides")) - {1} for node in rope)
    in_pairs |= config.head_dim > 4 and any(node.name == "reshape" and node.result.shape[-1:] == (2,) for node in rope)

    logits = ["position", "index", "count"] if signature.find("logit_position") else ["last"]
    if binding.blocks.logits.type.size == signature.batch * signature.length * config.vocab_size:
        logits = ["all"]

    swaps = [_swaps(signature, {"rope_cos": "rope_sin"}), _swaps(signature, {"mask_open": "mask_closed"})]
    if config.heads == config.kv_heads and not any(port.role == "keys" for port in _caches(signature)):
        swaps.append(_swaps(signature, {"wq": "wk", "bq": "bk", "q_norm": "k_norm"}))
    choices: list[list[Any]] = [logits, _orientations(signature), _cache_orders(signature), [not in_pairs, in_pairs]]
    choices += [_extents(signature, start), *swaps]
    for choice, inputs_first, axes, halves, extent, *swapped in itertools.product(*choices):
        roles = {role: other for swap in swapped for role, other in swap.items()}
        arguments = tuple(
            _with_role(port, roles[port.role]) if port.role in roles else port for port in signature.arguments
        )
        chosen = replace(signature, inputs_first=inputs_first, halves=halves, cache_axes=axes, logits=choice)
        yield replace(chosen, arguments=arguments, **extent)


def _caches(signature: Signature) -> list[Port]:
    return [port for port in (*signature.arguments, *signature.results) if port.role in CACHE_ROLES]


def _extents(signature: Signature, start: int) -> list[dict[str, Any]]:
    """Which slots are attended to, and where the first token may be."""
    latest, is_told = signature.slots - signature.length, signature.find("positions", "start")
    if not (incoming := signature.find("keys")):  # Zeros stand for nothing but the start of a text.
        return [{"starts": range(1)}]
    if majority(signature.cache_shape(port)[1] for port in incoming) == latest:
        # The new tokens are joined to the cache. That grows, or else is written to afterwards, at their positions.
        returned = {signature.cache_shape(port)[1] for port in signature.results if port.role in CACHE_ROLES}
        grown: dict[str, Any] = {"starts": range(latest, latest + 1)}
        fixed = {"slots": latest, "starts": range(max(1, latest - signature.length + 1))}
        if latest in returned and latest != signature.length:
            return [fixed]
        return [grown, fixed] if is_told and latest >= signature.length else [grown]
    if is_told:
        return [{"starts": range(latest + 1)}]
    return [{"starts": range(each, each + 1)} for each in dict.fromkeys([min(start, latest), latest])]


def _orientations(signature: Signature) -> list[bool]:
    """Square matrices follow those whose shapes tell."""
    told = []
    for port in signature.find("wq", "wk", "wv", "wo", "w_gate", "w_up", "w_down"):
        if not port.part and (axis := hidden_axis(signature, port)) is not None:
            told.append((math.prod(port.type.shape[:axis]) == 1) != (port.role in EXITS))
    return [majority(told)] if told else [False, True]


def _cache_orders(signature: Signature) -> list[tuple[Axes, Axes]]:
    keys, values = ([port for port in _caches(signature) if port.role == role] for role in CACHE_ROLES)
    if not keys or not values:
        return [(SLOTS_FIRST, SLOTS_FIRST)]
    first, second = (
        _orders(signature, majority(replace(port, layer=None) for port in each)) for each in (keys, values)
    )
    return [(order, order) for order in first] if first == second else list(itertools.product(first, second))


def _orders(signature: Signature, port: Port) -> list[Axes]:
    """Those orders of a cache's axes that give its shape, once neighbours are merged. The usual ones come first."""
    sizes, found = signature.cache_shape(port), dict[Axes, Axes]()
    edges = {math.prod(port.type.shape[:axis]) for axis in range(len(port.type.shape))}
    for order in sorted(itertools.permutations(SLOTS_FIRST), key=lambda order: (order[0] != 0, order[3] != 3)):
        if edges <= {math.prod(sizes[axis] for axis in order[:count]) for count in range(5)}:
            found.setdefault(tuple(axis for axis in order if sizes[axis] > 1), order)
    return list(found.values())[:_MAX_CACHE_ORDERS] or [SLOTS_FIRST]


def _swaps(signature: Signature, pairs: dict[str, str]) -> list[dict[str, str]]:
    both_ways = pairs | {second: first for first, second in pairs.items()}
    return [{}, both_ways] if signature.find(*both_ways) else [{}]


def _with_role(port: Port, role: str) -> Port:
    values = {"mask_open": 0.0, "mask_closed": float(jnp.finfo(port.type.dtype).min)}
    return replace(port, role=role, value=values.get(role))
