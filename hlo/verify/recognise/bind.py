"""Gives every argument and result its role, and finds the roles that are missing, doubled or foreign to a Llama."""

from collections import defaultdict
from dataclasses import dataclass, replace

import jax.numpy as jnp

from hlo.ir.graph import Node, Value
from hlo.verify.finding import Finding
from hlo.verify.flax_model import weight_shape
from hlo.verify.recognise.flow import Block, Flow
from hlo.verify.recognise.roles import EXTRA, RoleFinder, Use
from hlo.verify.recognise.sizes import Sizes, majority
from hlo.verify.recognise.stages import Place, Stage, cut_stages, place_nodes
from hlo.verify.signature import SHARED_ROLES, Port, Signature

# For constants that are arguments. A layer that has a usual value written into it must not pass by luck.
ODD_EPSILON, ODD_THETA = 3.7e-5, 7321.0
_BIASES = ("bq", "bk", "bv")
_SCALARS = {"epsilon": ODD_EPSILON, "rope_scale": 1.0, "mask_open": 0.0, "true": 1.0, "index_wrap": 3.0}


@dataclass
class Binding:
    flow: Flow
    sizes: Sizes
    stages: list[Stage]
    places: dict[Node, Place]
    signature: Signature
    findings: dict[Block, Finding]
    unknown: dict[Block, str]  # Why a block cannot be run.

    def port(self, argument: Value) -> Port:
        return self.signature.arguments[argument.index]

    def result_port(self, result: Value) -> Port:
        return self.signature.results[self.flow.graph.results.index(result)]

    def is_runnable(self, stage: Stage) -> bool:
        return not any(block in self.findings or block in self.unknown for block in stage.blocks)


def bind(flow: Flow, sizes: Sizes) -> Binding:
    stages = cut_stages(flow, sizes.stream_shapes)
    places = place_nodes(flow, stages)
    finder = RoleFinder(flow, sizes, places)
    uses = finder.uses()
    arguments = _name_arguments(flow, sizes, uses)
    has_biases = 2 * sum(port.role in _BIASES for port in arguments) >= 3 * len(sizes.config.layers)
    signature = Signature(
        config=sizes.config.with_layers(qkv_bias=has_biases),
        batch=sizes.batch,
        length=sizes.length,
        slots=sizes.slots,
        arguments=arguments,
        results=tuple(_name_result(flow, sizes, places, result) for result in flow.graph.results),
    )
    binding = Binding(flow, sizes, stages, places, signature, {}, {})
    _check_uses(binding, uses)
    _check_blocks(binding)
    _check_results(binding)
    return binding


def _name_arguments(flow: Flow, sizes: Sizes, uses: list[Use]) -> tuple[Port, ...]:
    """The role that most of an argument's uses give it, so that one faulty layer does not mislead the others."""
    votes: dict[Value, list[tuple[str, int | None]]] = defaultdict(list)
    for use in sorted(uses, key=lambda use: use.node.name != "multiply"):  # A norm's weight, before its bias.
        if use.role and use.role != EXTRA:
            votes[use.argument].append((use.role, None if use.role in SHARED_ROLES else use.place.block.layer))
    ports = {argument: Port(argument.type, None) for argument in flow.graph.arguments}
    taken = set()
    for argument, ballots in votes.items():
        role, layer = majority(ballots)
        if role in SHARED_ROLES or (role, layer) not in taken:
            ports[argument] = Port(argument.type, role, layer)
            taken.add((role, layer))

    # Tables of cosines and of sines look alike. Which is which is one of the conventions that are tried.
    tables = [argument for argument in votes if ports[argument].role == "rope_cos"]
    for index, argument in enumerate(tables):
        ports[argument] = Port(argument.type, None if len(tables) % 2 else ("rope_cos", "rope_sin")[index % 2])

    scalings = [use for use in uses if ports[use.argument].role == "scale"]
    factors = majority(sum(use.place.block is each.place.block for use in scalings) for each in scalings or uses)
    for argument, port in ports.items():
        if port.role == "scale":
            divides = majority(use.node.name for use in scalings if use.argument is argument) == "divide"
            ports[argument] = replace(port, value=sizes.config.head_dim ** ((0.5 if divides else -0.5) / factors))
        elif port.role in _SCALARS or port.role == "mask_closed":
            value = _SCALARS[port.role] if port.role in _SCALARS else float(jnp.finfo(port.type.dtype).min)
            ports[argument] = replace(port, value=value)
    return tuple(ports.values())


def _name_result(flow: Flow, sizes: Sizes, places: dict[Node, Place], result: Value) -> Port:
    if result is flow.logits:
        return Port(result.type, "logits")
    place = places.get(result.node) if result.node else None
    if place and place.after in ("wk", "wv") and result.type.size == sizes.cache_size:
        return Port(result.type, "keys" if place.after == "wk" else "values", place.block.layer)
    return Port(result.type, None)


def _check_uses(binding: Binding, uses: list[Use]) -> None:
    config = binding.signature.config
    for argument, node, (block, part, _), role in uses:
        port, name = binding.port(argument), f"argument {argument.index} ({argument.type})"
        own = (role, block.layer) == (port.role, port.layer) or (role, port.role) == ("head", "embedding")
        if port.role in SHARED_ROLES or (own and port.role and (config.layers[0].qkv_bias or role not in _BIASES)):
            continue
        if port.role and not own:
            second = "used again" if role in (None, EXTRA) else Port(port.type, role, block.layer).name
            message = f"{name} is {port.name}, and here it is also {second}"
        elif role in (None, "rope_cos"):
            binding.unknown.setdefault(block, f"line {node.line}: what {name} holds cannot be told from its use")
            continue
        else:
            kind = "a bias" if node.name == "add" else "a weight"
            message = f"{name} is {kind} that a Llama does not have here"
        binding.findings.setdefault(block, Finding(message=message, part=part, layer=block.layer, line=node.line))


def _check_blocks(binding: Binding) -> None:
    signature = binding.signature
    bound = {(port.role, port.layer): port for port in signature.arguments}
    # A module that can start at a later position needs what came before it.
    continues = signature.find("positions", "start") and signature.slots > signature.length
    cached = bool(signature.find("keys", "values") or continues)
    needs = {
        "embedding": ["embedding"],
        "attention": ["attention_norm", "wq", "wk", "wv", "wo"]
        + [*_BIASES] * signature.config.layers[0].qkv_bias
        + ["keys", "values"] * cached,
        "feed-forward": ["ffn_norm", "w_gate", "w_up", "w_down"],
        "head": ["final_norm"] + ["head"] * (not signature.config.tied_embeddings),
    }
    for block in binding.flow.blocks:
        for role in needs[block.kind] if block not in binding.unknown else ():
            port = bound.get((role, block.layer))
            shape = port and weight_shape(signature, port)
            if not port:
                message = f"no argument reaches the result as its {role}"
            elif shape and port.type.size != (shape[0] * shape[-1] if len(shape) == 2 else shape[0]):
                message = f"its {role} is {port.type}, where the other sizes call for {list(shape)}"
            else:
                continue
            part = "norm" if role.endswith("norm") else "cache write" if role in ("keys", "values") else block.kind
            line = next((node.line for node, place in binding.places.items() if place[:2] == (block, part)), None)
            finding = Finding(message=message, part=part, layer=block.layer, line=line or block.first.line)
            binding.findings.setdefault(block, finding)


def _check_results(binding: Binding) -> None:
    flow, signature, head = binding.flow, binding.signature, binding.flow.blocks[-1]
    rows, remainder = divmod(flow.logits.type.size, signature.config.vocab_size)
    if remainder or not flow.logits.type.is_float or rows not in (signature.batch, signature.batch * signature.length):
        binding.unknown[head] = f"the result {flow.logits.type} is not the logits of every token, nor of one a sequence"
    for index, (result, port) in enumerate(zip(flow.graph.results, signature.results, strict=True)):
        if port.role:
            continue
        made_of = [binding.port(argument) for argument in flow.leaves.get(result, ())]
        if len(made_of) == 1 and (stale := made_of[0]).role in ("keys", "values") and stale.type == result.type:
            block = next(block for block in flow.blocks if block.layer == stale.layer)
            message = f"{stale.name} is returned as it came in, without the new tokens"
            finding = Finding(message=message, part="cache write", layer=stale.layer, line=flow.graph.line)
            binding.findings.setdefault(block, finding)
        else:
            binding.unknown[head] = (
                f"result {index} ({port.type}) is neither the logits nor a cache of the slots attended to"
            )
    for stage in binding.stages:
        stage.results = [result for result in stage.results if binding.result_port(result).role]

    _check_returned_caches(binding)

    # Without this, a module that skips a layer would pass as a smaller Llama.
    weights = {port.type for port in signature.arguments if len(weight_shape(signature, port) or ()) == 2}
    reaching = {operand for node in flow.graph.nodes for operand in node.operands}
    for argument in flow.graph.arguments:
        is_cache = len(argument.type.shape) == 4 and argument.type.size == binding.sizes.cache_size
        if argument not in reaching and (argument.type in weights or is_cache):
            kind = "cache" if is_cache else "weight"
            message = f"argument {argument.index} ({argument.type}) looks like a {kind}, but never reaches a result"
            binding.findings.setdefault(head, Finding(message=message, part="wiring", line=flow.graph.line))


def _check_returned_caches(binding: Binding) -> None:
    returned = [(port.role, port.layer) for port in binding.signature.results if port.role in ("keys", "values")]
    for block in binding.flow.blocks:
        roles = [role for role, layer in returned if layer == block.layer]
        if block.kind != "attention" or not returned or binding.unknown:
            continue
        if sorted(roles) != ["keys", "values"]:
            message = f"the module returns caches, and of this layer's it returns {', '.join(roles) or 'none'}"
        elif roles[0] != returned[0][0]:
            message = f"this layer's {roles[0]} are returned before its {roles[1]}, unlike the first layer's"
        else:
            continue
        finding = Finding(message=message, part="cache write", layer=block.layer, line=binding.flow.graph.line)
        binding.findings.setdefault(block, finding)
