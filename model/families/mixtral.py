"""Mixtral: a Mistral whose every feed-forward is a mixture of experts."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from hloserve.model.families.family import Family, in_layer
from hloserve.model.families.mistral import Mistral
from hloserve.model.spec import LayerSpec, Routing


class Mixtral(Mistral):
    model_type = "mixtral"
    weight_names = Family.weight_names | in_layer(
        router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        expert_gate=("block_sparse_moe.experts.{expert}.w1.weight", "mlp.experts.gate_up_proj"),
        expert_up=("block_sparse_moe.experts.{expert}.w3.weight", "mlp.experts.gate_up_proj"),
        expert_down=("block_sparse_moe.experts.{expert}.w2.weight", "mlp.experts.down_proj"),
    )

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = Field(8, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt = 2

    def layer(self, index: int) -> LayerSpec:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        return replace(super().layer(index), routing=routing)
