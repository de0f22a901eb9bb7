"""Gemma 3, alone or as the text tower beside a vision one: norms on q and k, and another RoPE in the window layers."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hloserve.model.families.gemma2 import Gemma2
from hloserve.model.families.rope_config import RopeConfig
from hloserve.model.spec import MAX_LAYERS, LayerSpec, Rope


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    wrapper_types = ("gemma3",)
    gguf_architecture = "gemma3"
    layers_of_27b = 62
    gguf_window = None

    # The official configs leave out the sizes that have these values.
    num_hidden_layers: int = Field(26, gt=0, le=MAX_LAYERS)
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    vocab_size: PositiveInt = 262208
    num_attention_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131072
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt = 6
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 10000.0
    layer_ropes: dict[Literal["full_attention", "sliding_attention"], RopeConfig] = Field(default_factory=dict)

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), qk_norm="head")

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def rope(self, *, is_sliding: bool) -> Rope:
        if is_sliding:
            return self.rope_from(
                "rope_parameters", self.layer_ropes.get("sliding_attention"), self.rope_local_base_freq
            )
        own = self.layer_ropes.get("full_attention")
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return self.rope_from(key, self.rope_scaling or own, (own and own.rope_theta) or self.rope_theta)

    @classmethod
    def weight_name(cls, stored_name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored_name):
            return None
        name = stored_name.replace("language_model.lm_head", "lm_head")
        return super().weight_name(re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name))

    @model_validator(mode="before")
    @classmethod
    def _text_tower(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Lifts the fields of `text_config`. Here `rope_parameters` has an entry for each type of layer."""
        if isinstance(text := config.get("text_config"), dict):
            config = text | {key: value for key, value in config.items() if value is not None}
        return config | {"layer_ropes": config.get("rope_parameters") or {}, "rope_parameters": None}
