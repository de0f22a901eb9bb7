"""Refuses an input that would index a table out of range. XLA clamps such an index, and gives a wrong answer."""

from collections.abc import Iterator, Mapping

import numpy as np

from hlo.formats.inputs import Arrays
from hlo.formats.program import Function, Weight
from hlo.ir.dimensions import index_limits
from hlo.ir.from_mlir import from_mlir
from hlo.ir.graph import WHOLE_VIEWS, Graph, Node, Value
from hlo.ir.passes.inline import inline
from hlo.ir.passes.normalise import normalise
from hlo.ir.patterns import Op, behind, match
from model.errors import InputError

_VIEWS = WHOLE_VIEWS | {"dynamic_reshape", "dynamic_broadcast_in_dim"}
_LOOKUPS = ("gather", "torch_index_select", "dynamic_slice")
_WRAP = Op("select", Op("compare", "index"), Op("add", "index"), "index")  # Counts a negative index from the end.


def index_ranges(function: Function) -> dict[str, range]:
    """The valid values of each integer input that indexes a table directly.

    An input that the module first compares with a bound is left out, since the module may handle any value.
    """
    if not any(slot.type.is_integer for slot in function.inputs):
        return {}
    module, arguments = function.lower(function.example())
    graph = normalise(inline(from_mlir(module)))
    given = {slot.name for slot in function.inputs if not slot.default}
    names = {
        value: name for value, name in zip(graph.arguments, arguments, strict=True) if not isinstance(name, Weight)
    }
    ranges: dict[str, range] = {}
    for value, name in names.items():
        if not isinstance(name, str) or name not in given or not value.type.is_integer:
            continue
        uses = list(_uses(graph, value, is_wrapped=False))
        if any(node.name == "compare" and not is_wrapped and _is_ordering(node) for node, _, is_wrapped in uses):
            continue
        for node, operand, is_wrapped in uses:
            limits = index_limits(node, operand) if node.name in _LOOKUPS and node.operands[0].type.is_static else []
            if len(limits) == 1:
                # Counting from the end makes sense in a caller's own data, but no token or position is negative.
                is_callers = names.get(behind(node.operands[0], _VIEWS)) in given and len(node.operands[0].shape) != 2
                known = ranges.get(name, range(-limits[0], limits[0]))
                ranges[name] = range(
                    max(known.start, -limits[0] if is_wrapped and is_callers else 0), min(known.stop, limits[0])
                )
    return ranges


def check_indices(ranges: Mapping[str, range], arrays: Arrays) -> None:
    for name, valid in ranges.items():
        if name in arrays and (array := np.asarray(arrays[name])).size:
            for index in (int(array.min()), int(array.max())):
                if index not in valid:
                    raise InputError(
                        f"{name} holds {index}, but the table that it indexes takes {valid[0]} to {valid[-1]}"
                    )


def _uses(graph: Graph, value: Value, *, is_wrapped: bool) -> Iterator[tuple[Node, int, bool]]:
    """Each operation that computes with these indices, as which operand, and whether they were wrapped before."""
    users = graph.users.get(value, ())
    wraps = [
        node
        for node in users
        if node.name == "select" and (found := match(_WRAP, node.result)) and found["index"] is value
    ]
    for node in users:
        if node in wraps or (node.name in _VIEWS and node.operands[0] is value and node.result.type.is_integer):
            yield from _uses(graph, node.result, is_wrapped=is_wrapped or node in wraps)
        elif not any(each in wrap.operands for wrap in wraps for each in node.results):
            yield node, node.operands.index(value), is_wrapped


def _is_ordering(node: Node) -> bool:
    return not any(word in str(node.attributes["comparison_direction"]) for word in (" EQ", " NE"))
