"""The text encoder in Flax NNX, for any `EncoderSpec`.

It takes many texts end to end in one row of tokens. Only attention needs to know where each begins, so none is padded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import ArrayLike

from hloserve.model.encoder_spec import EncoderSpec
from hloserve.model.kernels.interface import Kernels, Linear, Norm, Projection, Residual

Weights = Mapping[str, Any]  # By the names of `EncoderSpec.weights`, with each matrix laid out for the kernels.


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

    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        return linear.normalise(x, Norm(self.gain.get_value(), self.eps, centred=True, bias=self.bias.get_value()))


class Layer(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights, prefix: str) -> None:
        self.heads, self.scale, self.activation = spec.heads, (spec.hidden_size // spec.heads) ** -0.5, spec.activation
        self.qkv, self.output, self.up, self.down = (
            nnx.Param(Projection(weights[f"{prefix}.{role}"], weights[f"{prefix}.{role}_bias"]))
            for role in ("wqkv", "wo", "w_up", "w_down")
        )
        self.attention_norm = LayerNorm(spec, weights, f"{prefix}.attention_norm")
        self.ffn_norm = LayerNorm(spec, weights, f"{prefix}.ffn_norm")

    def __call__(self, x: jax.Array, batch: Batch, kernels: Kernels) -> jax.Array:
        linear = kernels.linear(batch.live)
        (qkv,) = linear.project(x, None, [self.qkv.get_value()])  # [tokens, 3 * hidden]
        mixed = kernels.packed_attention(qkv, batch.starts, self.heads, self.scale)
        x = self.attention_norm(linear.accumulate(mixed, self.output.get_value(), Residual(x)), linear)
        (hidden,) = linear.project(x, None, [self.up.get_value()], activation=self.activation)  # [tokens, ffn]
        return self.ffn_norm(linear.accumulate(hidden, self.down.get_value(), Residual(x)), linear)


class Encoder(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights) -> None:
        self.tokens = nnx.Param(weights["tokens"])
        self.positions = nnx.Param(weights["positions"])
        self.token_types = nnx.Param(weights["token_types"])
        self.norm = LayerNorm(spec, weights, "embedding_norm")
        self.layers = nnx.List([Layer(spec, weights, f"layers.{index}") for index in range(spec.layers)])

    def __call__(self, batch: Batch, kernels: Kernels) -> jax.Array:
        """The last hidden states, [tokens, hidden]."""
        x = self.tokens[batch.tokens] + self.token_types[batch.token_types] + self.positions[batch.positions]
        x = self.norm(x, kernels.linear(batch.live))
        for layer in self.layers:
            x = layer(x, batch, kernels)
        return x
