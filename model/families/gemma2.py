"""Gemma 2: norms on both sides of each block, a window in every other layer, and soft caps."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from hloserve.model.families.family import ActivationName, Family, in_layer
from hloserve.model.families.gemma import Gemma
from hloserve.model.spec import LayerSpec, ModelSpec


class Gemma2(Gemma):
    model_type = "gemma2"
    gguf_architecture = "gemma2"
    weight_names = Family.weight_names | in_layer(
        attention_post_norm="post_attention_layernorm.weight",
        ffn_norm="pre_feedforward_layernorm.weight",
        ffn_post_norm="post_feedforward_layernorm.weight",
    )
    layers_of_27b: ClassVar[int] = 46
    gguf_window: ClassVar[int | None] = 4096  # In a file that states none, as the first ones do not.

    num_key_value_heads: PositiveInt | None = 4
    hidden_activation: ActivationName | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30

    def spec(self) -> ModelSpec:
        return replace(super().spec(), logit_cap=self.final_logit_softcapping)

    def layer(self, index: int) -> LayerSpec:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping
        return replace(super().layer(index), norm_after=True, score_scale=scale, score_cap=cap)

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    @classmethod
    def gguf_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The config with the scores' scale, which GGUF lacks. It is the usual one except in the 27B model."""
        is_27b = config["num_hidden_layers"] == cls.layers_of_27b
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return config | {"query_pre_attn_scalar": scalar, "sliding_window": config["sliding_window"] or cls.gguf_window}
