"""Qwen3's mixtures of experts, in which some layers may stay dense."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from hloserve.model.families.qwen3 import Qwen3
from hloserve.model.spec import LayerSpec, Routing


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    gguf_architecture = "qwen3moe"

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_local_experts: NonNegativeInt = Field(128, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def slides(self, index: int) -> bool:
        return True

    def layer(self, index: int) -> LayerSpec:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_local_experts:
            return super().layer(index)
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        routing = Routing(experts=experts, chosen=chosen, renormalise=self.norm_topk_prob)
        return replace(super().layer(index), ffn_size=self.moe_intermediate_size, routing=routing)

    @classmethod
    def gguf_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"norm_topk_prob": True} | config
