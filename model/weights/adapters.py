"""LoRA adapters: each adds a product of two thin matrices to some of a model's own, for the tokens that choose it.

All of them are packed into one flat table, so that a step takes one more argument however many there are. For each
matrix and adapter it holds, padded with zeros to whole panels:

    down    [rank][columns]
    up      [panel][rank][row of the panel]
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.spec import WeightSpec
from hloserve.model.weights.packed import PANEL

SUFFIX = "_lora"  # After a matrix's name, among the weights that a `Decoder` takes.


class Factors(NamedTuple):
    """An adapter's factors for one matrix, which becomes matrix + up @ down."""

    down: np.ndarray  # [rank, inputs], with the adapter's scale in it
    up: np.ndarray  # [outputs, rank]

    def plus(self, other: "Factors") -> "Factors":
        """The factors of the sum of both products."""
        return Factors(np.concatenate([self.down, other.down]), np.concatenate([self.up, other.up], axis=1))


class Adapter(NamedTuple):
    name: str
    factors: Mapping[str, Factors]  # By the names of `ModelSpec.weights`. The head may be there although it is tied.

    @property
    def ranks(self) -> dict[str, int]:
        return {name: len(factors.down) for name, factors in self.factors.items()}


class Selection(NamedTuple):
    """The adapters as one step sees them."""

    table: jax.Array
    chosen: jax.Array  # For each row, 0 for the base model, or 1 + the index of its adapter.


@jax.tree_util.register_static
@dataclass(frozen=True)
class LowRank:
    """Where each adapter's factors for one matrix are in the table."""

    rows: int
    columns: int
    places: tuple[tuple[int, int], ...]  # The start and the rank, which is 0 if the adapter leaves the matrix alone.

    def apply(self, x: jax.Array, selection: Selection) -> jax.Array:
        """What the adapters add to the product, in plain XLA."""
        return sum(((x @ down.T * is_own) @ up for down, up, is_own in self._each(selection)), jnp.zeros(()))

    def look_up(self, tokens: jax.Array, selection: Selection) -> jax.Array:
        """What the adapters add to an embedding, whose input is a token's one-hot row."""
        return sum(((down.T[tokens] * is_own) @ up for down, up, is_own in self._each(selection)), jnp.zeros(()))

    def _each(self, selection: Selection) -> Iterator[tuple[jax.Array, jax.Array, jax.Array]]:
        width, height = _padded(self.columns), _padded(self.rows)
        for index, (start, rank) in enumerate(self.places, 1):
            if rank:
                own = selection.table[start : start + rank * (width + height)].astype(jnp.float32)
                down = own[: rank * width].reshape(rank, width)[:, : self.columns]
                up = own[rank * width :].reshape(-1, rank, PANEL).swapaxes(0, 1).reshape(rank, height)[:, : self.rows]
                yield down, up, (selection.chosen == index)[:, None]


def lay_out(adapters: Sequence[Adapter], shard: Mapping[str, WeightSpec]) -> tuple[dict[str, LowRank], int]:
    """Where each matrix's factors lie in one device's table, and the size of that table."""
    layout, size = {}, 0
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.factors):
        whole = next(each.factors[name] for each in adapters if name in each.factors)
        rows, columns = _matrix(shard, name, whole).shape
        places = []
        for adapter in adapters:
            rank = len(adapter.factors[name].down) if name in adapter.factors else 0
            places.append((size, rank))
            size += rank * (_padded(rows) + _padded(columns))
        layout[name] = LowRank(rows, columns, tuple(places))
    return layout, size


def pack_adapters(
    adapters: Sequence[Adapter], shard: Mapping[str, WeightSpec], device: int, dtype: np.dtype
) -> np.ndarray:
    """The table of one device. Each of its matrices is cut as the base's is."""
    layout, size = lay_out(adapters, shard)
    table = np.zeros(size, dtype)
    for name, low_rank in layout.items():
        for adapter, (start, rank) in zip(adapters, low_rank.places, strict=True):
            if rank:
                axis = _matrix(shard, name, factors := adapter.factors[name]).sharded_axis
                down = _part(factors.down, low_rank.columns, device if axis == 1 else 0)
                up = _part(factors.up.T, low_rank.rows, device if axis == 0 else 0)
                packed = np.concatenate([down.ravel(), up.reshape(rank, -1, PANEL).swapaxes(0, 1).ravel()])
                table[start : start + len(packed)] = packed
    return table


def _matrix(shard: Mapping[str, WeightSpec], name: str, whole: Factors) -> WeightSpec:
    if name == "embedding":  # Its factors are small, so each device has them whole.
        return WeightSpec((len(whole.up), whole.down.shape[1]))
    return shard["embedding" if name == "head" else name]


def _part(rows: np.ndarray, size: int, index: int) -> np.ndarray:
    part = rows[:, index * size : (index + 1) * size]
    return np.pad(part, [(0, 0), (0, _padded(size) - part.shape[1])])


def _padded(size: int) -> int:
    return size + -size % PANEL
