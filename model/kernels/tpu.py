"""The TPU's kernels: JAX's ragged paged attention, and products with quantised weights and experts, through Mosaic."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hloserve.model.kernels.accelerator import AcceleratorKernels
from hloserve.model.kernels.interface import KernelLimitError
from hloserve.model.kernels.tiled_linear import operand_type
from hloserve.model.kernels.xla import write_slots
from hloserve.model.paging import PAGE, AttentionSpec, Step
from hloserve.model.rope import Rotations, rotate
from hloserve.model.weights.tiled import TiledMatrix

_LANES = 128
_HEADS_AT_A_TIME = 8  # KV heads, in JAX's kernel.
_PAGE_BUFFER_BYTES = 2 * 2**20  # The kernel has two, in the 16 MiB of VMEM that it gets by default.
_MOST_PAGES = 32  # At a time: JAX's own choice where memory is tightest.
# A sequence is computed with a whole block of queries, whatever its share of them. So decodes get small blocks.
_DECODE_QUERIES, _PROMPT_QUERIES = 8, 32
_SCALAR_MEMORY = 2**20  # From v4 on. The whole page table goes there.


class TpuKernels(AcceleratorKernels):
    backend = "Mosaic"
    block_sizes = (16, 32, 64, 128)

    def attends(self, spec: AttentionSpec) -> bool:
        return super().attends(spec) and not spec.has_sinks

    def cache_shape(self, spec: AttentionSpec, pages: int) -> tuple[int, ...]:
        """Each head's keys and then its values. The kernel needs whole tiles, so heads may be padded with zeros."""
        if not self.attends(spec):
            return super().cache_shape(spec, pages)
        heads = next((count for count in (1, 2, 4) if count >= spec.kv_heads), spec.kv_heads + -spec.kv_heads % 8)
        return pages * PAGE, 2 * heads, spec.head_dim + -spec.head_dim % _LANES

    def ragged_product(
        self, x: jax.Array, stacks: Sequence[TiledMatrix], experts: jax.Array | None, *, block: int
    ) -> list[jax.Array]:
        from hloserve.model.kernels.pallas.tpu_product import ragged_product

        return [ragged_product(x.astype(operand_type(stack)), stack, experts, block=block) for stack in stacks]

    def attend(
        self,
        step: Step,
        spec: AttentionSpec,
        rotations: Rotations,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: jax.Array,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

        (tokens, heads, head_dim), (sequences, pages) = q.shape, step.page_table.shape
        cached_heads, width = cache.shape[1] // 2, cache.shape[2]
        if 4 * sequences * pages >= _SCALAR_MEMORY:
            raise KernelLimitError(
                "attention", "the page table does not fit in a TPU's scalar memory: lower --max-context or --max-batch"
            )

        def padded(x: jax.Array, count: int) -> jax.Array:
            return jnp.pad(x, ((0, 0), (0, count - x.shape[1]), (0, width - head_dim)))

        entries = jnp.stack([rotate(k, rotations), v], axis=2).reshape(tokens, -1, head_dim)
        cache = write_slots(step, cache, padded(entries, 2 * cached_heads))
        counts = step.token_counts()
        page_bytes = math.prod((PAGE, 2, min(cached_heads, _HEADS_AT_A_TIME), width, cache.dtype.itemsize))
        is_for_prompts = tokens >= sequences + _PROMPT_QUERIES
        mixed = ragged_paged_attention(
            padded(rotate(q, rotations), heads // k.shape[1] * cached_heads).astype(cache.dtype),
            cache.reshape(-1, PAGE, *cache.shape[1:]),
            step.lengths(),
            step.page_table,
            jnp.cumulative_sum(counts, include_initial=True),
            jnp.count_nonzero(counts)[None],
            sm_scale=spec.score_scale,
            sliding_window=spec.window,
            soft_cap=spec.score_cap,
            num_kv_pages_per_block=min(_MOST_PAGES, _PAGE_BUFFER_BYTES // page_bytes, pages),
            num_queries_per_block=min(_PROMPT_QUERIES if is_for_prompts else _DECODE_QUERIES, tokens),
        )
        # The kernel leaves the rows of padding as it found them in memory.
        return jnp.where(step.is_live()[:, None, None], mixed[:, :heads, :head_dim], 0).astype(jnp.float32), cache
