"""Computes lags and scans for a step's tokens, each from the state that its sequence's earlier tokens left."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.calls import Call, Context
from hlo.compile.incremental.linear_attention import read_recurrence
from hlo.compile.incremental.operations import call, compute
from hlo.ir.graph import Node, Value
from hloserve.model.kernels.interface import Recurrence
from hloserve.model.step import StateSpec


def lag_call(nodes: Sequence[Node], states: list[StateSpec]) -> Call:
    """For all lags of one value. Their state has its last few rows, the newest first. It is added to `states`."""
    (x,), lags = nodes[0].operands, [node.number("tokens") for node in nodes]
    depth, index = max(lags), len(states)
    states.append(StateSpec((depth, x.type.size), _stored_type(x)))

    def run(context: Context, rows: jax.Array) -> list[jax.Array]:
        step, slots, state = context.batch.whole, context.batch.slots, context.caches.states[index]
        rows, token = rows.reshape(len(rows), -1).astype(state.dtype), jnp.arange(len(rows))
        first = context.shared("first tokens", lambda: jnp.argmax(step.sequences[:, None] == step.sequences, axis=1))
        sources = token[:, None] - np.arange(1, depth + 1)
        stored = state[slots.before[first][:, None], jnp.maximum(first[:, None] - sources - 1, 0)]
        earlier = jnp.where((sources >= first[:, None])[..., None], rows[jnp.maximum(sources, 0)], stored)
        is_last = (slots.after != jnp.roll(slots.after, -1)) | (token == step.live - 1)
        targets = jnp.where(is_last & step.is_live(), slots.after, len(state))
        newest = jnp.concatenate([rows[:, None], earlier[:, :-1]], axis=1)
        context.caches.states[index] = state.at[targets].set(newest, mode="drop")
        return [_restored(earlier[:, lag - 1], x) for lag in lags]

    return Call([x], [node.result for node in nodes], run, has_cache=True)


def scan_call(node: Node, resident: Collection[Value], states: list[StateSpec]) -> Call:
    """Takes one trip for each live token. Each carried value has a state, which is added to `states`."""
    count, first = node.number("carried"), len(states)
    carried = node.operands[:count]
    states += [StateSpec(each.shape, _stored_type(each)) for each in carried]

    recurrence = read_recurrence(node)

    def run(context: Context, *operands: jax.Array) -> list[jax.Array]:
        slots = context.batch.slots
        if recurrence:
            arrays = _for_all_tokens(recurrence, node, resident, operands)
            if found := context.kernels.recur(arrays, context.batch.whole, slots, context.caches.states[first]):
                results, context.caches.states[first] = found
                return [results]

        def trip(token: jax.Array, loop: tuple[list[jax.Array], ...]) -> tuple[list[jax.Array], ...]:
            pools, outputs = loop
            pairs = zip(node.operands, operands, strict=True)
            own = [array if value in resident else _row(array, token) for value, array in pairs]
            is_first = own[count] == 0
            before = [
                jnp.where(is_first, x.astype(pool.dtype), _row(pool, slots.before[token]))
                for x, pool in zip(own, pools, strict=False)
            ]
            # Or XLA would read the old states while it writes the new ones, and so copy all slots for each trip.
            before = jax.lax.optimization_barrier(before)
            results = call(node.regions[0], *map(_restored, before, carried), *own[count:])
            return (
                [_with_row(pool, new, slots.after[token]) for pool, new in zip(pools, results, strict=False)],
                [_with_row(rows, new, token) for rows, new in zip(outputs, results[count:], strict=True)],
            )

        empty = [jnp.zeros((context.tokens, *each.shape), _stored_type(each)) for each in node.results]
        pools, outputs = jax.lax.fori_loop(0, context.live, trip, (context.caches.states[first : first + count], empty))
        context.caches.states[first : first + count] = pools
        return list(map(_restored, outputs, node.results))

    return Call(node.operands, node.results, run, has_cache=True, takes_rows=False)


def _for_all_tokens(
    recurrence: Recurrence, scan: Node, resident: Collection[Value], operands: Sequence[jax.Array]
) -> Recurrence:
    """The arrays of a trip's values, in the shapes that the kernel takes."""
    trip = scan.regions[0]
    *_, depth, width = trip.arguments[0].shape

    def for_one(*own: jax.Array) -> Recurrence:
        found = compute(list(filter(None, recurrence)), dict(zip(trip.arguments[1:], own, strict=True)))
        query, key, decay = (each.reshape(-1, depth, width)[:, :, 0] for each in found[:3])
        if not recurrence.rate:
            return Recurrence(query, key, decay, found[3].reshape(-1, depth, width)[:, 0])
        return Recurrence(query, key, decay, *(each.reshape(-1, width) for each in found[3:]))

    with jax.enable_x64(True):
        return jax.vmap(for_one, [None if each in resident else 0 for each in scan.operands[1:]])(*operands[1:])


def _row(rows: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _with_row(rows: jax.Array, row: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(
        rows, jnp.asarray(row, rows.dtype), index, 0, allow_negative_indices=False
    )


def _stored_type(value: Value) -> np.dtype:
    """A program's arguments have no more than 32 bits. What is carried in 64 is a count or a token's id."""
    return np.dtype(jax.dtypes.canonicalize_dtype(value.type.dtype))


def _restored(array: jax.Array, value: Value) -> jax.Array:
    with jax.enable_x64(True):
        return array.astype(value.type.dtype)
