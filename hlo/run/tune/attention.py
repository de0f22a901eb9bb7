"""Makes a product, a softmax and another product one call that never stores the scores.

Between them may stand any scaling, bias and masking, and any reshapes and transposes. The axes of the scores are
followed through all that, so heads may be grouped, merged with the batch, or anywhere in their tensors.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlo.ir.builder import Builder
from hlo.ir.dimensions import DotAxes, dot_axes
from hlo.ir.graph import Graph, Node, Value
from hlo.run.tune.editor import Editor, Scope
from hlo.run.tune.kernel import FLOAT32, Kernel, are_float32
from hlo.run.tune.views import VIEWING, Step, View, broadcast, refine, scalar_of, size_of, view_of

_DOTS = ("dot", "dot_general")
_HIDDEN = -1e30  # Adding a score to a number below this leaves it as it is.
_MAX_STEPS = 12  # Of scaling and masking.

Axes = Sequence[Hashable]  # An axis of the scores is known by its number, and any other by a name.


@dataclass(frozen=True)
class _Scores:
    """Attention scores: product * scale * factor + bias, with tensors in the shape of the product's result."""

    product: Node
    scale: float = 1.0
    factor: Value | None = None
    bias: Value | None = None


class _Mixing(NamedTuple):
    """The product of the softmax's result with the values."""

    node: Node
    side: int  # Which operand the weights are.
    layout: list[Node]  # What lies between the softmax and that operand.


def fuse_attention(graph: Graph, scope: Scope) -> Graph:
    editor = Editor(graph, scope)
    for node, softmax in editor.kernels("map_rows"):
        view = view_of(softmax.x)
        if softmax.function not in ("softmax", "safe_softmax") or not view.is_permutation:
            continue
        scores, mixing = _read_scores(editor, view.base), _find_mixing(editor, node.result)
        if scores and mixing:
            editor.builder.origin = scores.product.origin
            _replace(editor, scores, view, softmax, mixing)
    return editor.finish()


def _read_scores(editor: Editor, value: Value, depth: int = 0) -> _Scores | None:
    node = value.node
    if not node or value in editor.resident or depth > _MAX_STEPS or not are_float32(value):
        return None
    if node.name in _DOTS:
        return _Scores(node) if are_float32(*node.operands) else None
    sides = {"add": (0, 1), "multiply": (0, 1), "maximum": (0, 1), "subtract": (0,), "divide": (0,), "select": (1, 2)}
    for side in sides.get(node.name, ()):
        if scores := _read_scores(editor, node.operands[side], depth + 1):
            return _then(editor.builder, scores, node, side)
    return None


def _then(builder: Builder, scores: _Scores, node: Node, side: int) -> _Scores | None:
    """The scores after one more operation, of which they are the operand at `side`."""
    shape, name = node.result.shape, node.name
    other = node.operands[3 - side if name == "select" else 1 - side]
    number = scalar_of(other)
    scale, factor, bias = scores.scale, scores.factor, scores.bias

    def filled(number: float) -> Value:
        return builder.constant(np.array(number, FLOAT32), shape)

    def apply(x: Value, y: Value) -> Value:
        operands = [x, y] if name != "select" else [node.operands[0], *((x, y) if side == 1 else (y, x))]
        return builder.op(name, operands, node.result)

    if name in ("multiply", "divide"):
        if number:
            scale = scale * number if name == "multiply" else scale / number
        else:
            factor = apply(factor or filled(1), other)
        return _Scores(scores.product, scale, factor, bias and apply(bias, other))
    is_hiding = number is not None and number < _HIDDEN
    if name == "maximum" and not is_hiding:
        return None
    if name == "select" and not is_hiding:
        factor = apply(factor or filled(1), filled(0))
    return _Scores(scores.product, scale, factor, apply(bias or filled(0), other))


def _find_mixing(editor: Editor, value: Value) -> _Mixing | None:
    layout: list[Node] = []
    while (user := editor.sole_user(value)) and user.name in ("reshape", "transpose"):
        layout.append(user)
        value = user.result
    is_product = user and user.name in _DOTS and are_float32(*user.operands, user.result)
    return _Mixing(user, user.operands.index(value), layout) if user and is_product else None


def _replace(editor: Editor, scores: _Scores, view: View, softmax: Kernel, mixing: _Mixing) -> None:
    builder, product, weights = editor.builder, scores.product, mixing.node.operands[mixing.side]
    along_keys = view.axes(softmax.shape)
    moved: View | None = view
    for node in mixing.layout:
        moved = moved and moved.after(node)
    if not along_keys or not moved or not (steps := moved.axes(weights.shape)):
        return
    # The scores get as many axes as it takes to see both products' operands as transposes of them.
    in_memory = sorted((step for axis in steps for step in axis), key=lambda step: -step.stride)
    if not (shape := refine(product.result.shape, [step.size for step in in_memory])):
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def axes_of(groups: Sequence[Sequence[Step]], chosen: Sequence[int]) -> list[int]:
        own = (step for index in chosen for step in groups[index])
        return [x for step in own for x in range(len(shape)) if step.stride <= strides[x] < step.stride * step.size]

    own = View.whole(product.result).axes(product.result.shape) or []
    first, second = dot_axes(product), dot_axes(mixing.node)
    count, split = len(first[0].batch), len(first[0].batch) + len(first[0].free)
    batch, free = axes_of(own, range(count)), [axes_of(own, range(count, split)), axes_of(own, range(split, len(own)))]
    mixed_batch, summed, mixed_free = (axes_of(steps, each) for each in second[mixing.side])
    if (
        len(summed) != 1
        or summed != axes_of(along_keys, [1])
        or summed not in free
        or shape[summed[0]] != softmax.shape[1]
    ):
        return
    key_side = int(free[1] == summed)
    rows = sorted(set(free[1 - key_side]) & set(mixed_free), key=shape.__getitem__)[
        -1:
    ]  # The queries, if there are any.
    heads = [axis for axis in range(len(shape)) if axis not in (*rows, *summed)]
    values, of_values = mixing.node.operands[1 - mixing.side], second[1 - mixing.side]
    sizes: dict[Hashable, int] = dict(enumerate(shape))
    sizes |= {"depth": size_of(product.operands[0], first[0].contracted), "width": size_of(values, of_values.free)}

    def arrange(value: Value, axes: Axes, *wanted: Axes) -> Value:
        """Transposes from one order of axes to another, with those of each group merged."""
        flat = [axis for group in wanted for axis in group]
        split = builder.reshape(value, [sizes[axis] for axis in axes])
        whole = broadcast(builder, split, [sizes[axis] for axis in flat], [flat.index(axis) for axis in axes])
        return builder.reshape(whole, [math.prod(sizes[axis] for axis in group) for group in wanted])

    def in_order(value: Value, axes: DotAxes) -> Value:
        return builder.transpose(value, [*axes.batch, *axes.free, *axes.contracted])

    (q, q_scale), (k, k_scale) = (_unscaled(builder, product.operands[side]) for side in (1 - key_side, key_side))
    q = arrange(in_order(q, first[1 - key_side]), [*batch, *free[1 - key_side], "depth"], heads, rows, ["depth"])
    k = arrange(in_order(k, first[key_side]), [*batch, *summed, "depth"], heads, summed, ["depth"])
    v = arrange(in_order(values, of_values), [*mixed_batch, "width", *summed], heads, summed, ["width"])
    factor, bias = (
        each and arrange(each, range(len(shape)), heads, rows, summed) for each in (scores.factor, scores.bias)
    )
    kernel = Kernel(
        "flash",
        q,
        (*q.shape[:2], v.shape[2]),
        softmax.function,
        keys=k,
        values=v,
        scale=scores.scale * q_scale * k_scale,
        score_factor=factor,
        score_bias=bias,
    )
    last: list[Axes] = [mixed_free, ["width"]]
    result = arrange(
        kernel.add_to(builder)[0], [*heads, *rows, "width"], mixed_batch, *last[:: -1 if mixing.side else 1]
    )
    editor.replace(mixing.node.result, result)


def _unscaled(builder: Builder, value: Value) -> tuple[Value, float]:
    """The value without the number that it was multiplied by, which the kernel applies for free."""
    node = value.node
    if node and node.name in VIEWING:
        inner, scale = _unscaled(builder, node.operands[0])
        return (value, scale) if inner is node.operands[0] else (builder.copy(node, [inner])[0], scale)
    if node and node.name in ("multiply", "divide"):
        left, right = node.operands
        if number := scalar_of(right):
            return left, number if node.name == "multiply" else 1 / number
        if node.name == "multiply" and (number := scalar_of(left)):
            return right, number
    return value, 1.0
