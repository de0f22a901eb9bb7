"""Granite's mixtures of experts."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from hloserve.model.families.family import Family, in_layer
from hloserve.model.families.granite import Granite
from hloserve.model.spec import LayerSpec, Routing

_GATE_AND_UP = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj")


class GraniteMoe(Granite):
    model_type = "granitemoe"
    gguf_architecture = "granitemoe"
    weight_names = Family.weight_names | in_layer(
        router=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
        expert_gate=_GATE_AND_UP,
        expert_up=_GATE_AND_UP,
        expert_down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    )

    mlp_bias: Literal[False] = False
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def layer(self, index: int) -> LayerSpec:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        return replace(super().layer(index), routing=routing)
