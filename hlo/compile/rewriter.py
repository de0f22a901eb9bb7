"""A function on its way through the rewrites, before any weight is packed. `inspect` needs no more than this."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import jax
import numpy as np

from hlo.compile.prepare import Prepared
from hlo.compile.rewrites import REWRITES, Rewrite
from hlo.formats.program import Function, Weight
from hlo.ir.editor import Scope
from hlo.ir.graph import PRODUCTS, Graph
from hlo.ir.passes.pipeline import canonicalise
from hloserve.model.kernels.cpu import instruction_sets

_MEMORY_MARGIN = 3  # Times the weights and inputs: the packed copy, and what packing and the comparison take.
_WORTH_TUNING = PRODUCTS | {"reduce", "reduce_window", "batch_norm_training"}


def has_kernels(device: jax.Device) -> bool:
    return device.platform == "cpu" and bool(instruction_sets())


def resident_arguments(
    function: Function, arguments: Sequence[str | Weight | None], given: frozenset[str]
) -> list[str | Weight]:
    """The prepared graph's arguments, with its default in place of each input that callers do not pass."""
    defaults = {x.name: x.default for x in function.inputs if x.default and not x.is_state and x.name not in given}
    return [defaults.get(each, each) if isinstance(each, str) else each for each in arguments if each]


def why_too_large(argument_bytes: int, memory: int) -> str | None:
    is_short = _MEMORY_MARGIN * argument_bytes > memory
    return "there is too little memory for the packed weights beside the original ones" if is_short else None


def why_untunable(prepared: Prepared) -> str | None:
    graph = prepared.graph
    if prepared.checks:
        return "it checks its own results"
    if graph.has_effect or any(not node.results for node in graph.nodes):
        return "it has side effects, so its runs cannot be compared"
    if not any(node.name in _WORTH_TUNING for node in graph.walk()):
        return "it has no products and no reductions"
    return None


def narrow_type(graph: Graph) -> np.dtype | None:
    """The coarsest 16-bit type that a product takes."""
    types = (operand.type for node in graph.walk() if node.name in PRODUCTS for operand in node.operands)
    narrow = {each.dtype for each in types if each.is_float and each.dtype.itemsize == 2}
    return max(narrow, key=lambda dtype: float(jax.numpy.finfo(dtype).eps), default=None)


class Rewriter:
    def __init__(
        self, graph: Graph, readers: Mapping[int, Callable[[], np.ndarray] | None], device: jax.Device
    ) -> None:
        """`readers` has the resident arguments by their index, with None for one whose values are missing."""
        self._graph, self._readers = graph, readers
        on_kernels = has_kernels(device)
        self.rewrites = [each for each in REWRITES if on_kernels or not each.needs_kernels]
        self.scope = Scope(frozenset(readers), narrow_type(graph) if on_kernels else None)

    @cached_property
    def canonical(self) -> Graph:
        """The canonical graph. The kernels compute in float32, so a module in 16 bits is widened."""
        arguments = self._graph.arguments
        scalars = {index: read() for index, read in self._readers.items() if read and arguments[index].type.size == 1}
        return canonicalise(self._graph, scalars, widens=self.scope.narrow is not None)

    def rewritten(self, rewrites: Sequence[Rewrite]) -> Graph:
        graph = self.canonical
        for rewrite in rewrites:
            graph = rewrite.apply(graph, self.scope)
        return graph
