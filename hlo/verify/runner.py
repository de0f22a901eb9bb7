"""Compiles a part of a module, to be run on chosen values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from hlo.compare.trials import cost
from hlo.ir.builder import Builder
from hlo.ir.error import relative_error
from hlo.ir.graph import Graph, Value, ancestors
from hlo.ir.passes.widen import widen
from hlo.ir.slice import Array, Slice
from hlo.ir.tensors import TensorType

_BRIEF = 0.5  # Seconds, by `cost`, of a run that optimising would take longer than it saves.


def extract(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """The part of a graph that computes `outputs` from `inputs`."""
    builder = Builder(graph.module)
    values = builder.splice_nodes(ancestors(outputs, inputs), {each: builder.argument(each) for each in inputs})
    return builder.finish([values[each] for each in outputs], graph.line)


def is_narrow(type: TensorType) -> bool:
    """Whether it is a 16-bit float."""
    return type.is_float and type.dtype.itemsize == 2


def largest_float_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Of the worst row of any result. Rounding may decide which token is the best, so only floats count."""
    floats = [(x, y) for x, y in zip(actual, expected, strict=True) if y.dtype.kind == "f"]
    return max(relative_error(x, y, by_row=True) if np.isfinite(y).all() else np.inf for x, y in floats)


class Runner:
    """A compiled graph. It computes in `dtype` where the graph is narrower, or as it is written if that is None."""

    def __init__(self, graph: Graph, dtype: DTypeLike | None = None) -> None:
        final = widen(graph, dtype) if dtype else graph
        self._types = [each.type for each in final.arguments]
        self._slice = Slice(final.arguments, final.results, quickly=cost(final.nodes, 0) < _BRIEF)

    def __call__(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        pairs = zip(arrays, self._types, strict=True)
        return self._slice(
            [x if (x.shape, x.dtype) == type else x.reshape(type.shape).astype(type.dtype) for x, type in pairs]
        )
