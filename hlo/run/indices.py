"""Refuses an index that is shown to be a caller's mistake.

StableHLO clamps every index into its table, so none is invalid in itself. What can be invalid is an index in the
program that was exported: PyTorch raises an error for one that is out of range, and JAX's `table[ids]` promises that
there is none. The clamp then gives a plausible answer where the author meant none.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hlo.formats.inputs import Arrays
from hlo.formats.program import Function
from hlo.ir.dimensions import index_limits
from hlo.ir.graph import LOOKUPS, SIZE_QUERIES, Graph, Node, Value, ancestors
from hlo.ir.module import Module
from hlo.ir.operations import symbol
from hlo.ir.passes.pipeline import flatten
from hlo.ir.patterns import Op, behind, match
from hlo.ir.slice import constant_array
from hlo.run.index_masks import VIEWS, Masks, Reach
from hloserve.model.errors import InputError

_WRAP = Op("select", Op("compare", "index"), Op("add", "index"), "index")  # Counts a negative index from the end.


class ValidIndices(NamedTuple):
    """The values that an integer input may hold."""

    in_table: range
    sentinels: frozenset[int]  # What the module looks for among them, such as a label of -100.


class _Use(NamedTuple):
    """An operation that computes with an input's indices."""

    node: Node
    operand: int
    is_wrapped: bool  # Whether negative ones were counted from the end before.


def index_ranges(function: Function) -> dict[str, ValidIndices]:
    """The valid values of each integer input for which some are shown to be invalid."""
    if not any(slot.type.is_integer for slot in function.inputs):
        return {}
    module, arguments = function.lower(function.example())
    graph = flatten(module)
    given = {slot.name for slot in function.inputs if not slot.default}
    inputs = {
        name: value
        for value, name in zip(graph.arguments, arguments, strict=True)
        if isinstance(name, str) and name in given
    }
    return {
        name: valid
        for name, value in inputs.items()
        if value.type.is_integer and (valid := _valid_indices(graph, value, list(inputs.values())))
    }


def check_indices(ranges: Mapping[str, ValidIndices], arrays: Arrays) -> None:
    for name, (in_table, sentinels) in ranges.items():
        if name in arrays:
            array = np.asarray(arrays[name])
            outside = array[(array < in_table.start) | (array >= in_table.stop)]
            if mistakes := set(np.unique(outside).tolist()) - sentinels:
                raise InputError(
                    f"{name} holds {max(mistakes)}, but the table that it indexes takes {in_table[0]} to {in_table[-1]}"
                )


def _valid_indices(graph: Graph, indices: Value, inputs: Sequence[Value]) -> ValidIndices | None:
    """The values that this input may hold, or None if the module may handle any."""
    uses = list(_uses(graph, indices, is_wrapped=False))
    lookups = [use for use in uses if _table_rows(use)]
    fills = {use.node: fill for use in lookups if (fill := _nan_fill(graph, use.node))}
    bounds_checks = {node for fill in fills.values() for node in ancestors(fill.operands[:1])}
    comparisons = [use for use in uses if use.node.name == "compare" and use.node not in bounds_checks]
    if not lookups or any(use.node.direction not in ("EQ", "NE") for use in comparisons):
        return None

    sentinels = {use.node: sentinel for use in comparisons if (sentinel := _sentinel(use)) is not None}
    tests = {node.result: node.direction == "NE" for node in sentinels}
    # Another input cannot excuse an index for which PyTorch raises an error.
    masks = Masks(graph, indices, [indices] if _is_from_pytorch(graph.module) else inputs, tests)
    ranges = [
        valid for use in lookups if (valid := _valid_range(graph.module, use, fills.get(use.node), masks, inputs))
    ]
    if not ranges:
        return None
    in_all = range(max(each.start for each in ranges), min(each.stop for each in ranges))
    return ValidIndices(in_all, frozenset(sentinels.values()))


def _valid_range(module: Module, use: _Use, fill: Node | None, masks: Masks, inputs: Sequence[Value]) -> range | None:
    """The indices that one lookup takes, or None if it is not shown that others are a mistake."""
    reach = masks.reach((fill or use.node).result, is_nan=bool(fill))
    is_embedding = _is_own_matrix(use.node.operands[0], inputs)
    if fill:  # A NaN may be the answer that was asked for, unless a product spreads it over the others.
        is_shown = reach is Reach.THROUGH_PRODUCT
    elif use.is_wrapped or _is_from_pytorch(module):
        # Of JAX's lookups that wrap, only this one shows its mode: by default it would fill.
        asks_for_clip = any("@take_along_axis" in module.quote(line) for line in use.node.origin.calls)
        is_shown = reach is not Reach.HIDDEN and not asks_for_clip
    else:  # A bare lookup, which is how JAX writes `jnp.take(mode="clip")`.
        is_shown = is_embedding and reach is Reach.THROUGH_PRODUCT and not _is_from_jax(module)
    rows = _table_rows(use)
    # Counting from the end makes sense in data, but no token or position is negative.
    return range(-rows if use.is_wrapped and not is_embedding else 0, rows) if is_shown else None


def _uses(graph: Graph, value: Value, *, is_wrapped: bool) -> Iterator[_Use]:
    users = graph.users.get(value, ())
    wraps = [
        node
        for node in users
        if node.name == "select" and (found := match(_WRAP, node.result)) and found["index"] is value
    ]
    for node in users:
        if node in wraps or (node.name in VIEWS and node.operands[0] is value and node.result.type.is_integer):
            yield from _uses(graph, node.result, is_wrapped=is_wrapped or node in wraps)
        elif not any(each in wrap.operands for wrap in wraps for each in node.results):
            yield _Use(node, node.operands.index(value), is_wrapped)


def _table_rows(use: _Use) -> int:
    """The size of the axis of which this use takes single rows, or 0 if it does something else.

    A longer slice is no such lookup: `lax.dynamic_slice` is documented to move back where it would pass the end.
    """
    node, table = use.node, use.node.operands[0]
    if node.name not in LOOKUPS or not table.type.is_static or len(limits := index_limits(node, use.operand)) != 1:
        return 0
    sizes = zip(table.shape, node.numbers("slice_sizes") or [1] * len(table.shape), strict=True)
    return limits[0] if (limits[0], 1) in sizes else 0


def _is_own_matrix(table: Value, inputs: Sequence[Value]) -> bool:
    """Whether it is a matrix that comes with the module, and depends on no input of a caller's."""
    sources = {table, *(operand for node in ancestors([table]) for operand in node.operands)}
    return len(table.shape) == 2 and sources.isdisjoint(inputs)


def _nan_fill(graph: Graph, lookup: Node) -> Node | None:
    """The select that puts NaN in place of the rows that are out of range, as `jnp.take` does by default."""
    users = [node for node in graph.users.get(lookup.result, ()) if node.name not in SIZE_QUERIES]
    if len(users) != 1 or users[0].name != "select":
        return None
    filler = _scalar(users[0].operands[2])
    return users[0] if filler is not None and np.isnan(filler) else None


def _sentinel(comparison: _Use) -> int | None:
    """The one number that a test for equality looks for among the indices."""
    other = None if comparison.is_wrapped else _scalar(comparison.node.operands[1 - comparison.operand])
    return None if other is None else int(other)


def _scalar(value: Value) -> np.generic | None:
    """The number that fills a constant, or None if the value is anything else."""
    node = behind(value, VIEWS).node
    if not node or node.name != "constant" or node.is_elided or not node.result.type.size:
        return None
    array = constant_array(node)
    return array.flat[0] if array.size == 1 or not any(array.strides) else None


def _is_from_pytorch(module: Module) -> bool:
    """Whether the module bears a name that PyTorch/XLA gives, or torch-mlir's attribute."""
    is_named = _name(module).startswith(("IrToHlo", "SyncTensorsGraph"))
    return is_named or "torch.debug_module_name" in module.parsed.operation.attributes


def _is_from_jax(module: Module) -> bool:
    """Whether the module bears a name that JAX gives, or JAX's attribute on its results."""
    attributes = module.entry().attributes
    is_marked = "res_attrs" in attributes and "jax.result_info" in str(attributes["res_attrs"])
    return is_marked or _name(module).startswith(("jit_", "pmap_"))


def _name(module: Module) -> str:
    operation = module.parsed.operation
    return symbol(operation) if "sym_name" in operation.attributes else ""
