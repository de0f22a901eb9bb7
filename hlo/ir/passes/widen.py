"""Computes in a wider floating-point type, so that rounding no longer hides a fault.

Arguments and results are widened too. Floats of 8 bits and fewer are a quantisation, not a rounding, and stay.
"""

from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir
from numpy.typing import DTypeLike

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.passes.roundings import MEANT
from hlo.ir.slice import constant_array
from hlo.ir.tensors import TensorType

# What they compute depends on their types, so they keep them.
_TYPED = frozenset({"bitcast_convert", "custom_call", "rng", "rng_bit_generator", "next_after", "tuple"})
_LARGE = 1 << 16  # Elements of a constant that is converted as it runs, instead of stored again.
_BFLOAT16_MANTISSA, _FLOAT16_EXPONENT = 7, 5


class Widened(NamedTuple):
    graph: Graph
    values: dict[Value, Value]  # What each value of the old graph has become.


def widen(graph: Graph, dtype: DTypeLike = np.float32) -> Graph:
    return widen_values(graph, dtype).graph


def widen_values(graph: Graph, dtype: DTypeLike) -> Widened:
    wide, builder = np.dtype(dtype), Builder(graph.module)
    values = {each: builder.argument(_type(each, wide)) for each in graph.arguments}
    for node in graph.nodes:
        builder.origin = node.origin
        values.update(zip(node.results, _node(builder, node, [values[x] for x in node.operands], wide), strict=True))
    return Widened(builder.finish([values[each] for each in graph.results], graph.line), values)


def wider(type: TensorType, dtype: DTypeLike) -> TensorType:
    """The type after widening to `dtype`. Integers, 8-bit floats and types that are wide enough stay as they are."""
    if not type.is_inexact or type.dtype.itemsize < 2:
        return type
    wide = np.result_type(dtype, np.complex64) if type.dtype.kind == "c" else np.dtype(dtype)
    return type._replace(dtype=wide) if wide.itemsize > type.dtype.itemsize else type


def _type(value: Value, wide: np.dtype) -> TensorType | Value:
    type = wider(value.type, wide)
    return value if type == value.type else type


def _node(builder: Builder, node: Node, operands: list[Value], wide: np.dtype) -> list[Value]:
    types = [_type(each, wide) for each in node.results]
    if node.name == "constant" and types[0] is not node.result and not node.is_elided:
        array = constant_array(node)
        if ir.DenseElementsAttr(node.attributes["value"]).is_splat:
            return [builder.constant(array.flat[:1].astype(wide), node.result.shape)]
        if array.size < _LARGE:
            return [builder.constant(array.astype(wide))]
    if node.name in ("constant", "get_tuple_element", *_TYPED):
        narrow = [
            new if new.type == old.type else builder.convert(new, old.type.dtype)
            for new, old in zip(operands, node.operands, strict=True)
        ]
        return [builder.convert(each, wider(each.type, wide).dtype) for each in builder.copy(node, narrow)]
    if node.name == "convert" and operands[0].type == wider(node.result.type, wide):
        return operands
    if node.name == "reduce_precision" and _is_16_bits_or_more(node) and MEANT not in node.attributes:
        return operands
    attributes = {key: each for key, each in node.attributes.items() if key not in ("precision_config", "algorithm")}
    regions = [widen(region, wide) for region in node.regions]
    return builder.add(node.kind, operands, types, attributes, regions, node.captures)


def _is_16_bits_or_more(node: Node) -> bool:
    return node.number("mantissa_bits") >= _BFLOAT16_MANTISSA and node.number("exponent_bits") >= _FLOAT16_EXPONENT
