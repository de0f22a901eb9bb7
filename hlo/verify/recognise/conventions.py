"""The calling conventions to try: RoPE layout, matrix and cache axis order, positions, and the choice of logits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from hlo.ir.graph import LAYOUT
from hlo.verify.layouts import OUTPUT_PROJECTIONS, hidden_axis
from hlo.verify.recognise.bind import Binding
from hlo.verify.signature import CACHE_ROLES, SLOTS_FIRST, Axes, LogitRows, Port, Signature
from hloserve.model.families.nearest import majority

_MAX_CACHE_ORDERS = 2


class _Extent(NamedTuple):
    """How many slots are attended to, and the positions that the first token may have."""

    slots: int
    starts: range


def candidate_conventions(binding: Binding, start: int) -> Iterator[Signature]:
    """Every set of conventions that the module's structure allows, the likeliest first. One holds for all layers."""
    signature, seems_paired = binding.signature, _seems_to_rotate_pairs(binding)
    choices = itertools.product(
        _logit_rows(binding),
        _orientations(signature),
        _cache_orders(signature),
        [not seems_paired, seems_paired],
        _extents(signature, start),
        _argument_namings(signature),
    )
    for logits, inputs_first, cache_axes, rope_on_halves, extent, arguments in choices:
        yield replace(
            signature,
            logits=logits,
            inputs_first=inputs_first,
            cache_axes=cache_axes,
            rope_on_halves=rope_on_halves,
            slots=extent.slots,
            starts=extent.starts,
            arguments=arguments,
        )


def _seems_to_rotate_pairs(binding: Binding) -> bool:
    """Whether RoPE's layout operations look like those for adjacent pairs: a stride, or a last axis of 1 or 2."""
    nodes = [node for node, place in binding.places.items() if place.part == "RoPE" and node.name in LAYOUT]
    if any(node.result.shape[-1:] == (1,) or set(node.numbers("strides")) - {1} for node in nodes):
        return True
    makes_pairs = any(node.name == "reshape" and node.result.shape[-1:] == (2,) for node in nodes)
    return makes_pairs and binding.signature.config.head_dim > 4


def _logit_rows(binding: Binding) -> list[LogitRows]:
    signature = binding.signature
    if binding.blocks.logits.type.size == signature.batch * signature.length * signature.config.vocab_size:
        return ["all"]
    return ["position", "index", "count"] if signature.find("logit_position") else ["last"]


def _argument_namings(signature: Signature) -> Iterator[tuple[Port, ...]]:
    """The arguments as they were named, and with the roles exchanged that data flow cannot tell apart."""
    swaps = [_swaps(signature, {"rope_cos": "rope_sin"}), _swaps(signature, {"mask_open": "mask_closed"})]
    has_cache = any(port.role == "keys" for port in _caches(signature))
    if signature.config.heads == signature.config.kv_heads and not has_cache:
        swaps.append(_swaps(signature, {"wq": "wk", "bq": "bk", "q_norm": "k_norm"}))
    for chosen in itertools.product(*swaps):
        roles = {role: other for swap in chosen for role, other in swap.items()}
        yield tuple(_with_role(port, roles[port.role]) if port.role in roles else port for port in signature.arguments)


def _caches(signature: Signature) -> list[Port]:
    return [port for port in (*signature.arguments, *signature.results) if port.role in CACHE_ROLES]


def _extents(signature: Signature, start: int) -> list[_Extent]:
    """The ways in which the module may use its cache. `start` is where its file says that the tokens begin."""
    slots, length = signature.slots, signature.length
    latest, takes_positions = slots - length, signature.find("positions", "start")
    if not (incoming := signature.find("keys")):  # A cache of zeros can only stand for the start of a text.
        return [_Extent(slots, range(1))]
    if majority(signature.cache_shape(port)[1] for port in incoming) == latest:
        # The new tokens are joined to the cache. That grows, or else is written to afterwards, at their positions.
        returned = {signature.cache_shape(port)[1] for port in signature.results if port.role in CACHE_ROLES}
        grown = _Extent(slots, range(latest, latest + 1))
        fixed = _Extent(latest, range(max(1, latest - length + 1)))
        if latest in returned and latest != length:
            return [fixed]
        return [grown, fixed] if takes_positions and latest >= length else [grown]
    if takes_positions:
        return [_Extent(slots, range(latest + 1))]
    return [_Extent(slots, range(each, each + 1)) for each in dict.fromkeys([min(start, latest), latest])]


def _orientations(signature: Signature) -> list[bool]:
    """The values of `inputs_first` to try. Square matrices are taken to be stored like those whose shapes tell."""
    told = []
    for port in signature.find("wq", "wk", "wv", "wo", "w_gate", "w_up", "w_down"):
        if not port.part and (axis := hidden_axis(signature, port)) is not None:
            told.append((math.prod(port.type.shape[:axis]) == 1) != (port.role in OUTPUT_PROJECTIONS))
    return [majority(told)] if told else [False, True]


def _cache_orders(signature: Signature) -> list[tuple[Axes, Axes]]:
    """The orders of axes to try, for the keys and for the values."""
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
    """No exchange of roles, and the exchange of these pairs if the module takes any of them."""
    both_ways = pairs | {second: first for first, second in pairs.items()}
    return [{}, both_ways] if signature.find(*both_ways) else [{}]


def _with_role(port: Port, role: str) -> Port:
    values = {"mask_open": 0.0, "mask_closed": float(jnp.finfo(port.type.dtype).min)}
    return replace(port, role=role, value=values.get(role))
