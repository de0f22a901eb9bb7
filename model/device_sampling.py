"""Chooses tokens on the device, so that the next step can start before the host has seen this one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from model.sampling import TEMPERATURES, Sampling

FIELDS = 6


def describe_draw(sampling: Sampling, position: int) -> np.ndarray:
    """One row's settings as int32. The seed and the position fix the random number, whatever else is in the batch."""
    temperature = sampling.temperature and np.clip(sampling.temperature, *TEMPERATURES)
    floats = np.array([temperature, max(sampling.top_p, 1e-30)], np.float32).view(np.int32)
    seed = np.array(divmod(sampling.seed or 0, 2**32), np.uint32).view(np.int32)
    return np.concatenate([floats, seed, [min(sampling.top_k or 0, 2**31 - 1), position]], dtype=np.int32)


@partial(jax.jit, static_argnames=("choices", "samples"))
def choose(logits: jax.Array, draws: jax.Array, *, choices: int, samples: bool) -> tuple[jax.Array, jax.Array]:
    """Ids among the first `choices`, and their log-probabilities, padded to as many rows as `draws` has."""
    ids = jnp.argmax(logits[:, :choices], axis=1).astype(jnp.int32)
    if samples:
        ids = jax.vmap(_sample)(logits[:, :choices], draws[: len(logits)], ids)
    logprobs = jnp.take_along_axis(logits, ids[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)
    padding = (0, len(draws) - len(logits))
    return jnp.pad(ids, padding), jnp.pad(logprobs, padding)


def _sample(logits: jax.Array, draw: jax.Array, best: jax.Array) -> jax.Array:
    (temperature, top_p), seed, (top_k, position) = draw[:2].view(jnp.float32), draw[2:4].view(jnp.uint32), draw[4:]
    ranks = _ranks(logits)
    kept = ranks >= _floor(ranks, jnp.ones_like(ranks, jnp.int32), jnp.where(top_k > 0, top_k, len(logits)))
    weights = jnp.where(kept, jnp.exp((logits - logits[best]) / temperature), 0)
    weights = jnp.where((top_p == 1) | (ranks >= _floor(ranks, weights, top_p * weights.sum())), weights, 0)
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    running = jnp.cumsum(weights)
    # The first weight whose running sum passes the target. Rounding must not land on one that was cut.
    passes = (running > jax.random.uniform(key) * running[-1]) & (weights > 0)
    return jnp.where((temperature > 0) & passes.any(), jnp.argmax(passes).astype(jnp.int32), best)


def _ranks(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order."""
    bits = logits.view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))


def _floor(ranks: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """The highest rank from which upwards the weights hold `wanted`. A search by bits is far faster than a sort."""

    def try_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | np.uint32(1 << 31) >> index.astype(jnp.uint32)
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum() >= wanted, higher, floor)

    return jax.lax.fori_loop(0, 32, try_bit, jnp.uint32(0))
