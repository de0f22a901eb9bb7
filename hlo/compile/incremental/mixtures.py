"""Makes a mixture that computes all of its experts, and masks the results, read only those that a token has chosen.

No form of routing is recognised. A part of a product is skipped for a token if all that it goes into is multiplied by
a factor of zero, or if its own input is.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hlo.compile.incremental.cut import INDEX
from hlo.compile.incremental.elements import Elements
from hlo.compile.incremental.tabulate import Tabulator
from hlo.compile.kernel import Kernel
from hlo.compile.raising.activations import find_activations
from hlo.compile.raising.experts import LEAST_EXPERT_SIDE, joined_experts
from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes
from hlo.ir.editor import Editor
from hlo.ir.elementwise import name_of
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.patterns import behind
from hlo.ir.views import VIEWING, broadcast
from hloserve.model.weights.packed import PANEL

_ALWAYS, _NEVER = -1, -2  # In place of the id of the factor that an element is needed for.
_KERNELS = ("dense", "experts", "attend")
# A skipped product gives zeros, of which these make nothing that is not finite.
_HARMLESS = frozenset(
    {"add", "subtract", "multiply", "negate", "maximum", "minimum", "clamp", "select", "compare", "square"}
)


def stack_shape(kernel: Kernel) -> tuple[int, int, int]:
    """The experts, outputs and inputs of an `experts` kernel."""
    assert kernel.matrix
    outputs = kernel.shape[-1]
    return kernel.matrix.shape[0] // (outputs + -outputs % PANEL), outputs, kernel.matrix.shape[1]


def decides_choices(graph: Graph, value: Value) -> bool:
    """Whether a value is ranked before any other product, as a router's scores are."""
    pending, seen = [value], set()
    while pending:
        for user in (each for each in graph.users.get(pending.pop(), ()) if each not in seen):
            if _ranks(user):
                return True
            seen.add(user)
            pending += [] if user.name in (*_KERNELS, "map_rows") and not _is_softmax(user) else user.results
    return False


def skip_unchosen(editor: Editor, tabulator: Tabulator) -> Graph:
    graph, gates = editor.graph, set[Value]()
    for node in graph.nodes:
        if _ranks(node) or (
            node.name not in _KERNELS and any(x in gates for x in node.operands) and not _widens(node, gates)
        ):
            gates.update(node.results)
    if not gates:
        return graph
    elements = Elements(editor.resident, tabulator)
    needs = _needs(editor, gates, elements)
    for node, kernel in Kernel.all(editor, "dense", "experts"):
        if kernel.matrix not in editor.resident or (kernel.choices and kernel.choices not in editor.resident):
            continue
        by_output = _blocks(needs.get(node.result), 1 if kernel.name == "dense" else kernel.shape[0])
        if kernel.choices and by_output is not None and len(by_output) == kernel.shape[0]:
            choices = _unless_zero(editor.builder, elements, by_output, kernel.choices)
            editor.replace(node.result, replace(kernel, choices=choices).add_to(editor.builder)[0])
        elif kernel.name == "dense" and kernel.shape[0] == 1:
            _split_product(editor, elements, node, kernel, by_output, _blocks(_zeroed_by(kernel.x, gates, elements), 1))
    return editor.finish()


def _ranks(node: Node) -> bool:
    return name_of(node) in ("sort", "top_k", "topk") or (node.name == "reduce" and len(node.results) == 2)


def _is_softmax(node: Node) -> bool:
    return bool((kernel := Kernel.of(node)) and "softmax" in (kernel.function or ""))


def _widens(node: Node, gates: Collection[Value]) -> bool:
    """Whether a node applies the routing's weights to the experts' values, so that its result is no such weight."""
    if node.name not in ("multiply", "dot", "dot_general"):
        return False
    sizes = [(each in gates, behind(each, VIEWING).type.size) for each in node.operands]
    return any(not is_gate and size > max(own for other, own in sizes if other) for is_gate, size in sizes)


def _gating(node: Node, gates: Collection[Value], elements: Elements) -> tuple[Value, np.ndarray] | None:
    """If a node weighs the experts' values: that operand, and the id of the factor of each of its elements."""
    if node.result in gates or node.name not in ("multiply", "dot", "dot_general"):
        return None
    for side, (gate, other) in enumerate((node.operands, node.operands[::-1])):
        if gate in gates and other not in gates:
            ids = elements.ids(gate)
            if node.name == "multiply":
                return other, ids
            own, theirs = dot_axes(node)[side], dot_axes(node)[1 - side]
            if all(gate.shape[axis] == 1 for axis in own.free):
                order = [*theirs.batch, *theirs.contracted, *theirs.free]
                shape = [other.shape[axis] if axis not in theirs.free else 1 for axis in order]
                ids = ids.transpose([*own.batch, *own.contracted, *own.free]).reshape(shape)
                return other, np.broadcast_to(ids.transpose(np.argsort(order)), other.shape)
    return None


def _needs(editor: Editor, gates: Collection[Value], elements: Elements) -> dict[Value, np.ndarray]:
    """For each element of each value, the factor that must not be zero for it to matter."""
    in_activations = {node for expression, _ in find_activations(editor) for node in expression.nodes}
    needs = {editor.graph.results[0]: np.array(_ALWAYS)}
    for node in editor.nodes(backwards=True):
        own = needs.get(node.result, np.array(_NEVER)) if len(node.results) == 1 else np.array(_ALWAYS)
        found = dict.fromkeys(node.operands, np.array(_ALWAYS))
        kernel = Kernel.of(node)
        if gating := _gating(node, gates, elements):
            found[gating[0]] = gating[1]
        elif (own == _ALWAYS).all():
            pass
        elif moved := elements.moved_operands(node):
            for operand in moved:
                numbered = [
                    np.arange(x.type.size).reshape(x.shape) if x is operand else np.full(x.shape, -1) for x in moved
                ]
                places = elements.move(node, numbered)
                found[operand] = _common(places, np.broadcast_to(own, places.shape), operand.type.size).reshape(
                    operand.shape
                )
        elif node.name in _HARMLESS or node in in_activations:
            found = {each: own if each.shape == node.result.shape else np.array(_ALWAYS) for each in node.operands}
        elif kernel and kernel.name in ("dense", "experts"):
            rows = np.indices(kernel.shape)[0]
            found[kernel.x] = _common(rows, np.broadcast_to(own, rows.shape), kernel.shape[0])[:, None]
        for operand, need in found.items():
            other = needs.get(operand, need)
            needs[operand] = np.where(
                (other == need) | (other == _NEVER), need, np.where(need == _NEVER, other, _ALWAYS)
            )
    return {value: np.broadcast_to(need, value.shape) for value, need in needs.items()}


def _common(places: np.ndarray, needs: np.ndarray, size: int) -> np.ndarray:
    """For each place, the one factor that all its uses are needed for."""
    is_used = (places >= 0) & (needs != _NEVER)
    low, high = np.full(size, np.iinfo(np.int64).max), np.full(size, _NEVER)
    np.minimum.at(low, places[is_used], needs[is_used])
    np.maximum.at(high, places[is_used], needs[is_used])
    return np.where((low == high) | (high == _NEVER), high, _ALWAYS)


def _zeroed_by(value: Value, gates: Collection[Value], elements: Elements) -> np.ndarray | None:
    """For each element, a factor that it has been multiplied by."""
    if not (node := value.node):
        return None
    if node.name in VIEWING:
        inner = _zeroed_by(node.operands[0], gates, elements)
        return None if inner is None else elements.move(node, [inner])
    gating = _gating(node, gates, elements) if node.name == "multiply" else None
    return gating[1] if gating else None


def _blocks(factors: np.ndarray | None, least: int) -> np.ndarray | None:
    """The factor of each of the equal runs that the elements fall into, if they do. There are at `least` so many."""
    if factors is None or (factors < 0).any():
        return None
    flat = factors.ravel()
    size = int(np.gcd.reduce([len(flat) // least, *(np.flatnonzero(np.diff(flat)) + 1)]))
    return flat[::size] if size >= LEAST_EXPERT_SIDE else None


def _unless_zero(builder: Builder, elements: Elements, factors: np.ndarray, choices: Value) -> Value:
    """The choices, with none where the factor is zero."""
    values, places = elements.selection(factors)
    joined = builder.concatenate([builder.reshape(each, [each.type.size]) for each in values], 0)
    if places != tuple(range(joined.type.size)):
        joined = builder.concatenate([builder.slice_axis(joined, 0, place, 1) for place in places], 0)
    weights = builder.reshape(joined, choices.shape)
    is_zero = builder.compare("EQ", weights, builder.constant(np.zeros(1, weights.type.dtype), weights.shape))
    return builder.op(
        "select", [is_zero, builder.constant(np.array([-1], INDEX.dtype), choices.shape), choices], choices
    )


def _split_product(
    editor: Editor,
    elements: Elements,
    node: Node,
    kernel: Kernel,
    by_output: np.ndarray | None,
    by_input: np.ndarray | None,
) -> None:
    """Makes experts of the blocks of a matrix's outputs, or else of its inputs, whose results are then added up."""
    if (factors := by_input if by_output is None else by_output) is None:
        return
    assert kernel.matrix
    builder, count, (outputs, inputs) = editor.builder, len(factors), kernel.matrix.shape
    if by_output is not None:
        stack = builder.reshape(kernel.matrix, [count, outputs // count, inputs])
        x = broadcast(builder, kernel.x, [count, inputs], [0, 1])
    else:
        stack = builder.transpose(builder.reshape(kernel.matrix, [outputs, count, inputs // count]), [1, 0, 2])
        x = builder.reshape(kernel.x, [count, inputs // count])
    choices = _unless_zero(builder, elements, factors, builder.constant(np.arange(count, dtype=INDEX.dtype)[:, None]))
    split = Kernel("experts", x, (count, 1, stack.shape[1]), matrix=joined_experts(builder, stack), choices=choices)
    (result,) = split.add_to(builder)
    if by_output is None:
        parts = [builder.slice_axis(result, 0, index, 1) for index in range(count)]
        result = parts[0]
        for part in parts[1:]:
            result = builder.op("add", [result, part], part)
    editor.replace(node.result, result)
