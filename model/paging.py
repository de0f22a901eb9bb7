"""How one serving step describes its tokens and their places in the paged cache."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PAGE = 16  # Slots in a page; kPage in kernels/native/isa.h.
Q8_0_CACHE = np.dtype(np.int8)  # As the type of a cache, it means blocks of 32 codes with a float16 scale.


def cache_name(dtype: np.dtype) -> str:
    return "q8_0" if dtype == Q8_0_CACHE else dtype.name


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pages_behind(position: int, window: int) -> int:
    """How many whole pages lie before the window of the token at this position."""
    return max(0, position + 1 - window) // PAGE


def window_span(window: int, step_tokens: int) -> int:
    """The most pages that one sequence's window touches in a step, and in the decode that is queued behind it."""
    return pages_for(window + step_tokens) + 1


class Limits(NamedTuple):
    """What an engine may ask of the program that runs its steps."""

    vocabulary: int
    max_batch: int
    max_context: int
    pages: int
    step_tokens: int
    step_logits: int
    window: int | None = None  # If set, the sliding-window layers have pages of their own, and see this far back.
    window_pages: int = 0
    long_after: int | None = None  # A text that grows past this length has other RoPE frequencies from its start.
    adapters: tuple[str, ...] = ()  # Their names.
    state_slots: int = 0  # If the model has recurrent states, how many sets of them there is room for.
    mixed_step_tokens: int | None = None  # If set, the most in a step that decodes too.


class AttentionSpec(NamedTuple):
    """One layer's causal attention over its KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    score_cap: float | None = None  # Scores become cap * tanh(score / cap).
    window: int | None = None  # A token sees this many, itself included.
    has_sinks: bool = False  # Whether each head has one more score, whose weight is thrown away.
    changes_scores: bool = False  # Whether they are changed or masked in further ways.


class StepShape(NamedTuple):
    """The sizes that one program is compiled for."""

    tokens: int
    sequences: int
    pages: int  # For each sequence.


def whole_table_shapes(limits: Limits, sizes: Iterable[int]) -> list[StepShape]:
    """Step shapes that all have the whole page table, for attention that costs nothing where that is unused."""
    kept = sorted({min(size, limits.step_tokens) for size in (*sizes, limits.step_logits, limits.step_tokens)})
    return [StepShape(size, limits.max_batch, pages_for(limits.max_context)) for size in kept]


class Step(NamedTuple):
    """A flat list of tokens, padded to a compiled size. A sequence's tokens are adjacent and in order.

    A position counts from the first page in the table, which for a sliding window is not the text's first.
    """

    live: jax.Array  # [], the tokens before the padding
    positions: jax.Array  # [tokens]
    sequences: jax.Array  # [tokens], rows of the page table, counted up from 0
    page_table: jax.Array  # [sequences, pages]

    def is_live(self) -> jax.Array:
        return jnp.arange(len(self.positions)) < self.live

    def token_counts(self) -> jax.Array:
        """How many tokens each sequence has in this step."""
        return jnp.zeros(len(self.page_table), jnp.int32).at[self.sequences].add(self.is_live().astype(jnp.int32))

    def lengths(self) -> jax.Array:
        """Each sequence's length, once this step is in the cache."""
        ends = (self.positions + 1) * self.is_live()
        return jnp.zeros(len(self.page_table), jnp.int32).at[self.sequences].max(ends)

    def slots(self, sequences: jax.Array, positions: jax.Array) -> jax.Array:
        return self.page_table[sequences, positions // PAGE] * PAGE + positions % PAGE


class StateSlots(NamedTuple):
    """For each token of a step, the slot with the states before it, and the one that is to have those after it.

    A sequence's tokens pass their states on, so a slot that several write ends with those of the last.
    """

    before: jax.Array
    after: jax.Array
