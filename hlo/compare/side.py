"""One of the two modules under comparison, in the plain form, with where each argument's values come from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from jaxlib.mlir import ir

from hlo.compare.domain import Domain
from hlo.formats.names import count_hoisted_constants
from hlo.formats.program import Function, Slot, Weight
from hlo.ir.builder import without_effects
from hlo.ir.graph import Graph, Node
from hlo.ir.passes.lift import lift
from hlo.ir.passes.pipeline import MAX_COMPARED, fix_sizes, flatten, straighten
from hlo.ir.passes.specialise import Shape
from hlo.ir.passes.unshard import takes_tiles
from hlo.ir.slice import constant_array
from hlo.ir.tensors import TensorType


@dataclass(eq=False)
class Source:
    """The values of an argument. Two arguments that are paired have one source."""

    name: str
    type: TensorType
    read: Callable[[], np.ndarray] | None = None  # None if they are drawn from a seed.
    is_own: bool = False  # Whether they came with the module.
    is_activation: bool = False  # Whether they stand in for the result of a product.
    is_input: bool = False  # Whether callers pass them, under this name.
    dtypes: list[np.dtype] = field(default_factory=list)  # Drawn values are exact in each.
    domain: Domain | None = None  # If it is known beforehand. Otherwise an integer's uses decide.


@dataclass(eq=False)
class Parameter:
    """An argument of a module's function."""

    name: str  # Empty if its exporter gave it none.
    source: Source
    slot: Slot | None = None  # If callers pass it.

    @property
    def label(self) -> str:
        return f"{self.source.name} ({self.source.type})"


@dataclass(frozen=True)
class Side:
    """One module's plain graph, and the sources of its arguments' values."""

    graph: Graph
    sources: list[Source]  # One for each argument of the graph.
    elided: list[Source]  # Those among them that stand for constants that the file leaves out.


class LoadedFunction:
    """A function at fixed sizes, whose arguments can be paired with another's before it is unsharded."""

    def __init__(self, function: Function, types: Mapping[str, TensorType], context: ir.Context | None) -> None:
        lowered = function.lower(types)
        module = lowered.module.in_context(context or lowered.module.parsed.context)
        graph = fix_sizes(flatten(module, MAX_COMPARED), lowered.sizes(types, "cpu"))
        self.takes_tiles = takes_tiles(graph)
        self.graph = graph if self.takes_tiles else straighten(graph)
        self.hoisted_constants = 0 if function.weights else count_hoisted_constants(module.entry())
        slots = {slot.name: slot for slot in function.inputs}
        self.parameters = [
            _weight(each) if isinstance(each, Weight) else _input(slots[each], types[each], name)
            for each, name in zip(lowered.arguments, lowered.located_names(), strict=True)
            if each is not None
        ]

    def uses(self, parameter: Parameter) -> bool:
        argument = self.graph.arguments[self.parameters.index(parameter)]
        return argument in self.graph.users or argument in self.graph.results

    def unshard(self, arguments: Sequence[Shape | None], results: Sequence[Shape | None]) -> None:
        """Rewrites the graph for one device.

        One that takes tiles needs the whole shapes of its arguments and results.
        """
        self.graph = without_effects(straighten(self.graph, arguments, results) if self.takes_tiles else self.graph)
        for parameter, argument in zip(self.parameters, self.graph.arguments, strict=True):
            parameter.source.type = argument.type

    def side(self) -> Side:
        """The finished side, in which large constants are arguments too."""
        graph, constants = lift(self.graph)
        lifted = list(map(_constant, constants))
        elided = [source for source in lifted if not source.is_own]
        return Side(graph, [parameter.source for parameter in self.parameters] + lifted, elided)


def _input(slot: Slot, type: TensorType, located: str) -> Parameter:
    name = slot.name if slot.name != slot.place else located
    return Parameter(name, Source(name or slot.place, type, is_input=True), slot)


def _weight(weight: Weight) -> Parameter:
    source = Source(weight.label or f"a weight of type {weight.type}", weight.type)
    if not weight.missing:
        source.read, source.is_own = weight.read, True
    return Parameter(weight.label, source)


def _constant(node: Node) -> Source:
    source = Source(f"the constant on line {node.line}", node.result.type)
    if not node.is_elided:
        source.read, source.is_own = partial(constant_array, node), True
    return source
