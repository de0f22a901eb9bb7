"""Matrices packed for products with many rows, as in an encoder or a convolution.

A matrix of [outputs, inputs] is cut into strips of 64 outputs, and padded with zeros. Inside a strip the outputs are
interleaved, so that one vector load gives the same input's weight for many outputs:

    float   [input][output]
    q8_0    for each block of 32 inputs: float16 scales [output], then codes plus 128 as [quad][output][4 inputs]
    codes   32-bit words [word][output], each with the codes of consecutive inputs from its lowest bits up

A weight that is stored as a code is (table[code] - zero) * scale. Each 16 outputs have a table, and each output has a
scale and a zero for each block of inputs. Any of the three may be left out; without a table, a code is a signed byte.

A matrix that changes from call to call stays plain float32, with a row for each output or for each input. The kernels
then pack it as they go.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from model.weights.formats import BLOCK, FORMATS

STRIP = 64
TABLE_OUTPUTS = 16
# In the order of Storage in kernels/native/dense_isa.h.
STORAGES = ("float32", "bfloat16", "float16", "q8_0", "codes", "by_output", "by_input")
_LEAST_TABLE = 16  # A smaller one repeats itself, so that the kernels need not mask a code's neighbours off.


class Packing(NamedTuple):
    storage: str
    bits: int = 0  # Of a code.
    block: int = 1  # Inputs that share a code's scale.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StripMatrix:
    """A packed matrix. Its arrays are flat: NumPy's, JAX's, or the values of a graph."""

    outputs: int = field(metadata={"static": True})
    packing: Packing = field(metadata={"static": True})
    data: Any
    tables: Any = None
    scales: Any = None
    zeros: Any = None


def packed_bytes(outputs: int, inputs: int, storage: str) -> int:
    row = -(-inputs // BLOCK) * (BLOCK + 2) if storage == "q8_0" else inputs * FORMATS[storage].bits // 8
    return -(-outputs // STRIP) * STRIP * row


def pack(matrix: np.ndarray, storage: str = "float32") -> StripMatrix:
    """Packs a matrix as floats or as q8_0. Any axes between the first and the last are a convolution's window."""
    if storage != "q8_0":
        data = _interleaved(matrix.reshape(len(matrix), -1).astype(FORMATS[storage].dtype, copy=False))
        return StripMatrix(len(matrix), Packing(storage), data.view(np.uint8))
    codes, scales = round_to_bytes(matrix)
    quads = _interleaved((codes.view(np.uint8) ^ 128).reshape(len(matrix), -1).view(np.uint32))
    parts = [
        _interleaved(scales).view(np.uint8).reshape(-1, 2 * STRIP),
        quads.view(np.uint8).reshape(-1, BLOCK * STRIP),
    ]
    return StripMatrix(len(matrix), Packing(storage), np.hstack(parts).ravel())


def round_to_bytes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q8_0's codes, [outputs, blocks, 32], and scales. The last axis is padded to whole blocks."""
    padding = [(0, 0)] * (matrix.ndim - 1) + [(0, -matrix.shape[-1] % BLOCK)]
    blocks = np.pad(np.ascontiguousarray(matrix, np.float32), padding).reshape(len(matrix), -1, BLOCK)
    exact = np.abs(blocks).max(axis=-1) / 127
    scales = exact.astype(np.float16)
    # Rounded down, a subnormal scale could leave the block's largest weight far out of reach.
    scales = np.where(scales < exact, np.nextafter(scales, np.float16(np.inf)), scales)
    blocks *= (1 / np.where(scales > 0, scales, 1).astype(np.float32))[..., None]
    return np.rint(blocks, out=blocks).astype(np.int8), scales


def pack_codes(
    codes: np.ndarray, tables: np.ndarray | None, scales: np.ndarray | None = None, zeros: np.ndarray | None = None
) -> StripMatrix:
    """Packs `codes` [outputs, inputs] with `tables` [outputs / 16, entries], and the others [outputs, blocks]."""
    outputs, inputs = codes.shape
    bits = 8 if tables is None else next(each for each in (1, 2, 4, 8) if tables.shape[1] <= 1 << each)
    padded = np.pad(codes.view(np.uint8), [(0, 0), (0, -inputs % (32 // bits))])
    in_bytes = np.bitwise_or.reduce([padded[:, i :: 8 // bits] << i * bits for i in range(8 // bits)])
    if tables is not None:
        whole = np.pad(tables, [(0, -len(tables) % (STRIP // TABLE_OUTPUTS)), (0, (1 << bits) - tables.shape[1])])
        tables = np.tile(whole.astype(np.float32), max(1, _LEAST_TABLE >> bits)).ravel()
    blocks = max((each.shape[1] for each in (scales, zeros) if each is not None), default=1)
    factors = (
        None if each is None else _interleaved(np.broadcast_to(each.astype(np.float32), (outputs, blocks)))
        for each in (scales, zeros)
    )
    words = _interleaved(np.ascontiguousarray(in_bytes).view(np.uint32))
    return StripMatrix(outputs, Packing("codes", bits, inputs // blocks), words.view(np.uint8), tables, *factors)


def _interleaved(rows: np.ndarray) -> np.ndarray:
    """[outputs, items] as [strips][items][STRIP], flat."""
    strips = np.zeros((-(-len(rows) // STRIP), rows.shape[1], STRIP), rows.dtype)
    for index, strip in enumerate(strips):  # One at a time, which stays in the processor's cache.
        part = rows[index * STRIP : (index + 1) * STRIP]
        strip[:, : len(part)] = part.T
    return strips.ravel()
