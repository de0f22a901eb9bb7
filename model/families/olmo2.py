"""OLMo 2: norms after the blocks and not before them, and a norm over all of q and of k."""

from dataclasses import replace

from pydantic import PositiveFloat

from hloserve.model.families.family import Family, in_layer
from hloserve.model.spec import LayerSpec


class Olmo2(Family):
    model_type = "olmo2"
    gguf_architecture = "olmo2"
    weight_names = Family.weight_names | in_layer(
        attention_post_norm="post_attention_layernorm.weight", ffn_post_norm="post_feedforward_layernorm.weight"
    )

    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        bias = self.attention_bias
        return replace(
            super().layer(index), norm_before=False, norm_after=True, qk_norm="whole", qkv_bias=bias, output_bias=bias
        )
