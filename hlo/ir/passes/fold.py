"""Folds small constant expressions and chains of reshapes, transposes and slices, and merges repeats."""

import numpy as np

from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.patterns import Op, Rules
from hlo.ir.slice import constant_array, evaluate

MAX_FOLDED = 4096  # Elements. A larger constant expression is smaller as the operations that make it.
_NEVER_FOLDED = frozenset({"while", "custom_call", "rng", "partition_id", "replica_id"})
_INDEXED = frozenset({"dynamic_slice", "dynamic_update_slice", "scatter"})

_rules, _slice_rules = Rules(), Rules()


def fold(graph: Graph) -> Graph:
    return rewrite(_fold_constants(graph, graph.nodes), _rules, merge=True)


def fold_indices(graph: Graph) -> Graph:
    """Folds only what computes where to slice or write. All other operations keep their lines."""
    indices: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.name in _INDEXED or not indices.isdisjoint(node.results):
            indices.update(each for each in node.operands if each.type.is_integer or each.type.dtype == bool)
    nodes = [node for node in graph.nodes if not indices.isdisjoint(node.results)]
    return rewrite(_fold_constants(graph, nodes), _slice_rules, merge=True)


def merge_repeats(graph: Graph) -> Graph:
    return rewrite(graph, None, merge=True)


def _fold_constants(graph: Graph, candidates: list[Node]) -> Graph:
    """Replaces the small constant expressions among `candidates` with their values.

    They are evaluated in one run, since XLA takes longer to compile a small expression than to compute many.
    """
    foldable: set[Value] = set()
    for node in candidates:
        is_small = all(0 < each.type.size <= MAX_FOLDED and each.type.dtype.kind not in "cO" for each in node.results)
        if is_small and foldable.issuperset(node.operands) and node.name not in _NEVER_FOLDED and not node.is_elided:
            foldable.update(node.results)
    used = {operand for node in graph.nodes if foldable.isdisjoint(node.results) for operand in node.operands}
    wanted = foldable & (used | set(graph.results))
    nodes = [
        node for node in graph.nodes if len(node.results) == 1 and node.result in wanted and node.name != "constant"
    ]
    if not nodes:
        return graph

    builder = Builder(graph.module)
    values = {argument: builder.argument(argument) for argument in graph.arguments}
    for node, array in zip(nodes, evaluate([node.result for node in nodes]), strict=True):
        builder.origin = node.origin
        is_splat = array.tobytes() == array.flat[:1].tobytes() * array.size
        values[node.result] = builder.constant(array.flat[:1] if is_splat else array, array.shape)
    builder.splice_nodes(graph.nodes, values)
    return builder.finish([values[result] for result in graph.results], graph.line)


@_rules.on(Op(("reshape", "convert", "slice", "concatenate"), "x"))
def _identity(builder: Builder, node: Node, x: Value) -> Value | None:
    return x if x.ir_type == node.result.ir_type else None


@_rules.on(Op("reshape", Op("reshape", "x")))
def _two_reshapes(builder: Builder, node: Node, x: Value) -> Value:
    return builder.reshape(x, node.result.shape)


@_rules.on(Op("transpose", Op("transpose", "x", bind="inner")))
def _two_transposes(builder: Builder, node: Node, x: Value, inner: Value) -> Value:
    first = _node(inner).numbers("permutation")
    return builder.transpose(x, [first[axis] for axis in node.numbers("permutation")])


@_rules.on(Op("transpose", "x"))
def _transpose_that_moves_nothing(builder: Builder, node: Node, x: Value) -> Value | None:
    moved = [axis for axis in node.numbers("permutation") if x.shape[axis] != 1]
    return builder.reshape(x, node.result.shape) if moved == sorted(moved) else None


@_rules.on(Op("broadcast_in_dim", "x"))
def _broadcast_that_copies_nothing(builder: Builder, node: Node, x: Value) -> Value | None:
    if x.type.size != node.result.type.size:
        return None
    in_order = builder.transpose(x, np.argsort(node.numbers("broadcast_dimensions")).tolist())
    return builder.reshape(in_order, node.result.shape)


@_rules.on(Op("broadcast_in_dim", Op("broadcast_in_dim", "x", bind="inner")))
def _two_broadcasts(builder: Builder, node: Node, x: Value, inner: Value) -> Value:
    outer = node.numbers("broadcast_dimensions")
    axes = [outer[axis] for axis in _node(inner).numbers("broadcast_dimensions")]
    return builder.op("broadcast_in_dim", [x], node.result, broadcast_dimensions=axes)


@_rules.on(Op("slice", Op("slice", "x", bind="inner")))
def _two_slices(builder: Builder, node: Node, x: Value, inner: Value) -> Value | None:
    if {*node.numbers("strides"), *_node(inner).numbers("strides")} != {1}:
        return None
    starts = np.add(node.numbers("start_indices"), _node(inner).numbers("start_indices"))
    return builder.slice(x, starts.tolist(), node.result.shape)


@_rules.on(Op("dynamic_slice", "x"))
@_slice_rules.on(Op("dynamic_slice", "x"))
def _slice_at_a_known_start(builder: Builder, node: Node, x: Value) -> Value | None:
    starts = [each.node for each in node.operands[1:]]
    if not all(each and each.name == "constant" for each in starts):
        return None
    limits = np.subtract(x.shape, node.result.shape)  # A start beyond them is clamped.
    known = [int(constant_array(each)) for each in starts if each]
    return builder.slice(x, np.clip(known, 0, limits).astype(int).tolist(), node.result.shape)


def _node(value: Value) -> Node:
    assert value.node
    return value.node
