"""What each input of a function is for, by what the graph does with it. Names and order say too little."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from hlo.ir.algebra.ranges import Range
from hlo.ir.analyses.ranges import Ranges
from hlo.ir.dimensions import index_limits
from hlo.ir.graph import LAYOUT, LOOKUPS, PRODUCTS, SIZE_QUERIES, WRITES, Graph, Node, Value
from hlo.ir.magnitudes import HUGE, MASKED
from hlo.ir.patterns import behind


class MaskValues(NamedTuple):
    """What a mask holds for a token that is seen, and for one that is hidden."""

    seen: float
    hidden: float


# A factor, a term of the scores, and a flag on the padding.
MASK_VALUES = MaskValues(1, 0), MaskValues(0, MASKED), MaskValues(0, 1)


class Purpose(NamedTuple):
    """The uses of one input."""

    table_rows: frozenset[int] = frozenset()  # Of each table that it alone indexes.
    is_angle: bool = False  # Whether its sine, its cosine or its complex exponential is taken, as RoPE does.
    mask: MaskValues | None = None
    is_written: bool = False  # Whether a part of it is replaced, as a cache's is.
    places_a_write: bool = False  # Whether it says where in such a tensor.
    bounds_a_count: bool = False  # Whether it is compared with numbers that count along an axis.
    picks: bool = False  # Whether it indexes what another input's integers have given.


def find_purposes(graph: Graph, inputs: Sequence[Value]) -> list[Purpose]:
    """The uses of each of the arguments that callers pass. The other arguments are weights.

    A dump may pass hundreds of weights too, so the whole graph is walked once, and not for each input.
    """
    sources = _sources(graph, inputs)
    integers = sum(1 << index for index, each in enumerate(inputs) if each.type.is_integer)
    nodes_by_sources: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.results:
            nodes_by_sources[sources[node.results[0]]].append(node)
    writes = [node for node in graph.nodes if node.name in WRITES and node.result.type.is_float]
    lookups = [node for node in graph.nodes if node.name in LOOKUPS]
    comparisons = [node for node in graph.nodes if node.name == "compare"]

    def purpose(argument: Value, bit: int) -> Purpose:
        nodes = nodes_by_sources[bit]  # Those that depend on no other input.
        own = {argument, *(result for node in nodes for result in node.results)}
        counted = _made_from(graph, argument, stop=LOOKUPS | PRODUCTS)
        in_others = (node for node in lookups if sources[node.operands[0]] & integers & ~bit)
        return Purpose(
            frozenset(rows for node in nodes for rows in _table_rows(node, own)),
            any(map(_takes_an_angle, nodes)),
            mask_values(graph, argument),
            is_written=any(behind(node.operands[0], LAYOUT | {"convert"}) is argument for node in writes),
            places_a_write=any(x in counted and x.type.is_integer for node in writes for x in node.operands[1:]),
            bounds_a_count=any(_compares_with_a_count(node, counted) for node in comparisons),
            picks=any(not counted.isdisjoint(node.operands[1:]) for node in in_others),
        )

    return [purpose(argument, 1 << index) for index, argument in enumerate(inputs)]


def mask_values(graph: Graph, argument: Value) -> MaskValues | None:
    """What the input holds if it is a mask: one value makes sure that a score is masked, and the other does not."""
    if argument.type.dtype.kind in "cO":
        return None
    own = _made_from(graph, argument, stop=PRODUCTS | {"exponential"})
    users = {node for value in own for node in graph.users.get(value, ())}
    terms = [term for node in users for term in _score_terms(graph, node, own)]
    # Any float is low when it is given a low value. An activation is told from a term by going into a product too.
    may_be_term = argument.type.is_float and not any(node.name in PRODUCTS for node in users)
    for values in (each for each in MASK_VALUES if each.hidden >= 0 or may_be_term):
        numbers = values.seen, -HUGE if values.hidden < 0 else values.hidden
        seen, hidden = (Ranges({argument: Range.at(each)}, are_reals=True) for each in numbers)
        if any((hidden[term] * sign).high <= MASKED < (seen[term] * sign).high for term, sign in terms):
            return values
    return None


def _sources(graph: Graph, inputs: Sequence[Value]) -> dict[Value, int]:
    """For each value, the inputs whose elements it depends on, as a bit for each."""
    sources = defaultdict(int, {argument: 1 << index for index, argument in enumerate(inputs)})
    for node in graph.nodes:
        if node.name not in SIZE_QUERIES:
            sources.update(dict.fromkeys(node.results, reduce(or_, (sources[each] for each in node.operands), 0)))
    return sources


def _made_from(graph: Graph, argument: Value, stop: Collection[str]) -> set[Value]:
    """The values that depend on the argument's elements, without passing any of the operations in `stop`."""
    found, pending = {argument}, [argument]
    while pending:
        for node in graph.users.get(pending.pop(), ()):
            if node.name not in SIZE_QUERIES and node.name not in stop and found.isdisjoint(node.results):
                found.update(node.results)
                pending += node.results
    return found


def _table_rows(node: Node, own: Collection[Value]) -> Iterator[int]:
    if node.name in LOOKUPS and node.operands[0] not in own and node.operands[0].type.is_static:
        for at, operand in enumerate(node.operands):
            yield from index_limits(node, at) if operand in own else ()


def _compares_with_a_count(node: Node, own: Collection[Value]) -> bool:
    sources = (behind(other, LAYOUT).node for x, other in (node.operands, node.operands[::-1]) if x in own)
    return any(source and source.name == "iota" for source in sources)


def _takes_an_angle(node: Node) -> bool:
    return node.name in ("sine", "cosine") or (node.name == "exponential" and node.result.type.dtype.kind == "c")


def _score_terms(graph: Graph, node: Node, own: Collection[Value]) -> list[tuple[Value, int]]:
    """If the node changes scores by one of these values: what it gives or adds, and with which sign."""
    if node.name not in ("select", "add", "subtract") or node.result not in own or not node.result.type.is_float:
        return []
    if not _reaches(graph, node, {"exponential"}):
        return []
    if node.name == "select":
        return [(node.result, 1)]
    if not _reaches(graph, node, PRODUCTS, backwards=True):
        return []
    signs = 1, -1 if node.name == "subtract" else 1
    return [(each, sign) for each, sign in zip(node.operands, signs, strict=True) if each in own]


def _reaches(graph: Graph, start: Node, names: Collection[str], *, backwards: bool = False) -> bool:
    """Whether an operation with one of these names comes after the node, or before it, with no product between."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        users = [user for result in node.results for user in graph.users.get(result, ())]
        for each in [operand.node for operand in node.operands if operand.node] if backwards else users:
            if each.name in names:
                return True
            if each not in seen and each.name not in PRODUCTS:
                seen.add(each)
                pending.append(each)
    return False
