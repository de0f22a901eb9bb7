"""Packs a weight that its module stores compressed, without loss and without expanding it.

The scales and zero points are peeled off the operations that expand it. What remains has few distinct values, however
the module gets them: from integers, from packed bits, or from a palette. Those become the kernel's tables.
"""

from typing import NamedTuple

import numpy as np

from hlo.compile.lowering.residents import Residents
from hlo.ir.graph import Value
from hlo.ir.views import scalar_of, view_of
from hloserve.model.weights.coded import TABLE_ROWS, CodedMatrix, pack_codes
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import PackedMatrix, pack_matrix

_LEAST_BLOCK = 8  # With a scale for fewer weights than this, the scales are as large as the weights.
_EXACT = (np.float32, np.int32)  # Types in which expanding a weight neither rounds nor wraps around.


class _Parts(NamedTuple):
    """A compressed weight as (levels - zeros) * scales, each in the weight's shape."""

    levels: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray


def pack_losslessly(residents: Residents, matrix: Value) -> CodedMatrix | PackedMatrix:
    parts = _Parts(*(each.reshape(len(each), -1) for each in _peel(residents, matrix)))
    if coded := _as_codes(parts):
        return coded
    dense = (parts.levels - parts.zeros) * parts.scales
    with np.errstate(over="ignore"):
        exact = (name for name in ("bfloat16", "float16") if (dense.astype(FORMATS[name].dtype) == dense).all())
        return pack_matrix(dense, FORMATS[next(exact, "float32")])


def _peel(residents: Residents, value: Value) -> _Parts:
    view = view_of(value)
    if view.base is not value:
        return _Parts(*(_read(each, value) for each in _peel(residents, view.base)))
    node = value.node
    if node and node.name == "concatenate":
        pieces = zip(*(_peel(residents, each) for each in node.operands), strict=True)
        return _Parts(*(np.concatenate(each, node.number("dimension")) for each in pieces))
    if node and node.name == "convert" and value.type.dtype == np.float32:
        return _peel(residents, node.operands[0])
    if node and node.name in ("add", "subtract", "multiply", "divide") and value.type.dtype in _EXACT:
        sides = {"add": (1, 0), "multiply": (1, 0), "subtract": (1,), "divide": (1,)}
        for side in sides[node.name] if value.type.is_float or node.name == "subtract" else ():
            other = node.operands[side]
            if view_of(other).is_broadcast or scalar_of(other) is not None:
                levels, zeros, scales = _peel(residents, node.operands[1 - side])
                term = residents.array(other).astype(np.float32, copy=False)
                if node.name in ("multiply", "divide"):
                    return _Parts(levels, zeros, scales * term if node.name == "multiply" else scales / term)
                if scales.all():
                    return _Parts(
                        levels, zeros - term / scales if node.name == "add" else zeros + term / scales, scales
                    )
    zeros, ones = (np.broadcast_to(np.float32(each), value.shape) for each in (0, 1))
    return _Parts(residents.array(value).astype(np.float32, copy=False), zeros, ones)


def _read(array: np.ndarray, value: Value) -> np.ndarray:
    return (
        view_of(value).read(array, value.shape) if any(array.strides) else np.broadcast_to(array.flat[0], value.shape)
    )


def _as_codes(parts: _Parts) -> CodedMatrix | None:
    levels, inputs = parts.levels, parts.levels.shape[1]
    changes = [np.flatnonzero((each[:, 1:] != each[:, :-1]).any(axis=0)) + 1 for each in parts[1:]]
    block = int(np.gcd.reduce([inputs, *np.concatenate(changes)]))
    if block < min(_LEAST_BLOCK, inputs):
        return None
    zeros, scales = (each[:, ::block] for each in parts[1:])
    groups = [levels[start : start + TABLE_ROWS] for start in range(0, len(levels), TABLE_ROWS)]
    tables = []
    for group in groups:
        tables.append(np.unique(group))
        if len(tables[-1]) > 256 or not np.isfinite(tables[-1]).all():
            return None
    entries, low, high = max(map(len, tables)), levels.min(), levels.max()
    if entries > 16 and high - low < 256 and not any((each % 1).any() for each in tables):  # Bytes need no table.
        shift = 0 if low >= -128 and high < 128 else low + 128
        codes, table, zeros = (levels - shift).astype(np.int8), None, zeros - shift
    else:
        codes = np.concatenate([_places(*each) for each in zip(tables, groups, strict=True)])
        table = np.stack([np.pad(each, (0, entries - len(each))) for each in tables])
    return pack_codes(codes, table, scales if (scales != 1).any() else None, zeros if zeros.any() else None)


def _places(table: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of each value in the table. In a short one, comparing with every entry beats a binary search."""
    if len(table) > 16:
        return np.searchsorted(table, values).astype(np.uint8)
    return sum((values >= entry for entry in table[1:]), np.zeros(values.shape, np.uint8))
