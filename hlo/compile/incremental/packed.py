"""Derives the step of an encoder from its graph: many texts end to end in one row of tokens, with no padding.

It is the derivation of a language model's step, for texts that are whole in one step. So attention need not be causal,
a text's length is known, and its tokens may be pooled.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.calls import Call, Context
from hlo.compile.incremental.derive import TokenGraph, token_graph
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.packed_attention import PackedAttentions
from hlo.compile.incremental.products import Products
from hlo.compile.incremental.program import Calls, values_by_token
from hlo.compile.incremental.roles import Inputs
from hlo.compile.incremental.signature import ID_BITS, LENGTH, POSITION, TOKENS, TYPE_SHIFT, Reading, with_signature
from hlo.formats.program import Function
from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import PRODUCTS, Graph, Node, Value, ancestors
from hlo.ir.tensors import ANY
from hlo.ir.views import VIEWING, broadcast, scalar_of
from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.encoder_step import Texts
from hloserve.model.kernels.interface import Kernels
from hloserve.model.paging import StateSlots, Step
from hloserve.model.step import Batch, Caches


class PackedCalls:
    """The `EncoderStep` of a module."""

    key = None
    tables: tuple[str, ...] = ()

    def __init__(self, graph: TokenGraph, reading: Reading) -> None:
        editor, weights, tabulator = graph
        attentions = PackedAttentions(editor.graph, editor.resident, reading, tabulator)
        special = [
            *Products(editor, values_by_token(editor.graph), weights).calls(),
            *map(attentions.call, editor.nodes(["attend"])),
            *map(_take_call, editor.nodes(["take"])),
        ]
        self._calls = Calls(editor, special, weights)
        self.weights, self.token_floats = weights.specs, self._calls.token_floats
        self.heads = max((node.result.shape[0] for node in editor.nodes(["attend"])), default=0)

    def position_ids(self, tokens: np.ndarray) -> np.ndarray:
        return np.arange(len(tokens))

    def run(self, kernels: Kernels, weights: Mapping[str, Any], texts: Texts) -> jax.Array:
        rows = jnp.arange(len(texts.tokens))
        owners = jnp.cumsum(texts.positions == 0) - 1
        # A text's tokens pass their states on to the next, and its first one starts anew. So all share one slot.
        step, slots = Step(texts.live, texts.positions, owners, rows[:0]), StateSlots(rows * 0, rows * 0)
        batch = Batch(texts.tokens, step, (), rows, slots, texts.wanted, texts.wanted_count, None, {})
        caches = Caches([], [jnp.zeros((1, *each.shape), each.dtype) for each in self._calls.states])
        inputs = {
            TOKENS: (texts.tokens | texts.token_types << TYPE_SHIFT)[:, None],
            POSITION: texts.positions,
            LENGTH: jnp.diff(texts.starts)[owners],
        }
        return self._calls.compute(
            Context(kernels, weights, caches, batch, len(rows), texts.live, texts.starts), inputs
        )


@dataclass(frozen=True)
class Packing:
    step: PackedCalls
    tensors: Mapping[str, StoredTensor]
    padding_id: int | None  # If set, the module takes this token for padding, so no text may have it.
    is_exact: bool  # Whether the module computes in float32, as the step does.


def derive_packing(function: Function, inputs: Inputs, output: int, length: int, padding_id: int) -> Packing:
    """The step that gives the function's `output`-th result, for texts of up to `length` tokens.

    Raises NotIncrementalError if an operation stands in the way, and InputError if anything else does.
    """
    fixed = inputs.tokens.type.shape[-1]
    length, shortest = (length, inputs.lengths[0]) if fixed == ANY else (fixed, None)
    reading = Reading(length, has_cache=False, slots=length, shortest=shortest, packed_output=output)
    signature = with_signature(function, inputs, reading)
    products = (node for node in signature.graph.walk() if node.name in PRODUCTS)
    is_exact = all(each.type.dtype.itemsize >= 4 for node in products for each in node.operands)
    try:
        graph = token_graph(signature)
        return Packing(PackedCalls(graph, reading), graph.weights.tensors, None, is_exact)
    except NotIncrementalError:
        graph = token_graph(signature, partial(_without_padding_tokens, reading=reading, padding_id=padding_id))
        return Packing(PackedCalls(graph, reading), graph.weights.tensors, padding_id, is_exact)


def _without_padding_tokens(graph: Graph, reading: Reading, padding_id: int) -> Graph:
    """For a module that finds its padding by comparing the ids with the padding's: has it go by the length instead."""

    def only_moves_ids(node: Node) -> bool:
        is_id = node.name == "and" and ID_BITS in map(scalar_of, node.operands)
        return is_id or node.name in VIEWING | {"convert", "constant"}

    def rule(builder: Builder, node: Node) -> list[Value] | None:
        tokens = builder.arguments[TOKENS]
        for ids, number in (node.operands, node.operands[::-1]) if _tests_equality(node) else ():
            moves = ancestors([ids])
            sources = {x for x in (ids, *(x for each in moves for x in each.operands)) if not x.node}
            if scalar_of(number) == padding_id and sources == {tokens} and all(map(only_moves_ids, moves)):
                stand_in = _padded_stand_in(builder, reading, padding_id)
                moved = builder.splice_nodes(moves, {tokens: stand_in})[ids]
                return builder.keep(node, [moved, number])
        return None

    return rewrite(graph, rule, merge=True, in_regions=False)


def _tests_equality(node: Node) -> bool:
    return node.name == "compare" and node.direction in ("EQ", "NE")


def _padded_stand_in(builder: Builder, reading: Reading, padding_id: int) -> Value:
    """Ids that are the padding's only after the text."""
    tokens = builder.arguments[TOKENS]
    other, padding = (builder.constant(np.array([x], np.int32), tokens.shape) for x in (padding_id ^ 1, padding_id))
    if not reading.is_padded:
        return other
    length = broadcast(builder, builder.arguments[LENGTH], tokens.shape, [])
    is_text = builder.compare("LT", builder.op("iota", [], tokens, iota_dimension=0), length)
    return builder.op("select", [is_text, other, padding], tokens)


def _take_call(node: Node) -> Call:
    def run(context: Context, x: jax.Array, index: jax.Array) -> list[jax.Array]:
        firsts = jnp.arange(context.tokens) - context.batch.whole.positions
        with jax.enable_x64(True):
            return [x[firsts + index]]

    return Call(node.operands, node.results, run, has_cache=True)
