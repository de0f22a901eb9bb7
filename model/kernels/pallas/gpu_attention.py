"""The GPU's paged attention, through Pallas' Triton backend. It reads the KV cache in place.

The queries that share a KV head are the rows of one product: each head of the group, for a few adjacent tokens of one
sequence. Such a query block has its context cut into pieces, and each piece is a task for one program. The pieces are
sized from the step's total work, so one long stream fills the device as well as many short ones do. A second kernel
merges each token's pieces, as in FlashDecoding.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from model.kernels.xla import RunningSoftmax, is_visible, soft_cap
from model.paging import PAGE, Step
from model.spec import LayerSpec

_PROGRAMS = 256  # What a step is spread over: about two for each multiprocessor of an H100.
_MOST_PIECES = 32  # Of one query block.
_LEAST_SIDE = 16  # Of a product on tensor cores.
_PROMPT_ROWS = 64
_KEY_BLOCK_ELEMENTS = 8192  # Keys and values are 32 KiB then, and two sets fit in any GPU's shared memory.
_LOWEST = float(np.finfo(np.float32).min)  # Finite, because a whole piece may be hidden from a token.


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
        return max(_LEAST_SIDE, pl.next_power_of_2(self.head_dim))

    @property
    def rows(self) -> int:
        """The rows of a query block. A step that is mostly decodes would leave large blocks empty."""
        is_for_prompts = self.tokens >= self.sequences + _PROMPT_ROWS
        return max(_PROMPT_ROWS if is_for_prompts else _LEAST_SIDE, pl.next_power_of_2(self.group))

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
        return pl.cdiv(_PROGRAMS, self.kv_heads)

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
    end_keys = pl.cdiv(step.positions + block_tokens, blocking.keys)
    work = jnp.where(step.is_live() & (place_in_block == 0), end_keys - first_keys, 0)
    # Rounding up adds at most one piece to each query block, so the tasks never run out.
    fair_share = jnp.maximum(pl.cdiv(work.sum(), blocking.spare_tasks), 1)
    piece_size = jnp.maximum(fair_share, pl.cdiv(work, _MOST_PIECES))
    piece_count = pl.cdiv(work, piece_size)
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


@partial(jax.jit, static_argnames=("layer", "interpret"))
def paged_attention(step: Step, q: jax.Array, cache: jax.Array, *, layer: LayerSpec, interpret: bool) -> jax.Array:
    """Causal attention of `q`, [tokens, heads, head_dim], over the paged KV cache.

    `cache` is [slots, 2, KV heads, head_dim], with this step already in it.
    """
    (tokens, heads, head_dim), kv_heads = q.shape, cache.shape[2]
    blocking = Blocking(tokens, len(step.page_table), heads, kv_heads, head_dim)
    rows, width = blocking.rows, blocking.width
    tasks, pieces = schedule(step, blocking, layer.window)  # XLA keeps one copy for all layers.

    # A query block is then a run of rows. Padding lets the last one be read whole.
    queries = q.astype(cache.dtype).reshape(tokens, kv_heads, -1, head_dim).swapaxes(0, 1)
    queries = jnp.pad(queries.reshape(kv_heads, -1, head_dim), ((0, 0), (0, rows), (0, width - head_dim)))

    shapes = RunningSoftmax((rows,), (rows,), (rows, width))
    partials = pl.pallas_call(
        partial(_attention_kernel, blocking=blocking, layer=layer),
        RunningSoftmax(*(jax.ShapeDtypeStruct((blocking.tasks, kv_heads, *shape), jnp.float32) for shape in shapes)),
        grid=(kv_heads, blocking.tasks),
        in_specs=[
            jax.tree.map(lambda _: pl.no_block_spec, tasks),
            pl.no_block_spec,
            pl.BlockSpec((None, *queries.shape[1:]), lambda head, _: (head, 0, 0)),
            pl.BlockSpec((len(cache), 2, None, width), lambda head, _: (0, 0, head, 0)),
        ],
        out_specs=RunningSoftmax(
            peak=pl.BlockSpec((None, None, rows), lambda head, task: (task, head, 0)),
            total=pl.BlockSpec((None, None, rows), lambda head, task: (task, head, 0)),
            weighted=pl.BlockSpec((None, None, rows, width), lambda head, task: (task, head, 0, 0)),
        ),
        # The page table takes half of the stages, so a decode needs five to fetch one block while it reads another.
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=5 if rows == _LEAST_SIDE else 3),
        interpret=interpret,
        name="paged_attention",
    )(tasks, step.page_table, queries, cache)

    merged = pl.pallas_call(
        partial(_merge_kernel, group=blocking.group),
        jax.ShapeDtypeStruct((tokens, heads, width), jnp.float32),
        grid=(tokens, heads),
        out_specs=pl.BlockSpec((None, None, width), lambda token, head: (token, head, 0)),
        compiler_params=triton.CompilerParams(num_warps=2, num_stages=1),
        interpret=interpret,
        name="merge_attention",
    )(pieces, partials)
    return merged[..., :head_dim]


def _attention_kernel(
    tasks: Tasks, page_table: Any, queries: Any, cache: Any, *outputs: Any, blocking: Blocking, layer: LayerSpec
) -> None:
    task = Tasks(*(field[pl.program_id(1)] for field in tasks))
    q = queries[pl.ds(task.first_token * blocking.group, blocking.rows)]
    token_of_row = jax.lax.div(jnp.arange(blocking.rows), blocking.group)
    last_position = task.first_position + task.tokens - 1

    def read(slots: jax.Array, part: int) -> jax.Array:
        if blocking.width == blocking.head_dim:
            return cache[slots, part]
        elements = jnp.arange(blocking.width)[None]
        return triton.load(cache.at[slots[:, None], part, elements], mask=elements < blocking.head_dim, other=0)

    def add_keys(index: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        positions = index * blocking.keys + jnp.arange(blocking.keys)
        # Past the end, read the last slot again: any other may hold another request's NaN.
        written = jnp.minimum(positions, last_position)
        slots = page_table[task.sequence, jax.lax.div(written, PAGE)] * PAGE + jax.lax.rem(written, PAGE)
        keys, values = read(slots, 0), read(slots, 1)
        scores = jax.lax.dot_general(q, keys, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        # Scores are in base 2 from here on, which a GPU exponentiates in one instruction.
        scores = soft_cap(scores * layer.score_scale, layer.score_cap) * math.log2(math.e)
        is_seen = is_visible(positions[None], task.first_position + token_of_row[:, None], layer.window)
        scores = jnp.where(is_seen, scores, -jnp.inf)
        peak = jnp.maximum(running.peak, scores.max(axis=1))
        weights, fade = jnp.exp2(scores - peak[:, None]), jnp.exp2(running.peak - peak)
        weighted = jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return RunningSoftmax(
            peak, running.total * fade + weights.sum(axis=1), running.weighted * fade[:, None] + weighted
        )

    zeros = jnp.zeros(blocking.rows, jnp.float32)
    empty = RunningSoftmax(zeros + _LOWEST, zeros, jnp.zeros(q.shape, jnp.float32))
    result = jax.lax.fori_loop(task.first_keys, task.end_keys, add_keys, empty)
    is_used, out = token_of_row < task.tokens, RunningSoftmax(*outputs)
    triton.store(out.peak, result.peak, mask=is_used)
    triton.store(out.total, result.total, mask=is_used)
    triton.store(out.weighted, result.weighted, mask=is_used[:, None])


def _merge_kernel(pieces: Pieces, partials: RunningSoftmax, out: Any, *, group: int) -> None:
    own, head = Pieces(*(field[pl.program_id(0)] for field in pieces)), pl.program_id(1)
    index, elements = jnp.arange(_MOST_PIECES)[:, None], jnp.arange(len(out))[None]
    place = own.first_task + index, jax.lax.div(head, group), own.first_row + jax.lax.rem(head, group)
    exists = index < own.count
    peaks = triton.load(partials.peak.at[place], mask=exists, other=_LOWEST)
    totals = triton.load(partials.total.at[place], mask=exists, other=0)
    weighted = triton.load(partials.weighted.at[*place, elements], mask=exists, other=0)
    # One axis at a time: under a mesh, JAX 0.11 cannot lower a reduction over two.
    fades = jnp.exp2(peaks - peaks.max(axis=0, keepdims=True))
    total = jnp.where(own.count > 0, (totals * fades).sum(axis=0), 1)
    out[...] = (weighted * fades).sum(axis=0) / total
