"""The operations that make one value of a packed text's tokens: a pick of one of them, a reduction or a product.

Each token of the text then has that value, and the first one's is used. In an export of a fixed length, the padding is
never computed, so each rule proves that it could not have changed the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hlo.compile.incremental.axis import Axis, resized
from hlo.compile.incremental.cut import INDEX, Index, slice_across
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.shifts import running_totals
from hlo.compile.incremental.signature import LENGTH, POSITION, TOKENS
from hlo.compile.incremental.streams import TAKE, Streams, mixing
from hlo.compile.incremental.tabulate import Tabulator
from hlo.ir.builder import Builder
from hlo.ir.dimensions import dot_axes, gather_numbers
from hlo.ir.elementwise import reducer
from hlo.ir.graph import Node, Value
from hlo.ir.magnitudes import MASKED
from hlo.ir.views import scalar_of, view_of


def pool(streams: Streams, node: Node, tabulator: Tabulator) -> bool:
    """Follows such an operation, if it is one."""
    own = [each for each in node.operands if each in streams]
    if node.name not in _RULES or not all(streams[each].axis.is_whole(each.shape) for each in own):
        return False
    if not (results := _RULES[node.name](streams, node, tabulator)):
        return False
    streams.copies.update(zip(node.results, results, strict=True))
    return True


def _slice(streams: Streams, node: Node, _: Tabulator) -> list[Value]:
    (x,), builder = node.operands, streams.builder
    dimension, size = streams.dimension(x), streams[x].axis.size
    start = node.numbers("start_indices")[dimension]
    if node.result.shape[dimension] != 1 or streams[x].lead > 0:
        return []
    if start == 0:
        return [slice_across(builder, node, [dimension], streams.part(x))]
    if start + 1 == size == streams.reading.length and not streams.reading.is_padded:
        return [slice_across(builder, node, [dimension], _take(streams, streams.part(x), _last(streams)))]
    return []


def _look_up(streams: Streams, node: Node, tabulator: Tabulator) -> list[Value]:
    (x, *indices), builder = node.operands, streams.builder
    if any(each in streams for each in indices) or node.numbers("slice_sizes")[streams.dimension(x)] != 1:
        return []
    copies, dimension = list(map(streams.copy, indices)), streams.dimension(x)
    if node.name == "gather":
        indexed = gather_numbers(node).start_index_map
        if dimension not in indexed or copies[0].type.size != len(indexed):
            return []
        chosen = builder.slice_axis(builder.reshape(copies[0], [len(indexed)]), 0, indexed.index(dimension), 1)
    else:
        chosen = copies[dimension]
    index = builder.convert(builder.reshape(chosen, []), INDEX.dtype)
    if streams.reading.is_padded:
        lengths = np.arange(streams.reading.length + 1)
        is_known = tabulator.inputs_of([index]) <= {LENGTH}
        if not (is_known and (tabulator.over([index], builder.arguments[LENGTH], len(lengths))[0] < lengths)[1:].all()):
            raise _reads_padding(node)
    index = builder.op("clamp", [Index(None).value(builder), index, _last(streams)], INDEX)
    # Any index is then clamped to the one token that is left.
    return resized(builder, node, [_take(streams, streams.part(x), index), *copies], [node.result.type])


def _reduce(streams: Streams, node: Node, tabulator: Tabulator) -> list[Value]:
    tensors, initials = node.operands[: len(node.results)], list(map(streams.copy, node.operands[len(node.results) :]))
    first = next(each for each in tensors if each in streams)
    parts = [streams.operand(node, each, streams[first].axis) for each in tensors]
    _require_all_tokens(streams, node, first)
    if streams.reading.is_padded and not _is_neutral(streams, parts[0], reducer(node), tabulator):
        raise _reads_padding(node)
    totals = running_totals(streams, node.regions[0], initials, streams.builder.copy(node, [*parts, *initials]))
    return [_take(streams, each, _last(streams)) for each in totals]


def _product(streams: Streams, node: Node, tabulator: Tabulator) -> list[Value]:
    side, builder = int(node.operands[0] not in streams), streams.builder
    contracted = [each.contracted for each in dot_axes(node)]
    if (dimension := streams.dimension(node.operands[side])) not in contracted[side]:
        return []
    place = contracted[side].index(dimension)
    parts = [
        streams.operand(node, x, Axis.of(x.shape, own[place])) for x, own in zip(node.operands, contracted, strict=True)
    ]
    _require_all_tokens(streams, node, node.operands[side])
    if streams.reading.is_padded and not any(_is_neutral(streams, each, "add", tabulator) for each in parts):
        raise _reads_padding(node)
    adder, scalar = Builder(builder.module), node.result.type._replace(shape=())
    addition = adder.finish([adder.op("add", [adder.argument(scalar), adder.argument(scalar)], scalar)])
    zero = builder.constant(np.zeros((), scalar.dtype))
    (total,) = running_totals(streams, addition, [zero], builder.copy(node, parts))
    return [_take(streams, total, _last(streams))]


_RULES: dict[str, Callable[[Streams, Node, Tabulator], list[Value]]] = {
    "slice": _slice,
    **dict.fromkeys(("gather", "dynamic_slice"), _look_up),
    "reduce": _reduce,
    **dict.fromkeys(("dot", "dot_general"), _product),
}


def _take(streams: Streams, part: Value, index: Value) -> Value:
    return streams.builder.add(TAKE, [part, index], [part])[0]


def _last(streams: Streams) -> Value:
    return Index(streams.builder.arguments[LENGTH], -1).value(streams.builder)


def _require_all_tokens(streams: Streams, node: Node, x: Value) -> None:
    if streams[x].axis.size != streams.reading.length:
        raise mixing(node)


def _reads_padding(node: Node) -> NotIncrementalError:
    return NotIncrementalError(node, f"the padding may change the result of this {node.name}")


def _is_neutral(streams: Streams, part: Value, reduction: str | None, tabulator: Tabulator) -> bool:
    """Whether a part adds nothing to a sum or a maximum, at each position of the padding."""
    value = view_of(part).base
    if TOKENS not in tabulator.inputs_of([value]):
        return reduction == "add" and _in_padding(streams, value, 0, tabulator)
    if not (node := value.node):
        return False
    if node.name == "multiply" and reduction == "add":
        return any(_is_neutral(streams, each, reduction, tabulator) for each in node.operands)
    if node.name != "select" or TOKENS in tabulator.inputs_of(node.operands[:1]):
        return False
    condition, *branches = node.operands
    for is_chosen, fill in zip((True, False), map(scalar_of, branches), strict=True):
        if fill is not None and (fill == 0 if reduction == "add" else reduction == "maximum" and fill <= MASKED):
            return _in_padding(streams, view_of(condition).base, is_chosen, tabulator)
    return False


def _in_padding(streams: Streams, value: Value, number: float, tabulator: Tabulator) -> bool:
    """Whether a value of the position and the length is this number wherever the position is past the text."""
    position, length = (streams.builder.arguments[each] for each in (POSITION, LENGTH))

    def holds(evaluate: Callable[..., Sequence[Any]], places: jax.Array) -> jax.Array:
        def at(place: jax.Array, size: jax.Array) -> jax.Array:
            return (place < size) | (evaluate({position: place, length: size})[0] == number).all()

        return jax.lax.map(lambda size: jax.vmap(at, (0, None))(places, size).all(), places + 1).all()

    return bool(tabulator.run([value], holds, np.arange(streams.reading.length, dtype=np.int32)))
