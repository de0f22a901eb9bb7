"""Fixes symbolic and dynamic sizes, given those of the arguments."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import jax
import numpy as np
from jax.extend.mlir import refine_polymorphic_shapes
from jaxlib.mlir import ir

from hlo.ir.builder import Builder, rewrite
from hlo.ir.from_mlir import from_mlir
from hlo.ir.graph import Graph, Node, Origin, Value
from hlo.ir.module import bytecode
from hlo.ir.passes.bounds import apply_bounds, has_bounds
from hlo.ir.passes.inline import inline
from hlo.ir.tensors import TensorType
from hlo.ir.to_mlir import to_mlir
from hlo.ir.xla import first_line
from hloserve.model.errors import InputError

Shape = tuple[int, ...]

# Exporters compute sizes with the operations of other dialects.
_ARITHMETIC = {
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.divsi": "divide",
    "arith.divui": "divide",
    "arith.remsi": "remainder",
    "arith.maxsi": "maximum",
    "arith.minsi": "minimum",
    "arith.select": "select",
}
_CASTS = frozenset({"arith.index_cast", "arith.extsi", "arith.trunci", "tensor.cast", "shape.to_extent_tensor"})
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE", "LT", "LE", "GT", "GE")  # By arith.cmpi's predicate.
SHAPE_OPERATIONS = frozenset(
    {*_ARITHMETIC, *_CASTS, "arith.constant", "arith.cmpi", "tensor.dim", "tensor.from_elements", "tensor.extract"}
    | {f"shape.{name}" for name in ("shape_of", "const_shape", "broadcast", "num_elements", "cstr_broadcastable")}
)
_TAKES_A_SHAPE = frozenset(
    {
        "real_dynamic_slice",
        *(f"dynamic_{name}" for name in ("reshape", "broadcast_in_dim", "iota", "pad", "gather", "conv")),
    }
)


def specialise(graph: Graph, arguments: Sequence[Shape | int]) -> Graph:
    """The graph with every size fixed. Each of `arguments` is a shape, or a number that takes the argument's place."""
    if has_bounds(graph):
        graph = apply_bounds(graph, [() if isinstance(each, int) else each for each in arguments], _refine)
    builder = Builder(graph.module)
    builder.origin = Origin(graph.line)
    values = []
    for old, given in zip(graph.arguments, arguments, strict=True):
        if isinstance(given, int):
            values.append(builder.constant(np.array(given, old.type.dtype)))
        else:
            fixed = builder.argument(old.type._replace(shape=given))
            values.append(fixed if old.type.is_static else builder.op("convert", [fixed], old))
    graph = builder.finish(builder.splice(graph, values), graph.line)
    if any(node.kind in SHAPE_OPERATIONS for node in graph.walk()):
        graph = rewrite(graph, _as_stablehlo)
    return _refine(graph) if any(map(_is_dynamic, graph.walk())) else graph


def has_open_sizes(graph: Graph) -> bool:
    """Whether any size is dynamic, or is computed as the graph runs."""
    is_computed = any(node.kind in SHAPE_OPERATIONS or _is_dynamic(node) for node in graph.walk())
    return is_computed or not all(each.type.is_static for each in graph.arguments)


def _is_dynamic(node: Node) -> bool:
    is_call = (node.target or "").startswith(("stablehlo.dynamic_", "shape_assertion"))
    return is_call or node.name in _TAKES_A_SHAPE or not all(each.type.is_static for each in node.results)


def _refine(graph: Graph) -> Graph:
    """Has JAX's pass propagate the arguments' shapes through the graph."""
    try:
        code = refine_polymorphic_shapes(bytecode(to_mlir(graph)))
    except (ir.MLIRError, jax.errors.JaxRuntimeError) as error:
        raise InputError(f"the module does not take these shapes: {first_line(error)}") from error
    refined = from_mlir(replace(graph.module, parsed=ir.Module.parse(code, graph.context), chosen="main"))
    return replace(inline(refined), module=graph.module, line=graph.line)


def _as_stablehlo(builder: Builder, node: Node) -> Value | list[Value] | None:
    """Rewrites a size computation of another dialect. A bare integer becomes a tensor of rank 0, and `index` int64."""
    kind, operands = node.kind, node.operands
    if kind not in SHAPE_OPERATIONS:
        return None
    if kind == "shape.cstr_broadcastable":
        return builder.constant(np.array(True))
    type = _tensor_type(node.result)
    if kind in ("arith.constant", "shape.const_shape"):
        value = node.attributes["value" if kind == "arith.constant" else "shape"]
        if node.result.type == type:
            return builder.add("stablehlo.constant", [], [type], {"value": value})
        return builder.constant(np.array(getattr(value, "value", value), type.dtype))
    if kind in _ARITHMETIC:
        return builder.op(_ARITHMETIC[kind], operands, type)
    if kind in _CASTS:
        return builder.op("convert", operands, type)
    if kind == "arith.cmpi":
        return builder.compare(_COMPARISONS[node.number("predicate")], operands[0], operands[1], type)
    if kind == "tensor.dim":
        return _size(builder, operands[0], _known(operands[1]))
    if kind == "tensor.extract":
        return builder.reshape(builder.slice(operands[0], list(map(_known, operands[1:])), [1] * len(operands[1:])), ())
    if kind == "tensor.from_elements":
        return builder.reshape(_stack(builder, operands), type.shape)
    if kind == "shape.shape_of":
        return _stack(builder, [_size(builder, operands[0], axis) for axis in range(len(operands[0].shape))])
    if kind == "shape.num_elements":
        sizes = [builder.reshape(builder.slice_axis(operands[0], 0, x, 1), ()) for x in range(operands[0].type.size)]
        return reduce(lambda a, b: builder.op("multiply", [a, b], a), sizes, builder.constant(np.array(1)))
    rank = max(each.type.size for each in operands)  # Only shape.broadcast is left.
    padded = [_padded_shape(builder, each, rank) for each in operands]
    return reduce(lambda a, b: builder.op("maximum", [a, b], a), padded)


def _padded_shape(builder: Builder, shape: Value, rank: int) -> Value:
    """A shape with leading ones up to this rank, as broadcasting adds them."""
    if shape.type.size == rank:
        return shape
    return builder.concatenate([builder.constant(np.ones(rank - shape.type.size, np.int64)), shape], 0)


def _tensor_type(value: Value) -> TensorType:
    text = str(value.ir_type).replace("index", "i64").replace("!shape.size", "i64")
    if text == "!shape.shape":
        text = "tensor<?xi64>"
    elif not text.startswith("tensor<"):
        text = f"tensor<{text}>"
    return TensorType.of(ir.Type.parse(text, value.ir_type.context))


def _known(index: Value) -> int:
    if not index.node or index.node.name != "constant":
        raise InputError(f"line {index.node.line if index.node else 0}: an axis must be a constant")
    return index.node.numbers("value")[0]


def _size(builder: Builder, value: Value, axis: int) -> Value:
    size = builder.op("get_dimension_size", [value], TensorType((), np.dtype(np.int32)), dimension=axis)
    return builder.convert(size, np.int64)


def _stack(builder: Builder, scalars: Sequence[Value]) -> Value:
    if not scalars:
        return builder.constant(np.zeros(0, np.int64))
    return builder.concatenate([builder.reshape(each, (1,)) for each in scalars], 0)
