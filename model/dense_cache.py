"""Attention as exported modules write it: a rectangular batch, a dense cache and an additive mask."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hloserve.model.kernels.xla import soft_cap
from hloserve.model.rope import rotate
from hloserve.model.spec import LayerSpec


class DenseCache(NamedTuple):
    keys: jax.Array  # [batch, slots, kv_heads, head_dim]
    values: jax.Array


@dataclass(frozen=True)
class DenseAttention:
    layer: LayerSpec
    positions: jax.Array  # [length]
    rotations: jax.Array | None  # [length, pairs], the rows of the RoPE table at those positions
    mask: jax.Array  # [length, slots], likewise, with the layer's window in it

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: DenseCache, sinks: jax.Array | None = None
    ) -> tuple[jax.Array, DenseCache]:
        assert sinks is None  # No family has them.
        batch, length, kv_heads, head_dim = k.shape
        with jax.named_scope("rope"):
            q, k = rotate(q, self.rotations), rotate(k, self.rotations)
        with jax.named_scope("cache_write"):
            cache = DenseCache(cache.keys.at[:, self.positions].set(k), cache.values.at[:, self.positions].set(v))
        with jax.named_scope("scores"):
            grouped = q.reshape(batch, length, kv_heads, -1, head_dim)
            scores = jnp.einsum("btkgd,bskd->bkgts", grouped, cache.keys) * self.layer.score_scale
            scores = soft_cap(scores, self.layer.score_cap) + self.mask
        with jax.named_scope("softmax"):
            weights = jax.nn.softmax(scores)
        return jnp.einsum("bkgts,bskd->btkgd", weights, cache.values).reshape(q.shape), cache
