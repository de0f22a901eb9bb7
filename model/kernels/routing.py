"""A mixture of experts that multiplies only by the experts that tokens chose.

Shapes must be static, so the choices are sorted by expert, and each expert's are padded to whole blocks of one size.
Plain XLA takes the blocks through their experts' weights in a loop, and an accelerator's kernel does so in its grid.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hloserve.model.spec import Routing

_LEAST_BLOCK = 16  # With fewer rows than this, a product waits for its weights and not for arithmetic.

RunExpert = Callable[[jax.Array, jax.Array], jax.Array]  # Takes an expert's index and some rows.


class Groups(NamedTuple):
    """The tokens' choices, as rows in blocks. A row that no choice fills has the first token."""

    token_of_row: jax.Array  # [blocks * block]
    row_of_choice: jax.Array  # [tokens, chosen]
    expert_of_block: jax.Array  # [blocks], and -1 for a block that no choice fills


def choose_experts(scores: jax.Array, routing: Routing) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their weights, both [tokens, chosen]. A sort is portable, where top_k is not."""
    ids = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    negated, experts = (part[:, : routing.chosen] for part in jax.lax.sort_key_val(-scores, ids))
    total = jax.nn.logsumexp(-negated if routing.renormalise else scores, axis=1, keepdims=True)
    return experts, jnp.exp(-negated - total)


def group_by_expert(experts: jax.Array, routing: Routing, block: int, live: jax.Array | None = None) -> Groups:
    """Sorts the choices, [tokens, chosen], into blocks of rows that have one expert each.

    Negative choices, and tokens past the first `live`, get no rows of their own, and so cost nothing.
    """
    choices = experts.size
    blocks = min(choices, routing.experts)
    if block < len(experts):  # Or no expert could need a second.
        blocks += (choices - 1) // block

    tokens = jnp.arange(choices, dtype=jnp.int32) // routing.chosen
    is_chosen = experts.reshape(-1, 1) == jnp.arange(routing.experts, dtype=jnp.int32)
    if live is not None:
        is_chosen &= tokens[:, None] < live
    chosen = is_chosen.astype(jnp.int32)  # [choices, experts]
    earlier = jnp.cumsum(chosen, axis=0, dtype=jnp.int32) - chosen
    blocks_of_expert = (chosen.sum(axis=0, dtype=jnp.int32) + block - 1) // block
    first_block = jnp.cumsum(blocks_of_expert, dtype=jnp.int32) - blocks_of_expert
    rows = (chosen * (first_block * block + earlier)).sum(axis=1, dtype=jnp.int32)

    written = jnp.where(is_chosen.any(axis=1), rows, blocks * block)
    return Groups(
        token_of_row=jnp.zeros(blocks * block, jnp.int32).at[written].set(tokens, mode="drop"),
        row_of_choice=rows.reshape(experts.shape),
        expert_of_block=jnp.full(blocks, -1, jnp.int32).at[written // block].set(experts.reshape(-1), mode="drop"),
    )


def mix_experts(x: jax.Array, scores: jax.Array, routing: Routing, run_expert: RunExpert) -> jax.Array:
    """The weighted sum of each token's experts, for `x` of [tokens, hidden]."""
    experts, weights = choose_experts(scores, routing)
    return (run_chosen_experts(x, experts, routing.experts, run_expert) * weights[..., None]).sum(axis=1)


def run_chosen_experts(x: jax.Array, experts: jax.Array, count: int, run_expert: RunExpert) -> jax.Array:
    """The results, [tokens, chosen, outputs], of the `experts` that each token has chosen among `count`."""
    # Twice an expert's fair share, so that most need one block and their weights are read once.
    block = min(len(x), max(_LEAST_BLOCK, -(-2 * experts.size // count)))
    groups = group_by_expert(experts, Routing(experts=count, chosen=experts.shape[1]), block)
    # An empty block is computed all the same, with an expert that is in use anyway.
    expert_of_block = jnp.where(groups.expert_of_block < 0, experts[0, 0], groups.expert_of_block)
    tokens_of_block = groups.token_of_row.reshape(-1, block)
    results = jax.lax.map(lambda each: run_expert(each[0], x[each[1]]), (expert_of_block, tokens_of_block))
    return jax.lax.collapse(results, 0, 2)[groups.row_of_choice]
