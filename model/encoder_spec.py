"""A text encoder as data: BERT's architecture."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hloserve.model.errors import InputError
from hloserve.model.spec import WeightSpec

EncoderActivation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """Layers of attention over the whole text and a feed-forward, each followed by a residual and a layer norm."""

    vocab_size: int
    hidden_size: int
    heads: int
    layers: int
    ffn_size: int
    activation: EncoderActivation
    norm_eps: float
    positions: int  # Rows of the table of position embeddings.
    token_types: int
    padding_id: int | None = None  # If set, positions count on from it and skip that token, as in RoBERTa.

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise InputError(f"a hidden size of {self.hidden_size} does not divide into {self.heads} heads")
        if self.max_length < 1:
            raise InputError(f"all {self.positions} positions come before the first that a token can have")

    @property
    def max_length(self) -> int:
        return self.positions if self.padding_id is None else self.positions - self.padding_id - 1

    def position_ids(self, tokens: np.ndarray) -> np.ndarray:
        """The position of each token of one text."""
        if self.padding_id is None:
            return np.arange(len(tokens))
        counts = tokens != self.padding_id
        return self.padding_id + counts * np.cumsum(counts)

    @cached_property
    def tables(self) -> dict[str, WeightSpec]:
        """The embeddings. A token reads only one row of each, so they are neither packed nor quantised."""
        rows = {"tokens": self.vocab_size, "positions": self.positions, "token_types": self.token_types}
        return {name: WeightSpec((count, self.hidden_size), is_exact=True) for name, count in rows.items()}

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """Every weight of the model. A matrix or a norm's gain has a bias under its name with _bias added."""
        hidden, width = self.hidden_size, self.ffn_size
        layer = {
            **dict.fromkeys(("wq", "wk", "wv", "wo"), (hidden, hidden)),
            "attention_norm": (hidden,),
            "w_up": (width, hidden),
            "w_down": (hidden, width),
            "ffn_norm": (hidden,),
        }
        shapes = {f"layers.{index}.{role}": shape for index in range(self.layers) for role, shape in layer.items()}
        weights = dict(self.tables)
        for name, shape in ({"embedding_norm": (hidden,)} | shapes).items():
            weights[name] = WeightSpec(shape, is_exact=len(shape) == 1)
            weights[f"{name}_bias"] = WeightSpec(shape[:1], is_exact=True)
        return weights
