"""The shape of each value, with JAX's symbolic expressions for the sizes that its type leaves open."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation

from hlo.ir.analyses.moves import carried_axes
from hlo.ir.dimensions import convolution_axes
from hlo.ir.graph import DYNAMIC_LAYOUT, Graph, Node, Value
from hlo.ir.slice import constant_array
from hlo.ir.tensors import ANY

Size = Any  # An integer, or an expression such as 8 * batch.

DYNAMIC_WINDOW = "stablehlo.dynamic_reduce_window"  # A custom call, as JAX writes a cumulative sum.
_MOST_AXES = 16
_DATA_OPERANDS = {"dynamic_iota": 0, "dynamic_gather": 2, "dynamic_pad": 2, **dict.fromkeys(DYNAMIC_LAYOUT, 1)}
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "maximum": max_dim, "minimum": min_dim},
    "clamp": lambda low, x, high: min_dim(max_dim(x, low), high),
    "select": lambda condition, chosen, other: chosen if condition else other,
}


def is_at_most(left: Size, right: Size) -> bool:
    """Whether that is known to hold for all sizes."""
    try:
        return bool(left <= right)
    except InconclusiveDimensionOperation:
        return False


class Sizes:
    """Follows the integers that a graph computes its shapes from. A size that cannot be followed gets a new symbol.

    `same` has an axis of each of some arguments, which all have the size `shared`. If that has `limits`, it is the only
    open size of the arguments, and their others are 1.
    """

    def __init__(
        self, graph: Graph, same: Mapping[Value, Sequence[int]], limits: tuple[int, int] | None = None
    ) -> None:
        scope = jax.export.SymbolicScope([f"n0 >= {limits[0]}", f"n0 <= {limits[1]}"] if limits else [])
        self._symbols = (jax.export.symbolic_shape(f"n{index}", scope=scope)[0] for index in itertools.count())
        self._shapes: dict[Value, tuple[Size, ...]] = {}
        self.numbers: dict[Value, list[Size]] = {}  # The elements of the small tensors that are known.
        self.shared = next(self._symbols)
        for argument in graph.arguments:
            others = dict.fromkeys(range(len(argument.shape)), 1) if limits else {}
            self._record(argument, others | dict.fromkeys(same.get(argument, ()), self.shared))
        for node in graph.nodes:
            for result in (each for each in node.results if not each.type.is_static):
                self._record(result, self._open_sizes(node, result))
            if node.results and (numbers := self._compute(node)):
                self.numbers[node.result] = numbers

    def shape(self, value: Value) -> tuple[Size, ...]:
        return self._shapes.get(value, value.shape)

    @staticmethod
    def data_operands(node: Node) -> list[Value]:
        """The operands without those that only give the result's shape."""
        count = 2 * len(node.results) if node.target == DYNAMIC_WINDOW else _DATA_OPERANDS.get(node.name)
        return node.operands[:count]

    def windows(self, node: Node) -> dict[int, tuple[Size, Size, Size]] | None:
        """For a pad, a convolution or a moving window: by the operand's axis, the padding at each end and the window.

        It is None for any other operation. An axis that is strided or spread out is left out.
        """
        given, sizes = self._shape_operands(node), list[Size]()
        axes: Sequence[int] = range(len(node.operands[0].shape) if node.operands else 0)
        keys, ones = ("window_strides", "base_dilations", "window_dilations"), [1] * len(axes)
        if node.name in ("pad", "dynamic_pad"):
            low, high, between = given or map(
                node.numbers, ("edge_padding_low", "edge_padding_high", "interior_padding")
            )
            return {axis: (*ends, 1) for axis, gap, *ends in zip(axes, between, low, high, strict=False) if gap == 0}
        if node.name == "convolution":
            source, filters, _ = convolution_axes(node)
            axes, keys = source[1:-1], ("window_strides", "lhs_dilation", "rhs_dilation")
            sizes = [self.shape(node.operands[1])[axis] for axis in filters[1:-1]]
        elif node.name == "reduce_window":
            sizes = list(node.numbers("window_dimensions"))
        elif node.target != DYNAMIC_WINDOW:
            return None
        steps = [list(node.numbers(key)) or ones for key in keys]
        sizes, strides, spreads, gaps, padding = given or [
            sizes,
            *steps,
            [*node.numbers("padding")] or [0, 0] * len(axes),
        ]
        rows = zip(axes, padding[::2], padding[1::2], sizes, strides, spreads, gaps, strict=False)
        return {axis: (low, high, (x - 1) * gap + 1) for axis, low, high, x, *moves, gap in rows if moves == [1, 1]}

    def _shape_operands(self, node: Node) -> list[list[Size]]:
        return [self.numbers.get(each, []) for each in node.operands[len(self.data_operands(node)) :]]

    def _record(self, value: Value, known: Mapping[int, Size]) -> None:
        sizes = enumerate(value.shape)
        self._shapes[value] = tuple(
            size if size != ANY else known[axis] if axis in known else next(self._symbols) for axis, size in sizes
        )

    def _open_sizes(self, node: Node, result: Value) -> dict[int, Size]:
        if node.name in ("while", "scatter", "dynamic_update_slice"):
            return dict(enumerate(self.shape(node.operands[result.index])))
        if (windows := self.windows(node)) is not None:
            shape, places = self.shape(node.operands[0]), {axis: axis for axis in windows}
            known = {axis: shape[axis] + low + high - size + 1 for axis, (low, high, size) in windows.items()}
            if node.name == "convolution":
                source, _, target = convolution_axes(node)
                known[source[0]], places = shape[source[0]], dict(zip(source, target, strict=True))
            return {places[axis]: size for axis, size in known.items()}
        if node.name == "concatenate":
            axis = node.number("dimension")
            return dict(enumerate(self.shape(node.operands[0]))) | {
                axis: sum(self.shape(x)[axis] for x in node.operands)
            }
        given = self._shape_operands(node)
        if node.name == "real_dynamic_slice":
            spans = enumerate(zip(*given, strict=False))
            return {axis: limit - start for axis, (start, limit, stride) in spans if stride == 1}
        if given and node.name != "dynamic_gather":
            return dict(enumerate(given[0]))
        # Each open size is that of the first operand that has the axis. A gather has its slices' in the table's place.
        shapes = [*given, *map(self.shape, node.operands[len(given) :])]
        moves = [(at, *move) for at in range(len(shapes)) for move in carried_axes(node, at, result.index).items()]
        return {to: shapes[at][axis] for at, axis, to in reversed(moves) if shapes[at]}

    def _compute(self, node: Node) -> list[Size] | None:
        type = node.result.type
        if type.dtype.kind not in "iub" or type.size > _MOST_AXES or not type.is_static:
            return None
        if node.name == "get_dimension_size":
            return [self.shape(node.operands[0])[node.number("dimension")]]
        if node.name == "constant":
            return None if node.is_elided else np.ravel(constant_array(node)).tolist()
        if not node.operands or not all(self.numbers.get(each) for each in node.operands):
            return None
        operands = [self.numbers[each] for each in node.operands]
        if node.name in ("reshape", "convert") or (node.name == "concatenate" and not node.number("dimension")):
            return list(itertools.chain(*operands))
        if node.name in ("broadcast_in_dim", "gather") and len(operands[0]) == 1:
            return operands[0] * type.size
        if node.name == "broadcast_in_dim" and len(operands[0]) == type.size and len(node.operands[0].shape) == 1:
            return operands[0]
        if node.name == "slice" and len(type.shape) == 1:
            return operands[0][slice(*(node.numbers(key)[0] for key in ("start_indices", "limit_indices", "strides")))]
        if node.name not in _ARITHMETIC or (node.name == "select" and not all(isinstance(x, int) for x in operands[0])):
            return None
        return list(map(_ARITHMETIC[node.name], *(each * (type.size // len(each)) for each in operands)))
