"""Constants that two versions of a module have rounded differently."""

from collections import Counter
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hlo.diff.pairing import is_rounding_of
from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.slice import constant_array


def restore_constants(graph: Graph, other: Graph) -> Graph:
    """Gives a narrow constant the value of the other module's wider one that rounds to it.

    The result is only for widening, which drops the conversion back. A module and its bfloat16 version then have
    the same constants, and can be compared as finely as two modules in float32.
    """
    own, theirs = list(_constants(graph)), list(_constants(other))
    widths = {array.itemsize for array in own}
    wider = [array for array in theirs if array.itemsize > min(widths, default=8)]
    if not wider:
        return graph
    present = Counter((array.dtype, array.tobytes()) for array in theirs)

    def rule(builder: Builder, node: Node) -> Value | None:
        if node.name != "constant" or not node.result.type.is_float or node.is_elided:
            return None
        array = compact_array(node)
        if present[array.dtype, array.tobytes()]:
            return None
        candidates = {
            each.tobytes(): each
            for each in wider
            if each.shape == array.shape and each.itemsize > array.itemsize and is_rounding_of(each, array)
        }
        if len(candidates) != 1:
            return None
        (restored,) = candidates.values()
        return builder.convert(builder.constant(restored, node.result.shape), array.dtype)

    return rewrite(graph, rule)


def is_exact(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Which values, such as 2 or 0.75, need under half of the type's digits, and so were hardly rounded."""
    mantissas = np.frexp(np.where(np.isfinite(array), np.abs(array), 0))[0]
    return mantissas * 2 ** ((jnp.finfo(dtype).nmant + 1) // 2) % 1 == 0


def _constants(graph: Graph) -> Iterator[np.ndarray]:
    nodes = {node.form: node for node in graph.walk() if node.name == "constant" and not node.is_elided}
    return (compact_array(node) for node in nodes.values() if node.result.type.is_float)


def compact_array(node: Node) -> np.ndarray:
    """One value, if it is the same everywhere."""
    array = constant_array(node)
    return array.flat[:1].reshape(()) if ir.DenseElementsAttr(node.attributes["value"]).is_splat else array
