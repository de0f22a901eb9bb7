"""A function as a data-flow graph. A graph never changes: a pass builds a new one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.module import Module
from hlo.ir.tensors import TensorType

# These move or copy elements and compute nothing.
LAYOUT = frozenset({"reshape", "transpose", "broadcast_in_dim", "broadcast", "slice", "concatenate", "reverse"})
DYNAMIC_LAYOUT = frozenset({"dynamic_reshape", "dynamic_broadcast_in_dim", "real_dynamic_slice"})  # At computed sizes.
WHOLE_VIEWS = frozenset({"reshape", "transpose", "broadcast_in_dim", "convert"})  # These keep every element.
COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
PRODUCTS = frozenset({"dot_general", "dot", "convolution"})
LOOKUPS = frozenset({"gather", "torch_index_select", "dynamic_slice"})
WRITES = frozenset({"scatter", "dynamic_update_slice"})
SIZE_QUERIES = frozenset({"get_dimension_size", "shape_of", "dim"})
RAISED = "hloserve."  # The dialect of the nodes that stand for whole layers.
_EFFECTS = frozenset({"rng", "infeed", "outfeed", "send", "recv"})


class Origin(NamedTuple):
    """Where a node came from in the user's file."""

    line: int
    calls: tuple[int, ...] = ()  # The lines of the calls that were inlined around it, innermost first.
    device: int | None = None  # Whose share it computes, in a sharded module.

    @property
    def site(self) -> tuple[int, tuple[int, ...]]:
        """The origin without its device. All devices' copies of one operation have the same site."""
        return self.line, self.calls


@dataclass(eq=False, slots=True)
class Value:
    """A result of a node, or an argument of a graph."""

    type: TensorType  # OPAQUE for a tuple, a token or an index.
    ir_type: ir.Type
    # None for an argument. Printing it would print every path to the value.
    node: "Node | None" = field(default=None, repr=False)
    index: int = 0  # Among the node's results, or the graph's arguments.
    view: Any = field(default=None, repr=False)  # Kept by `view_of`, which the rewrites ask very often.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape


@dataclass(eq=False, slots=True)
class Node:
    """One operation.

    Its regions, and the functions that it calls, are closed graphs. The outer values that they use are the node's
    last `captures` operands, and each region's last arguments.
    """

    kind: str  # Such as stablehlo.add.
    name: str  # The same without its dialect.
    attributes: Mapping[str, ir.Attribute]
    operands: list[Value]
    origin: Origin
    regions: tuple["Graph", ...] = ()
    captures: int = 0
    results: list[Value] = field(default_factory=list)
    order: int = 0  # Above that of every node that it uses.
    _form: Hashable = None

    @property
    def line(self) -> int:
        return self.origin.line

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def operand_orders(self) -> list[list[Value]]:
        """The orders of its operands that give the same result."""
        return [self.operands, self.operands[::-1]] if self.name in COMMUTATIVE else [self.operands]

    @property
    def form(self) -> Hashable:
        """A key for the operation without its operands: its kind, attributes, result types and regions.

        MLIR keeps one copy of each attribute, so comparing them is exact.
        """
        if self._form is None:
            types = tuple(result.ir_type for result in self.results)
            self._form = self.kind, frozenset(self.attributes.items()), types, tuple(each.form for each in self.regions)
        return self._form

    def key(self, operands: Iterable[int]) -> Hashable:
        """A key that is equal for two nodes that compute the same, given numbers that stand for their operands."""
        if self.is_elided:
            return id(self)
        return self.form, tuple(sorted(operands) if self.name in COMMUTATIVE else operands)

    @property
    def target(self) -> str | None:
        """What a custom call calls."""
        name = self.attributes.get("call_target_name")
        return None if name is None else ir.StringAttr(name).value_bytes.decode(errors="replace")

    @property
    def is_raised(self) -> bool:
        """Whether it is a node of our own, which stands for a whole layer."""
        return self.kind.startswith(RAISED)

    @property
    def direction(self) -> str:
        """What a comparison asks: EQ, NE, LT, LE, GT or GE."""
        return str(self.attributes["comparison_direction"]).removesuffix(">")[-2:]

    @property
    def is_elided(self) -> bool:
        """Whether it is a constant whose values the printer left out. The reader puts all other resources inline."""
        if self.name != "constant" or isinstance(value := self.attributes.get("value"), ir.DenseElementsAttr):
            return False
        return str(value).startswith("dense_resource<")

    @property
    def has_effect(self) -> bool:
        if self.regions and any(region.has_effect for region in self.regions):
            return True
        return self.name in _EFFECTS or str(self.attributes.get("has_side_effect")) == "true"

    def twin(self, operands: Sequence[Value], origin: Origin) -> "Node":
        """The same operation on other operands, with results of the same types."""
        twin = Node(self.kind, self.name, self.attributes, list(operands), origin, self.regions, self.captures)
        twin.results = [Value(each.type, each.ir_type, twin, each.index) for each in self.results]
        twin._form = self._form
        return twin

    def number(self, key: str) -> int:
        """An integer attribute."""
        return ir.IntegerAttr(self.attributes[key]).value

    def numbers(self, key: str) -> tuple[int, ...]:
        """A list of integers, in StableHLO's spelling or MHLO's. Empty if the attribute is absent."""
        attribute = self.attributes.get(key)
        if isinstance(attribute, ir.DenseIntElementsAttr):
            return tuple(np.asarray(attribute).ravel().tolist())
        return () if attribute is None else tuple(map(int, attribute))  # type: ignore[call-overload]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function, or a region of an operation."""

    arguments: list[Value]
    nodes: list[Node]  # Each after those that it uses.
    results: list[Value]
    module: Module
    line: int  # Of the function, or of the operation that holds the region.
    passes: tuple[str, ...] = ()  # Those of the pipeline that its module needed.

    @property
    def context(self) -> ir.Context:
        return self.module.parsed.context

    @cached_property
    def form(self) -> Hashable:
        """A key that is equal for two graphs that are the same operation for operation."""
        numbers = {argument: index for index, argument in enumerate(self.arguments)}
        steps = []
        for node in self.nodes:
            steps.append(node.key([numbers[operand] for operand in node.operands]))
            numbers.update({result: len(numbers) + result.index for result in node.results})
        types = tuple(argument.ir_type for argument in self.arguments)
        return types, tuple(steps), tuple(numbers[result] for result in self.results)

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that take each value as an operand. An unused value has no entry."""
        users = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def float_types(self) -> set[np.dtype]:
        """The float types of 16 bits and more that its values have."""
        values = (*self.arguments, *(result for node in self.walk() for result in node.results))
        return {each.type.dtype for each in values if each.type.dtype.itemsize > 1 and each.type.is_float}

    def walk(self) -> Iterator[Node]:
        """Every node, with those inside regions."""
        for node in self.nodes:
            yield from walk(node)


def walk(node: Node) -> Iterator[Node]:
    """The node, and all those inside its regions."""
    yield node
    for region in node.regions:
        yield from region.walk()


def ancestors(values: Iterable[Value], stop: Iterable[Value] = ()) -> list[Node]:
    """The nodes that compute `values` without going back past `stop`, in order."""
    seen, pending, nodes = set(stop), list(values), set()
    while pending:
        value = pending.pop()
        if value not in seen and value.node:
            seen.add(value)
            nodes.add(value.node)
            pending += value.node.operands
    return sorted(nodes, key=lambda node: node.order)


def constant_values(graph: Graph, given: Iterable[Value] = ()) -> set[Value]:
    """The values that depend on no argument, other than the `given` ones."""
    constants = set(given)
    for node in graph.nodes:
        if constants.issuperset(node.operands) and not (node.has_effect or node.is_elided or node.name.endswith("_id")):
            constants.update(node.results)
    return constants
