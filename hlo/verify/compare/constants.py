"""Reads a module's rounded constants as the model's own numbers, where they are within their rounding of those."""

import math
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from hlo.compare.constants import compact_array, substitute_constants
from hlo.ir.builder import Builder
from hlo.ir.graph import LAYOUT, LOOKUPS, Graph, Node, Value, constant_values
from hlo.ir.passes.roundings import keep_roundings
from hlo.ir.passes.widen import widen
from hlo.ir.patterns import behind
from hlo.ir.slice import constant_array, evaluate
from hlo.ir.views import VIEWING, scalar_of
from hlo.verify.assumed import is_as_assumed
from hlo.verify.runner import extract, is_narrow
from hlo.verify.signature import Port, Signature
from hloserve.model.rope import frequencies
from hloserve.model.spec import Rope

_TABLES = "rope_cos", "rope_sin", "rope_cos_sin"


def as_meant(graph: Graph, signature: Signature, *, is_widened: bool) -> Graph:
    """The graph as it is to be read once widened.

    In a float32 module, a rounding to 16 bits is a fault, and stays. In a 16-bit one only that of a whole number does,
    and each of the model's usual constants gets back the digits that it lost.
    """
    graph = keep_roundings(graph, of_floats=not is_widened)
    known = [np.array(each, np.float32) for each in _exact_constants(signature)]
    return substitute_constants(graph, partial(_unrounded, known=known), in_regions=False) if is_widened else graph


def _exact_constants(signature: Signature) -> list[ArrayLike]:
    config = signature.config
    values = [config.norm_eps, config.hidden_size, config.head_dim, config.embedding_scale, config.logit_scale]
    values += [config.logit_cap or 1, 0.044715, math.sqrt(2 / math.pi), *(rope.scale for rope in config.ropes)]
    values += [rope.theta for rope in config.ropes]
    for layer in set(config.layers):
        values += [layer.score_scale, math.sqrt(layer.score_scale), layer.residual_scale, layer.score_cap or 1]
    return [*values, *np.reciprocal(values, dtype=float), *(frequencies(x, signature.slots) for x in config.ropes)]


def _unrounded(constant: Node, known: list[np.ndarray]) -> np.ndarray | None:
    """The known value that a constant was rounded to 16 bits from, also if it has been stored in float32 since."""
    array, type = compact_array(constant), constant.result.type
    is_multiple_of_quarter = not np.modf(4 * array.astype(float))[0].any()  # Such as 1 or 0.5, which are meant.
    if is_multiple_of_quarter and not is_narrow(type):
        return None
    candidates = [each.reshape(array.shape) for each in known if each.size == array.size]
    if any((each == array).all() for each in candidates):
        return None
    narrow_types = [type.dtype] if is_narrow(type) else [np.float16, jnp.bfloat16]
    for wide in candidates:
        with np.errstate(over="ignore"):
            roundings = [wide.astype(each).astype(type.dtype) for each in narrow_types]
        if any((each == array).all() for each in roundings):
            return wide
    return None


def lift_rope(graph: Graph, signature: Signature, rope: Rope, *, is_widened: bool) -> tuple[Graph, list[Port]]:
    """The graph with a last argument for each constant that holds RoPE's frequencies or one of its tables.

    Two frameworks round those differently. As arguments they are the same numbers for the module and for the model.
    """
    builder, ports = Builder(graph.module), list[Port]()
    values = {each: builder.argument(each) for each in graph.arguments}
    for value, array in _candidates(graph, rope, is_widened).items():
        as_frequencies = Port(value.type, "rope_frequencies", rope=rope)
        port = next(_tables_of(signature, rope, value, array), None)
        is_inverse = (
            value.type.is_float
            and array.size == rope.dims // 2
            and array.all()
            and is_as_assumed(signature, as_frequencies, 1 / array)
        )
        if port or is_inverse:
            ports.append(port or as_frequencies)
            values[value] = builder.argument(value)
        if is_inverse and not port:
            ones = builder.constant(np.ones((), value.type.dtype), value.shape)
            values[value] = builder.op("divide", [ones, values[value]], value)
    builder.splice_nodes(graph.nodes, values)
    return builder.finish([values[each] for each in graph.results], graph.line), ports


def _candidates(graph: Graph, rope: Rope, is_widened: bool) -> dict[Value, np.ndarray]:
    """The constants with a number for each pair, and those with rows of such that are stored or looked up."""
    constants, pairs = constant_values(graph), rope.dims // 2
    nodes = [node for node in graph.nodes if node.result in constants and node.name not in LAYOUT]
    nodes = [x for x in nodes if x.result.type.is_inexact and scalar_of(x.result) is None and len(x.results) == 1]
    stored = [node for node in nodes if node.name == "constant" and not node.result.type.size % pairs]
    tables = {behind(node.operands[0], VIEWING) for node in graph.nodes if node.name in LOOKUPS}
    computed = [node.result for node in nodes if node.name != "constant"]
    computed = [
        each for each in computed if each.type.size == pairs > 1 or (each in tables and not each.type.size % pairs)
    ]
    arrays = evaluate(widen(extract(graph, [], computed)).results)
    found = {node.result: constant_array(node) for node in stored} | dict(zip(computed, arrays, strict=True))
    return {value: _narrowest(array) if is_widened else array for value, array in found.items()}


@np.errstate(all="ignore")
def _narrowest(array: np.ndarray) -> np.ndarray:
    """In the 16-bit type that holds it exactly, since it may have been rounded to that."""
    types = (jnp.bfloat16, np.float16) if array.dtype == np.float32 else ()
    return next((array.astype(each) for each in types if (array.astype(each) == array).all()), array)


def _tables_of(signature: Signature, rope: Rope, value: Value, array: np.ndarray) -> Iterator[Port]:
    """The ports whose assumed values the array holds."""
    pairs, start = rope.dims // 2, signature.starts[0]
    roles = ["rope_table"] if array.dtype.kind == "c" else ["rope_frequencies"] * (array.size == pairs) + [*_TABLES]
    for port in (Port(value.type, role, rope=rope) for role in roles):
        rows, width = signature.rows(port), value.shape[-2:] if port.role == "rope_cos_sin" else value.shape[-1:]
        has_width = width == (pairs, 2) if port.role == "rope_cos_sin" else width in ((pairs,), (rope.dims,))
        has_rows = len(signature.starts) == 1 if signature.is_gathered(rows) else rows >= signature.reach
        if (port.role == "rope_frequencies" or (has_width and has_rows)) and is_as_assumed(
            signature, port, array, start
        ):
            yield port
