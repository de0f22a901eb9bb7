"""A language model as the engine takes it: the program of one step, and a description of its weights and caches.

The Flax decoder gives one, and so does the graph of an exported module. The engine cannot tell them apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hloserve.model.kernels.interface import Kernels
from hloserve.model.paging import AttentionSpec, StateSlots, Step
from hloserve.model.spec import WeightSpec
from hloserve.model.weights.adapters import LowRank, Selection


class StateSpec(NamedTuple):
    """An array that a sequence carries from each token to the next, as a recurrent layer's."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True, kw_only=True)
class StepSpec:
    """What the memory plan and the scheduler need to know of a model."""

    vocabulary: int
    max_positions: int
    weights: Mapping[str, WeightSpec]
    attentions: tuple[AttentionSpec, ...]  # Each has a KV cache.
    states: tuple[StateSpec, ...] = ()
    token_floats: int  # About how many a step holds at once for each token.
    position_floats: int = 0  # In its tables, for each position of the context.
    sparsity: int = 1  # A mixture's experts, over those that a token chooses.
    long_after: int | None = None  # As in `Limits`.
    runs_on_kernels: bool = False  # Whether they do nearly all its work. XLA computes every row of padding.

    @property
    def state_bytes(self) -> int:
        """The size of all states of one sequence."""
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.states)


class Batch(NamedTuple):
    """The tokens of one step, with the places of their caches. Each list is padded to a compiled size."""

    tokens: jax.Array
    whole: Step  # For the layers that see the whole text. Its positions count from the text's start.
    steps: Sequence[Step]  # For each attention, with the pages that it has.
    table_rows: jax.Array  # Each token's row in the model's tables.
    slots: StateSlots
    logit_rows: jax.Array  # The tokens whose logits are wanted,
    logit_count: jax.Array  # and how many of those are no padding.
    adapters: Selection | None
    low_ranks: Mapping[str, LowRank]  # By the name of the matrix.


class Parameters(NamedTuple):
    """The arrays that every step reads and none changes."""

    weights: Mapping[str, Any]
    tables: list[jax.Array]
    adapter_table: jax.Array | None


class Caches(NamedTuple):
    """The arrays that steps update in place."""

    pages: list[jax.Array]  # For each attention.
    states: list[jax.Array]  # Each is [slots, ...].


class StepModel(Protocol):
    """A model's step. Two whose `repr` is the same have the same program."""

    @property
    def spec(self) -> StepSpec: ...

    def shard(self, devices: int) -> "StepModel":
        """One device's part, under tensor parallelism. Raises InputError if it cannot be divided so."""

    def tables(self, context: int) -> list[np.ndarray]:
        """What it reads by the position, for a context of this length."""

    def prepare(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """One device's weights as `run` takes them."""

    def run(self, kernels: Kernels, parameters: Parameters, caches: Caches, batch: Batch) -> tuple[jax.Array, Caches]:
        """The logits of the batch's `logit_rows`, and the updated caches."""
