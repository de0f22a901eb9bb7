"""The TPU's kernels: XLA's products, and JAX's ragged paged attention."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from model.kernels.interface import Attend
from model.kernels.xla import XlaKernels, write_slots
from model.paging import PAGE, Limits, Step, StepShape, whole_table_shapes
from model.rope import rotate
from model.spec import LayerSpec, ModelSpec

_LANES = 128
_BLOCK = 32  # Pages, and queries, at a time: JAX's own choice where memory is tightest.


class TpuKernels(XlaKernels):
    name = "ragged paged attention kernels"

    def __init__(self) -> None:
        super().__init__(is_accelerated=True)

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return whole_table_shapes(limits, (8, 128))

    def cache_shape(self, spec: ModelSpec, pages: int) -> tuple[int, ...]:
        """Each head's keys and then its values. The kernel needs whole tiles, so heads may be padded with zeros."""
        heads = next((count for count in (1, 2, 4) if count >= spec.kv_heads), spec.kv_heads + -spec.kv_heads % 8)
        return pages * PAGE, 2 * heads, spec.head_dim + -spec.head_dim % _LANES

    def attention(self, step: Step, layer: LayerSpec, rotations: jax.Array | None) -> Attend[jax.Array]:
        counts = step.token_counts()
        starts, sequences = jnp.cumulative_sum(counts, include_initial=True), jnp.count_nonzero(counts)[None]
        lengths = step.lengths()

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
            (tokens, heads, head_dim), (_, slots_heads, width) = q.shape, cache.shape

            def padded(x: jax.Array, count: int) -> jax.Array:
                return jnp.pad(x, ((0, 0), (0, count - x.shape[1]), (0, width - head_dim)))

            entries = jnp.stack([rotate(k, rotations), v], axis=2).reshape(tokens, -1, head_dim)
            cache = write_slots(step, cache, padded(entries, slots_heads))
            mixed = ragged_paged_attention(
                padded(rotate(q, rotations), heads // k.shape[1] * slots_heads // 2).astype(cache.dtype),
                cache.reshape(-1, PAGE, slots_heads, width),
                lengths,
                step.page_table,
                starts,
                sequences,
                sm_scale=layer.score_scale,
                sliding_window=layer.window,
                soft_cap=layer.score_cap,
                num_kv_pages_per_block=min(_BLOCK, step.page_table.shape[1]),
                num_queries_per_block=min(_BLOCK, tokens),
            )
            return mixed[:, :heads, :head_dim].astype(jnp.float32), cache

        return attend
