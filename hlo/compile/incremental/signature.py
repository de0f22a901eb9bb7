"""Gives a language model's function the one signature that the derivation works on, whatever inputs it has.

The graph takes the four inputs below, and then the caches and the weights. It gives the logits, and then each cache
as the function has written it.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.cut import INDEX
from hlo.compile.incremental.roles import Inputs, is_vocabulary
from hlo.compile.prepare import prepare
from hlo.formats.program import Function, Slot, Weight
from hlo.ir.analyses.inputs import MASK_VALUES
from hlo.ir.builder import Builder
from hlo.ir.graph import WRITES, Graph, Value, ancestors
from hlo.ir.slice import constant_array
from hlo.ir.tensors import ANY, TensorType
from hlo.ir.views import broadcast
from hloserve.model.errors import InputError

TOKENS = 0  # int32 [length]. Every row of the function's batch gets them.
POSITION = 1  # That of the first token. Once the graph is one token's, that of the token.
KEY = 2  # The position of a key, in the changes of one token's scores.
PICK = 3  # What the function is told if it lets its caller choose the token whose logits it gives.
INPUTS = 4


class Reading(NamedTuple):
    """One way to call a function."""

    length: int
    has_cache: bool  # Whether its tokens may follow others, which its cache holds. If not, they begin a text.
    slots: int  # For a cache whose size is open.
    is_batch: bool = False  # Whether tokens that have one axis belong to different texts.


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
            along_tokens = {"mask": 2, "start": 0, "pick": 0}.get(role, not reading.is_batch)
            sizes = [reading.length if axis >= len(shape) - along_tokens else 1 for axis in range(len(shape))]
        types[slot.name] = slot.type._replace(
            shape=tuple(x if own == ANY else own for own, x in zip(shape, sizes, strict=True))
        )
    return types | {slot.name: slot.default.type for slot in function.inputs if slot.default}


def with_signature(function: Function, inputs: Inputs, reading: Reading) -> Signature:
    """Raises InputError if the function cannot be called so."""
    types = input_types(function, inputs, reading)
    lowered = function.lower(types)
    inner, constants, _ = prepare(lowered.module, lowered.sizes(types, "cpu"), checks=False)
    builder, slots = Builder(inner.module), {slot.name: slot for slot in function.inputs}
    tokens, position, _, pick = map(builder.argument, [INDEX._replace(shape=(reading.length,)), INDEX, INDEX, INDEX])
    start = position if reading.has_cache else builder.constant(np.zeros((), INDEX.dtype))
    weights, open_caches, operands = dict[int, Weight](), set(), []
    lifted = [
        Weight(node, node.result.type, partial(constant_array, node), "its values are left out" * node.is_elided)
        for node in constants
    ]
    for given in (each for each in (*lowered.arguments, *lifted) if each):
        slot = slots[given] if isinstance(given, str) else None
        if slot and inputs.roles.get(slot, "cache") != "cache":
            operands.append(_input(builder, slot, inputs, types[slot.name], tokens, start, pick))
            continue
        weight = given if isinstance(given, Weight) else slots[given].default or Weight.zeros(types[given])
        if weight.missing:
            raise InputError(f"a weight is missing: {weight.missing}")
        operands.append(builder.argument(weight.type))
        weights[operands[-1].index] = weight
        if slot and not slot.default:
            open_caches.add(operands[-1].index)
    logits = _find_logits(builder.splice(inner, operands), inputs.vocabularies)
    graph = builder.finish([logits], inner.line)
    written = {index: last for index in weights if (last := _last_write(graph, graph.arguments[index]))}
    graph = builder.finish([logits, *written.values()], inner.line)
    batch = types[inputs.tokens.name].size // reading.length
    if logits.type.size // logits.shape[-1] not in (batch, batch * reading.length):
        raise InputError(f"its {logits.type} are not the logits of each token, or of one token of each text")
    return Signature(graph, reading, batch, weights, list(written), frozenset(open_caches))


def _input(
    builder: Builder, slot: Slot, inputs: Inputs, type: TensorType, tokens: Value, start: Value, pick: Value
) -> Value:
    """What stands for one of the function's inputs."""
    role, shape, (length,) = inputs.roles[slot], type.shape, tokens.shape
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
        if role == "padding_mask" and shape[-1] == length:
            return number(seen, type.dtype)
        is_seen = builder.compare("LE", counting(-1), last_seen)
        return builder.op("select", [is_seen, number(seen, type.dtype), number(hidden, type.dtype)], type)
    if role == "positions" and length > 1:
        return builder.convert(after_start(counting(-1)), type.dtype)
    sources = {"tokens": tokens, "positions": start, "start": start, "pick": pick}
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
