"""Ends an open size where it would index past a table, as a length does past that of learnt positions.

PyTorch fails there, and its trace does not say so. XLA would read the last row instead.
"""

from dataclasses import replace

from hlo.export.traced import Limits, Traced
from hlo.ir.analyses.index_bounds import IndexBounds
from hlo.ir.analyses.sizes import Sizes
from hlo.ir.builder import without_effects
from hlo.ir.dimensions import index_limits
from hlo.ir.graph import Graph
from hlo.ir.passes.pipeline import flatten
from hlo.ir.tensors import ANY

_UNBOUNDED = 2**30


def within_tables(traced: Traced) -> Traced:
    if not traced.limits:
        return traced
    graph = without_effects(flatten(traced.lower()))
    return replace(traced, limits={name: _limits_of(name, traced, graph) for name in traced.limits})


def _limits_of(name: str, traced: Traced, graph: Graph) -> Limits:
    limits, inputs = traced.limits[name], zip(graph.arguments, traced.inputs.values(), strict=False)
    axes = {value: [axis for axis, size in enumerate(each.shape) if size == name] for value, each in inputs}
    sizes = Sizes(graph, axes, (limits.least, limits.nearest(_UNBOUNDED)))
    bounds, ends = IndexBounds(graph, sizes), [] if limits.most == ANY else [limits.most]
    for node in graph.nodes:
        if node.name == "gather" and node.operands[0].type.is_static and (index := bounds.get(node.operands[1])):
            offset, rows = index.high - sizes.shared, index_limits(node, 1)
            ends += [rows[0] - 1 - offset] if isinstance(offset, int) and len(rows) == 1 else []
    most = min(ends, default=ANY)
    return Limits(limits.least, most, tuple(each for each in limits.doubtful if most == ANY or each <= most))
