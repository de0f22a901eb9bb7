"""The GPU's kernels: XLA's products, and cuDNN's attention over the pages that a step needs.

Apart from capped scores, nothing here branches or loops on data, which would make the host wait for the device.
The host picks a program.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from model.kernels.interface import Attend
from model.kernels.xla import XlaKernels, is_visible, write_slots
from model.paging import PAGE, Limits, Step, StepShape, pages_for
from model.rope import rotate
from model.spec import LayerSpec, ModelSpec

_SHORTEST_CONTEXT = 256
# Between compiled sizes. A program costs start-up time, and padding a copy, which matters most beside a decode.
_DECODE_GROWTH, _PREFILL_GROWTH = 2, 4


class GpuKernels(XlaKernels):
    def __init__(self, implementation: Literal["cudnn", "xla"] = "cudnn") -> None:
        """With "xla" the same steps run on any device."""
        super().__init__(is_accelerated=True)
        self._implementation = implementation
        self.name = "cuDNN attention kernels" if implementation == "cudnn" else "GPU kernels without cuDNN"

    def step_shapes(self, limits: Limits) -> list[StepShape]:
        return [
            StepShape(sequences if is_decode else limits.step_tokens, sequences, pages, is_decode)
            for is_decode, growth in ((True, _DECODE_GROWTH), (False, _PREFILL_GROWTH))
            for sequences in _sizes(1, limits.max_batch, growth)
            for pages in _sizes(pages_for(_SHORTEST_CONTEXT), pages_for(limits.max_context), growth)
        ]

    def attention_bytes(self, spec: ModelSpec, limits: Limits) -> int:
        """One layer's gathered keys and values, its mask, and its queries and results."""
        gathered = limits.max_context * (2 * spec.kv_heads * spec.head_dim + limits.step_tokens)
        return 2 * limits.max_batch * (gathered + 2 * limits.step_tokens * spec.heads * spec.head_dim)

    def attention(self, step: Step, layer: LayerSpec, rotations: jax.Array | None) -> Attend[jax.Array]:
        """cuDNN takes a rectangle with a row for each sequence, and skips what lies past the true lengths."""
        if layer.score_cap:  # cuDNN has none, so these layers take plain XLA's loop.
            return super().attention(step, layer, rotations)
        tokens, (sequences, pages) = len(step.positions), step.page_table.shape
        width = 1 if tokens == sequences else tokens
        counts, lengths = step.token_counts(), jnp.maximum(step.lengths(), 1)
        firsts = jnp.cumsum(counts) - counts
        token_at = jnp.minimum(firsts[:, None] + jnp.arange(width), tokens - 1)  # [sequences, width]
        column = jnp.minimum(jnp.arange(tokens) - firsts[step.sequences], width - 1)
        context = jnp.arange(pages * PAGE)
        # Past the end, read the sequence's own last slot again: any other may hold a stranger's NaN.
        slots = step.slots(jnp.arange(sequences)[:, None], jnp.minimum(context, lengths[:, None] - 1))
        # cuDNN's own causal mask starts at the first slot, and a chunk of a prompt starts later.
        needs_mask = width > 1 or layer.window
        mask = is_visible(context, step.positions[token_at][:, None, :, None], layer.window) if needs_mask else None

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
            cache = write_slots(step, cache, jnp.stack([rotate(k, rotations), v], axis=1))
            mixed = jax.nn.dot_product_attention(
                rotate(q, rotations).astype(cache.dtype)[token_at],
                cache[slots, 0],
                cache[slots, 1],
                mask=mask,
                scale=layer.score_scale,
                query_seq_lengths=jnp.maximum(counts, 1),
                key_value_seq_lengths=lengths,
                implementation=self._implementation,
            )
            return mixed[step.sequences, column].astype(jnp.float32), cache

        return attend


def _sizes(least: int, most: int, growth: int) -> list[int]:
    return [least, *_sizes(least * growth, most, growth)] if least < most else [most]
