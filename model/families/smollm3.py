"""SmolLM3: a Llama in which every few layers one has no RoPE."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from hloserve.model.errors import InputError
from hloserve.model.families.llama import Llama
from hloserve.model.spec import LayerSpec


class SmolLM3(Llama):
    model_type = "smollm3"
    gguf_architecture = "smollm3"

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    no_rope_layers: list[bool] | None = None  # Despite the name, true for each layer that has RoPE.
    no_rope_layer_interval: PositiveInt = 4

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and not self._has_rope(index)

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        return layer if self._has_rope(index) else replace(layer, rope=None)

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise InputError(f"no_rope_layers has too few entries for {self.num_hidden_layers} layers")
        return self.no_rope_layers[index]
