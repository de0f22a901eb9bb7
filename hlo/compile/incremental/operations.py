"""StableHLO's operations as JAX's, so that a graph for one token can be mapped over a step's tokens."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.kernel import Kernel
from hlo.ir.dimensions import convolution_axes, dot_axes, gather_numbers, scatter_numbers
from hlo.ir.elementwise import name_of, reducer
from hlo.ir.graph import Graph, Node, Value, ancestors
from hlo.ir.slice import constant_array, splat_value
from hlo.ir.views import scalar_of
from hloserve.model.kernels.interface import Norm
from hloserve.model.kernels.xla import apply_norm

Array = Any  # JAX's, or NumPy's for a constant.

_MOST_SORTED = 1024  # Sorting compares all pairs, which suits a router's scores and keeps any comparator's meaning.
_SAME_NAME = """abs add atan2 cbrt ceil clamp complex erf erfc floor imag is_finite log logistic real rsqrt select sign
    sqrt square tan tanh sinh cosh asin acos atan asinh acosh atanh lgamma digamma erf_inv shift_left
    shift_right_arithmetic shift_right_logical"""
_PER_ELEMENT: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{"add": jnp.add, "multiply": jnp.multiply, "maximum": jnp.maximum, "minimum": jnp.minimum},  # Of booleans too.
    **{"subtract": lax.sub, "divide": lax.div, "remainder": lax.rem, "negate": lax.neg, "power": jnp.power},
    **{"exponential": lax.exp, "exponential_minus_one": lax.expm1, "log_plus_one": lax.log1p},
    **{"sine": lax.sin, "cosine": lax.cos, "popcnt": lax.population_count},
    **{"round_nearest_even": jnp.round, "round_nearest_afz": lax.round},
}
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_REDUCERS = {"add": lax.add, "maximum": lax.max, "minimum": lax.min, "and": lax.bitwise_and, "or": lax.bitwise_or}
_SCATTERS = {
    "add": lax.scatter_add,
    "multiply": lax.scatter_mul,
    "maximum": lax.scatter_max,
    "minimum": lax.scatter_min,
}


def compute(outputs: Sequence[Value], given: Mapping[Value, Array]) -> list[Array]:
    """The outputs, from the values that are given. Integers of 64 bits stay so."""
    arrays = dict(given)
    with jax.enable_x64(True):
        for node in ancestors(outputs, stop=given):
            results = _rule(node)(node, *(arrays[each] for each in node.operands))
            arrays.update(zip(node.results, results if isinstance(results, list | tuple) else [results], strict=True))
    return [arrays[each] for each in outputs]


def call(region: Graph, *arguments: Array) -> list[Array]:
    return compute(region.results, dict(zip(region.arguments, arguments, strict=True)))


def require_known(nodes: Iterable[Node]) -> None:
    """Raises NotIncrementalError for an operation that `compute` lacks."""
    for node in nodes:
        _rule(node)
        for region in node.regions:
            require_known(region.nodes)


def overwrites(scatter: Node) -> bool:
    """Whether a scatter replaces what was there."""
    body = scatter.regions[0]
    return body.results == body.arguments[1:2]


def _rule(node: Node) -> Callable[..., Any]:
    name = name_of(node)
    if function := _PER_ELEMENT.get(name):
        return lambda _, *operands: function(*map(jnp.asarray, operands))
    is_known = name in _RULES and not node.captures and not node.is_elided
    if name == "scatter":
        is_known &= len(node.results) == 1 and (overwrites(node) or _combiner(node) in _SCATTERS)
    if name == "topk":
        is_known &= "largest = false" not in str(node.attributes.get("mhlo.attributes"))
    if name == "sort":
        is_known &= node.result.shape[node.number("dimension")] <= _MOST_SORTED
    if not is_known:
        raise NotIncrementalError(node, f"a step has no form of this {node.target or node.name}")
    return _RULES[name]


def _constant(node: Node) -> Array:
    if node.result.shape and scalar_of(node.result) is not None:
        return lax.broadcast(splat_value(node), node.result.shape)
    return constant_array(node)


def _pad(node: Node, x: Array, fill: Array) -> Array:
    sides = map(node.numbers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return lax.pad(x, fill, list(zip(*sides, strict=True)))


def _dot(node: Node, left: Array, right: Array) -> Array:
    own, other = dot_axes(node)
    numbers = (own.contracted, other.contracted), (own.batch, other.batch)
    return lax.dot_general(left, right, numbers, "highest", node.result.type.dtype)


def _convolution(node: Node, x: Array, weights: Array) -> Array:
    orders = [(first, last, *space) for first, *space, last in convolution_axes(node)]
    ones, padding = (1,) * (x.ndim - 2), node.numbers("padding") or (0, 0) * (x.ndim - 2)
    if any(node.numbers("window_reversal")):
        weights = lax.rev(
            weights, [x for x, on in zip(orders[1][2:], node.numbers("window_reversal"), strict=True) if on]
        )
    return lax.conv_general_dilated(
        x,
        weights,
        node.numbers("window_strides") or ones,
        list(zip(padding[::2], padding[1::2], strict=True)),
        node.numbers("lhs_dilation") or ones,
        node.numbers("rhs_dilation") or ones,
        lax.ConvDimensionNumbers(*orders),
        node.number("feature_group_count"),
        node.number("batch_group_count"),
        "highest",
    )


def _reduce(node: Node, *operands: Array) -> Array:
    tensors, initials, axes = operands[: len(node.results)], operands[len(node.results) :], node.numbers("dimensions")
    if (combine := _REDUCERS.get(reducer(node) or "")) and tensors[0].dtype != bool:
        return lax.reduce(tensors[0], initials[0], combine, axes)
    return lax.reduce(tensors, initials, lambda left, right: tuple(call(node.regions[0], *left, *right)), axes)


def _reduce_window(node: Node, *operands: Array) -> Array:
    count, ones = len(node.results), (1,) * len(node.result.shape)
    padding = node.numbers("padding") or (0, 0) * len(ones)
    return lax.reduce_window(
        operands[:count],
        operands[count:],
        lambda left, right: tuple(call(node.regions[0], *left, *right)),
        node.numbers("window_dimensions"),
        node.numbers("window_strides") or ones,
        list(zip(padding[::2], padding[1::2], strict=True)),
        node.numbers("base_dilations") or ones,
        node.numbers("window_dilations") or ones,
    )


def _sort(node: Node, *operands: Array) -> list[Array]:
    axis = node.number("dimension")

    def sort_row(*rows: Array) -> list[Array]:
        def is_before(firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
            return call(node.regions[0], *(x for pair in zip(firsts, seconds, strict=True) for x in pair))[0]

        before = jax.vmap(jax.vmap(is_before, (None, 0)), (0, None))(rows, rows)
        places = jnp.arange(len(rows[0]), dtype=np.int32)
        is_tied = before == before.T
        ranks = jnp.where(is_tied, places[:, None] < places, before).sum(axis=0, dtype=np.int32)
        return [jnp.zeros_like(row).at[ranks].set(row) for row in rows]

    moved = [jnp.moveaxis(each, axis, -1) for each in operands]
    results = jax.vmap(sort_row)(*(each.reshape(-1, each.shape[-1]) for each in moved))
    return [jnp.moveaxis(each.reshape(moved[0].shape), -1, axis) for each in results]


def _vectors_last(indices: Array, axis: int, batching: Sequence[int]) -> tuple[Array, tuple[int, ...]]:
    """Indices with the axis of their vectors last, as JAX has them, and where their batching axes then are."""
    indices = jnp.moveaxis(indices, axis, -1) if axis < indices.ndim else indices[..., None]
    return indices, tuple(each - (each > axis) for each in batching)


def _gather(node: Node, table: Array, indices: Array) -> Array:
    n = gather_numbers(node)
    indices, batching = _vectors_last(indices, n.index_vector_dim, n.start_indices_batching_dims)
    axes = map(tuple, (n.offset_dims, n.collapsed_slice_dims, n.start_index_map, n.operand_batching_dims, batching))
    return lax.gather(table, indices, lax.GatherDimensionNumbers(*axes), node.numbers("slice_sizes"), mode="clip")


def _scatter(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    n = scatter_numbers(node)
    indices, batching = _vectors_last(indices, n.index_vector_dim, n.scatter_indices_batching_dims)
    axes = (
        n.update_window_dims,
        n.inserted_window_dims,
        n.scattered_dims_to_operand_dims,
        n.input_batching_dims,
        batching,
    )
    write = lax.scatter if overwrites(node) else _SCATTERS[_combiner(node) or ""]
    return write(jnp.asarray(x), indices, updates, lax.ScatterDimensionNumbers(*map(tuple, axes)), mode="drop")


def _combiner(scatter: Node) -> str | None:
    body = scatter.regions[0]
    last = body.results[0].node
    return last.name if last and set(last.operands) == set(body.arguments) else None


def _row_function(node: Node, *operands: Array) -> Array:
    kernel, arrays = Kernel.of(node), dict[Value | None, Array](zip(node.operands, operands, strict=True))
    assert kernel
    x = arrays[kernel.x]
    if kernel.function == "softmax":
        return jax.nn.softmax(x)
    if kernel.function == "safe_softmax":
        return jax.nn.softmax(x, where=x != -np.inf)
    is_centred = kernel.function == "layer_norm"
    return apply_norm(
        x, Norm(arrays.get(kernel.gain), kernel.epsilon, centred=is_centred, bias=arrays.get(kernel.shift))
    )


def _top_k(node: Node, x: Array, *_: Array) -> list[Array]:
    values, indices = lax.top_k(x, node.result.shape[-1])
    return [values, indices.astype(node.results[1].type.dtype)]


_slice_at = partial(lax.dynamic_slice, allow_negative_indices=False)
_write_at = partial(lax.dynamic_update_slice, allow_negative_indices=False)
_RULES: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "iota": lambda node: lax.broadcasted_iota(node.result.type.dtype, node.result.shape, node.number("iota_dimension")),
    "convert": lambda node, x: lax.convert_element_type(x, node.result.type.dtype),
    "bitcast_convert": lambda node, x: lax.bitcast_convert_type(x, node.result.type.dtype),
    "reduce_precision": lambda node, x: lax.reduce_precision(x, *map(node.number, ("exponent_bits", "mantissa_bits"))),
    "compare": lambda node, left, right: _COMPARISONS[node.direction](jnp.asarray(left), right),
    "reshape": lambda node, x: lax.reshape(x, node.result.shape),
    "transpose": lambda node, x: lax.transpose(x, node.numbers("permutation")),
    "broadcast_in_dim": lambda node, x: _broadcast(x, node.result.shape, node.numbers("broadcast_dimensions")),
    "slice": lambda node, x: lax.slice(x, *map(node.numbers, ("start_indices", "limit_indices", "strides"))),
    "reverse": lambda node, x: lax.rev(x, node.numbers("dimensions")),
    "concatenate": lambda node, *parts: lax.concatenate(parts, node.number("dimension")),
    "pad": _pad,
    "dynamic_slice": lambda node, x, *starts: _slice_at(x, starts, node.result.shape),
    "dynamic_update_slice": lambda node, x, update, *starts: _write_at(x, update, starts),
    "gather": _gather,
    "scatter": _scatter,
    "dot": _dot,
    "dot_general": _dot,
    "convolution": _convolution,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "sort": _sort,
    "top_k": _top_k,
    "topk": _top_k,
    "map_rows": _row_function,
}


def _broadcast(x: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), shape, sorted(axes))
