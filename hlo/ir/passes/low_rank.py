"""Replaces a large matrix argument with two thin factors, so that a product with it costs little time and memory.

The graph is the same for any matrix that is the product of its factors. Views and slices of the matrix become those
of the factors. An operation that is not known here gets the whole matrix, multiplied out.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes, gathered_axes
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.tensors import TensorType

RANK = 32


class _Factors(NamedTuple):
    """Each has the matrix's axes and then the rank's. An axis of the matrix has size 1 in one of the two."""

    first: Value
    second: Value


def factor_types(type: TensorType, axis: int) -> tuple[TensorType, TensorType]:
    """The second factor has `axis`, and the first has the others."""
    alone = [size if each == axis else 1 for each, size in enumerate(type.shape)]
    return type._replace(shape=(*type.with_size(axis, 1).shape, RANK)), type._replace(shape=(*alone, RANK))


def low_rank(graph: Graph, axes: Mapping[int, int]) -> Graph:
    """`axes` has, by the index of each argument to replace, the axis to give to `factor_types`."""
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
        if factors and (
            result := _product(builder, node, sides[0], factors, others) or _rows(builder, node, factors, others)
        ):
            values[node.result] = result
        else:
            values.update(zip(node.results, builder.copy(node, list(map(whole, node.operands))), strict=True))
    return builder.finish(list(map(whole, graph.results)), graph.line)


def _own_axes(factor: Value) -> list[int]:
    return [axis for axis, size in enumerate(factor.shape[:-1]) if size > 1]


def _as_matrix(builder: Builder, value: Value, rows: Sequence[int]) -> Value:
    """These axes in this order, by all the others."""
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
    if node.name not in ("transpose", "slice", "reshape"):
        return None
    before, after = node.operands[0].shape, node.result.shape
    if node.name == "transpose":
        return _Factors(*(builder.transpose(each, [*node.numbers("permutation"), len(after)]) for each in factors))
    if node.name == "slice":
        if set(node.numbers("strides")) != {1}:
            return None
        starts, sizes = np.array([*node.numbers("start_indices"), 0]), [*after, RANK]
        windows = ((np.where(np.equal(x.shape, 1), 0, starts), np.minimum(x.shape, sizes)) for x in factors)
        return _Factors(*(builder.slice(x, a.tolist(), b.tolist()) for x, (a, b) in zip(factors, windows, strict=True)))
    # A reshape keeps the factors apart if each new axis lies within a run of old axes that one factor has.
    owners = [(math.prod(before[:axis]), axis in _own_axes(factors.first)) for axis, n in enumerate(before) if n > 1]
    edges = [math.prod(after[:axis]) for axis in range(len(after))]
    changes = [edge for (edge, owner), (_, previous) in zip(owners[1:], owners, strict=False) if owner != previous]
    if not set(changes) <= set(edges):
        return None
    in_first = [max((each for each in owners if each[0] <= edge), default=(1, True))[1] for edge in edges]
    shapes = [[size if own == side else 1 for size, own in zip(after, in_first, strict=True)] for side in (True, False)]
    return _Factors(*(builder.reshape(each, [*shape, RANK]) for each, shape in zip(factors, shapes, strict=True)))


def _product(builder: Builder, node: Node, side: int, factors: _Factors, others: list[Value]) -> Value | None:
    """x (A B) as (x A) B."""
    if node.name not in ("dot_general", "dot") or node.result.type.dtype != factors.first.type.dtype:
        return None
    own, theirs = dot_axes(node)[side], dot_axes(node)[1 - side]
    for near, far in (factors, factors[::-1]):
        if not own.batch and set(_own_axes(near)) <= set(own.contracted) and set(_own_axes(far)) <= set(own.free):
            x = _as_matrix(
                builder, builder.transpose(others[0], theirs.free + theirs.contracted), range(len(theirs.free))
            )
            thin = _dot(builder, x, _as_matrix(builder, near, own.contracted))
            result = _dot(builder, thin, _as_matrix(builder, far, [len(far.shape) - 1]))
            return builder.reshape(result if side else builder.transpose(result, [1, 0]), node.result.shape)
    return None


def _rows(builder: Builder, node: Node, factors: _Factors, indices: list[Value]) -> Value | None:
    """A lookup of whole rows, as a lookup in the first factor times the second."""
    first, second = factors
    if not node.kind.startswith("stablehlo.") or (_own_axes(first), _own_axes(second), len(first.shape)) != (
        [0],
        [1],
        3,
    ):
        return None
    if gathered_axes(node) != {len(node.result.shape) - 1: 1}:
        return None
    sizes = ir.DenseI64ArrayAttr.get([node.numbers("slice_sizes")[0], RANK], builder.context)
    type = node.result.type.with_size(len(node.result.shape) - 1, RANK)
    table = builder.reshape(first, (first.shape[0], RANK))
    (rows,) = builder.add(node.kind, [table, *indices], [type], {**node.attributes, "slice_sizes": sizes})
    product = _dot(builder, builder.reshape(rows, (type.size // RANK, RANK)), _as_matrix(builder, second, [2]))
    return builder.reshape(product, node.result.shape)
