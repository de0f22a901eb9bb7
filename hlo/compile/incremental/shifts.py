"""The operations that reach along the tokens. Each becomes lags of its operand, or a scan.

A rule takes the streams, the node, and the dimension that holds the tokens. An index of its result is made from its
operands' parts at fixed offsets, so padding and then slicing reads only what the two together do.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxlib.mlir import ir

from hlo.compile.incremental.axis import Axis
from hlo.compile.incremental.cut import INDEX, Index, slice_across
from hlo.compile.incremental.loops import read_trip
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.streams import SCAN, Stream, Streams, mixing
from hlo.ir.builder import Builder
from hlo.ir.dimensions import convolution_axes
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.slice import splat_value
from hlo.ir.views import broadcast, scalar_of

Lazy = Callable[[], Value]  # What no position needs is never made, and so cannot stand in the way.


def _slice(streams: Streams, node: Node, dimension: int) -> None:
    (x,), start = node.operands, node.numbers("start_indices")[dimension]
    if node.numbers("strides")[dimension] != 1:
        raise mixing(node)

    def make(offset: int) -> Value:
        return slice_across(streams.builder, node, [dimension], streams.part(x, offset + start))

    _add_shift(streams, node, dimension, make, {x: start})


def _pad(streams: Streams, node: Node, dimension: int) -> None:
    (x, fill), keys = node.operands, ("edge_padding_low", "edge_padding_high", "interior_padding")
    low, _, between = (node.numbers(key)[dimension] for key in keys)
    if between:
        raise mixing(node)
    others = {key: [0 if at == dimension else each for at, each in enumerate(node.numbers(key))] for key in keys}

    def make(offset: int) -> Value:
        scalar = streams.operand(node, fill)
        part, type = _filled(streams, x, offset - low, scalar), node.result.type.with_size(dimension, 1)
        return streams.builder.op("pad", [part, scalar], type, **others) if any(map(any, others.values())) else part

    _add_shift(streams, node, dimension, make, {x: -low})


def _concatenate(streams: Streams, node: Node, dimension: int) -> None:
    if dimension != node.number("dimension"):
        raise mixing(node)
    starts = np.cumsum([0, *(each.shape[dimension] for each in node.operands[:-1])]).tolist()

    def make(offset: int, last: int = len(starts) - 1) -> Value:
        """From the pieces up to the `last`."""
        piece = partial(_piece, streams, node, node.operands[last], dimension, offset - starts[last])
        return (
            _within(streams, offset - starts[last], math.inf, piece, partial(make, offset, last - 1))
            if last
            else piece()
        )

    reaches = {x: -start for x, start in reversed(list(zip(node.operands, starts, strict=True)))}
    _add_shift(streams, node, dimension, make, reaches)


def _update_slice(streams: Streams, node: Node, dimension: int) -> None:
    (whole, update, *starts), builder = node.operands, streams.builder
    if (first := scalar_of(starts[dimension])) is None:
        raise mixing(node)
    start = int(np.clip(first, 0, whole.shape[dimension] - update.shape[dimension]))

    def written(offset: int) -> Value:
        new = _piece(streams, node, update, dimension, offset - start)
        if new.type == whole.type.with_size(dimension, 1):
            return new
        old = _piece(streams, node, whole, dimension, offset)
        places = [builder.convert(streams.operand(node, each), INDEX.dtype) for each in starts]
        places[dimension] = Index(None).value(builder)
        return builder.op("dynamic_update_slice", [old, new, *places], old)

    def make(offset: int) -> Value:
        old = partial(_piece, streams, node, whole, dimension, offset)
        return _within(streams, offset - start, update.shape[dimension], partial(written, offset), old)

    _add_shift(streams, node, dimension, make, {update: -start, whole: 0})


def _convolution(streams: Streams, node: Node, dimension: int) -> None:
    (x, weights), (source, filters, result) = node.operands, convolution_axes(node)
    if weights in streams or dimension not in source[1:-1]:
        raise mixing(node)
    at, zero = source.index(dimension), streams.builder.constant(np.zeros((), x.type.dtype))
    _window(streams, node, at - 1, weights.shape[filters[at]], result[at], ("lhs_dilation", "rhs_dilation"), zero)


def _reduce_window(streams: Streams, node: Node, dimension: int) -> None:
    if len(node.results) > 1:
        raise mixing(node)
    x, initial = node.operands[0], streams.operand(node, node.operands[1])
    sizes, padding = node.numbers("window_dimensions"), node.numbers("padding")
    dilations = "base_dilations", "window_dilations"
    is_plain = all(each == 1 for key in ("window_strides", *dilations) for each in node.numbers(key))
    is_cumulative = math.prod(sizes) == sizes[dimension] == sum(padding) + 1 >= x.shape[dimension]
    if not (is_plain and is_cumulative and padding[2 * dimension] == sum(padding)):
        _window(streams, node, dimension, sizes[dimension], dimension, dilations, initial)
        return
    (result,) = running_totals(streams, node.regions[0], [initial], [streams.part(x)])
    streams[node.result] = Stream(streams[x].axis, lambda _: result)


def running_totals(streams: Streams, combine: Graph, initials: Sequence[Value], parts: Sequence[Value]) -> list[Value]:
    """Each token's parts, combined element by element with those of the tokens before it, as a reduction does."""
    builder, shape = Builder(combine.module), parts[0].shape
    totals, _, own = list(map(builder.argument, parts)), builder.argument(INDEX), list(map(builder.argument, parts))
    values = dict(zip(combine.arguments, (*totals, *own), strict=True))
    for node in combine.nodes:
        if node.name == "constant":
            values[node.result] = builder.constant(splat_value(node), shape)
        else:
            type = node.result.type._replace(shape=shape)
            (values[node.result],) = builder.copy(node, [values[each] for each in node.operands], [type])
    trip, builder = builder.finish([values[each] for each in combine.results] * 2), streams.builder
    operands = *(broadcast(builder, each, shape, []) for each in initials), streams.position, *parts
    return builder.add(SCAN, operands, parts, {"carried": builder.integers(len(parts))}, [trip])


def _loop(streams: Streams, node: Node, _: int) -> None:
    builder = streams.builder
    trip = read_trip(node, streams.reading.length, [at for at, each in enumerate(node.operands) if each in streams])

    def operand(at: int) -> Value:
        value = node.operands[at]
        return streams.operand(node, value, Axis.of(value.shape, trip.read[at]) if at in trip.read else None)

    operands = [*map(operand, trip.carried), streams.position, *map(operand, trip.inputs)]
    types, settings = trip.body.results[len(trip.carried) :], {"carried": builder.integers(len(trip.carried))}
    results = builder.add(SCAN, operands, types, settings, [trip.body])
    streams.unusable |= dict.fromkeys(node.results, node)  # What it carries past the last token.
    for (at, dimension), result in zip(trip.written.items(), results, strict=True):
        axis = Axis.of(node.results[at].shape, dimension)
        streams[node.results[at]] = Stream(axis, partial(lambda result, _: result, result))


ALONG_TOKENS: dict[str, Callable[[Streams, Node, int], None]] = {
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic_update_slice": _update_slice,
    "convolution": _convolution,
    "reduce_window": _reduce_window,
    "loop": _loop,
}


def _window(
    streams: Streams, node: Node, place: int, size: int, to: int, dilations: tuple[str, str], fill: Value
) -> None:
    """The same operation on one window of `size` tokens, which are at `place` in it and at `to` in its result."""
    builder, (x, other) = streams.builder, node.operands
    stride, spread, gap = ((node.numbers(key) or [1] * (place + 1))[place] for key in ("window_strides", *dilations))
    if stride != 1 or spread != 1:
        raise mixing(node)
    attributes, low = dict(node.attributes), 0
    if len(padding := np.reshape(node.numbers("padding"), (-1, 2))):
        low, padding[place] = int(padding[place, 0]), 0
        text = f"dense<{padding.tolist()}> : tensor<{len(padding)}x2xi64>"
        attributes["padding"] = ir.Attribute.parse(text, builder.context)
    if gap != 1:
        gaps = enumerate(node.numbers(dilations[1]))
        attributes[dilations[1]] = builder.integers([1 if at == place else each for at, each in gaps])

    def make(offset: int) -> Value:
        parts = [_filled(streams, x, offset - low + gap * index, fill) for index in range(size)]
        operands = [builder.concatenate(parts, streams.dimension(x)), streams.operand(node, other)]
        return builder.add(node.kind, operands, [node.result.type.with_size(to, 1)], attributes, node.regions)[0]

    _add_shift(streams, node, to, make, {x: gap * (size - 1) - low})


def _add_shift(
    streams: Streams, node: Node, dimension: int, make: Callable[[int], Value], reaches: dict[Value, int]
) -> None:
    """`reaches` has the greatest offset at which each operand is read."""
    value = max((each for each in reaches if each in streams), key=lambda each: streams[each].lead + reaches[each])
    lead, ahead = streams[value].lead + reaches[value], node if reaches[value] > 0 else streams[value].ahead or node
    axes = [Axis.of(node.result.shape, dimension)]
    streams.add(node, axes, lambda offset: [make(offset)], lead=lead, ahead=ahead, is_shift=True)


def _piece(streams: Streams, node: Node, value: Value, dimension: int, offset: int) -> Value:
    """One index of any operand, even one that is a single token's slice of a stream."""
    source = value.node
    if not (source and source.name == "slice" and source.operands[0] in streams and value not in streams):
        axis = Axis.of(value.shape, dimension) if value.shape[dimension] > 1 else None
        return streams.operand(node, value, axis, offset)
    # It is read only where the offset leads to its one index.
    x, offset = source.operands[0], offset + source.numbers("start_indices")[dimension]
    if streams.dimension(x) != dimension:
        raise mixing(node)
    if offset + streams[x].lead > 0:
        raise NotIncrementalError(source, "this reads a later token")
    return slice_across(streams.builder, source, [dimension], streams.part(x, offset))


def _filled(streams: Streams, x: Value, offset: int, fill: Value) -> Value:
    """A stream's part, or a scalar where the offset leads out of the stream."""
    axis = streams[x].axis
    if streams.reading.shortest and streams.reading.length + offset > axis.size and x.node:
        raise NotIncrementalError(x.node, "the padding after this is read, which moves with the length of the text")
    filling = partial(broadcast, streams.builder, fill, axis.removed(x.type).shape, [])
    return _within(streams, offset, axis.size, partial(streams.part, x, offset), filling)


def _within(streams: Streams, offset: int, size: float, inside: Lazy, outside: Lazy) -> Value:
    """`inside` where the token's position plus the offset is at least 0 and below `size`, and elsewhere `outside`."""
    builder, last = streams.builder, streams.reading.length - 1
    if offset >= size or last + offset < 0:
        return outside()
    result = inside()
    for direction, limit, is_needed in (("GE", -offset, offset < 0), ("LT", size - offset, last + offset >= size)):
        if is_needed:
            is_inside = builder.compare(direction, streams.position, Index(None, int(limit)).value(builder))
            result = builder.op("select", [is_inside, result, outside()], result)
    return result
