"""Spells out what a conversion to 16 bits rounds away, so that it still does once the graph is widened."""

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import LAYOUT, Graph, Node, Value
from hlo.ir.patterns import behind

MEANT = "hloserve.is_meant"  # Marks a rounding that widening must keep.


def keep_roundings(graph: Graph, *, of_floats: bool) -> Graph:
    """Unless `of_floats`, only whole numbers count, such as positions and token ids. bfloat16 ends at 256 for those."""

    def rule(builder: Builder, node: Node) -> Value | None:
        if node.name not in ("convert", "reduce_precision", "iota") or MEANT in node.attributes:
            return None
        type, x = node.result.type, node.operands[0] if node.operands else node.result
        if node.name == "reduce_precision":
            bits = node.number("exponent_bits"), node.number("mantissa_bits")
        elif type.is_float and type.dtype.itemsize == 2 and x.type.dtype.itemsize > 1:
            bits = jnp.finfo(type.dtype).nexp, jnp.finfo(type.dtype).nmant
        else:
            return None
        if not (of_floats or holds_whole_numbers(x)) or (x.node and MEANT in x.node.attributes):
            return None
        if node.name == "iota":
            (x,) = builder.copy(node, [], [type._replace(dtype=np.dtype(np.int32))])
        with builder.context:
            exponent, mantissa = (ir.IntegerAttr.get(ir.IntegerType.get_signless(32), each) for each in bits)
            attributes = {"exponent_bits": exponent, "mantissa_bits": mantissa, MEANT: ir.UnitAttr.get()}
        x = x if x.type.is_float and x.type.dtype.itemsize > 2 else builder.convert(x, np.float32)
        return builder.convert(builder.add("stablehlo.reduce_precision", [x], [x], attributes)[0], type.dtype)

    return rewrite(graph, rule)


def holds_whole_numbers(value: Value) -> bool:
    """Whether it is an integer of more than 8 bits, or a count, in any type."""
    while (value := behind(value, LAYOUT)).type.is_float and value.node and value.node.name == "convert":
        value = value.node.operands[0]
    return (value.type.is_integer and value.type.dtype.itemsize > 1) or bool(value.node and value.node.name == "iota")
