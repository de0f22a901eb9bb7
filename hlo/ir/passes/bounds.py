"""Fixes XLA's bounded sizes, such as f32[<=8], given those of the arguments.

Such a program is written as if every axis had its bound, and may meet an axis that really has: XLA pads each value
and ignores the padding. Here each value has its real size instead, and what meets a shorter one is cut to that.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.analyses.moves import carried_axes, summed_axes
from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError

Shape = tuple[int, ...]
Refine = Callable[[Graph], Graph]  # Infers the open sizes of a graph whose arguments have none.


def has_bounds(graph: Graph) -> bool:
    values = (*graph.arguments, *(result for node in graph.walk() for result in node.results))
    return any(not each.type.is_static and _bounds(each) for each in values)


def apply_bounds(graph: Graph, shapes: Sequence[Shape], refine: Refine) -> Graph:
    builder, values = Builder(graph.module), {}
    for argument, shape in zip(graph.arguments, shapes, strict=True):
        if any(ANY < bound < size for size, bound in zip(shape, _full(argument), strict=True)):
            raise InputError(f"an input has the shape {list(shape)}, and its bounds are {list(_full(argument))}")
        values[argument] = builder.argument(
            argument if argument.type.is_static else argument.type._replace(shape=shape)
        )
    for node in graph.nodes:
        builder.origin = node.origin
        values.update(zip(node.results, _fixed(builder, node, [values[x] for x in node.operands], refine), strict=True))
    return builder.finish([values[result] for result in graph.results], graph.line)


def _bounds(value: Value) -> list[str]:
    found = re.search(r"bounds(?:<| = \[)([^>\]]*)", str(value.ir_type))
    return found[1].split(", ") if found else []


def _full(value: Value) -> Shape:
    """A value's shape with each bounded axis at its bound."""
    bounds = [] if value.type.is_static else _bounds(value)
    return tuple(int(bounds[at]) if bounds and bounds[at].isdigit() else size for at, size in enumerate(value.shape))


def _fixed(builder: Builder, node: Node, operands: list[Value], refine: Refine) -> list[Value]:
    """The node's results, on operands that have their real sizes."""
    if node.name == "get_dimension_size":
        return [builder.constant(np.array(operands[0].shape[node.number("dimension")], node.result.type.dtype))]
    if node.name == "set_dimension_size":
        return [_resized(builder, node, *operands)]
    regions = [apply_bounds(each, list(map(_full, each.arguments)), refine) for each in node.regions]
    if all(new.shape == _full(old) for old, new in zip(node.operands, operands, strict=True)):
        whole = [each if each.type.is_static else each.type._replace(shape=_full(each)) for each in node.results]
        return builder.copy(node, operands, whole, regions)
    if node.name in ("while", "case", "if"):
        raise InputError(f"line {node.line}: {node.name} takes a bounded size only at its bound")
    if node.name == "reshape":
        return [_reshaped(builder, node, operands[0])]

    operands, sizes = _agreeing(builder, node, operands)
    attributes = dict(node.attributes) | _within(builder, node, operands[0].shape)
    types = [
        each.type._replace(shape=tuple(sizes.get(at, x) for at, x in enumerate(each.shape))) for each in node.results
    ]
    if node.name == "broadcast_in_dim":  # Its new axes stay at their bounds until they meet a shorter one.
        types = [node.result.type._replace(shape=tuple(sizes.get(at, x) for at, x in enumerate(_full(node.result))))]
    if not all(each.is_static for each in types):
        alone = Builder(builder.module)
        alone.origin = node.origin
        results = alone.add(node.kind, list(map(alone.argument, operands)), types, attributes, regions, node.captures)
        types = [each.type for each in refine(alone.finish(results)).results]
    return builder.add(node.kind, operands, types, attributes, regions, node.captures)


def _agreeing(builder: Builder, node: Node, operands: list[Value]) -> tuple[list[Value], dict[int, int]]:
    """The operands with axes that run together cut to the shortest, and the sizes that this gives the result."""
    full = _full(node.result) if node.results else ()
    # An axis is known by its place in the result, or by ~ its place among those that are summed over.
    groups = [
        {axis: to for axis, to in carried_axes(node, at, 0).items() if _full(old)[axis] == full[to]}
        | {axis: ~index for index, axis in enumerate(summed_axes(node, at) if old.shape else ())}
        for at, old in enumerate(node.operands)
    ]
    sizes: dict[int, int] = {}
    for operand, group in zip(operands, groups, strict=True):
        sizes |= {to: min(operand.shape[axis], sizes.get(to, operand.shape[axis])) for axis, to in group.items()}
    shapes = [
        [sizes[group[axis]] if axis in group else size for axis, size in enumerate(operand.shape)]
        for operand, group in zip(operands, groups, strict=True)
    ]
    return [builder.slice(each, [0] * len(shape), shape) for each, shape in zip(operands, shapes, strict=True)], sizes


def _within(builder: Builder, node: Node, shape: Shape) -> dict[str, ir.Attribute]:
    """The attributes that say how much of the first operand is taken, cut to its real shape."""
    keys = {"start_indices", "limit_indices", "slice_sizes"} & set(node.attributes)
    return {key: ir.DenseI64ArrayAttr.get(list(map(min, node.numbers(key), shape)), builder.context) for key in keys}


def _reshaped(builder: Builder, node: Node, operand: Value) -> Value:
    """Each run of axes that the reshape merges or splits keeps its number of elements, by way of its bounded axis."""
    before, after, real = _full(node.operands[0]), list(_full(node.result)), operand.shape
    cuts = [
        (old, new)
        for old in range(len(before) + 1)
        for new in range(len(after) + 1)
        if math.prod(before[:old]) == math.prod(after[:new])
    ]
    for (old, new), (old_end, new_end) in itertools.pairwise(sorted(dict(cuts).items())):
        if real[old:old_end] != before[old:old_end]:
            axis = next((at for at in range(new, new_end) if node.result.shape[at] == ANY), new)
            after[axis] = after[axis] * math.prod(real[old:old_end]) // math.prod(before[old:old_end])
    if math.prod(after) != operand.type.size:
        raise InputError(f"line {node.line}: {operand.type} cannot be reshaped to {node.result.type}")
    return builder.reshape(operand, after)


def _resized(builder: Builder, node: Node, operand: Value, size: Value) -> Value:
    axis = node.number("dimension")
    if not size.node or size.node.name != "constant" or size.node.numbers("value")[0] > operand.shape[axis]:
        raise InputError(f"line {node.line}: set_dimension_size must shorten an axis, to a size that is known")
    return builder.slice_axis(operand, axis, 0, size.node.numbers("value")[0])
