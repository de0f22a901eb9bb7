"""Brings a module to the form that is recognised."""

from hlo.ir.builder import without_effects
from hlo.ir.from_mlir import from_mlir
from hlo.ir.graph import Graph
from hlo.ir.module import Module
from hlo.ir.passes.fold import merge_repeats
from hlo.ir.passes.inline import inline
from hlo.ir.passes.normalise import normalise
from hlo.ir.support import first_unsupported
from hlo.ir.tensors import OPAQUE
from model.errors import InputError

MAX_OPERATIONS = 200_000
# XLA's own spellings of operations that StableHLO lacks. No other custom call is ever run.
_PURE_CALLS = frozenset({"mhlo.erf", "mhlo.tan", "mhlo.topk"})


def plain_graph(module: Module) -> Graph:
    graph = merge_repeats(without_effects(normalise(inline(from_mlir(module), MAX_OPERATIONS))))
    for node in graph.walk():
        if node.name == "while":
            raise InputError(f"line {node.line}: {node.kind} is a loop; export with the layers unrolled")
        if node.target is not None and node.target not in _PURE_CALLS:
            raise InputError(f"line {node.line}: what the custom call @{node.target} computes is not known")
    if problem := first_unsupported(graph, "cpu"):
        raise InputError(problem)
    for value in (*graph.arguments, *(result for node in graph.nodes for result in node.results)):
        line = value.node.line if value.node else graph.line
        if value.type == OPAQUE:
            raise InputError(f"line {line}: values of type {value.ir_type} are not supported")
        if not value.type.is_static:
            raise InputError(f"line {line}: {value.ir_type} has a dynamic size; export with fixed sizes")
    return graph
