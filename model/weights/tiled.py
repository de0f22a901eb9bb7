"""Matrices in the layout that the GPU's and the TPU's kernels read, and the same arrays read back in XLA.

A matrix is padded with zeros and cut into square tiles of 256. Each tile is stored transposed, so that a row of the
matrix is a TPU's lane, or a GPU's thread. A quantised tile has up to four arrays:

    low         int32 [32][row]               the low four bits of each code
    high        int32 [8 * (bits - 4)][row]   the other bits, if there are any
    scales      bfloat16 [group][row]         one for each 32 columns, or 16 in q6_k
    minimums    bfloat16 [group][row]         if the format has them

The low half of a word holds codes of even columns, and the high half those of the next columns. One shift and one mask
thus give two adjacent weights, as a pair of bfloat16. In an array of n words, field f of word w is pair f * n + w.

Scales are rounded to bfloat16, in which the products are computed. That moves a weight by 0.4% at most.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.spec import Shape
from hloserve.model.weights.formats import BLOCK, Factors, Format, Tensor, split_fields

TILE = 256
LOW_BITS = 4
HALF_WORD = 16  # In bits.
_STRIP = 32  # Rows that are transposed at a time.

Part = TypeVar("Part")


class Tiles(NamedTuple, Generic[Part]):
    """The arrays of a matrix, each [row tiles, column tiles, items, TILE]. Those that a format lacks are None."""

    floats: Part | None = None
    low: Part | None = None
    high: Part | None = None
    scales: Part | None = None
    minimums: Part | None = None


def is_tiled(format: Format, shape: Shape) -> bool:
    """Whether a weight takes this layout. A single matrix of floats does not, as XLA's own product is best for it."""
    return len(shape) > 2 or (len(shape) == 2 and format.is_quantised)


def zero_point(format: Format) -> int:
    """What is subtracted from a code. Codes are unsigned here, although GGML's 8-bit ones are not."""
    return 128 if format.bits == 8 else format.zero_point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TiledMatrix:
    """A matrix, or a stack of experts, whose arrays then have one more leading axis."""

    tiles: Tiles[Any]
    format: Format = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    @classmethod
    def abstract(cls, format: Format, shape: Shape) -> "TiledMatrix":
        """One whose arrays are only shapes and types."""
        *stack, rows, columns = shape

        def part(items: int, dtype: Any) -> jax.ShapeDtypeStruct | None:
            sizes = (*stack, -(-rows // TILE), -(-columns // TILE), items, TILE)
            return jax.ShapeDtypeStruct(sizes, dtype) if items else None

        if not format.is_quantised:
            return cls(Tiles(floats=part(TILE, format.dtype)), format, rows, columns)
        groups = TILE // BLOCK * max(1, format.subscales)
        tiles = Tiles(
            low=part(TILE * LOW_BITS // 32, np.int32),
            high=part(TILE * (format.bits - LOW_BITS) // 32, np.int32),
            scales=part(groups, jnp.bfloat16),
            minimums=part(groups if format.has_minimums else 0, jnp.bfloat16),
        )
        return cls(tiles, format, rows, columns)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self.tiles))

    @property
    def tile_counts(self) -> tuple[int, int]:
        """The number of tiles along the rows, and along the columns."""
        return -(-self.rows // TILE), -(-self.columns // TILE)

    def unpack(self) -> jax.Array:
        """The matrix as float32, [rows, columns]."""
        by_row = jax.tree.map(lambda part: jax.lax.collapse(jnp.moveaxis(part, 3, 1), 0, 2), self.tiles)
        return self._decode(by_row)[: self.rows]

    def take_rows(self, indices: jax.Array) -> jax.Array:
        tile, row = jnp.divmod(indices.reshape(-1), TILE)
        # Whole tiles first: a gather along the last axis could make a TPU transpose the matrix.
        by_row = jax.tree.map(lambda part: part[tile][jnp.arange(len(row)), :, :, row], self.tiles)
        return self._decode(by_row).reshape(*indices.shape, self.columns)

    def _decode(self, tiles: Tiles[Any]) -> jax.Array:
        """Some rows as floats, from their arrays of [rows, column tiles, items]."""
        if tiles.floats is not None:
            values = tiles.floats.astype(jnp.float32)
        else:
            assert tiles.low is not None
            codes = _read_codes(tiles.low)
            if tiles.high is not None:
                codes |= _read_codes(tiles.high) << LOW_BITS
            values = (codes - zero_point(self.format)) * _for_each_column(tiles.scales)
            if tiles.minimums is not None:
                values -= _for_each_column(tiles.minimums)
        return values.reshape(len(values), -1)[:, : self.columns]


def _read_codes(words: jax.Array) -> jax.Array:
    """Unpacks [..., words] into the codes, [..., TILE]."""
    bits = 32 * words.shape[-1] // TILE
    shifts = np.arange(0, HALF_WORD, bits)[:, None, None] + np.array([0, HALF_WORD])
    return ((words[..., None, :, None] >> shifts) & (2**bits - 1)).reshape(*words.shape[:-1], TILE)


def _for_each_column(factors: Any) -> jax.Array:
    return jnp.repeat(factors.astype(jnp.float32), TILE // factors.shape[-1], axis=-1)


def tile_matrix(tensor: Tensor, format: Format, columns: int, map_parts: Callable = map) -> TiledMatrix:
    """Converts a matrix or a stack to `format` and lays it out, on the host. `map_parts` may be a thread pool's."""
    *stack, rows, _ = tensor.data.shape
    empty = TiledMatrix.abstract(format, (*stack, rows, columns))
    matrix = jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), empty)

    def fill(index: tuple[int, ...]) -> None:
        band = Tensor(tensor.format, tensor.data[index[:-1]][index[-1] * TILE :][:TILE])
        parts = _split_rows(band.convert(format).trimmed(columns))
        for target, part in zip(jax.tree.leaves(matrix), jax.tree.leaves(parts), strict=True):
            _put_rows_last(part.astype(target.dtype, copy=False), target[index])

    list(map_parts(fill, np.ndindex(*stack, empty.tile_counts[0])))
    return matrix


def _put_rows_last(part: np.ndarray, target: np.ndarray) -> None:
    """Copies [rows, column tiles, items] into [column tiles, items, rows].

    It goes a strip at a time, since rows that lie a power of two apart would evict each other from the cache.
    """
    bits = f"u{part.itemsize}"  # NumPy copies bfloat16 by a call for each element.
    for first in range(0, len(part), _STRIP):
        strip = part[first : first + _STRIP].view(bits).swapaxes(0, 1).copy()
        target.view(bits)[..., first : first + strip.shape[1]] = strip.swapaxes(1, 2)


def _split_rows(tensor: Tensor) -> Tiles[np.ndarray]:
    """Arrays of [rows, column tiles, items]."""
    format, rows = tensor.format, len(tensor.data)
    if not format.is_quantised:
        return Tiles(floats=np.pad(tensor.data, ((0, 0), (0, -tensor.data.shape[1] % TILE))).reshape(rows, -1, TILE))
    block_bytes = gguf.GGML_QUANT_SIZES[format.ggml_type][1]
    tile_bytes = TILE // format.columns * block_bytes
    padded = np.pad(tensor.data, ((0, 0), (0, -tensor.data.shape[1] % tile_bytes)))
    fields = split_fields(format, padded.reshape(-1, block_bytes))
    codes = fields.codes().reshape(rows, -1, TILE)
    if format.bits == 8:
        codes = codes ^ 128
    scales, *minimums = (_multiply_out(each).reshape(*codes.shape[:2], -1) for each in fields.factors)
    return Tiles(
        low=_write_codes(codes & (2**LOW_BITS - 1), LOW_BITS),
        high=_write_codes(codes >> LOW_BITS, format.bits - LOW_BITS) if format.bits > LOW_BITS else None,
        scales=scales,
        minimums=minimums[0] if minimums else None,
    )


def _write_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs the codes, [..., TILE], into [..., words]."""
    fields = codes.reshape(*codes.shape[:-1], HALF_WORD // bits, -1).astype(np.uint16)
    fields <<= np.arange(0, HALF_WORD, bits, dtype=np.uint16)[:, None]
    return np.bitwise_or.reduce(fields, axis=-2).view(np.int32)


def _multiply_out(factors: Factors) -> np.ndarray:
    """A block's factor times each of its groups' own, in float32."""
    whole = np.ascontiguousarray(factors.whole).view(np.float16).astype(np.float32)
    return whole * factors.parts.view(np.int8) if factors.parts.size else whole
