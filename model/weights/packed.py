"""Matrices packed for the CPU kernels, and the same bytes read back in XLA.

A matrix is cut into panels of 32 rows and tiles of 32 or 256 columns, and padded with zeros. Inside a tile
the rows are interleaved, so that one vector load gives the same columns of many rows:

    float       [column][row]
    bfloat16    [pair of columns][row][2], as the dot product instructions take them
    quantised   scales, minimums if any    float16 [row], then int8 [subscale][row]
                codes                      [block][plane][row][4 bytes]

A byte of a plane belongs to one column of a quad of four. 8-bit codes have a plane for each of a block's
eight quads. Narrower codes put their low four bits in planes 0 to 3 and any others in the planes after,
several quads to a byte, from the lowest bits up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.weights.formats import BLOCK, EACH_BYTE, Format, Tensor, split_fields
from hloserve.model.weights.rounding import to_q8_0_with_small_weights
from hloserve.model.weights.tiled import TiledMatrix

PANEL = 32
_QUADS = BLOCK // 4


def packed_shape(format: Format, *shape: int) -> tuple[int, ...]:
    """The shape of the packed bytes of a matrix, or of a stack of them."""
    *stack, rows, columns = shape
    header = (2 + format.blocks * format.subscales) * (1 + format.has_minimums) if format.is_quantised else 0
    return (
        *stack,
        -(-rows // PANEL),
        -(-columns // format.columns),
        PANEL * (header + format.columns * format.bits // 8),
    )


def pack_tiles(tensor: Tensor) -> np.ndarray:
    """The tensor's rows in the packed layout, [panels, tiles, bytes]."""
    format, data = tensor.format, tensor.data
    padding = ((0, -len(data) % PANEL), (0, 0 if format.is_quantised else -data.shape[1] % BLOCK))
    if padding != ((0, 0), (0, 0)):
        data = np.pad(data, padding)
    rows = np.ascontiguousarray(data).view(np.uint8)
    block_bytes = gguf.GGML_QUANT_SIZES[format.ggml_type][1] if format.is_quantised else BLOCK * data.itemsize
    blocks = rows.reshape(len(rows) // PANEL, PANEL, -1, block_bytes).swapaxes(1, 2)

    if not format.is_quantised:
        # Tiles are gathered first. Rows that lie a power of two apart would evict each other from the cache.
        items = blocks.copy().view(f"u{data.itemsize * _columns_together(format)}")
        return items.swapaxes(2, 3).copy().view(np.uint8).reshape(*blocks.shape[:2], -1)

    quads, factors = split_fields(format, blocks)  # Their middle axes are [panels, tiles, PANEL].
    sections = []
    for whole, parts in factors:
        sections += [whole.view(np.uint16), parts.swapaxes(2, 3)]
    planes = _planes(quads.reshape(format.blocks, _QUADS, *quads.shape[1:]), format.bits)
    sections.append(planes.transpose(2, 3, 0, 1, 4))
    flat = [np.ascontiguousarray(each).reshape(*blocks.shape[:2], -1).view(np.uint8) for each in sections if each.size]
    return np.concatenate(flat, axis=2)


def _columns_together(format: Format) -> int:
    """How many adjacent columns of a row stay adjacent, in a float format."""
    return 2 if format.name == "bfloat16" else 1


def _planes(quads: np.ndarray, bits: int) -> np.ndarray:
    """Packs [blocks, quads, ...] of four codes each into [blocks, planes, ...]."""
    if bits == 8:
        return quads
    planes = []
    for low_bit, width in _bit_groups(bits):
        share = 8 // width
        part = quads if width == bits else quads >> low_bit & (2**width - 1) * EACH_BYTE
        plane = part[:, ::share].copy()
        for place in range(1, share):
            plane |= part[:, place::share] << place * width
        planes.append(plane)
    return np.concatenate(planes, axis=1)


def _bit_groups(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each part of a code that has planes of its own."""
    return [(0, 4), (4, bits - 4)] if bits > 4 else [(0, 4)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrix:
    tiles: jax.Array  # uint8 [panels, tiles, bytes], after an axis of experts if it is a stack
    format: Format = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})

    def unpack(self) -> jax.Array:
        """The matrix as float32, [rows, columns]."""
        return self._decode(self.tiles, lambda part: jax.lax.collapse(jnp.moveaxis(part, 3, 1), 0, 2))[: self.rows]

    def take_rows(self, indices: jax.Array) -> jax.Array:
        panel, row = jnp.divmod(indices.reshape(-1), PANEL)
        picked = self._decode(self.tiles[panel], lambda part: part[jnp.arange(len(row)), :, :, row])
        return picked.reshape(*indices.shape, self.columns)

    def _decode(self, panels: jax.Array, pick: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Some rows as floats. `pick` turns [panels, tiles, items, PANEL, bytes] into [rows, tiles, items, bytes]."""
        format, offset = self.format, 0

        def read(items: int, item_bytes: int) -> jax.Array:
            nonlocal offset
            start, offset = offset, offset + items * PANEL * item_bytes
            return pick(panels[..., start:offset].reshape(*panels.shape[:2], items, PANEL, item_bytes))

        def read_floats(count: int, dtype: np.dtype, together: int = 1) -> jax.Array:
            items = read(count // together, together * dtype.itemsize)
            floats = jax.lax.bitcast_convert_type(items.reshape(*items.shape[:2], count, dtype.itemsize), dtype)
            return floats.astype(jnp.float32)

        def read_factors() -> jax.Array:
            whole = read_floats(1, np.dtype(np.float16))[..., None]
            return whole * read(format.blocks * format.subscales, 1).view(jnp.int8) if format.subscales else whole

        if format.is_quantised:
            scales = read_factors()
            minimums = read_factors() if format.has_minimums else 0.0
            planes = read(format.blocks * format.bits, 4)
            codes = _codes(planes.reshape(-1, format.bits, 4), format.bits).reshape(*scales.shape[:3], -1)
            values = scales * (codes.astype(jnp.float32) - format.zero_point) - minimums
        else:
            values = read_floats(BLOCK, format.dtype, _columns_together(format))
        return values.reshape(len(values), -1)[:, : self.columns]


def _codes(planes: jax.Array, bits: int) -> jax.Array:
    """Unpacks [blocks, planes, 4] into [blocks, quads, 4]."""
    if bits == 8:
        return planes.view(jnp.int8)
    codes = jnp.zeros((len(planes), _QUADS, 4), jnp.uint8)
    for low_bit, width in _bit_groups(bits):
        shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        part = planes[:, low_bit : low_bit + width, None] >> shifts & 2**width - 1
        codes |= part.reshape(codes.shape) << low_bit
    return codes


Matrix = jax.Array | PackedMatrix | TiledMatrix


def pack_matrix(matrix: np.ndarray, format: Format) -> PackedMatrix:
    """A matrix of floats, rounded to the format and packed on the host. Its columns are all its axes but the first."""
    floats = Tensor.of_floats(matrix.reshape(len(matrix), -1))
    rounded = floats.rounded(format, to_q8_0_with_small_weights) if format.name == "q8_0" else floats.convert(format)
    return PackedMatrix(cast(jax.Array, pack_tiles(rounded)), format, *floats.data.shape)


def take_rows(matrix: Matrix, indices: jax.Array) -> jax.Array:
    if isinstance(matrix, PackedMatrix | TiledMatrix):
        return matrix.take_rows(indices)
    return matrix[indices].astype(jnp.float32)
