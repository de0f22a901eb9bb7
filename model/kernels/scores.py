"""What attention does to its scores between the product and the softmax. Paged and unpaged attention share this."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MAX_SCORE_CHANGES = 12


class ScoreChange(NamedTuple):
    """One operation on attention's scores, with a tensor or else with a number.

    "keep" takes both: it writes the number where the tensor is 0.
    """

    name: str
    tensor: Any = None
    number: float = 0.0


class PackedSpec(NamedTuple):
    """One layer's attention within each of several texts that lie end to end."""

    heads: int
    kv_heads: int
    scale: float
    # If set, the changes of the scores hide all keys that are further than this before and after the query.
    before: int | None = None
    after: int | None = None


# Each takes the scores, the tensor or else the number, and the number.
# They are in the order of Change in native/flash.h.
SCORE_CHANGES: dict[str, Callable[[jax.Array, Any, float], jax.Array]] = {
    "add": lambda scores, other, _: scores + other,
    "multiply": lambda scores, other, _: scores * other,
    "maximum": lambda scores, other, _: jnp.maximum(scores, other),
    "minimum": lambda scores, other, _: jnp.minimum(scores, other),
    "tanh": lambda scores, *_: jnp.tanh(scores),
    "keep": lambda scores, is_kept, number: jnp.where(is_kept == 0, number, scores),
}

# Takes some places in the page table, and gives a step's changes there. Each tensor is [tokens, heads or 1, places].
PagedChanges = Callable[[jax.Array], Sequence[ScoreChange]]


def change_scores(scores: jax.Array, changes: Iterable[ScoreChange]) -> jax.Array:
    for name, tensor, number in changes:
        scores = SCORE_CHANGES[name](scores, number if tensor is None else tensor, number)
    return scores
