"""OLMoE: a mixture of experts with a norm over all of q and of k."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from hloserve.model.families.family import Family
from hloserve.model.spec import LayerSpec, Routing


class Olmoe(Family):
    model_type = "olmoe"
    gguf_architecture = "olmoe"

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 4096
    attention_bias: bool = False
    clip_qkv: PositiveFloat | None = None
    num_local_experts: PositiveInt = Field(64, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False

    def layer(self, index: int) -> LayerSpec:
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        return replace(
            super().layer(index),
            qk_norm="whole",
            qkv_clip=self.clip_qkv,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            routing=Routing(experts=experts, chosen=chosen, renormalise=self.norm_topk_prob),
        )
