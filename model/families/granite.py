"""Granite: a Llama with constant multipliers on the embedding, the scores, the residuals and the logits."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from hloserve.model.errors import InputError
from hloserve.model.families.llama import Llama
from hloserve.model.spec import LayerSpec, ModelSpec


class Granite(Llama):
    model_type = "granite"
    gguf_architecture = "granite"

    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    def spec(self) -> ModelSpec:
        return replace(super().spec(), embedding_scale=self.embedding_multiplier, logit_scale=1 / self.logits_scaling)

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        return replace(layer, score_scale=self.attention_multiplier, residual_scale=self.residual_multiplier)

    @classmethod
    def gguf_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("rope_finetuned") is False:
            raise InputError("rope.scaling.finetuned is false, which for Granite means no RoPE and is not implemented")
        return {"attention_multiplier": config["head_dim"] ** -0.5} | config
