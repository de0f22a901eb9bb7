"""Llama in Flax NNX: the one definition that is both verified and served.

The blocks are handed their linear layers and their attention. The verifier passes plain XLA and a dense
cache; the server passes tuned kernels and a paged one.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import jax
from flax import nnx

from model.config import LlamaConfig
from model.kernels.interface import Attend, Linear, Norm
from model.packed import Matrix, take_rows

Cache = TypeVar("Cache")
Weights = Mapping[str, Matrix]


def _vector(weight: Matrix) -> jax.Array:
    """Only matrices are ever packed."""
    return cast(jax.Array, weight)


class RMSNorm(nnx.Module):
    """Holds a norm's weight. The linear layer that follows applies it, so that a kernel can fuse the two."""

    def __init__(self, config: LlamaConfig, weight: Matrix) -> None:
        self.weight = nnx.Param(_vector(weight))
        self.eps = config.norm_eps

    def fused(self) -> Norm:
        return Norm(self.weight.get_value(), self.eps)


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self.head_dim = config.head_dim
        self.norm = RMSNorm(config, weights["attention_norm"])
        self.qkv = nnx.Param(tuple(weights[name] for name in ("wq", "wk", "wv")))
        self.biases = nnx.Param(tuple(_vector(weights[name]) for name in ("bq", "bk", "bv") if config.qkv_bias))
        self.wo = nnx.Param(weights["wo"])

    @jax.named_scope("attention")
    def __call__(self, x: jax.Array, cache: Cache, linear: Linear, attend: Attend[Cache]) -> tuple[jax.Array, Cache]:
        qkv = linear.project(x, self.norm.fused(), self.qkv.get_value())
        if biases := self.biases.get_value():
            qkv = [part + bias for part, bias in zip(qkv, biases, strict=True)]
        q, k, v = (part.reshape(*x.shape[:-1], -1, self.head_dim) for part in qkv)  # [..., heads, head_dim]
        mixed, cache = attend(q, k, v, cache)
        return linear.accumulate(x, mixed.reshape(*x.shape[:-1], -1), self.wo.get_value()), cache


class FeedForward(nnx.Module):
    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self.norm = RMSNorm(config, weights["ffn_norm"])
        self.gate = nnx.Param(weights["w_gate"])
        self.up = nnx.Param(weights["w_up"])
        self.down = nnx.Param(weights["w_down"])

    @jax.named_scope("feed_forward")
    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        hidden = linear.gated(x, self.norm.fused(), self.gate.get_value(), self.up.get_value())  # [..., ffn]
        return linear.accumulate(x, hidden, self.down.get_value())


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self.attention = Attention(config, weights)
        self.feed_forward = FeedForward(config, weights)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.table = nnx.Param(weights["embedding"])

    @jax.named_scope("embedding")
    def __call__(self, tokens: jax.Array) -> jax.Array:
        return take_rows(self.table.get_value(), tokens)  # [..., hidden]


class Head(nnx.Module):
    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self.norm = RMSNorm(config, weights["final_norm"])
        self.output = nnx.Param(weights["embedding" if config.tied_embeddings else "head"])

    @jax.named_scope("head")
    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        return linear.project(x, self.norm.fused(), [self.output.get_value()])[0]  # [..., vocabulary]


class Llama(nnx.Module):
    """`weights` has the names of `LlamaConfig.weight_shapes`."""

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        names = config.layer_shapes()
        self.embedding = Embedding(weights)
        self.blocks = nnx.List(
            [Block(config, {name: weights[f"layers.{i}.{name}"] for name in names}) for i in range(config.layers)]
        )
        self.head = Head(config, weights)

    def __call__(
        self, tokens: jax.Array, caches: Sequence[Cache], linear: Linear, attend: Attend[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        """The last hidden states and the updated caches. Callers apply `head` to the rows they need."""
        return self.layers(self.embedding(tokens), caches, linear, attend)

    def layers(
        self, x: jax.Array, caches: Sequence[Cache], linear: Linear, attend: Attend[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        updated = []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.attention(x, cache, linear, attend)
            x = block.feed_forward(x, linear)
            updated.append(cache)
        return x, updated
