"""Holds a module's arguments and results against those that the model calls for, before anything is run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np

from hlo.ir.graph import Node, Value
from hlo.verify.finding import Finding
from hlo.verify.layouts import is_codes, is_matrix, weight_shape
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.roles import EXTRA
from hlo.verify.signature import CACHE_ROLES, SHARED_ROLES, Port

# A block with what is wrong with it, or with the reason why it cannot be run.
Misfit = tuple[Block, Finding | str]


def find_misfits(binding: Binding, family: str) -> dict[Block, Finding | str]:
    """The first of each block. `family` is the model's name, for messages."""
    misfits: dict[Block, Finding | str] = {}
    for block, misfit in (*_of_uses(binding, family), *_of_blocks(binding), *_of_parts(binding), *_of_results(binding)):
        misfits.setdefault(block, misfit)
    return misfits


def _of_uses(binding: Binding, family: str) -> Iterator[Misfit]:
    for argument, node, (block, part, _), use in binding.uses:
        port, name = binding.port(argument), binding.plain.describe(argument.index)
        is_own = use.name == port.name or (use.role, port.role, use.part) == ("head", "embedding", port.part)
        if port.role in SHARED_ROLES or (
            port.role and is_own and (not port.is_weight or weight_shape(binding.signature, port))
        ):
            continue
        if port.role and not is_own:
            message = (
                f"{name} is {port.name}, and here it is also {'used again' if use.role in (None, EXTRA) else use.name}"
            )
        elif use.role in (None, "rope_cos"):
            yield block, f"line {node.line}: what {name} holds cannot be told from its use"
            continue
        else:
            message = f"{name} is {'a bias' if node.name == 'add' else 'a weight'} that {family} does not have here"
        yield block, Finding(message=message, part=part, layer=block.layer, line=_reader(binding, argument, node).line)


def _reader(binding: Binding, argument: Value, meeting: Node) -> Node:
    """The first operation on the argument's way to where it meets the activations, if no other use shares that way."""
    node, users = meeting, binding.flow.graph.users
    while (value := next(x for x in node.operands if argument in binding.flow.leaves.get(x, ()))).node and len(
        users[value]
    ) == 1:
        node = value.node
    return node if value is argument and len(users[argument]) > 1 else meeting


def _of_blocks(binding: Binding) -> Iterator[Misfit]:
    signature, config = binding.signature, binding.signature.config
    bound: dict[tuple, list[Port]] = defaultdict(list)
    for port in signature.arguments:
        bound[port.role, port.layer, port.part].append(port)
    for block in binding.blocks.all:
        layer = config.layers[block.layer or 0]
        roles = {
            "embedding": ["embedding"],
            "attention": [*config.attention_weights(layer), *CACHE_ROLES * bool(signature.find(*CACHE_ROLES))],
            "feed-forward": list(config.feed_forward_weights(layer)),
            "head": ["final_norm"] if config.tied_embeddings else ["final_norm", "head"],
        }
        for role in roles[block.kind]:
            ports, weight = (
                bound[role, block.layer, None],
                config.weights.get(
                    Port.named(role, ()).name if block.layer is None else f"layers.{block.layer}.{role}"
                ),
            )
            is_scaled = bool(bound[role, block.layer, "scales"])
            if not ports and not (binding.plain.inlined and weight and len(weight.shape) == 1):
                message = f"no argument reaches the result as its {role}"
            elif ports and weight and sum(port.type.size for port in ports) != math.prod(weight.shape):
                message = f"its {role} is {ports[0].type}, where the model calls for {list(weight.shape)}"
            elif ports and weight and is_codes(ports[0].type) and ports[0].type.is_integer and not is_scaled:
                message = f"its {role} is {ports[0].type}, and no scales multiply it"
            elif ports and ports[0].type.dtype.name.startswith("u") and not bound[role, block.layer, "zeros"]:
                yield block, f"line {block.first.line}: {role} has unsigned codes, and their zero is no argument"
                continue
            else:
                continue
            part = "norm" if role.endswith("norm") else "cache write" if role in CACHE_ROLES else block.kind
            line = next((node.line for node, place in binding.places.items() if place[:2] == (block, part)), None)
            yield block, Finding(message=message, part=part, layer=block.layer, line=line or block.first.line)


def _of_parts(binding: Binding) -> Iterator[Misfit]:
    """The pieces of a stacked or fused array are compared one by one, so how they lie in it is checked here."""
    plain, signature = binding.plain, binding.signature
    sides = (
        (plain.arguments, signature.arguments, plain.flat.arguments),
        (plain.results, signature.results, plain.flat.results),
    )
    orders: dict[tuple, dict[int | None, tuple]] = defaultdict(dict)
    for side, (parts, ports, wholes) in enumerate(sides):
        by_whole = defaultdict(list)
        for part, port in zip(parts, ports, strict=True):
            if part.cuts and port.role not in (None, *SHARED_ROLES):
                whole = (
                    wholes[part.whole] if part.whole < len(wholes) else plain.inlined[part.whole - len(wholes)].result
                )
                by_whole[part.whole].append((port, part, part.indices(whole.shape)))
                orders[side, part.whole, port.role, port.part, port.expert][port.layer] = part.cuts, port, part.line
        for pieces in by_whole.values():
            for (first, _, ours), (second, part, theirs) in combinations(pieces, 2):
                if all(
                    x[0] <= y[-1] and y[0] <= x[-1] and np.intersect1d(x, y).size
                    for x, y in zip(ours, theirs, strict=True)
                ):
                    yield _misplaced(binding, second, part.line, f"{second.name} overlaps {first.name} in their array")
    for by_layer in orders.values():
        in_order = [by_layer[layer] for layer in sorted(by_layer, key=lambda layer: layer or 0)]
        for (before, first, _), (cuts, second, line) in pairwise(in_order):
            if cuts < before:
                yield _misplaced(binding, second, line, f"{second.name} comes before {first.name} in their stack")


def _misplaced(binding: Binding, port: Port, line: int, message: str) -> Misfit:
    block = next((block for block in binding.blocks.all if block.layer == port.layer), binding.blocks.all[-1])
    part = "cache write" if port.role in CACHE_ROLES else "weights"
    return block, Finding(message=message, part=part, layer=port.layer, line=line or binding.flow.graph.line)


def _of_results(binding: Binding) -> Iterator[Misfit]:
    flow, signature, head, logits = binding.flow, binding.signature, binding.blocks.all[-1], binding.blocks.logits
    rows, remainder = divmod(logits.type.size, signature.config.vocab_size)
    if remainder or rows not in (signature.batch, signature.batch * signature.length):
        yield head, f"the result {logits.type} is not the logits of every token, nor of one a sequence"
    is_understood = True
    for result, port, part in zip(flow.graph.results, signature.results, binding.plain.results, strict=True):
        made_of = [binding.port(argument) for argument in flow.leaves.get(result, ())]
        if len(made_of) == 1 and (stale := made_of[0]).role in CACHE_ROLES and stale.type.size == result.type.size:
            yield _misplaced(binding, stale, 0, f"{stale.name} is returned as it came in, without the new tokens")
        elif not port.role and not part.cuts:
            is_understood = False
            yield head, f"result {part.whole} ({port.type}) is neither the logits, the best token nor a cache"
        elif not port.role:
            yield (
                head,
                Finding(
                    message=f"a part of result {part.whole} is no layer's cache",
                    part="cache write",
                    line=result.node.line if result.node else flow.graph.line,
                ),
            )

    returned = [port for port in signature.results if port.role in CACHE_ROLES]
    for block in binding.blocks.of("attention") if returned and is_understood else ():
        own, port = (
            [each.role for each in returned if each.layer == block.layer],
            Port(logits.type, "keys", block.layer),
        )
        if sorted(map(str, own)) != list(CACHE_ROLES):
            yield _misplaced(
                binding,
                port,
                0,
                f"the module returns caches, and of this layer's it returns {', '.join(map(str, own)) or 'none'}",
            )
        elif own[0] != returned[0].role:
            yield _misplaced(
                binding, port, 0, f"this layer's {own[0]} are returned before its {own[1]}, unlike the first layer's"
            )

    # Without this, a module that skips a layer would pass as a smaller model.
    matrices = {port.type for port in signature.arguments if is_matrix(signature, port)}
    for argument in (
        each for each in flow.graph.arguments if each not in flow.graph.users and each not in flow.graph.results
    ):
        is_cache = (
            len(argument.shape) > 3
            and (binding.sizes.cache_slots(argument.type.size) or 0) >= signature.slots - signature.length > 0
        )
        if argument.type in matrices or is_cache:
            name, kind = binding.plain.describe(argument.index), "cache" if is_cache else "weight"
            message = f"{name} looks like a {kind}, but never reaches a result"
            yield head, Finding(message=message, part="wiring", line=flow.graph.line)
    yield from ((head, each) for each in _unused_layers(binding))


def _unused_layers(binding: Binding) -> Iterator[Finding]:
    plain, used = binding.plain, defaultdict[int, int](int)
    for part, port in zip(plain.arguments, binding.signature.arguments, strict=True):
        used[part.whole] += port.type.size if part.cuts and port.is_weight else 0
    for argument in plain.flat.arguments:
        if 0 < used[argument.index] < argument.type.size:
            message = f"a part of argument {argument.index} ({argument.type}) never reaches a result"
            yield Finding(message=message, part="wiring", line=plain.graph.line)
