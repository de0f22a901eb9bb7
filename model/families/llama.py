"""Llama 2 and 3, and the many models that share their form, such as SmolLM2."""

from dataclasses import replace

from hloserve.model.families.family import Family
from hloserve.model.spec import LayerSpec


class Llama(Family):
    model_type = "llama"
    gguf_architecture = "llama"
    gguf_rotates_pairs = True

    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        bias = self.attention_bias
        return replace(super().layer(index), qkv_bias=bias, output_bias=bias, ffn_bias=self.mlp_bias)
