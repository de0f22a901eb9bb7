"""Expands one tile of a `TiledMatrix` to weights, inside a kernel. The GPU's and the TPU's products share this.

Converting integers to floats is too slow to keep up with memory. Instead a code is written into the mantissa of a
bfloat16 constant whose last bit has the code's unit value, and the constant is subtracted. Both steps are exact.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.weights.formats import Format
from hloserve.model.weights.tiled import HALF_WORD, LOW_BITS, TILE, Tiles, zero_point

# Reads int32 [n, rows] as pairs of bfloat16, [2 * n, rows], in the type that the device computes in.
SplitPairs = Callable[[jax.Array], jax.Array]

_BOTH_HALVES = 0x0001_0001
_LOW_BASE = 128  # The last bit of this bfloat16 is worth 1.
_HIGH_BASE = _LOW_BASE << LOW_BITS


def dequantise(tile: Tiles[jax.Array], format: Format, split_pairs: SplitPairs) -> jax.Array:
    """A tile's weights, transposed to [TILE, rows], from its arrays of [items, rows]."""
    if tile.floats is not None:
        return tile.floats
    assert tile.low is not None
    assert tile.scales is not None
    low = split_pairs(_add_to_base(tile.low, _LOW_BASE))
    if tile.high is None:
        codes = low - (_LOW_BASE + zero_point(format))
    else:
        high = split_pairs(_add_to_base(tile.high, _HIGH_BASE))
        codes = (low - _LOW_BASE) + (high - (_HIGH_BASE + zero_point(format)))

    groups, rows = tile.scales.shape
    weights = codes.reshape(groups, -1, rows) * tile.scales.astype(codes.dtype)[:, None]
    if tile.minimums is not None:
        weights -= tile.minimums.astype(codes.dtype)[:, None]
    return weights.reshape(TILE, rows)


def _add_to_base(words: jax.Array, base: int) -> jax.Array:
    """[TILE / 2, rows] of words, each two copies of `base` with a code in their lowest bits."""
    count, rows = words.shape
    bits = 32 * count // TILE
    shape = (HALF_WORD // bits, count, rows)
    fields = words[None] >> (jax.lax.broadcasted_iota(jnp.int32, shape, 0) * bits)
    mask = (2**bits - 1) * _BOTH_HALVES
    bases = int(np.array(base, jnp.bfloat16).view(np.uint16)) * _BOTH_HALVES
    return ((fields & mask) | bases).reshape(TILE // 2, rows)
