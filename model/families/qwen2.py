"""Qwen2 and Qwen2.5: biases on q, k and v, and a sliding window that the later layers may have."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from hloserve.model.families.family import Family
from hloserve.model.spec import LayerSpec


class Qwen2(Family):
    model_type = "qwen2"
    gguf_architecture = "qwen2"

    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28
    attention_bias: bool = False  # Some configs have it. The biases are there whatever it says.

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), qkv_bias=True)
