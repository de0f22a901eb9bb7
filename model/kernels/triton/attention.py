"""The GPU's paged attention. It reads the KV cache in place.

The queries that share a KV head are the rows of one product: each head of the group, for a few adjacent tokens of one
sequence. Such a query block has its context cut into pieces, and each piece is a task for one program. The pieces are
sized from the step's total work, so one long stream fills the device as well as many short ones do. A second kernel
merges each token's pieces, as in FlashDecoding.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from triton import next_power_of_2

from hloserve.model.kernels.triton import attention_kernel, launch
from hloserve.model.kernels.triton.launch import Launch
from hloserve.model.paging import AttentionSpec, Step

_PROGRAMS = 256  # What a step is spread over: about two for each multiprocessor of an H100.
_MOST_PIECES = 32  # Of one query block.
_LEAST_SIDE = 16  # Of a product on tensor cores.
_PROMPT_ROWS = 64
_KEY_BLOCK_ELEMENTS = 8192  # Keys and values are 32 KiB then, and two sets fit in any GPU's shared memory.


@dataclass(frozen=True)
class Blocking:
    """The static sizes of the kernel, for one model and one shape of step."""

    tokens: int
    sequences: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def width(self) -> int:
        """The size of a head in the kernel, since Triton's sizes are powers of two."""
        return max(_LEAST_SIDE, next_power_of_2(self.head_dim))

    @property
    def rows(self) -> int:
        """The rows of a query block. A step that is mostly decodes would leave large blocks empty."""
        is_for_prompts = self.tokens >= self.sequences + _PROMPT_ROWS
        return max(_PROMPT_ROWS if is_for_prompts else _LEAST_SIDE, next_power_of_2(self.group))

    @property
    def block_tokens(self) -> int:
        return self.rows // self.group

    @property
    def keys(self) -> int:
        """The keys that are read at a time."""
        return max(_LEAST_SIDE, min(64, _KEY_BLOCK_ELEMENTS // self.width))

    @property
    def spare_tasks(self) -> int:
        """The tasks beyond one for each query block."""
        return _ceil_div(_PROGRAMS, self.kv_heads)

    @property
    def tasks(self) -> int:
        return min(self.tokens, self.tokens // self.block_tokens + self.sequences) + self.spare_tasks


class Tasks(NamedTuple):
    """What each program does; every array is [tasks]. An unused task has no tokens and no keys."""

    sequence: Any
    first_token: Any
    tokens: Any
    first_position: Any  # That of the first token.
    first_keys: Any  # The range of the context to read, counted in blocks of keys.
    end_keys: Any


class Pieces(NamedTuple):
    """Where each token's partial results are; every array is [tokens]. Padding has none."""

    first_task: Any
    count: Any
    first_row: Any  # In its query block.


@partial(jax.jit, static_argnums=(1, 2))
def schedule(step: Step, blocking: Blocking, window: int | None) -> tuple[Tasks, Pieces]:
    """Cuts a step into tasks, on the device. A query block is known here by its first token."""
    counts, token = step.token_counts(), jnp.arange(blocking.tokens)
    sequence_end = jnp.cumsum(counts)[step.sequences]
    place_in_block = (token - sequence_end + counts[step.sequences]) % blocking.block_tokens
    block_tokens = jnp.minimum(blocking.block_tokens, sequence_end - token)

    first_keys = jnp.maximum(step.positions + 1 - window, 0) // blocking.keys if window else jnp.zeros_like(token)
    end_keys = _ceil_div(step.positions + block_tokens, blocking.keys)
    work = jnp.where(step.is_live() & (place_in_block == 0), end_keys - first_keys, 0)
    # Rounding up adds at most one piece to each query block, so the tasks never run out.
    fair_share = jnp.maximum(_ceil_div(work.sum(), blocking.spare_tasks), 1)
    piece_size = jnp.maximum(fair_share, _ceil_div(work, _MOST_PIECES))
    piece_count = _ceil_div(work, piece_size)
    end_task = jnp.cumsum(piece_count)
    first_task = end_task - piece_count

    task = jnp.arange(blocking.tasks)
    is_used = task < end_task[-1]
    owner = jnp.where(is_used, jnp.searchsorted(end_task, task, side="right", method="compare_all"), 0)
    start = first_keys[owner] + (task - first_task[owner]) * piece_size[owner]
    tasks = Tasks(
        sequence=step.sequences[owner],
        first_token=owner,
        tokens=jnp.where(is_used, block_tokens[owner], 0),
        first_position=step.positions[owner],
        first_keys=jnp.where(is_used, start, 0),
        end_keys=jnp.where(is_used, jnp.minimum(start + piece_size[owner], end_keys[owner]), 0),
    )
    block = token - place_in_block
    return tasks, Pieces(
        first_task=first_task[block],
        count=jnp.where(step.is_live(), piece_count[block], 0),
        first_row=place_in_block * blocking.group,
    )


@partial(jax.jit, static_argnames=("spec", "capability"))
def paged_attention(
    step: Step, q: jax.Array, cache: jax.Array, sinks: jax.Array | None, *, spec: AttentionSpec, capability: int
) -> jax.Array:
    """Causal attention of `q`, [tokens, heads, head_dim], over the paged KV cache.

    `cache` is [slots, 2, KV heads, head_dim], with this step already in it.
    """
    (tokens, heads, head_dim), kv_heads = q.shape, cache.shape[2]
    blocking = Blocking(tokens, len(step.page_table), heads, kv_heads, head_dim)
    # XLA keeps one copy of these for all layers.
    tasks, pieces = (jnp.stack(each, axis=1) for each in schedule(step, blocking, spec.window))
    sizes = {name: getattr(blocking, name) for name in ("group", "kv_heads", "head_dim", "width", "rows")}

    settings = {"scale": spec.score_scale, "cap": spec.score_cap, "window": spec.window}
    settings |= {"table_pages": step.page_table.shape[1], "keys": blocking.keys}
    grid, per_row = (kv_heads, blocking.tasks), (blocking.tasks, kv_heads, blocking.rows)
    partials = launch.run(
        Launch(attention_kernel.paged_attention, capability, grid, sizes | settings, stages=3),
        (tasks, step.page_table, q.astype(cache.dtype), cache),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (per_row, per_row, (*per_row, blocking.width))],
    )

    # Many tokens have few pieces each.
    heads_at_once, pieces_at_once = (8, 2) if tokens * heads > 2 * _PROGRAMS else (1, 16)
    settings = {"heads_at_once": heads_at_once, "pieces_at_once": pieces_at_once}
    (merged,) = launch.run(
        Launch(
            attention_kernel.merge_attention, capability, (tokens, _ceil_div(heads, heads_at_once)), sizes | settings
        ),
        (pieces, sinks, *partials),
        [jax.ShapeDtypeStruct(q.shape, cache.dtype)],  # The next product takes 16 bits anyway.
    )
    return merged.astype(jnp.float32)


def _ceil_div(dividend: Any, divisor: Any) -> Any:
    return (dividend + divisor - 1) // divisor
