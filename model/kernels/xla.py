"""The kernels in plain XLA: the reference for the tuned ones, and what runs where there are none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from model.config import LlamaConfig
from model.kernels.interface import Attend, Kernels, Linear, Norm
from model.packed import Matrix, PackedMatrix
from model.paging import PAGE, Limits, Step, StepShape, whole_table_shapes
from model.rope import rotate

_CHUNK_PAGES = 8


@jax.named_scope("norm")
def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.eps) * norm.weight


@dataclass(frozen=True)
class XlaLinear:
    unpacked: DTypeLike = np.float32  # What a quantised matrix becomes on its way into a product.

    def project(self, x: jax.Array, norm: Norm, matrices: Sequence[Matrix]) -> list[jax.Array]:
        normed = rms_norm(x, norm)
        return [self._multiply(normed, matrix) for matrix in matrices]

    def gated(self, x: jax.Array, norm: Norm, gate: Matrix, up: Matrix) -> jax.Array:
        gates, ups = self.project(x, norm, [gate, up])
        return gates * jax.lax.logistic(gates) * ups

    def accumulate(self, residual: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
        return residual + self._multiply(x, matrix)

    def _multiply(self, x: jax.Array, matrix: Matrix) -> jax.Array:
        weight = matrix.unpack().astype(self.unpacked) if isinstance(matrix, PackedMatrix) else matrix
        return jnp.einsum("...i,oi->...o", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


def write_slots(step: Step, cache: jax.Array, entries: jax.Array) -> jax.Array:
    """`cache` is [slots, ...] and `entries` [tokens, ...]. Padding is written nowhere."""
    limit = jnp.finfo(cache.dtype).max
    slots = jnp.where(step.is_live(), step.slots(step.sequences, step.positions), len(cache))
    return cache.at[slots].set(jnp.clip(entries, -limit, limit).astype(cache.dtype), mode="drop")


@jax.jit
def _paged_attention(
    step: Step, rope_table: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Walks each sequence's context a chunk at a time with a running softmax, so cost follows the true lengths."""
    tokens, kv_heads, head_dim = k.shape
    rotations = rope_table[step.positions]
    queries = rotate(q, rotations).reshape(tokens, kv_heads, -1, head_dim) / math.sqrt(head_dim)
    cache = write_slots(step, cache, jnp.stack([rotate(k, rotations), v], axis=1))

    chunk, lengths = _CHUNK_PAGES * PAGE, step.lengths()
    chunks = -(-lengths // chunk)
    ends = jnp.cumsum(chunks)

    Running = tuple[jax.Array, jax.Array, jax.Array]  # noqa: N806

    def add_chunk(index: jax.Array, running: Running) -> Running:
        peak, total, mixed = running
        sequence = jnp.sum(ends <= index)
        positions = (index - ends[sequence] + chunks[sequence]) * chunk + jnp.arange(chunk)
        # Past the end, read the sequence's own last slot again: any other may hold a stranger's NaN.
        written = jnp.minimum(positions, lengths[sequence] - 1)
        cached = cache[step.slots(sequence, written)].astype(jnp.float32)
        scores = jnp.einsum("tkgd,skd->tkgs", queries, cached[:, 0])
        scores = jnp.where((positions <= step.positions[:, None])[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        is_own = (step.sequences == sequence)[:, None, None, None]
        return (
            jnp.where(is_own, new_peak, peak),
            jnp.where(is_own, total * fade + weights.sum(axis=-1, keepdims=True), total),
            jnp.where(is_own, mixed * fade + jnp.einsum("tkgs,skd->tkgd", weights, cached[:, 1]), mixed),
        )

    per_row = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    _, total, mixed = jax.lax.fori_loop(0, ends[-1], add_chunk, (per_row - jnp.inf, per_row, jnp.zeros_like(queries)))
    return (mixed / total).reshape(q.shape), cache


class XlaKernels(Kernels):
    name = "plain XLA"

    def __init__(self, *, is_accelerated: bool = False) -> None:
        self.is_accelerated = is_accelerated

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, (1, 8))

    def linear(self, live: jax.Array) -> Linear:
        return XlaLinear(jnp.bfloat16 if self.is_accelerated else np.float32)

    def attention(self, step: Step, rope_table: jax.Array) -> Attend[jax.Array]:
        return partial(_paged_attention, step, rope_table)

    def cache_shape(self, config: LlamaConfig, pages: int) -> tuple[int, ...]:
        return pages * PAGE, 2, config.kv_heads, config.head_dim
