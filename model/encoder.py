"""The text encoder in Flax NNX, for any `EncoderSpec`.

It takes many texts end to end in one row of tokens. Only attention needs to know where each begins, so none is padded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import ArrayLike

from model.encoder_spec import EncoderSpec
from model.kernels.encoder import EncoderKernels

Weights = Mapping[str, Any]  # By the names of `EncoderSpec.weights`, with each matrix packed by the kernels.


class Batch(NamedTuple):
    """The texts of one step, end to end. The first three fields have an id for each token."""

    tokens: ArrayLike
    positions: ArrayLike
    token_types: ArrayLike
    starts: jax.Array  # Text i is the rows from starts[i] to starts[i + 1]. The last value is repeated to fill it.

    @property
    def live(self) -> jax.Array:
        """How many rows hold tokens."""
        return self.starts[-1]


class LayerNorm(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights, name: str) -> None:
        self.gain, self.bias, self.eps = nnx.Param(weights[name]), nnx.Param(weights[f"{name}_bias"]), spec.norm_eps

    def __call__(self, x: jax.Array, batch: Batch, kernels: EncoderKernels) -> jax.Array:
        return kernels.layer_norm(x, self.gain.get_value(), self.bias.get_value(), self.eps, live=batch.live)


class Dense(nnx.Module):
    def __init__(self, weights: Weights, name: str, activation: Any = None) -> None:
        self.matrix, self.bias = nnx.Param(weights[name]), nnx.Param(weights[f"{name}_bias"])
        self.activation = activation

    def __call__(
        self, x: jax.Array, batch: Batch, kernels: EncoderKernels, residual: jax.Array | None = None
    ) -> jax.Array:
        matrix, bias = self.matrix.get_value(), self.bias.get_value()
        return kernels.linear(x, matrix, bias, activation=self.activation, residual=residual, live=batch.live)


class Layer(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights, prefix: str) -> None:
        self.heads, self.scale = spec.heads, (spec.hidden_size // spec.heads) ** -0.5
        self.qkv = Dense(weights, f"{prefix}.wqkv")
        self.output = Dense(weights, f"{prefix}.wo")
        self.attention_norm = LayerNorm(spec, weights, f"{prefix}.attention_norm")
        self.up = Dense(weights, f"{prefix}.w_up", spec.activation)
        self.down = Dense(weights, f"{prefix}.w_down")
        self.ffn_norm = LayerNorm(spec, weights, f"{prefix}.ffn_norm")

    def __call__(self, x: jax.Array, batch: Batch, kernels: EncoderKernels) -> jax.Array:
        qkv = self.qkv(x, batch, kernels)  # [tokens, 3 * hidden]
        mixed = kernels.attention(qkv, batch.starts, heads=self.heads, scale=self.scale)
        x = self.attention_norm(self.output(mixed, batch, kernels, residual=x), batch, kernels)
        hidden = self.up(x, batch, kernels)  # [tokens, ffn]
        return self.ffn_norm(self.down(hidden, batch, kernels, residual=x), batch, kernels)


class Encoder(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights) -> None:
        self.tokens = nnx.Param(weights["tokens"])
        self.positions = nnx.Param(weights["positions"])
        self.token_types = nnx.Param(weights["token_types"])
        self.norm = LayerNorm(spec, weights, "embedding_norm")
        self.layers = nnx.List([Layer(spec, weights, f"layers.{index}") for index in range(spec.layers)])

    def __call__(self, batch: Batch, kernels: EncoderKernels) -> jax.Array:
        """The last hidden states, [tokens, hidden]."""
        x = self.tokens[batch.tokens] + self.token_types[batch.token_types] + self.positions[batch.positions]
        x = self.norm(x, batch, kernels)
        for layer in self.layers:
            x = layer(x, batch, kernels)
        return x
