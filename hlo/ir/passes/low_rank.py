"""Replaces a large matrix argument with two thin factors, so that a product with it costs little time and memory.

The graph is the same for any matrix that is the product of its factors. Views and slices of the matrix become those
of the factors. An operation that is not known here gets the whole matrix, multiplied out.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes, gathered_axes
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.tensors import TensorType

RANK = 32


class _Factors(NamedTuple):
    """A matrix as two factors, each with the matrix's axes and then the rank's. An axis has size 1 in one of them."""

    first: Value
    second: Value


def factor_types(type: TensorType, axis: int) -> tuple[TensorType, TensorType]:
    """The types of a matrix's two factors. The second has `axis`, and the first has the others."""
    alone = [size if each == axis else 1 for each, size in enumerate(type.shape)]
    return type._replace(shape=(*type.with_size(axis, 1).shape, RANK)), type._replace(shape=(*alone, RANK))


def low_rank(graph: Graph, axes: Mapping[int, int]) -> Graph:
    """The graph with some arguments as two factors each. `axes` maps their indices to the axis for `factor_types`."""
    builder = Builder(graph.module)
    values: dict[Value, Value] = {}
    factored: dict[Value, _Factors] = {}
    for argument in graph.arguments:
        if argument.index in axes:
            factored[argument] = _Factors(*map(builder.argument, factor_types(argument.type, axes[argument.index])))
        else:
            values[argument] = builder.argument(argument)

    def whole(value: Value) -> Value:
        if value not in values:
            values[value] = _multiply_out(builder, factored[value])
        return values[value]

    for node in graph.nodes:
        builder.origin = node.origin
        sides = [index for index, operand in enumerate(node.operands) if operand in factored]
        factors = factored[node.operands[sides[0]]] if len(sides) == 1 else None
        if factors and (view := _view(builder, node, factors)):
            factored[node.result] = view
            continue
        others = [whole(each) for index, each in enumerate(node.operands) if [index] != sides]
        result = None
        if factors:
            result = _product(builder, node, sides[0], factors, others) or _rows(builder, node, factors, others)
        if result:
            values[node.result] = result
        else:
            values.update(zip(node.results, builder.copy(node, list(map(whole, node.operands))), strict=True))
    return builder.finish(list(map(whole, graph.results)), graph.line)


def _own_axes(factor: Value) -> list[int]:
    return [axis for axis, size in enumerate(factor.shape[:-1]) if size > 1]


def _as_matrix(builder: Builder, value: Value, rows: Sequence[int]) -> Value:
    """The tensor as a matrix whose rows run over these axes, in this order, and whose columns run over the rest."""
    columns = [axis for axis in range(len(value.shape)) if axis not in rows]
    height = math.prod(value.shape[axis] for axis in rows)
    return builder.reshape(builder.transpose(value, [*rows, *columns]), (height, value.type.size // height))


def _dot(builder: Builder, left: Value, right: Value) -> Value:
    return builder.op("dot", [left, right], left.type._replace(shape=(left.shape[0], right.shape[1])))


def _multiply_out(builder: Builder, factors: _Factors) -> Value:
    first, second = factors
    shape, late = tuple(map(max, first.shape[:-1], second.shape[:-1])), _own_axes(second)
    order = [axis for axis in range(len(shape)) if axis not in late] + late
    product = _dot(
        builder, builder.reshape(first, (first.type.size // RANK, RANK)), _as_matrix(builder, second, [len(shape)])
    )
    return builder.transpose(builder.reshape(product, [shape[axis] for axis in order]), np.argsort(order).tolist())


def _view(builder: Builder, node: Node, factors: _Factors) -> _Factors | None:
    """The factors of a view of the matrix, or of its conversion to 16 bits or more. None for any other node."""
    if node.name == "convert" and node.result.type.is_float and node.result.type.dtype.itemsize > 1:
        return _Factors(*(builder.convert(each, node.result.type.dtype) for each in factors))
    if node.name == "transpose":
        permutation = [*node.numbers("permutation"), len(node.result.shape)]
        return _Factors(*(builder.transpose(each, permutation) for each in factors))
    if node.name == "slice" and set(node.numbers("strides")) == {1}:
        return _Factors(*(_sliced(builder, node, each) for each in factors))
    return _reshaped(builder, node, factors) if node.name == "reshape" else None


def _sliced(builder: Builder, node: Node, factor: Value) -> Value:
    """The node's slice, taken only along the axes that this factor has."""
    starts = np.where(np.equal(factor.shape, 1), 0, [*node.numbers("start_indices"), 0])
    return builder.slice(factor, starts.tolist(), np.minimum(factor.shape, [*node.result.shape, RANK]).tolist())


def _reshaped(builder: Builder, node: Node, factors: _Factors) -> _Factors | None:
    """The factors after a reshape, if each new axis lies within a run of old axes that one factor has."""
    before, after = node.operands[0].shape, node.result.shape
    # An axis is known by its offset, the product of the sizes before it. For each old one: whether it is the first's.
    owners = {math.prod(before[:axis]): axis in _own_axes(factors.first) for axis, n in enumerate(before) if n > 1}
    offsets = [math.prod(after[:axis]) for axis in range(len(after))]
    boundaries = {offset for previous, offset in pairwise(owners) if owners[offset] != owners[previous]}
    if not boundaries <= set(offsets):
        return None
    first_shape, second_shape = [], []
    for size, offset in zip(after, offsets, strict=True):
        in_first = next((owners[each] for each in reversed(owners) if each <= offset), True)
        first_shape.append(size if in_first else 1)
        second_shape.append(1 if in_first else size)
    first = builder.reshape(factors.first, [*first_shape, RANK])
    return _Factors(first, builder.reshape(factors.second, [*second_shape, RANK]))


def _product(builder: Builder, node: Node, side: int, factors: _Factors, others: list[Value]) -> Value | None:
    """A product with the matrix, x (A B), computed as (x A) B. None for any other node."""
    if node.name not in ("dot_general", "dot"):
        return None
    factors = _Factors(*(builder.convert(each, node.result.type.dtype) for each in factors))
    own, theirs = dot_axes(node)[side], dot_axes(node)[1 - side]
    for near, far in (factors, factors[::-1]):
        if not own.batch and set(_own_axes(near)) <= set(own.contracted) and set(_own_axes(far)) <= set(own.free):
            ordered = builder.transpose(
                builder.convert(others[0], node.result.type.dtype), theirs.free + theirs.contracted
            )
            x = _as_matrix(builder, ordered, range(len(theirs.free)))
            thin = _dot(builder, x, _as_matrix(builder, near, own.contracted))
            result = _dot(builder, thin, _as_matrix(builder, far, [len(far.shape) - 1]))
            return builder.reshape(result if side else builder.transpose(result, [1, 0]), node.result.shape)
    return None


def _rows(builder: Builder, node: Node, factors: _Factors, indices: list[Value]) -> Value | None:
    """A lookup of whole rows, as a lookup in the first factor times the second."""
    first, second = factors
    is_rows_by_columns = len(first.shape) == 3 and _own_axes(first) == [0] and _own_axes(second) == [1]
    if not node.kind.startswith("stablehlo.") or not is_rows_by_columns:
        return None
    if gathered_axes(node) != {len(node.result.shape) - 1: 1}:
        return None
    sizes = ir.DenseI64ArrayAttr.get([node.numbers("slice_sizes")[0], RANK], builder.context)
    type = node.result.type.with_size(len(node.result.shape) - 1, RANK)
    table = builder.reshape(first, (first.shape[0], RANK))
    (rows,) = builder.add(node.kind, [table, *indices], [type], {**node.attributes, "slice_sizes": sizes})
    product = _dot(builder, builder.reshape(rows, (type.size // RANK, RANK)), _as_matrix(builder, second, [2]))
    return builder.reshape(product, node.result.shape)
