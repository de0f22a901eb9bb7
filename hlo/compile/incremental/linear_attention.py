"""Reads a scan's trip as gated linear attention, for which the CPU has a kernel. See `Recurrence`."""

import math
from collections.abc import Iterator

from hlo.compile.kernel import are_float32
from hlo.ir.analyses.moves import is_per_element
from hlo.ir.elementwise import reducer
from hlo.ir.graph import LAYOUT, Node, Value
from hlo.ir.patterns import behind
from hlo.ir.views import RESHAPES, Step, View, scalar_of, view_of
from hloserve.model.kernels.interface import Recurrence

_KEYS, _VALUES = -2, -1  # The axes of a state. Those before them are its heads'.
_LEAST_WIDTH = 8  # The kernel's vectors lie along the values.


def read_recurrence(scan: Node) -> Recurrence | None:
    """The values of the trip that are its operands, of which none depends on the state.

    A rate, and the value beside it, are [heads, width]. The others are spread to the state's shape.
    """
    trip = scan.regions[0]
    if scan.number("carried") != 1 or len(trip.results) != 2 or scalar_of(scan.operands[0]) != 0:
        return None
    state, (updated, output) = trip.arguments[0], trip.results
    if not are_float32(state) or len(state.shape) < 2 or state.shape[_VALUES] < _LEAST_WIDTH:
        return None
    # These are computed for all tokens at once, where XLA's sums would round by the size of the step.
    given = set(trip.arguments[1:])
    for node in trip.nodes:
        if given.issuperset(node.operands) and (is_per_element(node) or node.name in LAYOUT | {"constant"}):
            given.update(node.results)
    if not (query := _reading(output, updated)) or query not in given:
        return None
    for decayed, gained in _orders(updated, "add"):
        decays = (x for old, x in _orders(decayed, "multiply") if old is state and _is_alike(x, _VALUES))
        decay = next(decays, None)
        for key, value in _orders(gained, "multiply") if decay in given else ():
            if key not in given or not (_is_alike(key, _VALUES) and _is_alike(value, _KEYS)):
                continue
            if value in given:
                return Recurrence(query, key, decay, value)
            if (found := _delta(value, decayed, key)) and given.issuperset(found):
                return Recurrence(query, key, decay, *found)
    return None


def _delta(spread: Value, decayed: Value, key: Value) -> tuple[Value, Value] | None:
    """The value and the rate, if what is stored is rate * (value - the decayed state as the key reads it)."""
    (*heads, depth, width), view = spread.shape, view_of(spread)
    if view != View.of_steps(view.base, 0, [Step(math.prod(heads), width), Step(depth, 0), Step(width, 1)]):
        return None
    for difference, rate in _orders(view.base, "multiply") if view.base.type.size * depth == spread.type.size else ():
        for value, known in _orders(difference, "subtract"):
            if (reader := _reading(known, decayed)) and view_of(reader) == view_of(key):
                return value, rate
    return None


def _reading(result: Value, state: Value) -> Value | None:
    """The vector with which a state is read, if the result is its sum over the keys."""
    node = behind(result, RESHAPES).node
    if not node or reducer(node) != "add" or node.name != "reduce" or scalar_of(node.operands[1]) != 0:
        return None
    if node.numbers("dimensions") != (len(state.shape) + _KEYS,):
        return None
    return next((x for own, x in _orders(node.operands[0], "multiply") if own is state and _is_alike(x, _VALUES)), None)


def _orders(value: Value, name: str) -> Iterator[list[Value]]:
    if value.node and value.node.name == name:
        yield from value.node.operand_orders


def _is_alike(value: Value, axis: int) -> bool:
    """Whether it is the same all along the axis."""
    axes = view_of(value).axes(value.shape)
    return axes is not None and not any(step.stride for step in axes[axis])
