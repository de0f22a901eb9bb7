"""Phi-3, Phi-3.5 and Phi-4: fused weights, RoPE on part of a head, and LongRoPE."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt, field_validator

from hloserve.model.families.family import Family, in_layer
from hloserve.model.families.rope_config import Fraction, RopeConfig


class Phi3(Family):
    model_type = "phi3"
    gguf_architecture = "phi3"
    weight_names = Family.weight_names | in_layer(
        **dict.fromkeys(("wq", "wk", "wv"), "self_attn.qkv_proj.weight"),
        **dict.fromkeys(("w_gate", "w_up"), "mlp.gate_up_proj.weight"),
    )

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    partial_rotary_factor: Fraction = 1
    sliding_window: PositiveInt | None = None
    auto_map: Any = None  # The official configs name a copy of transformers' own code, which is never run.

    def window(self) -> int | None:
        return self.sliding_window

    def rotated_dims(self, config: RopeConfig) -> int:
        return int(self.head_size * (config.partial_rotary_factor or self.partial_rotary_factor))

    @field_validator("rope_scaling", "rope_parameters")
    @classmethod
    def _rename_old_types(cls, config: RopeConfig | None) -> RopeConfig | None:
        """The first configs have other names for LongRoPE."""
        is_old = config and config.rope_type in ("su", "yarn")
        return config.model_copy(update={"rope_type": "longrope"}) if config and is_old else config
