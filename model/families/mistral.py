"""Mistral: a Llama without biases, whose layers may attend to a sliding window."""

from pydantic import PositiveInt

from hloserve.model.families.family import Family


class Mistral(Family):
    model_type = "mistral"
    gguf_architecture = "llama"
    gguf_rotates_pairs = True

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self) -> int | None:
        return self.sliding_window
