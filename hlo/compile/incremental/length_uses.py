"""Finds where a graph with a symbolic length computes with that length.

Such a graph is read at its longest. That says what it gives for a shorter text only if each of its values is then the
start of the longer text's. Following the tokens proves that for what is computed along them. This finds all other ways
for the length to matter: as a number, or through an operation along an open axis that is not the tokens' own, such as
the maximum of the positions.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from hlo.ir.analyses.index_bounds import IndexBounds
from hlo.ir.analyses.moves import carried_axes, summed_axes
from hlo.ir.analyses.sizes import Size, Sizes, is_at_most
from hlo.ir.dimensions import gather_numbers, scatter_update_axes
from hlo.ir.graph import PRODUCTS, SIZE_QUERIES, WRITES, Graph, Node, Value

_GATHERS = ("gather", "dynamic_gather")


def is_open(size: Size) -> bool:
    return not isinstance(size, int)


class LengthUses:
    """`axes` has the arguments' axes of that length, which lies within `limits`. `texts` hold the text."""

    def __init__(
        self, graph: Graph, axes: Mapping[Value, Sequence[int]], texts: Collection[Value], limits: tuple[int, int]
    ) -> None:
        self.sizes = Sizes(graph, axes, limits)
        self.counts: set[Value] = set()  # Numbers that are computed from the length alone.
        self._bounds = IndexBounds(graph, self.sizes)
        # For each value that depends on the text, how many of its open axes are those of the tokens.
        self._token_axes = {each: len(axes[each]) for each in texts if each in axes}
        for node in graph.nodes:
            self._follow(node)
        self.nodes = [node for node in self._needed(graph) if self._is_use(node)]

    def open_axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes.shape(value)) if is_open(size)]

    def other_axes(self, value: Value) -> int:
        """How many of its open axes are not the tokens' own."""
        return len(self.open_axes(value)) - self._token_axes.get(value, 0)

    def _follow(self, node: Node) -> None:
        operands = Sizes.data_operands(node)
        own = [each for each in operands if each in self._token_axes]
        if (numbers := self.sizes.numbers.get(node.result)) or node.name in SIZE_QUERIES:
            self.counts.update(node.results if not numbers or any(map(is_open, numbers)) else ())
        elif own:
            for result in node.results:
                axes = len(self.open_axes(result))
                if node.name in PRODUCTS:
                    self._token_axes[result] = max(0, axes - sum(map(self.other_axes, operands)))
                else:
                    self._token_axes[result] = min(axes, max(self._token_axes[each] for each in own))
        elif not self.counts.isdisjoint(operands) and _is_arithmetic(node):
            self.counts.update(node.results)

    def _needed(self, graph: Graph) -> list[Node]:
        """The nodes whose values reach the results, past any guard that never acts."""
        needed, nodes = set(graph.results), []
        for node in reversed(graph.nodes):
            bounds = self._bounds.get(node.result)
            if needed.isdisjoint(node.results) or node.result in self.counts or (bounds and bounds.number is not None):
                continue
            if passed := self._bounds.passed_operand(node):
                needed.add(passed)
                nodes += [node] * (passed in self.counts)
            else:
                needed.update(Sizes.data_operands(node))
                nodes.append(node)
        return nodes[::-1]

    def _is_use(self, node: Node) -> bool:
        if node.name == "while":
            return not self._is_token_loop(node)
        if node.name in (*_GATHERS, "real_dynamic_slice", "dynamic_slice"):
            return not self._reads_from_the_start(node)
        operands = Sizes.data_operands(node)
        if not self.counts.isdisjoint(operands):
            return True
        if node.name == "concatenate":  # A piece would move with the length of one before it.
            are_scores = self._token_axes.get(node.result, 0) > 1  # Those are only ever taken whole, into attention.
            return not are_scores and any(node.number("dimension") in self.open_axes(x) for x in operands[:-1])
        if node.name in WRITES and node.operands[1 if node.name == "scatter" else 2].type.is_static:
            return not self._writes_to_the_end(node)
        if (windows := self.sizes.windows(node)) is not None:
            return not self._looks_only_back(node, windows)
        others = [(at, each) for at, each in enumerate(operands) if self.other_axes(each)]
        if node.name in ("reshape", "dynamic_reshape"):
            return bool(others) and self._before_open_axes(operands[0]) != self._before_open_axes(node.result)
        if node.name in PRODUCTS | WRITES and any(self._token_axes.get(x) and not self.other_axes(x) for x in operands):
            return False
        return any(
            axis not in carried_axes(node, at, 0) or axis in summed_axes(node, at)
            for at, each in others
            for axis in self.open_axes(each)
        )

    def _before_open_axes(self, value: Value) -> list[Size]:
        return [math.prod(self.sizes.shape(value)[:axis]) for axis in self.open_axes(value)]

    def _reads_from_the_start(self, node: Node) -> bool:
        """Whether a slice or a gather reads the same places at any length, or else the last token."""
        table, shape = node.operands[0], self.sizes.shape(node.operands[0])
        indices = node.operands[1:] if node.name == "dynamic_slice" else node.operands[1:2]
        axes: Sequence[int] = range(len(shape))
        spans: Sequence[Size] = self.sizes.shape(node.result)
        if node.name in _GATHERS:
            axes = gather_numbers(node).start_index_map
            spans = node.numbers("slice_sizes") or self.sizes.numbers.get(node.operands[2], shape)
        is_table = self.other_axes(table) > 0
        # A start is clamped so that the slice fits. That of a `real_dynamic_slice` has been clamped already.
        moving = [x for x in axes if is_open(spans[x]) or (is_table and is_open(shape[x]))]
        limits = {axis: shape[axis] - spans[axis] for axis in moving if node.name != "real_dynamic_slice"}
        starts = [number for each in indices for number in self.sizes.numbers.get(each, [])]
        if len(starts) == len(axes) and table not in self.counts:

            def stays(axis: int, start: Size) -> bool:
                if is_open(start):
                    return not is_table and (start + 1, spans[axis]) == (shape[axis], 1)
                return start == 0 or is_at_most(start, limits.get(axis, start))

            return all(map(stays, axes, starts))
        if not self.counts.isdisjoint([table, *indices]) or (moving and not limits):
            return False
        bounds = [self._bounds.get(each) for each in indices]
        return all(each and is_at_most(each.high, limit) for each in bounds for limit in limits.values())

    def _writes_to_the_end(self, node: Node) -> bool:
        """Whether a part whose size is open is written up to the end, so that no token is left out for being last."""
        whole, update = node.operands[0], node.operands[2 if node.name == "scatter" else 1]
        indices = node.operands[1:2] if node.name == "scatter" else node.operands[2:]
        places = {axis: axis for axis in range(len(whole.shape))}
        if node.name == "scatter":
            places = {axis: own for own, axis in scatter_update_axes(node).items()}
        starts = {0, *(number for each in indices for number in self.sizes.numbers.get(each, []))}
        shape, part = self.sizes.shape(whole), self.sizes.shape(update)
        if node.name == "dynamic_update_slice":  # A part of a fixed size is moved back to fit a short text.
            fixed = set(self.open_axes(whole)) - set(self.open_axes(update))
            if any(self.sizes.numbers.get(indices[axis]) != [0] for axis in fixed):
                return False
        return all(axis in places and shape[places[axis]] - part[axis] in starts for axis in self.open_axes(update))

    def _looks_only_back(self, node: Node, windows: Mapping[int, tuple[Size, Size, Size]]) -> bool:
        """Whether a pad or a moving window is the same at any length, away from the end of the tokens."""
        x, shape = node.operands[0], self.sizes.shape(node.operands[0])
        if node.name == "convolution" and self.open_axes(node.operands[1]):
            return False
        for axis, (low, high, size) in windows.items():
            is_cumulative = (low + 1, high, size) == (shape[axis], 0, shape[axis])
            reads_the_end = is_open(shape[axis]) and self.other_axes(x) and high != 0
            if reads_the_end or (any(map(is_open, (low, high, size))) and not is_cumulative):
                return False
        return set(self.open_axes(x)) <= windows.keys() | carried_axes(node, 0, 0).keys()

    def _is_token_loop(self, node: Node) -> bool:
        """Whether a loop takes a trip for each token, in which the length only gives shapes and bounds slices."""
        (condition, body), lengths = node.regions, self.counts.intersection(node.operands)
        if not lengths and not any(map(self.open_axes, node.operands)):
            return True
        test = condition.results[0].node
        limit = node.operands[test.operands[-1].index] if test and not test.operands[-1].node else None
        if node.result not in self._token_axes or not limit or self.sizes.numbers.get(limit) != [self.sizes.shared]:
            return False
        pairs = list(zip(body.arguments, node.operands, strict=True))
        counts, whole = {own for own, x in pairs if x in lengths}, {own for own, x in pairs if self.open_axes(x)}
        for inner in body.nodes:
            operands = Sizes.data_operands(inner)
            if inner.name == "real_dynamic_slice":
                start = inner.operands[1]
                operands = [*operands, start.node.operands[1] if start.node and start.node.name == "clamp" else start]
            reads_a_part = inner.name in ("real_dynamic_slice", "dynamic_slice", "dynamic_update_slice")
            reads_all = not whole.isdisjoint(operands) and not reads_a_part
            if reads_all or not counts.isdisjoint(operands) or not counts.isdisjoint(_shape_only(inner)):
                counts.update(inner.results)
        return all(new is old or new not in counts for new, old in zip(body.results, body.arguments, strict=False))


def _is_arithmetic(node: Node) -> bool:
    """Whether an operation takes and gives only integers or booleans of fixed shapes, as those on sizes do."""
    values = (*node.operands, *node.results)
    return not node.regions and all(each.type.is_static and each.type.dtype.kind in "iub" for each in values)


def _shape_only(node: Node) -> list[Value]:
    """The operands that make a new axis to count along. That of any other shape holds only copies."""
    return node.operands if node.name == "dynamic_iota" else []
