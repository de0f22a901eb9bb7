"""The decoder in Flax NNX: the one definition that is both verified and served, for any `ModelSpec`.

The blocks are handed their linear layers and their attention. The verifier passes plain XLA and a dense
cache; the server passes tuned kernels and a paged one.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx

from hloserve.model.kernels.interface import Attend, Experts, Linear, Norm, Projection, Residual
from hloserve.model.spec import LayerSpec, ModelSpec, split_name
from hloserve.model.weights.adapters import SUFFIX, LowRank
from hloserve.model.weights.packed import Matrix, take_rows

Cache = TypeVar("Cache")
Weights = Mapping[str, Matrix]  # By role. A weight that the spec does not call for is absent.


class Rows(NamedTuple):
    """Some of a step's tokens, and the linear layers for just those."""

    indices: jax.Array
    linear: Linear


class RMSNorm(nnx.Module):
    """Holds a norm's weight, if the layer has this norm. A linear layer applies it, so that a kernel can fuse them."""

    def __init__(self, spec: ModelSpec, weight: Matrix | None, *, is_sharded: bool = False) -> None:
        vector = cast(jax.Array | None, weight)  # Only matrices are ever packed.
        self.weight = nnx.Param(vector + spec.norm_offset if spec.norm_offset and vector is not None else vector)
        self.eps, self.is_sharded = spec.norm_eps, is_sharded

    def get(self) -> Norm | None:
        weight = self.weight.get_value()
        return None if weight is None else Norm(weight, self.eps, self.is_sharded)


class Dense(nnx.Module):
    """Holds the matrix of a role, with its bias and its adapters if it has any."""

    def __init__(self, weights: Weights, role: str, bias: str = "", *, tied_to: str | None = None) -> None:
        vector, low_rank = cast(jax.Array | None, weights.get(bias)), cast(LowRank | None, weights.get(role + SUFFIX))
        self.projection = nnx.Param(Projection(weights[tied_to or role], vector, low_rank))

    def get(self) -> Projection:
        return self.projection.get_value()


class ResidualAdd(nnx.Module):
    """Adds a block's result to the stream. Unless a norm stands between, the block's last kernel does the adding."""

    def __init__(self, spec: ModelSpec, layer: LayerSpec, post_norm: Matrix | None) -> None:
        self.norm, self.scale = RMSNorm(spec, post_norm), layer.residual_scale

    def __call__(self, x: jax.Array, result: Callable[[Residual | None], jax.Array], linear: Linear) -> jax.Array:
        residual, norm = Residual(x, self.scale), self.norm.get()
        return linear.normalise(result(None), norm, residual) if norm else result(residual)


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, weights: Weights) -> None:
        self.head_dim, self.clip = spec.head_dim, layer.qkv_clip
        self.norm = RMSNorm(spec, weights.get("attention_norm"))
        self.q = Dense(weights, "wq", "bq")
        self.k = Dense(weights, "wk", "bk")
        self.v = Dense(weights, "wv", "bv")
        self.q_norm = RMSNorm(spec, weights.get("q_norm"), is_sharded=layer.qk_norm == "whole")
        self.k_norm = RMSNorm(spec, weights.get("k_norm"), is_sharded=layer.qk_norm == "whole")
        self.output = Dense(weights, "wo", "bo")
        self.add = ResidualAdd(spec, layer, weights.get("attention_post_norm"))

    def __call__(self, x: jax.Array, cache: Cache, linear: Linear, attend: Attend[Cache]) -> tuple[jax.Array, Cache]:
        mixed, cache = self.mix(x, cache, linear, attend)
        return self.finish(x, mixed, linear), cache

    @jax.named_scope("attention")
    def mix(self, x: jax.Array, cache: Cache, linear: Linear, attend: Attend[Cache]) -> tuple[jax.Array, Cache]:
        """The heads' results side by side, and the updated cache."""
        q, k, v = linear.project(x, self.norm.get(), [self.q.get(), self.k.get(), self.v.get()])
        if (q_norm := self.q_norm.get()) and (k_norm := self.k_norm.get()):
            q, k = linear.normalise(q, q_norm), linear.normalise(k, k_norm)
        if self.clip:
            q, k, v = (jnp.clip(part, -self.clip, self.clip) for part in (q, k, v))
        q, k, v = (part.reshape(*x.shape[:-1], -1, self.head_dim) for part in (q, k, v))  # [..., heads, head_dim]
        mixed, cache = attend(q, k, v, cache)
        return mixed.reshape(*x.shape[:-1], -1), cache

    @jax.named_scope("attention")
    def finish(self, x: jax.Array, mixed: jax.Array, linear: Linear) -> jax.Array:
        """Projects the heads' results, and adds them to the stream."""
        return self.add(x, partial(linear.accumulate, mixed, self.output.get()), linear)


class FeedForward(nnx.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, weights: Weights) -> None:
        self.activation = layer.activation
        self.norm = RMSNorm(spec, weights.get("ffn_norm"))
        self.gate = Dense(weights, "w_gate", "b_gate")
        self.up = Dense(weights, "w_up", "b_up")
        self.down = Dense(weights, "w_down", "b_down")
        self.add = ResidualAdd(spec, layer, weights.get("ffn_post_norm"))

    @jax.named_scope("feed_forward")
    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        hidden = linear.gated(x, self.norm.get(), self.gate.get(), self.up.get(), self.activation)  # [..., ffn]
        return self.add(x, partial(linear.accumulate, hidden, self.down.get()), linear)


class RoutedFeedForward(nnx.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, weights: Weights) -> None:
        assert layer.routing
        self.activation, self.routing = layer.activation, layer.routing
        self.norm = RMSNorm(spec, weights.get("ffn_norm"))
        self.router = Dense(weights, "router")
        self.experts = nnx.Param(Experts(weights["expert_gate"], weights["expert_up"], weights["expert_down"]))
        self.add = ResidualAdd(spec, layer, weights.get("ffn_post_norm"))

    @jax.named_scope("feed_forward")
    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        norm, experts = self.norm.get(), self.experts.get_value()
        (scores,) = linear.project(x, norm, [self.router.get()])  # [..., experts]
        return self.add(x, partial(linear.routed, x, norm, scores, experts, self.routing, self.activation), linear)


def feed_forward(spec: ModelSpec, layer: LayerSpec, weights: Weights) -> FeedForward | RoutedFeedForward:
    return (RoutedFeedForward if layer.routing else FeedForward)(spec, layer, weights)


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, layer: LayerSpec, weights: Weights) -> None:
        self.attention = Attention(spec, layer, weights)
        self.feed_forward = feed_forward(spec, layer, weights)


class Embedding(nnx.Module):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.table, self.scale = nnx.Param(weights["embedding"]), spec.embedding_scale

    @jax.named_scope("embedding")
    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows = take_rows(self.table.get_value(), tokens)  # [..., hidden]
        return rows if self.scale == 1 else rows * self.scale


class Head(nnx.Module):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.scale, self.cap = spec.logit_scale, spec.logit_cap
        self.norm = RMSNorm(spec, weights["final_norm"])
        self.output = Dense(weights, "head", tied_to="embedding" if spec.tied_embeddings else None)

    @jax.named_scope("head")
    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        return linear.project(x, self.norm.get(), [self.output.get()], self.scale, self.cap)[0]  # [..., vocabulary]


class Decoder(nnx.Module):
    """The whole model. `weights` has the names of `ModelSpec.weights`; each layer takes a cache and an `Attend`."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Matrix]) -> None:
        by_layer: dict[int | None, dict[str, Matrix]] = {}
        for name, weight in weights.items():
            role, layer = split_name(name)
            by_layer.setdefault(layer, {})[role] = weight
        self.embedding = Embedding(spec, by_layer[None])
        self.blocks = nnx.List([Block(spec, layer, by_layer[index]) for index, layer in enumerate(spec.layers)])
        self.head = Head(spec, by_layer[None])

    def __call__(
        self, tokens: jax.Array, caches: Sequence[Cache], linear: Linear, attends: Sequence[Attend[Cache]]
    ) -> tuple[jax.Array, list[Cache]]:
        """The last hidden states and the updated caches. Callers apply `head` to the rows they need."""
        return _through(self.blocks, self.embedding(tokens), caches, linear, attends)

    def logits(
        self, x: jax.Array, caches: Sequence[Cache], linear: Linear, attends: Sequence[Attend[Cache]], wanted: Rows
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits of some rows of the embeddings `x`, and the updated caches.

        Once the last layer has their keys and values, nothing reads the other rows. So they go no further.
        """
        *blocks, last = self.blocks
        x, updated = _through(blocks, x, caches[:-1], linear, attends[:-1])
        mixed, cache = last.attention.mix(x, caches[-1], linear, attends[-1])
        x = last.attention.finish(x[wanted.indices], mixed[wanted.indices], wanted.linear)
        return self.head(last.feed_forward(x, wanted.linear), wanted.linear), [*updated, cache]


def _through(
    blocks: Iterable[Block], x: jax.Array, caches: Sequence[Cache], linear: Linear, attends: Sequence[Attend[Cache]]
) -> tuple[jax.Array, list[Cache]]:
    updated = []
    for block, cache, attend in zip(blocks, caches, attends, strict=True):
        x, cache = block.attention(x, cache, linear, attend)
        x = block.feed_forward(x, linear)
        updated.append(cache)
    return x, updated
