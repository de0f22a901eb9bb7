"""Qwen3: a Qwen2 with a norm on each head of q and k, in place of the biases."""

from dataclasses import replace

from pydantic import PositiveInt

from hloserve.model.families.qwen2 import Qwen2
from hloserve.model.spec import LayerSpec


class Qwen3(Qwen2):
    model_type = "qwen3"
    gguf_architecture = "qwen3"

    head_dim: PositiveInt | None = 128

    def layer(self, index: int) -> LayerSpec:
        bias = self.attention_bias
        return replace(super().layer(index), qk_norm="head", qkv_bias=bias, output_bias=bias)
