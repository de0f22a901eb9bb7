"""An encoder as the server takes it: the program of one step over packed texts, and a description of its weights.

The Flax BERT gives one, and so does the graph of an exported module. The server cannot tell them apart.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hloserve.model.kernels.interface import Kernels
from hloserve.model.spec import WeightSpec


class Texts(NamedTuple):
    """The texts of one step, end to end. Each list is padded to a compiled size."""

    tokens: jax.Array
    positions: jax.Array
    token_types: jax.Array
    starts: jax.Array  # Text i is the rows from starts[i] to starts[i + 1]. The last value is repeated to fill it.
    wanted: jax.Array  # The tokens whose results are wanted,
    wanted_count: jax.Array  # and how many of those are no padding.

    @property
    def live(self) -> jax.Array:
        """How many rows hold tokens."""
        return self.starts[-1]


class EncoderStep(Protocol):
    @property
    def key(self) -> str | None:
        """A text that is equal only for steps that compute the same. Without one, no program is cached."""

    @property
    def weights(self) -> Mapping[str, WeightSpec]: ...

    @property
    def tables(self) -> Collection[str]:
        """The weights of which a token reads only one row. They are not laid out for the kernels."""

    @property
    def token_floats(self) -> int:
        """About how many a step holds at once for each token."""

    @property
    def heads(self) -> int: ...

    def position_ids(self, tokens: np.ndarray) -> np.ndarray:
        """The position of each token of one text."""

    def run(self, kernels: Kernels, weights: Mapping[str, Any], texts: Texts) -> jax.Array:
        """A row for each wanted token. A result that belongs to a whole text is that of its first token."""
