"""Gives every argument and result of a module its role."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp

from hlo.compare.constants import compact_array
from hlo.formats.program import Dump, Weight
from hlo.ir.graph import Node, Value, constant_values
from hlo.verify.finding import MismatchError
from hlo.verify.layouts import is_quantised_type
from hlo.verify.recognise.blocks import Blocks, assemble
from hlo.verify.recognise.flow import PRODUCTS, Flow, trace_flow
from hlo.verify.recognise.places import Place, place_nodes
from hlo.verify.recognise.plain import PlainForm, make_plain, straight_graph
from hlo.verify.recognise.roles import Use, find_uses
from hlo.verify.recognise.sizes import Sizes, infer_sizes
from hlo.verify.recognise.stages import Fingerprints, Stage, cut_stages
from hlo.verify.runner import is_narrow
from hlo.verify.signature import CACHE_OF, EXTRA, ROPE_ROLES, SHARED_ROLES, Port, Signature
from hloserve.model.families.nearest import majority
from hloserve.model.spec import LayerSpec, ModelSpec, Rope

_SCALARS = {"mask_open": 0.0, "true": 1.0, "index_wrap": 3.0}


@dataclass(frozen=True)
class Binding:
    """A module recognised as a decoder: its blocks and stages, and the role of each argument and result."""

    plain: PlainForm
    blocks: Blocks
    sizes: Sizes
    stages: list[Stage]
    places: dict[Node, Place]
    uses: list[Use]
    weights: Mapping[int, Weight]  # The values that came with the module, by argument.
    signature: Signature

    @property
    def flow(self) -> Flow:
        return self.blocks.flow

    @cached_property
    def is_widened(self) -> bool:
        """Whether it is a 16-bit module, which is run in float32. In any other, a rounding to 16 bits is a fault."""
        ends = (*self.flow.graph.arguments, *self.flow.graph.results)
        return self.sizes.precision.itemsize < 4 or any(is_narrow(each.type) for each in ends)

    def port(self, argument: Value) -> Port:
        return self.signature.arguments[argument.index]

    def result_port(self, result: Value) -> Port:
        return self.signature.results[self.flow.graph.results.index(result)]

    def meanings(self, stage: Stage) -> dict[Value, Hashable]:
        """What each input of a stage stands for, alike for all layers."""
        meanings: dict[Value, Hashable] = {value: index for index, value in enumerate(stage.stream)}
        for argument in stage.arguments:
            port = self.port(argument)
            meanings[argument] = relative(port, stage.layer), argument.index if port.role in SHARED_ROLES else None
        return meanings

    def group(self, stages: list[Stage], fingerprints: Fingerprints) -> list[list[Stage]]:
        """Groups the stages that have the same spec, operations, constants and wiring. One run checks a whole group."""
        groups = defaultdict(list)
        for stage in stages:
            numbers = fingerprints.of(stage.nodes, self.meanings(stage))
            results = tuple((numbers[each], relative(self.result_port(each), stage.layer)) for each in stage.results)
            specs = tuple(self.signature.config.layers[each.layer] for each in stage.blocks if each.layer is not None)
            types = tuple((each.type.size, each.type.dtype) for each in stage.stream)
            groups[stage.name, specs, types, tuple(numbers[each] for each in stage.output), results].append(stage)
        return list(groups.values())


def relative(port: Port, layer: int | None) -> Port:
    """The port as a stage that starts at `layer` sees it, so that all layers' stages look alike."""
    return port if port.layer is None else replace(port, layer=port.layer - (layer or 0))


def absolute(port: Port, layer: int | None) -> Port:
    """The reverse of `relative`: a stage's port as the module has it."""
    return relative(port, -(layer or 0))


def with_model(binding: Binding, spec: ModelSpec) -> Binding:
    """The binding with `spec` as its model, and with that model's values in its scalars, masks and RoPE tables."""
    users: dict[int, list[LayerSpec]] = defaultdict(list)
    for use in (use for use in binding.uses if use.port.role in SHARED_ROLES):
        users[use.argument.index].append(spec.layers[use.place.block.layer or 0])

    def updated(port: Port, layers: list[LayerSpec]) -> Port:
        rope = majority([layer.rope for layer in layers if layer.rope] or spec.ropes or [Rope(dims=spec.head_dim)])
        if port.role in ROPE_ROLES:
            return replace(port, rope=rope)
        if port.role == "mask":  # A layer may narrow the mask that it is given.
            return replace(port, window=max((layer.window for layer in layers), key=lambda each: each or math.inf))
        values = {
            "epsilon": spec.norm_eps,
            "scale": layers[0].score_scale ** port.power,
            "rope_scale": rope.scale,
            "embedding_scale": spec.embedding_scale,
        }
        return replace(port, value=values.get(str(port.role), port.value))

    arguments = enumerate(binding.signature.arguments)
    ports = tuple(updated(port, users[index]) if users[index] else port for index, port in arguments)
    return replace(binding, signature=replace(binding.signature, config=spec, arguments=ports))


def bind_module(dump: Dump) -> Binding:
    """Flattens a module and binds it. If over a third of its products take constants, the weights are inlined ones."""
    flat = straight_graph(dump.module, dump.shapes)

    def bind_with(constants: Collection[Node]) -> Binding:
        return bind(replace(make_plain(flat, constants), own_weights=dump.weights))

    constants, products = constant_values(flat), [node for node in flat.nodes if node.name in PRODUCTS]
    with_constants = [node for node in products if not constants.isdisjoint(node.operands)]
    if 3 * len(with_constants) <= len(products) and not any(node.is_elided for node in flat.nodes):
        return bind_with(())
    # A first binding, with every tensor as an argument, tells the weights from the RoPE tables and masks.
    tensors = list(filter(_may_be_weight, flat.nodes))
    trial, own = bind_with(tensors), len(flat.arguments)
    indices = {trial.plain.arguments[use.argument.index].whole for use in trial.uses if use.port.is_weight}
    forms = {trial.plain.inlined[index - own].form for index in indices if index >= own}
    return bind_with([node for node in tensors if node.form in forms])


def _may_be_weight(node: Node) -> bool:
    if node.name != "constant" or node.is_elided:
        return False
    return (node.result.type.is_float or is_quantised_type(node.result.type)) and compact_array(node).size > 1


def bind(plain: PlainForm, signature: Signature | None = None) -> Binding:
    """Recognises a decoder in a plain graph. Raises MismatchError if its blocks are not wired as a decoder's.

    If a `signature` is given, the roles are taken from it and not inferred.
    """
    blocks = assemble(trace_flow(plain.graph))
    sizes = infer_sizes(blocks)
    if blocks.finding:
        raise MismatchError(blocks.finding)
    stages = cut_stages(blocks, sizes)
    places = place_nodes(blocks, stages)
    uses = [] if signature else find_uses(blocks.flow, sizes, places)
    weights = {index: each for index, each in plain.weights.items() if not each.missing}
    signature = signature or Signature(
        config=sizes.config,
        batch=sizes.batch,
        length=sizes.length,
        slots=sizes.slots,
        arguments=_name_arguments(plain.graph.arguments, uses, weights),
        results=tuple(_name_result(blocks, sizes, places, result) for result in plain.graph.results),
    )
    for stage in stages:
        stage.results = [each for each in stage.results if signature.results[plain.graph.results.index(each)].role]
    return Binding(plain, blocks, sizes, stages, places, uses, weights, signature)


def _name_arguments(arguments: list[Value], uses: list[Use], weights: Mapping[int, Weight]) -> tuple[Port, ...]:
    """Gives each argument the role that most of its uses suggest, so that one faulty layer does not mislead."""
    votes: dict[Value, list[Port]] = defaultdict(list)
    for use in sorted(uses, key=lambda use: use.node.name != "multiply"):  # A norm's weight, before its bias.
        if use.port.role not in (None, EXTRA):
            votes[use.argument].append(use.port)
    ports = {argument: Port(argument.type, None) for argument in arguments}
    taken = set()
    for argument, ballots in votes.items():
        is_tied = any(each.role == "embedding" for each in ballots)
        port = majority(replace(x, role="embedding") if is_tied and x.role == "head" else x for x in ballots)
        if port.role in SHARED_ROLES or port.name not in taken:
            ports[argument] = port
            taken.add(port.name)

    # Tables of cosines and of sines look alike. Which is which is one of the conventions that are tried.
    tables = [argument for argument in votes if ports[argument].role == "rope_cos"]
    for index, argument in enumerate(tables):
        ports[argument] = Port(argument.type, None if len(tables) % 2 else ("rope_cos", "rope_sin")[index % 2])

    scalings = {(use.place.block, use.node.origin.site): use for use in uses if ports[use.argument].role == "scale"}
    for argument, port in ports.items():
        if port.role == "scale":  # It may be applied to both q and k, and it may divide.
            factors = majority(sum(block is each for each, _ in scalings) for block, _ in scalings)
            divides = majority(use.node.name for use in scalings.values() if use.argument is argument) == "divide"
            ports[argument] = replace(port, power=(-1 if divides else 1) / factors)
        elif port.role in _SCALARS or port.role == "mask_closed":
            ports[argument] = replace(port, value=_SCALARS.get(port.role, _lowest(port)))
        elif not port.role and port.type.size == 1 and argument.index in weights:
            ports[argument] = replace(port, role="constant", value=weights[argument.index].read().item())
    return tuple(ports.values())


def _lowest(port: Port) -> float:
    return float(jnp.finfo(port.type.dtype).min) if port.type.is_float else 0


def _name_result(blocks: Blocks, sizes: Sizes, places: dict[Node, Place], result: Value) -> Port:
    """Tells the logits, the best token and the caches apart, by the product that each comes from and by its size."""
    type, place = result.type, places.get(result.node) if result.node else None
    if not place or not place.after:
        return Port(type, None)
    if place.block.kind == "head":
        if type.is_float and type.size == blocks.logits.type.size:
            return Port(type, "logits")
        if type.is_integer and type.size == blocks.logits.type.size // sizes.config.vocab_size:
            return Port(type, "token")
    elif role := CACHE_OF.get(place.after.name):
        slots = sizes.cache_slots(type.size) or 0
        if slots >= sizes.slots - sizes.length or slots == sizes.length:
            return Port(type, role, place.block.layer)
    return Port(type, None)
