"""Cuts the module at the residual stream, and says which part of which block each operation belongs to."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo.ir.graph import Node, Value, ancestors
from hlo.verify.recognise.flow import CACHE_WRITES, Block, Flow, Product


class Place(NamedTuple):
    block: Block
    part: str
    after: str | None = None  # The role of the projection whose result this works on.


@dataclass(eq=False)
class Stage:
    """One block, or several where no single value separates them."""

    blocks: list[Block]
    stream: Value | None  # None where the tokens come in.
    output: Value
    results: list[Value] = field(default_factory=list)  # Others that the module returns.

    @property
    def layer(self) -> int | None:
        return next((block.layer for block in self.blocks if block.layer is not None), None)

    @property
    def name(self) -> str:
        return " + ".join(block.kind for block in self.blocks)

    def nodes(self) -> list[Node]:
        return ancestors([self.output, *self.results], stop=[self.stream] if self.stream else [])

    def arguments(self) -> list[Value]:
        used = {operand for node in self.nodes() for operand in node.operands if not operand.node}
        return sorted(used, key=lambda argument: argument.index)


def cut_stages(flow: Flow, stream_shapes: set[tuple[int, ...]]) -> list[Stage]:
    """`stream_shapes` are those that the stream may have at a cut, without their ones."""
    owner = {product: index for index, block in enumerate(flow.blocks) for product in block.products.values()}
    cuts: dict[int, Value] = {}
    settled = set()
    for value, users in _bottlenecks(flow):
        sources = flow.sources[value]
        after = max(owner[product] for product in sources)
        if after in settled or any(product.kind != "exit" for product in sources):
            continue
        if value.type.is_float and tuple(size for size in value.type.shape if size != 1) in stream_shapes:
            cuts[after] = value
        if users > 1:  # The next block's norm begins here.
            settled.add(after)
    cuts[len(flow.blocks) - 1] = flow.logits

    stages: list[Stage] = []
    begin = 0
    for end, value in sorted(cuts.items()):
        stages.append(Stage(flow.blocks[begin : end + 1], stages[-1].output if stages else None, value))
        begin = end + 1
    for result in dict.fromkeys(flow.graph.results):
        if result is not flow.logits and result in flow.sources:
            block = flow.blocks[max(owner[product] for product in flow.sources[result])]
            next(stage for stage in stages if block in stage.blocks).results.append(result)
    return stages


def _bottlenecks(flow: Flow) -> list[tuple[Value, int]]:
    """The values that every path from the embedding to the logits goes through, and how many nodes use each."""
    nodes = [node for node in ancestors([flow.logits]) if node.results[0] in flow.sources]
    users = Counter(operand for node in nodes for operand in set(node.operands) if operand in flow.sources)
    awaited: dict[Value, int] = {}
    found = []
    for node in nodes:
        for operand in set(node.operands) & awaited.keys():
            awaited[operand] -= 1
            if not awaited[operand]:
                del awaited[operand]
        awaited.update({result: users[result] for result in node.results if users[result]})
        if len(awaited) == 1 and (only := next(iter(awaited))).node is node:
            found.append((only, users[only]))
    return found


def place_nodes(flow: Flow, stages: list[Stage]) -> dict[Node, Place]:
    roles = {product: (block, role) for block in flow.blocks for role, product in block.products.items()}
    starts = {
        block: stage.stream.node.order
        for stage in stages
        for block in stage.blocks
        if stage.stream and stage.stream.node
    }
    nodes = flow.nodes
    sinks: dict[Value, set[Product]] = defaultdict(set)
    for node in reversed(nodes):
        reached = {flow.products[node]} if node in flow.products else set().union(*(sinks[v] for v in node.results))
        for operand in node.operands:
            sinks[operand] |= reached

    places: dict[Node, Place] = {}
    for node in nodes:
        latest = max(flow.sources[node.results[0]], key=lambda product: product.node.order)
        block, role = roles[latest]
        before = {places[each.node].part for each in node.operands if each.node in places}
        readers = {roles[product][0] for result in node.results for product in sinks[result]}
        if latest.kind == "exit" and node not in flow.products:
            is_norm = len(readers) == 1 and node.order > starts.get(reader := next(iter(readers)), -1)
            places[node] = (
                Place(reader, "norm") if is_norm else Place(block, "residual" if role != "embedding" else role)
            )
        elif block.kind != "attention":
            places[node] = Place(block, block.kind, role)
        elif node in flow.products and latest.weight:
            places[node] = Place(block, f"projection {role}", role)
        elif role == "scores":
            places[node] = Place(block, "softmax" if node.name == "reduce" or "softmax" in before else "scores", role)
        elif role == "mix":
            places[node] = Place(block, "attention output", role)
        elif node.name in CACHE_WRITES or "cache write" in before:
            places[node] = Place(block, "cache write", role)
        else:
            places[node] = Place(block, "values" if role == "wv" else "RoPE", role)
    return places


class Fingerprints:
    """Numbers values so that two get the same number exactly when the same operations make them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, nodes: list[Node], inputs: Mapping[Value, Hashable]) -> dict[Value, int]:
        """`inputs` says what the stream and each argument stand for."""
        numbers = {value: self._number(meaning) for value, meaning in inputs.items()}
        for node in nodes:
            key = node.key([numbers[operand] for operand in node.operands])
            numbers.update({result: self._number((key, result.index)) for result in node.results})
        return numbers

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
