"""Makes one node of a product whose rows each take a matrix from a stack, as a mixture of experts has it.

XLA would copy the chosen matrix for every row. The kernel groups the rows by expert, and reads each matrix in place.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compile.kernel import Kernel, are_float32
from hlo.compile.raising.scores import DOTS
from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes, gathered_axes, index_limits
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.views import Step, View, broadcast, size_of, view_of
from hloserve.model.weights.packed import PANEL

LEAST_EXPERT_SIDE = PANEL  # A thinner matrix would be mostly padding, and too little work for a call of its own.


class _Stack(NamedTuple):
    """A product's operand as matrices[choices], with its batch axes first and then its free ones."""

    matrices: Value  # Resident, [experts, outputs, inputs].
    choices: Value  # int32.


def raise_experts(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    for node in editor.nodes(DOTS):
        for side in (1, 0) if are_float32(*node.operands, node.result) else ():
            if (stack := _read_stack(editor, node, side)) and min(stack.matrices.shape[1:]) >= LEAST_EXPERT_SIDE:
                editor.replace(node.result, _multiply(editor, node, side, stack))
                break
    return editor.finish()


def _read_stack(editor: Editor, node: Node, side: int) -> _Stack | None:
    builder, weight, axes = editor.builder, node.operands[side], dot_axes(node)[side]
    ordered = builder.transpose(weight, [*axes.batch, *axes.free, *axes.contracted])
    batch, inputs = size_of(weight, axes.batch), size_of(weight, axes.contracted)
    if weight in editor.resident:
        matrices = builder.reshape(ordered, [batch, size_of(weight, axes.free), inputs])
        return _Stack(matrices, builder.constant(np.arange(batch, dtype=np.int32)))
    view = view_of(ordered)
    if not (lookup := _lookup_of_matrices(editor, view.base)) or view.offset:
        return None
    table, indices = lookup.operands
    experts, size = table.shape[0], table.type.size // table.shape[0]
    count, outputs = weight.type.size // size, size // inputs
    if size % inputs or count * size != weight.type.size or count % batch:
        return None
    if not (steps := view.axes([count, outputs, inputs])) or any(step.stride % size for step in steps[0]):
        return None
    in_table = View.of_steps(table, 0, [Step(experts, size), *steps[1], *steps[2]])
    in_indices = View.of_steps(indices, 0, [Step(step.size, step.stride // size) for step in steps[0]])
    if not (in_table.is_permutation and in_indices.is_permutation):
        return None
    matrices = in_table.permute(builder, builder.convert(table, np.float32), (experts, outputs, inputs))
    # A lookup clamps its indices, which a narrower type must not wrap around first.
    ends = [builder.constant(np.array(each, indices.type.dtype)) for each in (0, experts - 1)]
    clamped = builder.op("clamp", [ends[0], indices, ends[1]], indices)
    return _Stack(matrices, in_indices.permute(builder, builder.convert(clamped, np.int32), (count,)))


def _lookup_of_matrices(editor: Editor, value: Value) -> Node | None:
    """The gather that makes the value, if it takes one whole entry of a resident table for each index."""
    while value.node and value.node.name in ("convert", "reshape") and value.type.dtype == np.float32:
        value = value.node.operands[0]
    if not (node := value.node) or node.name != "gather" or node.operands[0] not in editor.resident:
        return None
    table, indices = node.operands
    shift = len(value.shape) - len(table.shape)
    entry = {axis + shift: axis for axis, size in enumerate(table.shape) if axis and size > 1}
    is_whole = gathered_axes(node) == entry and value.type.size * table.shape[0] == indices.type.size * table.type.size
    is_one_index = index_limits(node, 1) == [table.shape[0]] and table.shape[0] - 1 <= jnp.iinfo(indices.type.dtype).max
    return node if len(entry) > 1 and is_whole and is_one_index else None


def _multiply(editor: Editor, node: Node, side: int, stack: _Stack) -> Value:
    builder, x, own = editor.builder, node.operands[1 - side], dot_axes(node)[1 - side]
    (_, outputs, inputs), batch = stack.matrices.shape, size_of(x, own.batch)
    # The kernel's rows: each of a batch entry's own, with each of that entry's choices.
    shape = [batch, size_of(x, own.free), stack.choices.type.size // batch]
    rows = builder.reshape(builder.transpose(x, [*own.batch, *own.free, *own.contracted]), [*shape[:2], inputs])
    rows = builder.reshape(broadcast(builder, rows, [*shape, inputs], [0, 1, 3]), [math.prod(shape), inputs])
    choices = broadcast(builder, builder.reshape(stack.choices, shape[::2]), shape, [0, 2])
    choices = builder.reshape(choices, [rows.shape[0], 1])
    kernel = Kernel(
        "experts", rows, (*choices.shape, outputs), matrix=joined_experts(builder, stack.matrices), choices=choices
    )
    (result,) = kernel.add_to(builder)
    # The weight's axes may come before the input's.
    return result if side else builder.transpose(builder.reshape(result, [*shape, outputs]), [0, 2, 3, 1])


def joined_experts(builder: Builder, matrices: Value) -> Value:
    """The experts as one matrix, in which each begins a panel."""
    experts, outputs, inputs = matrices.shape
    if padding := -outputs % PANEL:
        zeros = builder.constant(np.zeros(1, np.float32), (experts, padding, inputs))
        matrices = builder.concatenate([matrices, zeros], 1)
    return builder.reshape(matrices, [experts * (outputs + padding), inputs])
