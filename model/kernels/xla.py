"""The kernels in plain XLA: the reference for the tuned ones, and what runs where there are none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hloserve.model.kernels.activations import ActivationLike, activate
from hloserve.model.kernels.interface import Attend, Experts, Kernels, Linear, Norm, Projection, Residual
from hloserve.model.kernels.routing import mix_experts, run_chosen_experts
from hloserve.model.kernels.scores import PackedSpec, PagedChanges, ScoreChange, change_scores
from hloserve.model.paging import PAGE, AttentionSpec, Limits, Step, StepShape, whole_table_shapes
from hloserve.model.rope import Rotations, rotate
from hloserve.model.spec import Routing
from hloserve.model.weights.adapters import Selection
from hloserve.model.weights.packed import Matrix, PackedMatrix
from hloserve.model.weights.tiled import TiledMatrix

_CHUNK_PAGES = 8
_QUERIES_AT_ONCE = 512  # Of an encoder, since their scores are stored.


@jax.named_scope("norm")
def apply_norm(x: jax.Array, norm: Norm | None) -> jax.Array:
    if not norm:
        return x
    if norm.centred:
        x = x - jnp.mean(x, axis=-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.eps)
    x = x if norm.weight is None else x * norm.weight
    return x if norm.bias is None else x + norm.bias


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x


def add_residual(result: jax.Array, residual: Residual | None) -> jax.Array:
    return residual.stream + _scaled(result, residual.scale) if residual else result


def _scaled(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else x * scale


def _take_expert(stacks: Any, expert: jax.Array) -> Any:
    return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, expert, keepdims=False), stacks)


@dataclass(frozen=True)
class XlaLinear:
    """Linear layers in plain XLA. See `Linear` for what each method does."""

    unpacked: DTypeLike = np.float32  # What a packed matrix of fewer bits becomes on its way into a product.
    adapters: Selection | None = None

    def project(
        self,
        x: jax.Array,
        norm: Norm | None,
        projections: Sequence[Projection],
        scale: float = 1.0,
        cap: float | None = None,
        *,
        activation: ActivationLike = None,
    ) -> list[jax.Array]:
        products = self._apply(apply_norm(x, norm), *projections)
        return [activate(soft_cap(_scaled(each, scale), cap), activation) for each in products]

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: ActivationLike
    ) -> jax.Array:
        gates, ups = self.project(x, norm, [gate, up])
        return activate(gates, activation) * ups

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        return add_residual(self._apply(x, projection)[0], residual)

    def experts(self, x: jax.Array, choices: jax.Array, projection: Projection) -> jax.Array:
        def run_expert(expert: jax.Array, rows: jax.Array) -> jax.Array:
            return self._apply(rows, _take_expert(projection, expert))[0]

        count = len(jax.tree.leaves(projection.matrix)[0])
        # Each choice counts as a token of its own, since a token may choose one expert twice.
        rows = x.reshape(choices.size, -1) if x.ndim == 3 else x.repeat(choices.shape[1], axis=0)
        results = run_chosen_experts(rows, choices.reshape(-1, 1).clip(0, count - 1), count, run_expert)
        return jnp.where(choices[..., None] < 0, 0, results.reshape(*choices.shape, -1))

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        def run_expert(expert: jax.Array, rows: jax.Array) -> jax.Array:
            gate, up, down = map(Projection, _take_expert(experts, expert))
            return self._apply(self.gated(rows, None, gate, up, activation), down)[0]

        tokens = apply_norm(x, norm).reshape(-1, x.shape[-1])
        mixed = mix_experts(tokens, scores.reshape(-1, routing.experts), routing, run_expert)
        return add_residual(mixed.reshape(x.shape), residual)

    def normalise(self, x: jax.Array, norm: Norm, residual: Residual | None = None) -> jax.Array:
        parts = x.reshape(*x.shape[:-1], -1, norm.width(x.shape[-1]))
        return add_residual(apply_norm(parts, norm).reshape(x.shape), residual)

    def multiply(self, x: jax.Array, matrix: Matrix) -> jax.Array:
        """x @ matrix.T, in float32."""
        if isinstance(matrix, PackedMatrix | TiledMatrix):
            matrix = matrix.unpack().astype(self.unpacked if matrix.format.bits < 32 else np.float32)
        return jnp.einsum("...i,oi->...o", x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)

    def multiply_each(self, x: jax.Array, matrices: Sequence[Matrix]) -> list[jax.Array]:
        return [self.multiply(x, matrix) for matrix in matrices]

    def _apply(self, x: jax.Array, *projections: Projection) -> list[jax.Array]:
        products = self.multiply_each(x, [each.matrix for each in projections])
        for index, (_, bias, low_rank) in enumerate(projections):
            if low_rank and self.adapters:
                products[index] += low_rank.apply(x, self.adapters)
            if bias is not None:
                products[index] += bias
        return products


class RunningSoftmax(NamedTuple):
    """Attention over a part of the context. The result so far is weighted / total."""

    peak: Any  # The largest score.
    total: Any  # The sum of the weights, each the exponential of a score less the peak.
    weighted: Any  # The sum of the values, times their weights.


def is_visible(slots: jax.Array, positions: jax.Array, window: int | None) -> jax.Array:
    """Whether the tokens at `positions` attend to `slots`. The two are broadcast together."""
    return (slots <= positions) & (slots > positions - window) if window else slots <= positions


def write_slots(step: Step, cache: jax.Array, entries: jax.Array) -> jax.Array:
    """Stores `entries`, [tokens, ...], at their slots of the KV cache, [slots, ...]. Padding is written nowhere."""
    limit = jnp.finfo(cache.dtype).max
    slots = jnp.where(step.is_live(), step.slots(step.sequences, step.positions), len(cache))
    return cache.at[slots].set(jnp.clip(entries, -limit, limit).astype(cache.dtype), mode="drop")


def _paged_attention(
    step: Step,
    spec: AttentionSpec,
    rotations: Rotations,
    changes: PagedChanges | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: jax.Array,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attention that walks each context a chunk at a time with a running softmax, so cost follows the true lengths."""
    tokens, kv_heads, head_dim = k.shape
    queries = rotate(q, rotations).reshape(tokens, kv_heads, -1, head_dim) * spec.score_scale
    cache = write_slots(step, cache, jnp.stack([rotate(k, rotations), v], axis=1))

    chunk, lengths = _CHUNK_PAGES * PAGE, step.lengths()
    chunks = -(-lengths // chunk)
    ends = jnp.cumsum(chunks)

    def add_chunk(index: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        peak, total, mixed = running
        sequence = jnp.sum(ends <= index)
        positions = (index - ends[sequence] + chunks[sequence]) * chunk + jnp.arange(chunk)
        # Past the end, read the sequence's own last slot again: any other may hold a stranger's NaN.
        written = jnp.minimum(positions, lengths[sequence] - 1)
        cached = cache[step.slots(sequence, written)].astype(jnp.float32)
        scores = soft_cap(jnp.einsum("tkgd,skd->tkgs", queries, cached[:, 0]), spec.score_cap)
        if changes:
            by_head = scores.reshape(tokens, -1, chunk)
            scores = change_scores(by_head, changes(positions)).reshape(scores.shape)
        scores = jnp.where(is_visible(positions, step.positions[:, None], spec.window)[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        is_own = (step.sequences == sequence)[:, None, None, None]
        return RunningSoftmax(
            jnp.where(is_own, new_peak, peak),
            jnp.where(is_own, total * fade + weights.sum(axis=-1, keepdims=True), total),
            jnp.where(is_own, mixed * fade + jnp.einsum("tkgs,skd->tkgd", weights, cached[:, 1]), mixed),
        )

    per_row = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    # Finite, because a whole chunk may lie before a token's window.
    lowest = per_row + jnp.finfo(jnp.float32).min
    empty = RunningSoftmax(lowest, per_row, jnp.zeros_like(queries))
    if sinks is not None:
        empty = empty._replace(peak=jnp.maximum(lowest, sinks.reshape(kv_heads, -1, 1)), total=per_row + 1)
    _, total, mixed = jax.lax.fori_loop(0, ends[-1], add_chunk, empty)
    return (mixed / total).reshape(q.shape), cache


class XlaKernels(Kernels):
    """Runs on any device. The KV cache is [slots, keys or values, KV heads, head_dim]."""

    name = "plain XLA"

    def __init__(self, *, is_accelerated: bool = False) -> None:
        self.is_accelerated = is_accelerated

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, (1, 8))

    def linear(self, live: jax.Array, adapters: Selection | None = None) -> Linear:
        return XlaLinear(jnp.bfloat16 if self.is_accelerated else np.float32, adapters)

    def packed_attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        starts: jax.Array,
        spec: PackedSpec,
        changes: Sequence[ScoreChange] = (),
    ) -> jax.Array:
        rows = jnp.arange(len(q))
        texts = jnp.searchsorted(starts, rows, side="right") - 1
        positions = rows - jnp.asarray(starts)[texts]
        # An undefined row may hold NaN, which even a weight of 0 would pass on.
        q, k, v = (jnp.where(rows[:, None] < starts[-1], x, 0).reshape(len(x), spec.kv_heads, -1) for x in (q, k, v))

        def row_of(table: jax.Array, position: jax.Array) -> jax.Array:
            if table.ndim == 3:
                return jnp.asarray(table)[:, position, positions]
            return jnp.asarray(table)[:, positions - position + table.shape[1] // 2]

        def attend(row: tuple[jax.Array, ...]) -> jax.Array:
            query, text, position = row
            grouped = query.reshape(spec.kv_heads, -1, k.shape[2])
            scores = jnp.einsum("kgd,skd->kgs", grouped, k, precision="highest").reshape(spec.heads, -1) * spec.scale
            own = [x if x.tensor is None else x._replace(tensor=row_of(x.tensor, position)) for x in changes]
            weights = jax.nn.softmax(change_scores(scores, own), where=texts == text)
            return jnp.einsum("kgs,skd->kgd", weights.reshape(*grouped.shape[:2], -1), v, precision="highest").ravel()

        return jax.lax.map(attend, (q, texts, positions), batch_size=min(len(q), _QUERIES_AT_ONCE))

    def attention(
        self, step: Step, spec: AttentionSpec, rotations: Rotations, changes: PagedChanges | None = None
    ) -> Attend[jax.Array]:
        return jax.jit(partial(_paged_attention, step, spec, rotations, changes))  # Traced once for all layers.

    def cache_shape(self, spec: AttentionSpec, pages: int) -> tuple[int, ...]:
        return pages * PAGE, 2, spec.kv_heads, spec.head_dim
