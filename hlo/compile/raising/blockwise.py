"""Makes one node of attention that is written a block of keys at a time, or that divides by its sum only at the end."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hlo.compile.kernel import FLOAT32, Kernel
from hlo.compile.raising.attention import Attention, Mixing, Softmax, read_attention
from hlo.compile.raising.online_softmax import Block, find_quotients
from hlo.ir.builder import Builder
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, Value
from hlo.ir.views import broadcast, first_along, refine, varying_axes, view_of
from hloserve.model.kernels.scores import ScoreChange

# What stands in for a change in a block that lacks it, as one below the diagonal lacks the causal mask.
_NEUTRAL = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf, "keep": 1}


def raise_blockwise_attention(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    builder, taken = editor.builder, set[Block]()
    for value, blocks, order in find_quotients(editor):
        if any(block in taken for block, _ in blocks):
            continue
        parts = [part for block, mixing in blocks if (part := _read_block(editor, block, mixing))]
        if len(parts) == len(blocks) and (kernel := _join_kernels(builder, [part.kernel for part in parts])):
            (result,) = kernel.add_to(builder)
            if len({view_of(part.reorder(result)) for part in parts}) == 1:
                editor.replace(value, order.permute(builder, parts[0].reorder(result), value.shape))
                taken.update(block for block, _ in blocks)
    return editor.finish()


def _read_block(editor: Editor, block: Block, mixing: Mixing) -> Attention | None:
    """Attention over this block alone."""
    scores, (keys, stride) = block
    split = editor.builder.reshape(scores, [scores.type.size // keys // stride, keys, stride])
    rows = editor.builder.transpose(split, [0, 2, 1])
    return read_attention(editor, Softmax(rows, rows, keys, "softmax"), mixing)


def _join_kernels(builder: Builder, kernels: Sequence[Kernel]) -> Kernel | None:
    """Attention over the keys of them all, if they have the same queries and treat their scores alike."""
    if len({(view_of(each.x), each.x.shape, each.shape, each.scale) for each in kernels}) > 1:
        return None
    longest = max((each.changes for each in kernels), key=len)
    pending = [list(each.changes) for each in kernels]
    shapes = [(*each.shape[:2], each.keys.shape[1]) for each in kernels if each.keys]
    changes = []
    for model in longest:
        own = [rest.pop(0) if rest and rest[0].name == model.name else None for rest in pending]
        if not (change := _join_changes(builder, model, own, shapes)):
            return None
        changes.append(change)
    keys = _join(builder, [each.keys for each in kernels if each.keys], 1)
    values = _join(builder, [each.values for each in kernels if each.values], 1)
    return None if any(pending) else replace(kernels[0], keys=keys, values=values, changes=tuple(changes))


def _join_changes(
    builder: Builder, model: ScoreChange, changes: Sequence[ScoreChange | None], shapes: Sequence[tuple[int, ...]]
) -> ScoreChange | None:
    if not model.tensor and set(changes) == {model}:
        return model
    has_one_fill = model.name != "keep" or all(each.number == model.number for each in changes if each)
    if model.name not in _NEUTRAL or not has_one_fill:
        return None

    def tensor(change: ScoreChange | None, shape: tuple[int, ...]) -> Value:
        if change and change.tensor:
            return change.tensor
        return builder.constant(np.array(change.number if change else _NEUTRAL[model.name], FLOAT32), shape)

    return model._replace(tensor=_join(builder, list(map(tensor, changes, shapes)), 2))


def _join(builder: Builder, values: Sequence[Value], axis: int) -> Value:
    """Concatenates tensors of [heads, rows, columns], without writing out what all of them only repeat."""
    if len(values) == 1:
        return values[0]
    heads = values[0].shape[:1]
    walks = (axes[0] for each in values if (axes := view_of(each).axes(each.shape)))
    split = refine(heads, *([step.size for step in steps] for steps in walks)) or heads
    shapes, along = [(*split, *each.shape[1:]) for each in values], len(split) - 1 + axis
    kept = {along}.union(*map(varying_axes, values, shapes))
    parts = [first_along(builder, value, shape, kept) for value, shape in zip(values, shapes, strict=True)]
    joined = builder.concatenate(parts, along)
    shape = [joined.shape[at] if at in kept else size for at, size in enumerate(shapes[0])]
    return builder.reshape(broadcast(builder, joined, shape, range(len(shape))), [*heads, *shape[-2:]])
