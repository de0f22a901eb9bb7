"""A mixture of experts in plain XLA, which multiplies only by the experts that tokens chose.

Shapes must be static, so the choices are sorted by expert and cut into blocks of one size. A loop of fixed length
then takes each block through its expert's weights.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from model.spec import Routing

_LEAST_BLOCK = 16  # With fewer rows than this, a product waits for its weights and not for arithmetic.


def choose_experts(scores: jax.Array, routing: Routing) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their weights, both [tokens, chosen]. A sort is portable, where top_k is not."""
    ids = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    negated, experts = (part[:, : routing.chosen] for part in jax.lax.sort_key_val(-scores, ids))
    total = jax.nn.logsumexp(-negated if routing.renormalise else scores, axis=1, keepdims=True)
    return experts, jnp.exp(-negated - total)


def mix_experts(
    x: jax.Array, scores: jax.Array, routing: Routing, run_expert: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """`x` is [tokens, hidden]. `run_expert` takes an expert's index and some rows."""
    experts, weights = choose_experts(scores, routing)
    choices = experts.size
    # Twice an expert's fair share, so that most need one block and their weights are read once.
    block = min(len(x), max(_LEAST_BLOCK, -(-2 * choices // routing.experts)))
    blocks = min(choices, routing.experts) + (choices - 1) // block * (block < len(x))

    is_chosen = (experts.reshape(-1, 1) == jnp.arange(routing.experts, dtype=jnp.int32)).astype(jnp.int32)
    earlier = jnp.cumsum(is_chosen, axis=0, dtype=jnp.int32) - is_chosen  # [choices, experts]
    blocks_of_expert = (is_chosen.sum(axis=0, dtype=jnp.int32) + block - 1) // block
    first_block = jnp.cumsum(blocks_of_expert, dtype=jnp.int32) - blocks_of_expert
    rows = (is_chosen * (first_block * block + earlier)).sum(axis=1, dtype=jnp.int32)  # Of each choice.

    # What no choice fills is computed all the same: with the first token, and an expert that is in use anyway.
    tokens = jnp.arange(choices, dtype=jnp.int32) // routing.chosen
    token_of_row = jnp.zeros(blocks * block, jnp.int32).at[rows].set(tokens).reshape(blocks, block)
    expert_of_block = jnp.full(blocks, experts[0, 0]).at[rows // block].set(experts.reshape(-1))
    results = jax.lax.map(lambda each: run_expert(each[0], x[each[1]]), (expert_of_block, token_of_row))
    return (results.reshape(blocks * block, -1)[rows].reshape(*experts.shape, -1) * weights[..., None]).sum(axis=1)
