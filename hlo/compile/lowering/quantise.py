"""Rounds the weights that stay with XLA to 8 or 16 bits. `lower` rounds those of our kernels as it packs them.

The rounding is written into the graph. It then runs once, at load, and its narrow result is what stays in memory.
"""

import ml_dtypes
import numpy as np

from hlo.compile.lowering.footprint import LARGE, Footprints
from hlo.ir.builder import Builder
from hlo.ir.dimensions import convolution_axes, dot_axes
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import PRODUCTS, Graph, Node, Value
from hlo.ir.tensors import TensorType
from hlo.ir.views import broadcast, view_of
from hloserve.model.weights.formats import BLOCK, FORMATS


def quantise(graph: Graph, scope: Scope, storage: str) -> Graph:
    editor = Editor(graph, scope)
    footprints = Footprints(graph, editor.resident)
    bits = max(8, FORMATS[storage].bits)  # `_shrink` has no codes narrower than a byte.

    def shrinks(weight: Value) -> bool:
        is_large = weight in editor.resident and weight.type.is_float and weight.type.size >= LARGE
        return is_large and not view_of(weight).is_broadcast and footprints.bits(weight) > 1.5 * bits

    for node in editor.nodes(PRODUCTS):
        operands = [
            _rounded(editor.builder, each, _summed_axis(node, side), storage) if shrinks(each) else each
            for side, each in enumerate(node.operands)
        ]
        if operands != node.operands:
            editor.replace(node.result, editor.builder.copy(node, operands)[0])
    for node in editor.nodes(["gather"]):
        table, shape = node.operands[0], node.result.shape
        takes_rows = node.numbers("slice_sizes") == (1, *table.shape[1:2]) == (1, *shape[-1:])
        if (
            shrinks(table)
            and takes_rows
            and f"offset_dims = [{len(shape) - 1}]" in str(node.attributes["dimension_numbers"])
        ):
            editor.replace(node.result, _look_up(editor.builder, node, storage))
    return editor.finish()


def _summed_axis(node: Node, side: int) -> int:
    if node.name == "convolution":
        return convolution_axes(node)[side][-1]
    return (dot_axes(node)[side].contracted or [0])[-1]


def _rounded(builder: Builder, weight: Value, axis: int, storage: str) -> Value:
    return _expand(builder, _shrink(builder, weight, axis, storage), axis, weight.type)


def _look_up(builder: Builder, node: Node, storage: str) -> Value:
    """A lookup in a rounded table, which expands only the rows that it takes."""
    table, indices = node.operands
    rows = []
    for part in _shrink(builder, table, 1, storage):
        attributes = dict(node.attributes)
        attributes["slice_sizes"] = type(attributes["slice_sizes"]).get([1, part.shape[1]], context=builder.context)  # type: ignore[attr-defined]
        result = TensorType((*node.result.shape[:-1], part.shape[1]), part.type.dtype)
        rows += builder.add(node.kind, [part, indices], [result], attributes)
    return _expand(builder, rows, len(node.result.shape) - 1, node.result.type)


def _shrink(builder: Builder, weight: Value, axis: int, storage: str) -> list[Value]:
    """The narrow weight, and any scales: one for each block along the axis, or for all of it if blocks do not fit."""
    if storage == "bfloat16":
        return [builder.convert(weight, ml_dtypes.bfloat16)]
    size = weight.shape[axis]
    blocks = 1 if size % BLOCK else size // BLOCK
    split = builder.convert(builder.reshape(weight, _split(weight.shape, axis, blocks)), np.float32)
    type = split.type._replace(shape=weight.type.with_size(axis, blocks).shape)

    inner = Builder(builder.module)
    pair = [inner.argument(type._replace(shape=())) for _ in range(2)]
    larger = inner.finish([inner.op("maximum", pair, pair[0])])
    least = builder.constant(np.array(1e-30, np.float32))  # So that a block of zeros has a scale too.
    reduced = builder.op("reduce", [builder.op("abs", [split], split), least], type, dimensions=[axis + 1]).node
    assert reduced
    (largest,) = builder.copy(reduced, reduced.operands, regions=[larger])
    scales = builder.op("divide", [largest, builder.constant(np.array(127, np.float32), type.shape)], type)
    ratios = builder.op("divide", [split, _spread(builder, scales, axis, split.shape)], split)
    codes = builder.convert(builder.op("round_nearest_even", [ratios], ratios), np.int8)
    return [builder.reshape(codes, weight.shape), scales]


def _expand(builder: Builder, parts: list[Value], axis: int, type: TensorType) -> Value:
    values = builder.convert(parts[0], np.float32)
    if len(parts) > 1:
        shape = _split(type.shape, axis, parts[1].shape[axis])
        split = builder.reshape(values, shape)
        values = builder.reshape(
            builder.op("multiply", [split, _spread(builder, parts[1], axis, shape)], split), type.shape
        )
    return builder.convert(values, type.dtype)


def _split(shape: tuple[int, ...], axis: int, blocks: int) -> tuple[int, ...]:
    return *shape[:axis], blocks, shape[axis] // blocks, *shape[axis + 1 :]


def _spread(builder: Builder, scales: Value, axis: int, shape: tuple[int, ...]) -> Value:
    return broadcast(builder, scales, shape, [each for each in range(len(shape)) if each != axis + 1])
