"""The values that have an index for each token, and their parts in the graph of one token."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from hlo.compile.incremental.axis import Axis
from hlo.compile.incremental.cut import INDEX, Cutter, Index
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.signature import INPUTS, PICK, POSITION, TOKENS, Reading
from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.simplify import simplifying

LAG, SCAN, ATTEND, TAKE = "step.lag", "step.scan", "step.attend", "step.take"
_LONGEST_LAG = 256  # A state holds that many rows, and each step copies them.


class Stream(NamedTuple):
    """A value that has an index for each token."""

    axis: Axis
    at: Callable[[int], Value]  # Makes its part at this offset from the token's position.
    lead: int = 0  # How far ahead of an index lies the last token that it depends on,
    ahead: Node | None = None  # and the operation that reaches there.
    is_shift: bool = False  # Whether an earlier part is as easy to make as the token's own.
    is_cache: bool = False  # Whether it has an index for each slot of the function's own cache instead.


class Streams:
    """What each value of a graph has become in the graph of one token, which `builder` is making.

    A value is a stream, or else has a copy. A copy depends on the tokens only if the graph has one token, or once it
    has picked one.
    """

    def __init__(self, graph: Graph, reading: Reading) -> None:
        self.graph, self.reading = graph, reading
        self.builder = builder = Builder(graph.module, simplifying, merge=True)
        self.cutter = Cutter(builder)
        types = (INDEX._replace(shape=(1,)) if each.index == TOKENS else each for each in graph.arguments)
        self.copies = dict(zip(graph.arguments, map(builder.argument, types), strict=True))
        self.position = builder.arguments[POSITION]
        self.unusable: dict[Value, Node] = {}  # Values of one token that no later operation can take, by their makers.
        self.inputs = {each: frozenset([each.index] if each.index < INPUTS else []) for each in graph.arguments}
        for node in graph.nodes:
            self.inputs |= dict.fromkeys(node.results, frozenset().union(*(self.inputs[x] for x in node.operands)))
        self._streams: dict[Value, Stream] = {}
        if reading.length > 1:
            token = self.copies.pop(graph.arguments[TOKENS])
            self[graph.arguments[TOKENS]] = Stream(Axis(1, reading.length), lambda _: token)

    def __contains__(self, value: object) -> bool:
        return value in self._streams

    def __getitem__(self, value: Value) -> Stream:
        return self._streams[value]

    def __setitem__(self, value: Value, stream: Stream) -> None:
        self._streams[value] = stream

    def dimension(self, value: Value) -> int:
        """The dimension of a stream that holds the tokens."""
        dimension = self[value].axis.dimension(value.shape)
        assert dimension is not None
        return dimension

    def add(self, node: Node, axes: Sequence[Axis], make: Callable[[int], Sequence[Value]], **facts: Any) -> None:
        """Makes streams of an operation's results. They are as its operands are, unless `facts` say otherwise."""
        operands = [self[each] for each in node.operands if each in self]
        leading = max(operands, key=lambda each: each.lead, default=None)
        if leading:
            facts = {"lead": leading.lead, "ahead": leading.ahead, "is_cache": leading.is_cache} | facts

        @cache
        def results_at(offset: int) -> Sequence[Value]:
            origin, self.builder.origin = self.builder.origin, node.origin
            results = make(offset)
            self.builder.origin = origin
            return results

        def result_at(index: int, offset: int) -> Value:
            return results_at(offset)[index]

        for result, axis in zip(node.results, axes, strict=True):
            self[result] = Stream(axis, partial(result_at, result.index), **facts)

    def copy(self, value: Value) -> Value:
        if node := self.unusable.get(value):
            raise NotIncrementalError(node, "this gives a value of one token, for the others to use")
        return self.copies[value]

    def part(self, value: Value, offset: int = 0) -> Value:
        """A stream's part at this offset from the token's position. It is undefined before the text's start."""
        stream = self[value]
        if offset + stream.lead > 0:
            assert stream.ahead
            raise NotIncrementalError(stream.ahead, "this reads a later token")
        if offset >= 0 or stream.is_shift or stream.lead > 0:
            return stream.at(offset)
        if -offset > _LONGEST_LAG and value.node:
            raise NotIncrementalError(value.node, f"this is read more than {_LONGEST_LAG} tokens later")
        own = stream.at(0)
        return self.builder.add(LAG, [own], [own], {"tokens": self.builder.integers(-offset)})[0]

    def operand(
        self, node: Node, value: Value, axis: Axis | None = None, offset: int = 0, *, is_cache: bool = False
    ) -> Value:
        """What an operation on one token takes for an operand. It treats `axis` of that as the tokens' own."""
        if value in self:
            if (self[value].axis, self[value].is_cache) != (axis, is_cache):
                raise mixing(node)
            return self.part(value, offset)
        # What a slot holds must not change with the token that reads it.
        if self.inputs[value] & ({TOKENS, PICK, POSITION} if is_cache else {TOKENS, PICK}):
            raise mixing(node)
        # A function with a cache takes any position, so the token can be the first of those that it is called with.
        index = Index(None if self.reading.has_cache and not is_cache else self.position, offset)
        return self.cutter.cut(self.copy(value), axis, index) if axis else self.copy(value)


def mixing(node: Node) -> NotIncrementalError:
    name = {"flash": "attention", "map_rows": "norm or softmax"}.get(node.name, node.target or node.name)
    return NotIncrementalError(node, f"this {name} combines tokens in a way that no cache or state can")
