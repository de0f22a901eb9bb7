"""The text encoder in Flax NNX, for any `EncoderSpec`.

It takes many texts end to end in one row of tokens. Only attention needs to know where each begins, so none is padded.
"""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from hloserve.model.encoder_spec import EncoderSpec
from hloserve.model.encoder_step import Texts
from hloserve.model.kernels.interface import Kernels, Linear, Norm, Projection, Residual
from hloserve.model.kernels.scores import PackedSpec

Weights = Mapping[str, Any]  # By the names of `EncoderSpec.weights`, with each matrix laid out for the kernels.


class LayerNorm(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights, name: str) -> None:
        self.gain, self.bias, self.eps = nnx.Param(weights[name]), nnx.Param(weights[f"{name}_bias"]), spec.norm_eps

    def __call__(self, x: jax.Array, linear: Linear) -> jax.Array:
        return linear.normalise(x, Norm(self.gain.get_value(), self.eps, centred=True, bias=self.bias.get_value()))


class Layer(nnx.Module):
    def __init__(self, spec: EncoderSpec, weights: Weights, prefix: str) -> None:
        self.attention = PackedSpec(spec.heads, spec.heads, (spec.hidden_size // spec.heads) ** -0.5)
        self.activation = spec.activation
        self.q, self.k, self.v, self.output, self.up, self.down = (
            nnx.Param(Projection(weights[f"{prefix}.{role}"], weights[f"{prefix}.{role}_bias"]))
            for role in ("wq", "wk", "wv", "wo", "w_up", "w_down")
        )
        self.attention_norm = LayerNorm(spec, weights, f"{prefix}.attention_norm")
        self.ffn_norm = LayerNorm(spec, weights, f"{prefix}.ffn_norm")

    def __call__(self, x: jax.Array, texts: Texts, kernels: Kernels, *, is_last: bool) -> jax.Array:
        linear = kernels.linear(texts.live)
        q, k, v = linear.project(x, None, [each.get_value() for each in (self.q, self.k, self.v)])
        mixed = kernels.packed_attention(q, k, v, texts.starts, self.attention)
        if is_last:
            x, mixed, linear = x[texts.wanted], mixed[texts.wanted], kernels.linear(texts.wanted_count)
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

    def __call__(self, texts: Texts, kernels: Kernels) -> jax.Array:
        """The last hidden states of the wanted tokens."""
        x = self.tokens[texts.tokens] + self.token_types[texts.token_types] + self.positions[texts.positions]
        x = self.norm(x, kernels.linear(texts.live))
        for layer in self.layers:
            x = layer(x, texts, kernels, is_last=layer is self.layers[-1])
        return x
