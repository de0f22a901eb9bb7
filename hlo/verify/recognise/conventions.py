"""The calling conventions to try: RoPE layout, matrix and cache axis order, and which logits are returned."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from hlo.ir.graph import LAYOUT
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.sizes import majority, weight_type
from hlo.verify.signature import Port, Signature


def candidate_conventions(binding: Binding) -> Iterator[Signature]:
    """Every valid set of conventions that the structure allows, the likeliest first. One holds for all layers."""
    signature, flow, config = binding.signature, binding.flow, binding.signature.config
    gate = majority(weight_type(block, "w_gate").shape for block in flow.blocks if block.kind == "feed-forward")
    square = config.hidden_size == config.layers[0].ffn_size
    orientations = [False, True] if square else [gate[0] == config.hidden_size]

    rope = [node for node, place in binding.places.items() if place.part == "RoPE"]
    in_pairs = any(node.name in LAYOUT and node.results[0].type.shape[-1:] in ((1,), (2,)) for node in rope)

    caches = [port.type.shape for port in (*signature.arguments, *signature.results) if port.role == "keys"]
    axes = majority(caches)[-3:-1] if caches and len(majority(caches)) > 2 else ()
    orders = [False, True] if axes == (config.kv_heads,) * 2 else [axes == (config.kv_heads, signature.slots)]

    logits = ["position", "index", "count"] if signature.find("logit_position") else ["last"]
    if flow.logits.type.size == signature.batch * signature.length * config.vocab_size:
        logits = ["all"]

    swaps = [_swaps(signature, {"rope_cos": "rope_sin"}), _swaps(signature, {"mask_open": "mask_closed"})]
    if config.heads == config.kv_heads and not signature.find("keys"):
        swaps.append(_swaps(signature, {"wq": "wk", "bq": "bk"}))
    choices: list[list[Any]] = [logits, orientations, orders, [not in_pairs, in_pairs], *swaps]
    for choice, transposed, heads_first, halves, *swapped in itertools.product(*choices):
        roles = {role: other for swap in swapped for role, other in swap.items()}
        arguments = tuple(
            _with_role(port, roles[port.role]) if port.role in roles else port for port in signature.arguments
        )
        yield replace(
            signature,
            arguments=arguments,
            inputs_first=transposed,
            halves=halves,
            heads_first=heads_first,
            logits=choice,
        )


def _swaps(signature: Signature, pairs: dict[str, str]) -> list[dict[str, str]]:
    both_ways = pairs | {second: first for first, second in pairs.items()}
    return [{}, both_ways] if signature.find(*both_ways) else [{}]


def _with_role(port: Port, role: str) -> Port:
    values = {"mask_open": 0.0, "mask_closed": float(jnp.finfo(port.type.dtype).min)}
    return replace(port, role=role, value=values.get(role))
