"""Follows the token axis through a graph, and writes the graph of one token.

A value that has the axis becomes its part for one token, and most operations then stay as they are. Those that reach
along the axis become one of three nodes, which a step computes with a state or a cache:

    lag     a value as it was some tokens ago: for shifts, convolutions and moving windows
    scan    one trip of a loop over the tokens: for recurrences and cumulative sums
    attend  attention

A packed text is whole in its step, so it also has `take`: a value as another of its tokens has it.

A value that does not depend on the tokens is cut at the token's position, where it meets one that does.
"""

from typing import Any

import numpy as np

from hlo.compile.incremental.axis import Axis, carried, operand_axes, resized
from hlo.compile.incremental.cut import Index, slice_across
from hlo.compile.incremental.lookups import own_index_axes
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.pooling import pool
from hlo.compile.incremental.shifts import ALONG_TOKENS
from hlo.compile.incremental.signature import KEY, PICK, POSITION, TOKENS, Reading
from hlo.compile.incremental.streams import ATTEND, Stream, Streams, mixing
from hlo.compile.incremental.tabulate import Tabulator
from hlo.compile.kernel import Kernel
from hlo.ir.graph import WRITES, Graph, Node, Value, ancestors
from hlo.ir.patterns import behind
from hlo.ir.views import VIEWING


def one_token(graph: Graph, reading: Reading, tabulator: Tabulator) -> Graph:
    """Raises NotIncrementalError where that cannot be done."""
    streams = Streams(graph, reading)
    for node in graph.nodes:
        streams.builder.origin = node.origin
        _follow(streams, node, tabulator)
        for result in (each for each in node.results if each in streams and streams[each].lead <= 0):
            streams.part(result)  # Now, so that making a later part never recurses far.
    (logits,) = graph.results
    return streams.builder.finish([streams.part(logits) if logits in streams else streams.copy(logits)])


def _follow(streams: Streams, node: Node, tabulator: Tabulator) -> None:
    own = [each for each in node.operands if each in streams]
    if node.name == "dynamic_update_slice" and node.operands[2:].count(streams.graph.arguments[POSITION]) == 1:
        _write_cache(streams, node)
    elif not own:
        results = streams.builder.copy(node, list(map(streams.copy, node.operands)))
        streams.copies.update(zip(node.results, results, strict=True))
    elif node.name == "flash":
        _attend(streams, node)
    elif node.name == "reshape":
        _reshape(streams, node)
    elif not _token_by_token(streams, node, tabulator):
        if (streams.reading.is_packed and pool(streams, node, tabulator)) or _pick(streams, node):
            return
        are_whole = all(streams[each].axis.is_whole(each.shape) for each in own)
        # A function with a cache would forget its last call's tokens.
        if streams.reading.has_cache or node.name not in ALONG_TOKENS or not are_whole:
            raise mixing(node)
        ALONG_TOKENS[node.name](streams, node, streams.dimension(own[0]))


def _reshape(streams: Streams, node: Node) -> None:
    (x,), axis = node.operands, streams[node.operands[0]].axis
    if axis.dimension(node.result.shape) is None:
        raise NotIncrementalError(node, "this splits the tokens into blocks")
    shape = axis.removed(node.result.type).shape
    streams.add(node, [axis], lambda offset: [streams.builder.reshape(streams.part(x, offset), shape)])


def _token_by_token(streams: Streams, node: Node, tabulator: Tabulator) -> bool:
    """Follows an operation that treats each token alone, if it is one."""
    at, value = next((at, each) for at, each in enumerate(node.operands) if each in streams)
    stream, dimension, builder, keep = streams[value], streams.dimension(value), streams.builder, None
    moves = [carried(node, at, each.index) for each in node.results]
    if all(dimension in each for each in moves):
        pairs = zip(node.results, moves, strict=True)
        results = [stream.axis.moved(value.shape, dimension, x.shape, to[dimension]) for x, to in pairs]
        axes = operand_axes(node, results[0])
        if node.name in WRITES and not (axes[0] and any(axes[1:])):  # It writes only some of the tokens.
            return False
    elif found := own_index_axes(node, stream.axis.size, streams.graph, tabulator):
        axes, results, keep = found
    else:
        return False

    def make(offset: int) -> list[Value]:
        pairs = zip(node.operands, axes, strict=True)
        operands = [streams.operand(node, x, axis, offset, is_cache=stream.is_cache) for x, axis in pairs]
        if keep is not None:  # The token's own index is now 0.
            factors = builder.constant(np.broadcast_to(keep, operands[1].shape).astype(operands[1].type.dtype))
            operands[1] = builder.op("multiply", [operands[1], factors], factors)
        types = [axis.removed(each.type) for axis, each in zip(results, node.results, strict=True)]
        return resized(builder, node, operands, types)

    streams.add(node, results, make)
    return True


def _pick(streams: Streams, node: Node) -> bool:
    """Follows an operation that takes one token's part, if it is one. The last, or the caller's choice, is any."""
    (x, *indices), builder = node.operands, streams.builder
    if node.name not in ("slice", "dynamic_slice", "gather") or any(each in streams for each in indices):
        return False
    if not streams[x].axis.is_whole(x.shape) or streams[x].is_cache:
        return False
    dimension = streams.dimension(x)
    if node.name == "slice":
        if node.result.shape[dimension] != 1:
            return False
        is_last = node.numbers("start_indices")[dimension] == streams.reading.length - 1
        if is_last and streams[x].lead <= 0 and not streams.reading.is_packed:
            streams.copies[node.result] = slice_across(builder, node, [dimension], streams.part(x))
        else:
            streams.unusable[node.result] = node
        return True
    inputs = frozenset().union(*(streams.inputs[each] for each in indices))
    if PICK not in inputs or TOKENS in inputs or node.numbers("slice_sizes")[dimension] != 1:
        return False
    # Any index is clamped to the one token that is left.
    values = dict(zip(streams.graph.arguments, builder.arguments, strict=True))
    values |= {streams.graph.arguments[index]: Index(None).value(builder) for index in (PICK, POSITION)}
    builder.splice_nodes(ancestors(indices), values)
    operands = [streams.part(x), *(values[each] for each in indices)]
    (streams.copies[node.result],) = resized(builder, node, operands, [node.result.type])
    return True


def _write_cache(streams: Streams, node: Node) -> None:
    """The function writes its tokens at their positions, so each slot holds what its own token wrote."""
    (cache, update, *starts), length, builder = node.operands, streams.reading.length, streams.builder
    dimension = starts.index(streams.graph.arguments[POSITION])
    if update.shape[dimension] != length or (update in streams) != (length > 1):
        raise NotIncrementalError(node, "this writes to the cache, but not one slot for each token")
    before = behind(cache, VIEWING | {"slice", "convert"})
    if before.node and before.node.name != "constant" and not (before in streams and before.node.name == node.name):
        raise NotIncrementalError(before.node, "this changes what earlier tokens have left in the cache")
    axis = Axis.of(cache.shape, dimension)
    new = streams.operand(node, update, Axis.of(update.shape, dimension)) if length > 1 else streams.copy(update)
    if new.type != axis.removed(cache.type):
        old, places = streams.operand(node, cache, axis, is_cache=True), list(map(streams.copy, starts))
        places[dimension] = Index(None).value(builder)
        (new,) = builder.copy(node, [old, new, *places], [old])
    streams[node.result] = Stream(axis, lambda _: new, is_cache=True)


def _attend(streams: Streams, node: Node) -> None:
    kernel, builder, has_cache = Kernel.of(node), streams.builder, streams.reading.has_cache
    assert kernel
    queries, keys, values = kernel.x, kernel.keys, kernel.values
    has_own_queries = (queries in streams) == (streams.reading.length > 1)
    if not (keys and values and keys in streams and values in streams and has_own_queries):
        raise NotIncrementalError(node, "this attention is not that of each token to the tokens of its text")
    if queries in streams and streams.dimension(queries) != 1:
        raise mixing(node)

    def along_queries(value: Value) -> Axis | None:
        return streams[queries].axis.moved(queries.shape, 1, value.shape, 1) if queries in streams else None

    def for_one_key(tensor: Value, key: Value | None) -> Value:
        if TOKENS in streams.inputs[tensor]:
            raise NotIncrementalError(node, "the mask or the bias of this attention depends on the tokens")
        return streams.cutter.cut(
            streams.operand(node, tensor, along_queries(tensor)), Axis.of(tensor.shape, 2), Index(key)
        )

    q = streams.part(queries) if queries in streams else streams.copy(queries)
    k, v = (streams.operand(node, each, Axis.of(each.shape, 1), is_cache=has_cache) for each in (keys, values))
    tensors = [for_one_key(each.tensor, builder.arguments[KEY]) for each in kernel.changes if each.tensor]
    sinks = [for_one_key(kernel.sinks, None)] if kernel.sinks else []
    settings: dict[str, Any] = {key: node.attributes[key] for key in ("scale", "changes")}
    settings["slots"] = builder.integers(keys.shape[1])
    (result,) = builder.add(ATTEND, [q, k, v, *tensors, *sinks], [q.type.with_size(2, v.shape[2])], settings)
    if axis := along_queries(node.result):
        streams[node.result] = Stream(axis, lambda _: result)
    else:
        streams.copies[node.result] = result
