"""Checks that a module has the arguments and results that the model calls for. Nothing is run."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, pairwise
from typing import NamedTuple

import numpy as np

from hlo.ir.graph import Node, Value
from hlo.ir.passes.split import Part
from hlo.verify.finding import Finding
from hlo.verify.layouts import is_matrix, is_quantised_type, weight_shape
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.places import BlockPart
from hlo.verify.recognise.roles import Use
from hlo.verify.signature import CACHE_ROLES, EXTRA, SHARED_ROLES, Port


@dataclass(frozen=True)
class Unsupported:
    """Why a block cannot be run. Unlike a Finding, it does not say that the module is wrong."""

    reason: str


class _Problem(NamedTuple):
    block: Block
    what: Finding | Unsupported


class _Piece(NamedTuple):
    """A weight or a cache that was taken out of a stacked or fused array."""

    port: Port
    part: Part
    indices: Sequence[np.ndarray]  # Those that it covers, along each axis of the array.

    def overlaps(self, other: "_Piece") -> bool:
        axes = zip(self.indices, other.indices, strict=True)
        return all(x[0] <= y[-1] and y[0] <= x[-1] and np.intersect1d(x, y).size for x, y in axes)


def find_problems(binding: Binding, family: str) -> dict[Block, Finding | Unsupported]:
    """The first problem of each block that has any. `family` names the model in messages, as in "a Llama"."""
    problems = chain(
        _misused_arguments(binding, family),
        _missing_arguments(binding),
        _misplaced_pieces(binding),
        _wrong_results(binding),
        _unused_arguments(binding),
    )
    first: dict[Block, Finding | Unsupported] = {}
    for block, what in problems:
        first.setdefault(block, what)
    return first


def _misused_arguments(binding: Binding, family: str) -> Iterator[_Problem]:
    """Arguments that are used in two roles, in a role that the model lacks, or in none that is known."""
    for use in binding.uses:
        port, suggested, block = binding.port(use.argument), use.port, use.place.block
        if port.role in SHARED_ROLES:
            continue
        name = binding.plain.describe(use.argument.index)
        is_tied_head = suggested.role == "head" and port.role == "embedding" and suggested.part == port.part
        if port.role and suggested.name != port.name and not is_tied_head:
            other_role = "used again" if suggested.role in (None, EXTRA) else suggested.name
            use = _stranger_use(binding, use, port)
            first_role = port.name if use.port is suggested else suggested.name
            other_role = other_role if use.port is suggested else port.name
            message, block = f"{name} is {first_role}, and here it is also {other_role}", use.place.block
        elif port.role and (not port.is_weight or weight_shape(binding.signature, port)):
            continue
        elif suggested.role in (None, "rope_cos"):
            yield _Problem(block, Unsupported(f"line {use.node.line}: what {name} holds cannot be told from its use"))
            continue
        else:
            kind = "a bias" if use.node.name == "add" else "a weight"
            message = f"{name} is {kind} that {family} does not have here"
        line = _first_reader(binding, use).line
        yield _Problem(block, use.place.finding(message, line))


def _stranger_use(binding: Binding, use: Use, port: Port) -> Use:
    """Of an argument's uses in two blocks, the one whose other weights lie further from it among the arguments."""
    own = next((x for x in binding.uses if x.argument is use.argument and x.port.name == port.name), use)

    def distance(each: Use) -> float:
        others = (x for x in binding.uses if x.place.block is each.place.block and x.port.is_weight)
        gaps = [abs(x.argument.index - use.argument.index) for x in others if x.argument is not use.argument]
        return sum(gaps) / max(1, len(gaps))

    return max((use, own), key=distance) if use.port.is_weight else use


def _first_reader(binding: Binding, use: Use) -> Node:
    """The operation to blame for a use of an argument.

    If the argument is read in several places, that is the read which leads to this use alone. Otherwise it is where
    the argument meets the activations.
    """
    flow, node = binding.flow, use.node
    while True:
        operand = next(each for each in node.operands if use.argument in flow.side_inputs.get(each, ()))
        is_shared = len(flow.graph.users[operand]) > 1
        if is_shared or not operand.node:
            return node if is_shared and operand is use.argument else use.node
        node = operand.node


def _missing_arguments(binding: Binding) -> Iterator[_Problem]:
    """Weights and caches that a block needs, and that the module lacks or takes in the wrong size or type."""
    by_layer: dict[int | None, list[Port]] = defaultdict(list)
    for port in binding.signature.arguments:
        by_layer[port.layer].append(port)
    for block in binding.blocks.all:
        for role in _required_roles(binding, block):
            ports = [port for port in by_layer[block.layer] if port.role == role]
            if what := _check_role(binding, block, role, ports):
                yield _Problem(block, what)


def _required_roles(binding: Binding, block: Block) -> list[str]:
    config = binding.signature.config
    layer = config.layers[block.layer or 0]
    if block.kind == "attention":
        caches = CACHE_ROLES if binding.signature.find(*CACHE_ROLES) else ()
        return [*config.attention_weights(layer), *caches]
    if block.kind == "feed-forward":
        return list(config.feed_forward_weights(layer))
    if block.kind == "head":
        return ["final_norm"] if config.tied_embeddings else ["final_norm", "head"]
    return ["embedding"]


def _check_role(binding: Binding, block: Block, role: str, ports: list[Port]) -> Finding | Unsupported | None:
    """Checks the arguments with one role in a block: a tensor or one for each expert, and any scales and zeros."""

    def finding(message: str) -> Finding:
        part: BlockPart = block.kind
        if role.endswith("norm"):
            part = "norm"
        elif role in CACHE_ROLES:
            part = "cache write"
        lines = (node.line for node, place in binding.places.items() if place.block is block and place.part == part)
        is_of_a_layer = role.endswith("norm") and block.layer is not None and role not in ("q_norm", "k_norm")
        norm = f"{'after' if 'post' in role else 'before'} {block.kind}" if is_of_a_layer else None
        return Finding(message=message, part=part, layer=block.layer, norm=norm, line=next(lines, block.first.line))

    weight = binding.signature.config.weights.get(role if block.layer is None else f"layers.{block.layer}.{role}")
    tensors, extras = [port for port in ports if not port.part], {port.part for port in ports}
    if not tensors:
        # An exporter that inlines weights may drop a norm's ones and a bias's zeros.
        may_be_dropped = binding.plain.inlined and weight and len(weight.shape) == 1
        return None if may_be_dropped else finding(f"no argument reaches the result as its {role}")
    type = tensors[0].type
    if weight and sum(port.type.size for port in tensors) != math.prod(weight.shape):
        return finding(f"its {role} is {type}, where the model calls for {list(weight.shape)}")
    if weight and is_quantised_type(type) and type.is_integer and "scales" not in extras:
        return finding(f"its {role} is {type}, and no scales multiply it")
    if type.dtype.name.startswith("u") and "zeros" not in extras:
        return Unsupported(f"line {block.first.line}: {role} has unsigned codes, and their zero is no argument")
    return None


def _misplaced_pieces(binding: Binding) -> Iterator[_Problem]:
    """Pieces of a stacked or fused array that overlap, or that are not in the order of their layers.

    The comparison takes each piece by itself, so it would see neither.
    """
    plain, signature = binding.plain, binding.signature
    arrays = [
        *_pieces_by_array(signature.arguments, plain.arguments, list(map(plain.whole_argument, plain.arguments))),
        *_pieces_by_array(signature.results, plain.results, [plain.flat.results[x.whole] for x in plain.results]),
    ]
    for pieces in arrays:
        for first, second in combinations(pieces, 2):
            if first.overlaps(second):
                message = f"{second.port.name} overlaps {first.port.name} in their array"
                yield _in_layer_of(binding, second.port, message, second.part.line)
    for pieces in arrays:
        stacks: dict[tuple, dict[int, _Piece]] = defaultdict(dict)
        for piece in pieces:
            stacks[piece.port.role, piece.port.part, piece.port.expert][piece.port.layer or 0] = piece
        for by_layer in stacks.values():
            for first, second in pairwise(by_layer[layer] for layer in sorted(by_layer)):
                if second.part.bands < first.part.bands:
                    message = f"{second.port.name} comes before {first.port.name} in their stack"
                    yield _in_layer_of(binding, second.port, message, second.part.line)


def _pieces_by_array(ports: Sequence[Port], parts: Sequence[Part], wholes: Sequence[Value]) -> list[list[_Piece]]:
    found = defaultdict(list)
    for port, part, whole in zip(ports, parts, wholes, strict=True):
        if part.bands and port.role not in (None, *SHARED_ROLES):
            found[part.whole].append(_Piece(port, part, part.indices(whole.shape)))
    return list(found.values())


def _in_layer_of(binding: Binding, port: Port, message: str, line: int | None = None) -> _Problem:
    """A finding about a weight or a cache, for the first block of its layer."""
    block = next((block for block in binding.blocks.all if block.layer == port.layer), binding.blocks.all[-1])
    part = "cache write" if port.role in CACHE_ROLES else "weights"
    return _Problem(block, Finding(message=message, part=part, layer=port.layer, line=line or binding.flow.graph.line))


def _wrong_results(binding: Binding) -> Iterator[_Problem]:
    """Results that have no role, and caches that are returned wrongly."""
    flow, signature, head, logits = binding.flow, binding.signature, binding.blocks.all[-1], binding.blocks.logits
    rows, remainder = divmod(logits.type.size, signature.config.vocab_size)
    if remainder or rows not in (signature.batch, signature.batch * signature.length):
        reason = f"the result {logits.type} is not the logits of every token, nor of one a sequence"
        yield _Problem(head, Unsupported(reason))
    are_all_known = True
    for result, port, part in zip(flow.graph.results, signature.results, binding.plain.results, strict=True):
        made_of = [binding.port(argument) for argument in flow.side_inputs.get(result, ())]
        if len(made_of) == 1 and (stale := made_of[0]).role in CACHE_ROLES and stale.type.size == result.type.size:
            yield _in_layer_of(binding, stale, f"{stale.name} is returned as it came in, without the new tokens")
        elif not port.role and not part.bands:
            are_all_known = False
            reason = f"result {part.whole} ({port.type}) is neither the logits, the best token nor a cache"
            yield _Problem(head, Unsupported(reason))
        elif not port.role:
            message = f"a part of result {part.whole} is no layer's cache"
            line = result.node.line if result.node else flow.graph.line
            yield _Problem(head, Finding(message=message, part="cache write", line=line))
    if are_all_known:
        yield from _unevenly_returned_caches(binding)


def _unevenly_returned_caches(binding: Binding) -> Iterator[_Problem]:
    """A module that returns any cache must return every layer's keys and values, in one order."""
    returned = [port for port in binding.signature.results if port.role in CACHE_ROLES]
    if not returned:
        return
    for block in binding.blocks.of("attention"):
        roles = [str(port.role) for port in returned if port.layer == block.layer]
        if sorted(roles) != list(CACHE_ROLES):
            message = f"the module returns caches, and of this layer's it returns {', '.join(roles) or 'none'}"
        elif roles[0] != returned[0].role:
            message = f"this layer's {roles[0]} are returned before its {roles[1]}, unlike the first layer's"
        else:
            continue
        line = binding.flow.graph.line
        yield _Problem(block, Finding(message=message, part="cache write", layer=block.layer, line=line))


def _unused_arguments(binding: Binding) -> Iterator[_Problem]:
    """Weights and caches that reach no result. A module that skips a layer must not pass as a smaller model."""
    plain, signature, graph = binding.plain, binding.signature, binding.flow.graph

    def unused(message: str) -> _Problem:
        return _Problem(binding.blocks.all[-1], Finding(message=message, part="wiring", line=graph.line))

    matrices = {port.type for port in signature.arguments if is_matrix(signature, port)}
    for argument in graph.arguments:
        if argument in graph.users or argument in graph.results:
            continue
        slots = binding.sizes.cache_slots(argument.type.size) or 0
        is_cache = len(argument.shape) > 3 and slots >= signature.slots - signature.length > 0
        if is_cache or argument.type in matrices:
            kind = "cache" if is_cache else "weight"
            yield unused(f"{plain.describe(argument.index)} looks like a {kind}, but never reaches a result")

    used = Counter[int]()  # Of each stacked or fused argument, the elements that are weights.
    for part, port in zip(plain.arguments, signature.arguments, strict=True):
        if part.bands and port.is_weight:
            used[part.whole] += port.type.size
    for argument in plain.flat.arguments:
        if 0 < used[argument.index] < argument.type.size:
            yield unused(f"a part of argument {argument.index} ({argument.type}) never reaches a result")
