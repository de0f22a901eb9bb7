"""Gemma: GELU, a scaled embedding, and norms that multiply by one plus their weight."""

from dataclasses import replace

from pydantic import PositiveInt, field_validator

from hloserve.model.families.family import ACTIVATIONS, ActivationName, Family
from hloserve.model.spec import LayerSpec, ModelSpec


class Gemma(Family):
    model_type = "gemma"
    gguf_architecture = "gemma"

    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = 256
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    hidden_activation: ActivationName | None = None
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False

    def spec(self) -> ModelSpec:
        return replace(super().spec(), embedding_scale=self.hidden_size**0.5, norm_offset=1.0)

    def layer(self, index: int) -> LayerSpec:
        activation, bias = ACTIVATIONS[self.hidden_activation or self.hidden_act], self.attention_bias
        return replace(super().layer(index), activation=activation, qkv_bias=bias, output_bias=bias)

    @field_validator("hidden_act", mode="before")
    @classmethod
    def _correct_gelu(cls, name: object) -> object:
        """The first release's configs say gelu, and mean its approximation by tanh."""
        return "gelu_pytorch_tanh" if name == "gelu" else name
