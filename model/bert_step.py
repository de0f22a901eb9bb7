"""The Flax encoder as an `EncoderStep`."""

from collections.abc import Mapping
from typing import Any

import jax

from hloserve.model.encoder_spec import EncoderSpec
from hloserve.model.encoder_step import Texts
from hloserve.model.kernels.interface import Kernels


class BertStep:
    def __init__(self, spec: EncoderSpec) -> None:
        self._spec, self.position_ids = spec, spec.position_ids
        self.weights, self.tables, self.heads = spec.weights, spec.tables, spec.heads
        self.key = repr(spec)
        self.token_floats = spec.ffn_size + 6 * spec.hidden_size

    def run(self, kernels: Kernels, weights: Mapping[str, Any], texts: Texts) -> jax.Array:
        from hloserve.model.encoder import Encoder  # It brings Flax, which a plan does without.

        return Encoder(self._spec, weights)(texts, kernels)
