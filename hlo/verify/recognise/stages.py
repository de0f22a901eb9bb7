"""Cuts the module at the residual stream, and says which part of which block each operation belongs to."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hlo.ir.cuts import WRITES
from hlo.ir.graph import Node, Value, ancestors
from hlo.verify.recognise.blocks import Block, Blocks, Role
from hlo.verify.recognise.flow import Flow, activations
from hlo.verify.recognise.sizes import Sizes

# The residual stream at a cut. Devices that hold tiles of it, or that have computed it apart, have a value each.
Stream = tuple[Value, ...]


class Place(NamedTuple):
    block: Block
    part: str
    after: Role | None = None  # The product whose result this works on.


@dataclass(eq=False)
class Stage:
    """One block, or several where the stream does not pass between them by itself."""

    blocks: list[Block]
    stream: Stream  # Empty where the tokens come in.
    output: Stream
    results: list[Value] = field(default_factory=list)  # Others that the module returns.

    @property
    def layer(self) -> int | None:
        return next((block.layer for block in self.blocks if block.layer is not None), None)

    @property
    def name(self) -> str:
        return " + ".join(block.kind for block in self.blocks)

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.output, *self.results], stop=self.stream)

    @cached_property
    def arguments(self) -> list[Value]:
        return arguments_of(self.nodes)


def arguments_of(nodes: list[Node]) -> list[Value]:
    used = {operand for node in nodes for operand in node.operands if not operand.node}
    return sorted(used, key=lambda argument: argument.index)


def cut_stages(blocks: Blocks, sizes: Sizes) -> list[Stage]:
    flow = blocks.flow
    owner = {product: index for index, block in enumerate(blocks.all) for product in block.products.values()}
    cuts: dict[int, Stream] = {}
    forked = set()
    for stream, users in _bottlenecks(flow, blocks.logits):
        sources = activations(flow.sources[stream[0]])
        if not sources or any(each.kind != "exit" for each in sources) or (after := owner[sources[-1]]) in forked:
            continue
        if (tiles := sizes.stream_tiles(stream[0].shape)) and not len(stream) % math.prod(tiles):
            cuts[after] = stream
        if users > 1 and after in cuts:  # The next block begins here.
            forked.add(after)
    cuts[len(blocks.all) - 1] = (blocks.logits,)

    stages: list[Stage] = []
    begin = 0
    for end, stream in sorted(cuts.items()):
        stages.append(Stage(blocks.all[begin : end + 1], stages[-1].output if stages else (), stream))
        begin = end + 1
    stage_of = {block: stage for stage in stages for block in stage.blocks}
    for result in dict.fromkeys(flow.graph.results):
        if result is not blocks.logits and flow.sources.get(result):
            stage_of[blocks.all[max(owner[product] for product in flow.sources[result])]].results.append(result)
    return stages


def _bottlenecks(flow: Flow, logits: Value) -> Iterator[tuple[Stream, int]]:
    """The values that every path from the embedding to the logits goes through, and how many operations use each."""
    nodes = [node for node in ancestors([logits]) if node.result in flow.sources]
    users = Counter(operand for node in nodes for operand in set(node.operands) if operand in flow.sources)
    awaited: dict[Value, int] = {}
    for node in nodes:
        for operand in set(node.operands) & awaited.keys():
            awaited[operand] -= 1
            if not awaited[operand]:
                del awaited[operand]
        awaited.update({result: users[result] for result in node.results if users[result]})
        if awaited and all(each.node and _are_twins(each.node, node) for each in awaited):
            sites = {(user.origin[:2], user.name) for user in flow.graph.users[next(iter(awaited))]}
            yield tuple(awaited), len(sites)


def _are_twins(first: Node, second: Node) -> bool:
    """Whether they are one operation of the file, on one device or on two."""
    return first is second or (first.origin[:2] == second.origin[:2] and first.form == second.form)


def place_nodes(blocks: Blocks, stages: list[Stage]) -> dict[Node, Place]:
    flow, nodes = blocks.flow, blocks.flow.nodes
    roles = {product: (block, role) for block in reversed(blocks.all) for role, product in block.products.items()}
    starts = {stage.blocks[0]: max(each.node.order for each in stage.stream if each.node) for stage in stages[1:]}
    readers: dict[Value, set[Block]] = defaultdict(set)  # The blocks whose products come next: one, or some of many.
    for node in reversed(nodes):
        product = flow.products.get(node)
        reached = {roles[product][0]} if product else set().union(*(readers[each] for each in node.results))
        for operand in node.operands:
            readers[operand] |= reached if len(readers[operand]) < 2 else set()
    has_norm = {each for each in roles if any(x.name == "reduce" and x.result.type.is_float for x in each.path)}

    places: dict[Node, Place] = {}
    weighted: set[Node] = set()  # Past a norm on q or k.
    for node in nodes:
        earlier = [each.node for each in node.operands if each.node in places and each.node]
        if not (fed := activations(sources := flow.sources[node.result]) or list(sources)):
            places[node] = places[earlier[0]]
            continue
        (block, role), before = roles[latest := fed[-1]], {places[each].part for each in earlier}
        reader = next(iter(found), None) if len(found := readers[node.result]) == 1 else None
        is_stream = len(fed) > 1 or block.layer is None  # Where no cut tells where a block begins.
        if node in flow.products:
            part = f"projection {role.name}" if block.kind == "attention" and latest.weight else block.kind
            part = {"scores": "scores", "mix": "attention output", "router": "router"}.get(role.name, part)
        elif latest.kind == "exit" and reader and (node.order > starts[reader] if reader in starts else is_stream):
            places[node] = Place(reader, "norm")
            continue
        elif latest.kind == "exit" and block.layer is not None:
            is_own = all(roles[each][0] is block for each in fed)
            part = (
                "residual"
                if not is_own
                else block.kind
                if block.is_routed
                else "norm"
                if latest in has_norm
                else "residual"
            )
        elif block.kind != "attention":
            part = "router" if role.name == "router" else block.kind
        elif latest.weight:
            is_norm = latest in has_norm and weighted.isdisjoint(earlier)
            part = "q/k norm" if is_norm else _part_before_attention(flow, node, role, before)
            if not is_norm or (node.name == "multiply" and _takes_a_tensor(flow, node)):
                weighted.add(node)
        elif role.name == "scores":
            part = "softmax" if node.name in ("reduce", "exponential") or "softmax" in before else "scores"
        else:
            part = "attention output"
        places[node] = Place(block, part, role)
    return places


def _takes_a_tensor(flow: Flow, node: Node) -> bool:
    return any(argument.type.size > 1 for each in node.operands for argument in flow.leaves.get(each, ()))


def _part_before_attention(flow: Flow, node: Node, role: Role, before: set[str]) -> str:
    fed = {each for each in node.operands if each not in flow.leaves}
    if node.name in WRITES or (node.name == "concatenate" and _takes_a_tensor(flow, node)):
        return "cache write"
    is_repeat = node.name != "pad" and node.result.type.size > sum(each.type.size for each in fed)
    if role.name != "wq" and (is_repeat or "KV heads" in before):
        return "KV heads"
    return "cache write" if "cache write" in before else "values" if role.name == "wv" else "RoPE"


class Fingerprints:
    """Numbers values so that two get the same number exactly when the same operations make them, reshapes aside."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, nodes: list[Node], inputs: Mapping[Value, Hashable]) -> dict[Value, int]:
        """`inputs` says what the stream and each argument stand for."""
        numbers = {value: self._number(meaning) for value, meaning in inputs.items()}
        for node in nodes:
            if node.name == "reshape":
                numbers[node.result] = numbers[node.operands[0]]
                continue
            key = node.key([self._number((numbers[operand], operand.type)) for operand in node.operands])
            numbers.update({result: self._number((key, result.index)) for result in node.results})
        return numbers

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
