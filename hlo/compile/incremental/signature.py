"""Gives a text model's function the one signature that the derivation works on, whatever inputs it has.

The graph takes the five inputs below, and then the caches and the weights. It gives the logits or an encoder's output,
and then each cache as the function has written it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.cut import INDEX, Index
from hlo.compile.incremental.open_length import with_length
from hlo.compile.incremental.roles import Inputs, is_vocabulary
from hlo.formats.program import Function, Lowered, Slot, Weight
from hlo.ir.analyses.inputs import MASK_VALUES
from hlo.ir.builder import Builder, without_effects
from hlo.ir.graph import WRITES, Graph, Node, Value, ancestors
from hlo.ir.passes.lift import lift
from hlo.ir.passes.pipeline import fix_sizes, flatten
from hlo.ir.passes.specialise import Shape
from hlo.ir.passes.unroll import unroll
from hlo.ir.slice import constant_array
from hlo.ir.tensors import ANY, TensorType
from hlo.ir.views import broadcast
from hloserve.model.errors import InputError

TOKENS = 0  # int32 [length]. Every row of the function's batch gets them.
POSITION = 1  # That of the first token. Once the graph is one token's, that of the token.
KEY = 2  # The position of a key, in the changes of one token's scores.
PICK = 3  # What the function is told if it lets its caller choose the token whose logits it gives.
LENGTH = 4  # That of a packed text. What lies beyond it is padding, or for a symbolic length does not exist.
INPUTS = 5
TYPE_SHIFT = 28  # A packed token's type lies this many bits above its id.
ID_BITS = 2**TYPE_SHIFT - 1


class Reading(NamedTuple):
    """One way to call a function."""

    length: int
    has_cache: bool  # Whether its tokens may follow others, which its cache holds. If not, they begin a text.
    slots: int  # For a cache whose size is open.
    is_batch: bool = False  # Whether tokens that have one axis belong to different texts.
    shortest: int | None = None  # If set, a symbolic length stands for all from this one up.
    packed_output: int | None = None  # If set, each text is whole in one step, and this result is wanted of it.

    @property
    def is_packed(self) -> bool:
        return self.packed_output is not None

    @property
    def is_padded(self) -> bool:
        return self.is_packed and self.shortest is None


class Signature(NamedTuple):
    """A function's graph with that signature."""

    graph: Graph
    reading: Reading
    batch: int
    weights: Mapping[int, Weight]  # By the index of the argument. A cache is one of zeros.
    caches: list[int]  # The arguments that the results after the logits stand for.
    open_caches: frozenset[int]  # Those of them that the caller passes.


def input_types(function: Function, inputs: Inputs, reading: Reading) -> dict[str, TensorType]:
    types = function.example()
    for slot, role in inputs.roles.items():
        shape = slot.type.shape
        sizes = [reading.slots if axis else 1 for axis in range(len(shape))]
        if role != "cache":
            # This many of its last axes run along the tokens. Any other open axis is the batch's.
            token_axes = {"mask": 2, "start": 0, "pick": 0}.get(role, 0 if reading.is_batch else 1)
            sizes = [reading.length if axis >= len(shape) - token_axes else 1 for axis in range(len(shape))]
        types[slot.name] = slot.type._replace(
            shape=tuple(x if own == ANY else own for own, x in zip(shape, sizes, strict=True))
        )
    return types | {slot.name: slot.default.type for slot in function.inputs if slot.default}


def with_signature(function: Function, inputs: Inputs, reading: Reading) -> Signature:
    """Raises InputError if the function cannot be called so."""
    types = input_types(function, inputs, reading)
    lowered = function.lower(types)
    inner, constants = _at_fixed_sizes(lowered, inputs, reading, lowered.sizes(types, "cpu"))
    builder, slots = Builder(inner.module), {slot.name: slot for slot in function.inputs}
    for type in [INDEX._replace(shape=(reading.length,)), *[INDEX] * (INPUTS - 1)]:
        builder.argument(type)
    weights, open_caches, operands = dict[int, Weight](), set(), []
    lifted = [_as_weight(node) for node in constants]
    for given in (each for each in (*lowered.arguments, *lifted) if each):
        slot = slots[given] if isinstance(given, str) else None
        if slot and inputs.roles.get(slot, "cache") != "cache":
            operands.append(_input(builder, slot, inputs, types[slot.name], reading))
            continue
        weight = given if isinstance(given, Weight) else slots[given].default or Weight.zeros(types[given])
        if weight.missing:
            raise InputError(f"a weight is missing: {weight.missing}")
        operands.append(builder.argument(weight.type))
        weights[operands[-1].index] = weight
        if slot and not slot.default:
            open_caches.add(operands[-1].index)
    results = builder.splice(inner, [*operands, builder.arguments[LENGTH]][: len(inner.arguments)])
    batch = types[inputs.tokens.name].size // reading.length
    if reading.packed_output is not None:
        graph = builder.finish([results[reading.packed_output]], inner.line)
        return Signature(graph, reading, batch, weights, [], frozenset())
    logits = _find_logits(results, inputs.vocabularies)
    graph = builder.finish([logits], inner.line)
    written = {index: last for index in weights if (last := _last_write(graph, graph.arguments[index]))}
    graph = builder.finish([logits, *written.values()], inner.line)
    if logits.type.size // logits.shape[-1] not in (batch, batch * reading.length):
        raise InputError(f"its {logits.type} are not the logits of each token, or of one token of each text")
    return Signature(graph, reading, batch, weights, list(written), frozenset(open_caches))


def _as_weight(constant: Node) -> Weight:
    missing = "its values are left out" if constant.is_elided else ""
    return Weight(constant, constant.result.type, partial(constant_array, constant), missing)


def _at_fixed_sizes(
    lowered: Lowered, inputs: Inputs, reading: Reading, sizes: Sequence[Shape | int]
) -> tuple[Graph, list[Node]]:
    """The function's graph, which takes its large constants after its own arguments, and then perhaps the length."""
    graph, constants = lift(flatten(lowered.module))
    graph, sizes = without_effects(graph), [*sizes, *(node.result.shape for node in constants)]
    if reading.shortest is None:
        return fix_sizes(graph, sizes), constants
    builder, roles = Builder(graph.module), {slot.name: role for slot, role in inputs.roles.items()}
    operands = [
        builder.constant(np.array(size, each.type.dtype)) if isinstance(size, int) else builder.argument(each)
        for each, size in zip(graph.arguments, sizes, strict=True)
    ]
    axes, texts = {}, []
    for value, size, given in zip(operands, sizes, lowered.arguments, strict=False):
        if isinstance(given, str) and not isinstance(size, int):
            axes[value] = [axis for axis, own in enumerate(value.shape) if own == ANY and size[axis] > 1]
            if roles.get(given) in ("tokens", "token_types"):
                texts.append(value)
    graph = unroll(builder.finish(builder.splice(graph, operands), graph.line))
    graph_axes = {graph.arguments[value.index]: own for value, own in axes.items()}
    graph_texts = [graph.arguments[value.index] for value in texts]
    graph = with_length(graph, graph_axes, graph_texts, (reading.shortest, reading.length), is_known=reading.is_packed)
    return fix_sizes(graph, [*(size for size in sizes if not isinstance(size, int)), ()]), constants


def _input(builder: Builder, slot: Slot, inputs: Inputs, type: TensorType, reading: Reading) -> Value:
    """What stands for one of the function's inputs."""
    role, shape, length, tokens = inputs.roles[slot], type.shape, reading.length, builder.arguments[TOKENS]
    start = builder.arguments[POSITION] if reading.has_cache else builder.constant(np.zeros((), INDEX.dtype))
    whole = INDEX._replace(shape=shape)

    def spread(value: Value) -> Value:
        if value.type.size == 1:
            return broadcast(builder, builder.reshape(value, []), shape, [])
        return broadcast(builder, value, shape, [len(shape) - 1])

    def counting(axis: int) -> Value:
        return builder.op("iota", [], whole, iota_dimension=len(shape) + axis)

    def after_start(offsets: Value) -> Value:
        return builder.op("add", [spread(start), offsets], whole)

    def number(value: float, dtype: np.dtype = INDEX.dtype) -> Value:
        return builder.constant(np.array([value]).astype(dtype), shape)

    if role in ("mask", "padding_mask"):
        last_seen = after_start(counting(-2) if role == "mask" else number(length - 1))
        seen, hidden = inputs.purposes[slot.name].mask or MASK_VALUES[role == "mask" and type.is_float]
        hidden = float(jnp.finfo(type.dtype).min) if hidden < 0 else hidden  # It hides a score however large.
        if reading.is_padded:
            last_seen = spread(Index(builder.arguments[LENGTH], -1).value(builder))
        elif role == "padding_mask" and shape[-1] == length:
            return number(seen, type.dtype)
        is_seen = builder.compare("LE", counting(-1), last_seen)
        return builder.op("select", [is_seen, number(seen, type.dtype), number(hidden, type.dtype)], type)
    if role == "positions" and length > 1:
        return builder.convert(after_start(counting(-1)), type.dtype)
    if reading.is_packed and role in ("tokens", "token_types"):
        name, operand = ("and", ID_BITS) if role == "tokens" else ("shift_right_logical", TYPE_SHIFT)
        return builder.convert(builder.op(name, [spread(tokens), number(operand)], whole), type.dtype)
    sources = {"tokens": tokens, "positions": start, "start": start, "pick": builder.arguments[PICK]}
    return builder.convert(spread(sources[role]) if role in sources else number(0), type.dtype)


def _find_logits(results: list[Value], vocabularies: frozenset[int]) -> Value:
    """The largest result that has a number for each token id, or else what a result is the argmax of."""

    def are_logits(value: Value) -> bool:
        widths = vocabularies or value.shape[-1:]
        return value.type.is_float and any(is_vocabulary(rows, *value.shape[-1:] or [0]) for rows in widths)

    fitting = [each for each in results if are_logits(each) and len(each.shape) <= 3]
    integers = [each for each in results if each.type.is_integer]
    for node in reversed(ancestors(integers)) if not fitting and vocabularies else ():
        if node.name == "reduce" and len(node.results) == 2 and are_logits(node.operands[0]):
            return node.operands[0]
    if not fitting:
        raise InputError("it returns no logits: no result has a number for each of its token ids")
    return max(fitting, key=lambda each: (each.type.size, len(each.shape)))


def _last_write(graph: Graph, cache: Value) -> Value | None:
    """An argument after the writes to it, if there are any."""
    last, value = None, cache
    while write := next((x for x in graph.users.get(value, ()) if x.name in WRITES and x.operands[0] is value), None):
        last = value = write.result
    return last
