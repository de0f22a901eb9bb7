"""Matrices of small codes, as a palettised or integer weight has them, packed for the CPU kernels without loss.

A weight is (table[code] - zero) * scale. Each 16 rows have a table, and each row has a scale and a zero for each block
of columns. Any of the three may be left out; without a table, a code is a signed byte.

The rows are interleaved in the panels of packed.py, and a row's codes are padded to a multiple of 32:

    words           [panel][word][row], each of 32 bits with the codes of consecutive columns from its lowest bits up
    scales, zeros   [panel][block][row]
"""

from typing import Any, NamedTuple

import numpy as np

from hloserve.model.weights.formats import BLOCK
from hloserve.model.weights.packed import PANEL

TABLE_ROWS = 16
_LEAST_TABLE = 16  # A smaller one repeats itself, so that the kernels need not mask a code's neighbours off.


class CodedMatrix(NamedTuple):
    """A matrix of codes. Its arrays are flat: NumPy's, JAX's, or the values of a graph."""

    rows: int
    columns: int
    bits: int  # Of a code.
    block: int  # Columns that share a scale and a zero.
    words: Any
    tables: Any = None
    scales: Any = None
    zeros: Any = None


def pack_codes(
    codes: np.ndarray, tables: np.ndarray | None, scales: np.ndarray | None = None, zeros: np.ndarray | None = None
) -> CodedMatrix:
    """Packs `codes` [rows, columns] with `tables` [rows / 16, entries], and the others [rows, blocks]."""
    rows, columns = codes.shape
    bits = 8 if tables is None else next(each for each in (1, 2, 4, 8) if tables.shape[1] <= 1 << each)
    padded = np.pad(codes.view(np.uint8), [(0, 0), (0, -columns % BLOCK)])
    in_bytes = np.bitwise_or.reduce([padded[:, i :: 8 // bits] << i * bits for i in range(8 // bits)])
    if tables is not None:
        whole = np.pad(tables, [(0, -len(tables) % (PANEL // TABLE_ROWS)), (0, (1 << bits) - tables.shape[1])])
        tables = np.tile(whole.astype(np.float32), max(1, _LEAST_TABLE >> bits)).ravel()
    blocks = max((each.shape[1] for each in (scales, zeros) if each is not None), default=1)
    factors = (
        None if each is None else _in_panels(np.broadcast_to(each.astype(np.float32), (rows, blocks)))
        for each in (scales, zeros)
    )
    words = _in_panels(np.ascontiguousarray(in_bytes).view(np.uint32))
    return CodedMatrix(rows, columns, bits, columns // blocks, words.view(np.uint8), tables, *factors)


def _in_panels(rows: np.ndarray) -> np.ndarray:
    """[rows, items] as [panels][items][PANEL], flat."""
    padded = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0)])
    return padded.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2).ravel()
