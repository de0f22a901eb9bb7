"""Computes a part of a value from the same part of its operands, so that a slice moves back towards the arguments."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes, gathered_axes, scatter_component
from hlo.ir.graph import WHOLE_VIEWS, Node, Value
from hlo.ir.patterns import behind
from hlo.ir.slice import constant_array

Shape = tuple[int, ...]

ELEMENTWISE = frozenset({"add", "subtract", "multiply", "divide", "negate", "convert"})
WRITES = frozenset({"scatter", "dynamic_update_slice"})


class Cut(NamedTuple):
    """Some indices of one axis: `size` of them from `start`, in each of the axis's `groups` equal runs."""

    axis: int
    start: int
    size: int = 1
    groups: int = 1

    def shape(self, whole: Shape) -> Shape:
        return (*whole[: self.axis], self.groups * self.size, *whole[self.axis + 1 :])

    def indices(self, whole: Shape) -> np.ndarray:
        return np.arange(whole[self.axis]).reshape(self.groups, -1)[:, self.start : self.start + self.size].ravel()

    def reshaped(self, whole: Shape, other: Shape) -> "Cut | None":
        """The cut that takes the same elements after a reshape, if they lie along one axis."""
        stride = math.prod(whole[self.axis + 1 :])
        start, size, period = (each * stride for each in (self.start, self.size, whole[self.axis] // self.groups))
        for axis, length in enumerate(other):
            step = math.prod(other[axis + 1 :])
            if 0 < step < period and not (length * step % period or period % step or start % step or size % step):
                return Cut(axis, start // step, size // step, length * step // period)
        return None


class Piece(NamedTuple):
    """A cut of a value, as a value of its own."""

    cut: Cut
    value: Value
    reader: Node  # The operation that takes it from the whole.


def is_tile(node: Node) -> bool:
    """Whether it slices one device's share out of a tensor that all devices have."""
    if node.name != "slice" or node.origin.device is None:
        return False
    whole = node.operands[0].node
    return not whole or whole.origin.device is None


def written_index(node: Node, axis: int) -> int | None:
    """The one index of this axis that a scatter or an update writes to, if that is a constant."""
    if node.name == "dynamic_update_slice":
        index = _known(node.operands[2 + axis]) if node.operands[1].shape[axis] == 1 else None
        return index and min(max(index, 0), node.result.shape[axis] - 1)
    if not (found := scatter_component(node, axis)):
        return None
    (vector_axis, component), indices = found, node.operands[1]
    joined = indices.node
    if joined and joined.name == "concatenate" and len(joined.operands) == indices.shape[vector_axis] > 1:
        return _known(joined.operands[component])
    if joined and joined.name == "constant" and vector_axis < len(indices.shape):
        return _only(constant_array(joined).take(component, vector_axis))
    return _known(indices)


def _known(value: Value) -> int | None:
    """The integer that every element of a constant holds, or None for any other value."""
    node = behind(value, WHOLE_VIEWS).node
    return _only(constant_array(node)) if node and node.name == "constant" else None


def _only(array: np.ndarray) -> int | None:
    return int(array.min()) if array.size and array.min() == array.max() else None


class Cutter:
    """Computes cuts of values in a builder, moving each back through as many operations as it can."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._done: dict[tuple[Value, Cut], Value] = {}
        self.pieces: dict[Value, list[Piece]] = defaultdict(list)  # The slices that could not be moved further back.
        self.axes: dict[Value, set[int]] = defaultdict(set)  # Those along which each value has been cut.

    def take(self, value: Value, cut: Cut) -> Value:
        """The cut of a value. Any slices that remain are given the builder's current origin."""
        pending = [value]  # A chain of writes is as long as the model is deep, so it is not followed by recursion.
        while (node := pending[-1].node) and node.name in WRITES and (node.operands[0], cut) not in self._done:
            if cut.size * cut.groups > 1 or written_index(node, cut.axis) is None:
                break
            pending.append(node.operands[0])
        for each in reversed(pending):
            if (each, cut) not in self._done:
                self.axes[each].add(cut.axis)
                self._done[each, cut] = (each.node and self._through(each.node, cut)) or self._slice(each, cut)
        return self._done[value, cut]

    def _slice(self, value: Value, cut: Cut) -> Value:
        """Takes the cut with a plain slice, where it cannot be moved further back."""
        builder, (axis, start, size, groups) = self._builder, cut
        runs = (*value.shape[:axis], groups, value.shape[axis] // groups, *value.shape[axis + 1 :])
        origin = builder.origin
        builder.origin = origin._replace(device=value.node.origin.device if value.node else None)
        if groups == 1:
            first = part = builder.slice_axis(value, axis, start, size)
        else:
            first = builder.reshape(value, runs)
            part = builder.reshape(builder.slice_axis(first, axis + 1, start, size), cut.shape(value.shape))
        builder.origin = origin
        if first.node and first is not value:
            self.pieces[value].append(Piece(cut, part, first.node))
        return part

    def _copy(self, node: Node, cut: Cut, operands: Sequence[Value], **lists: Sequence[int]) -> Value:
        """The same operation at its own origin, with a smaller result and these attributes changed."""
        builder, origin = self._builder, self._builder.origin
        changed = {key: ir.DenseI64ArrayAttr.get(list(each), builder.context) for key, each in lists.items()}
        builder.origin, type = node.origin, node.result.type._replace(shape=cut.shape(node.result.shape))
        (result,) = builder.add(
            node.kind, operands, [type], {**node.attributes, **changed}, node.regions, node.captures
        )
        builder.origin = origin
        return result

    def _through(self, node: Node, cut: Cut) -> Value | None:
        """The cut of a node's result, computed from cuts of its operands. None if that is not possible."""
        if len(node.results) > 1 or not node.operands:
            return None
        x, *others = node.operands
        if node.name in ELEMENTWISE:
            return self._copy(node, cut, [self.take(each, cut) for each in node.operands])
        if node.name == "transpose":
            return self._copy(node, cut, [self.take(x, cut._replace(axis=node.numbers("permutation")[cut.axis]))])
        if node.name == "reverse":
            end = x.shape[cut.axis] // cut.groups - cut.start
            mirrored = cut._replace(start=end - cut.size) if cut.axis in node.numbers("dimensions") else cut
            return self._copy(node, cut, [self.take(x, mirrored)])
        if node.name == "reshape":
            inner = cut.reshaped(node.result.shape, x.shape)
            return inner and self._copy(node, cut, [self.take(x, inner)])
        if node.name == "broadcast_in_dim":
            axes = node.numbers("broadcast_dimensions")
            is_copied = cut.axis not in axes or x.shape[axes.index(cut.axis)] == 1
            return self._copy(node, cut, [x if is_copied else self.take(x, cut._replace(axis=axes.index(cut.axis)))])
        if node.name in ("dot_general", "dot"):
            free = dot_axes(node)[1].free
            index = cut.axis - len(node.result.shape) + len(free)
            if index < 0:  # Only an axis that comes from the right operand, the weight, is followed.
                return None
            return self._copy(node, cut, [x, self.take(others[0], cut._replace(axis=free[index]))])
        if node.name == "concatenate":
            return self._of_concatenation(node, cut)
        if node.name in WRITES:
            return self._of_write(node, cut)
        return self._of_slice(node, cut) if node.kind.startswith("stablehlo.") else None

    def _of_slice(self, node: Node, cut: Cut) -> Value | None:
        x, *indices = node.operands
        if node.name == "slice" and is_tile(node) and set(node.numbers("strides")) == {1}:
            tiles, remainder = divmod(x.shape[cut.axis], length := node.result.shape[cut.axis])
            starts = list(node.numbers("start_indices"))
            if remainder or starts[cut.axis] % length:
                return None
            starts[cut.axis] = starts[cut.axis] // length * cut.groups * cut.size
            limits = np.add(starts, cut.shape(node.result.shape)).tolist()
            whole = self.take(x, cut._replace(groups=cut.groups * tiles))
            return self._copy(node, cut, [whole], start_indices=starts, limit_indices=limits)
        axis = gathered_axes(node).get(cut.axis)
        if axis is None:
            return None
        inner = cut._replace(axis=axis)
        return self._copy(
            node, cut, [self.take(x, inner), *indices], slice_sizes=inner.shape(node.numbers("slice_sizes"))
        )

    def _of_concatenation(self, node: Node, cut: Cut) -> Value | None:
        if cut.axis != node.number("dimension"):
            return self._copy(node, cut, [self.take(each, cut) for each in node.operands])
        if cut.groups > 1:
            return None
        start = cut.start
        for each in node.operands:
            if 0 <= start <= each.shape[cut.axis] - cut.size:
                return each if cut.size == each.shape[cut.axis] else self.take(each, cut._replace(start=start))
            start -= each.shape[cut.axis]
        return None

    def _of_write(self, node: Node, cut: Cut) -> Value | None:
        """One index of a tensor after a write: the old tensor's, with the write applied only if it lands there."""
        index = written_index(node, cut.axis)
        if index is None or cut.size * cut.groups > 1:
            return None
        builder, (old, *others) = self._builder, node.operands
        if index != cut.start:
            return self.take(old, cut)
        if node.name == "dynamic_update_slice":
            if others[0].shape == cut.shape(old.shape):
                return others[0]
            others[1 + cut.axis] = builder.constant(np.zeros((), others[1].type.dtype))
        elif found := scatter_component(node, cut.axis):
            indices, (vector_axis, component) = others[0], found
            offsets = np.zeros((*indices.shape, 1), indices.type.dtype)
            offsets.swapaxes(0, vector_axis)[component] = index
            others[0] = builder.op("subtract", [indices, builder.constant(offsets[..., 0])], indices)
        return self._copy(node, cut, [self.take(old, cut), *others])
