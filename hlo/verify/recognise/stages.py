"""Cuts the module at the residual stream into stages, which can be run and compared one at a time."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hlo.ir.graph import Node, Value, ancestors
from hlo.verify.recognise.blocks import Block, Blocks
from hlo.verify.recognise.flow import Flow, activations
from hlo.verify.recognise.sizes import Sizes

# The residual stream at a cut. Devices that hold tiles of it, or that have computed it apart, have a value each.
Stream = tuple[Value, ...]


@dataclass(eq=False)
class Stage:
    """The operations between two cuts: one block, or several if the stream never passes between them alone."""

    blocks: list[Block]
    stream: Stream  # Empty where the tokens come in.
    output: Stream
    results: list[Value] = field(default_factory=list)  # What else of it the module returns, such as caches.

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
    """The graph's arguments that these nodes use, in order."""
    used = {operand for node in nodes for operand in node.operands if not operand.node}
    return sorted(used, key=lambda argument: argument.index)


def cut_stages(blocks: Blocks, sizes: Sizes) -> list[Stage]:
    """Cuts after each block, at the last value that holds the whole stream before the next block branches off it."""
    flow = blocks.flow
    owner = {product: index for index, block in enumerate(blocks.all) for product in block.products.values()}
    cuts: dict[int, Stream] = {}
    forked = set()
    for stream, users in _bottlenecks(flow, blocks.logits):
        sources = activations(flow.sources[stream[0]])
        is_stream = sources and all(each.kind == "exit" for each in sources)
        if not is_stream or (after := owner[sources[-1]]) in forked:
            continue
        if (tiles := sizes.stream_tiles(stream[0].shape)) and len(stream) % math.prod(tiles) == 0:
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
    live: dict[Value, int] = {}  # The live values, with how many users each has yet to meet.
    for node in nodes:
        for operand in set(node.operands) & live.keys():
            live[operand] -= 1
            if not live[operand]:
                del live[operand]
        live.update({result: users[result] for result in node.results if users[result]})
        if live and all(each.node and _are_twins(each.node, node) for each in live):
            sites = {(user.origin.site, user.name) for user in flow.graph.users[next(iter(live))]}
            yield tuple(live), len(sites)


def _are_twins(first: Node, second: Node) -> bool:
    """Whether they are one operation of the file, on one device or on two."""
    return first is second or (first.origin.site == second.origin.site and first.form == second.form)


class Fingerprints:
    """Value numbering: two values get the same number exactly when the same operations make them, reshapes aside."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, nodes: list[Node], inputs: Mapping[Value, Hashable]) -> dict[Value, int]:
        """The number of each value of these nodes. `inputs` says what the stream and each argument stand for."""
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
