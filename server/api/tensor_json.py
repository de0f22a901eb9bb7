"""Long JSON arrays of numbers, read and written a slice at a time.

A JSON library holds the GIL until it has made every Python object, which for 60 MB would stall the event loop and the
engine for seconds. So long arrays are cut out of the document, and pydantic's parser gets them in slices.
"""

import math
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pydantic_core

from hloserve.model.errors import InputError

MAX_REST_BYTES = 2_000_000  # Of a document, apart from its long arrays.
SLICE_VALUES = 1 << 13  # They are written in under a millisecond.
_LONG_ARRAY = 256
_SLICE_BYTES = 1 << 16
_MAX_DEPTH = 64
_DATA_KEY = re.compile(rb'"data"\s*:\s*(?=\[)')
_BRACKETS_TO_SPACES = bytes.maketrans(b"[]", b"  ")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


@dataclass(frozen=True)
class LongArray:
    """The text of a flat or nested array that holds no string and no object."""

    document: bytearray
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @property
    def most_values(self) -> int:
        return self.nbytes // 2  # A digit and a comma.

    def slices(self) -> Iterator[list[object]]:
        """Yields its values in order, a slice at a time. Raises ValueError for bad JSON, or a ragged array."""
        structure, count, start = bytearray(), 0, self.start
        while start < self.end:
            comma = self.document.find(b",", start + _SLICE_BYTES, self.end)
            end = self.end if comma < 0 else comma
            text = self.document[start:end]
            values = pydantic_core.from_json(b"[" + text.translate(_BRACKETS_TO_SPACES) + b"]")
            structure += text.translate(None, _NOT_STRUCTURE) + (b"" if comma < 0 else b",")
            count, start = count + len(values), end + 1
            yield values
            let_others_run()
        if count != math.prod(_shape_of(structure)):
            raise ValueError("a value is missing")


def cut_out_arrays(document: bytearray, length: int) -> tuple[bytes, dict[str, LongArray]]:
    """The first `length` bytes with a unique string in place of each long `data` array, and the arrays by those."""
    rest, arrays, position = bytearray(), {}, 0
    while key := _DATA_KEY.search(document, position, min(length, position + MAX_REST_BYTES - len(rest))):
        # Such an array ends at the last bracket before the next key, or before the end of its object.
        start, limit = key.end(), length
        for stop in (b'"', b"}"):
            limit = found if (found := document.find(stop, start, limit)) >= 0 else limit
        end = document.rfind(b"]", start, limit) + 1
        rest += document[position:start]
        position = start
        if end - start >= _LONG_ARRAY:
            arrays[name := secrets.token_hex(16)] = LongArray(document, start, end)
            rest += f'"{name}"'.encode()
            position = end
    if len(rest) + length - position > MAX_REST_BYTES:
        raise InputError(f"apart from its arrays of numbers, the JSON is past the limit of {MAX_REST_BYTES:,} bytes")
    return bytes(rest + document[position:length]), arrays


def write_array(slices: Iterable[np.ndarray]) -> Iterator[bytes]:
    yield b"["
    for index, values in enumerate(slices):
        if index:
            yield b","
            let_others_run()
        yield pydantic_core.to_json(values.tolist())[1:-1]
    yield b"]"


def let_others_run() -> None:
    time.sleep(0)  # Otherwise a thread that wants the GIL waits 5 ms for it, each time.


def _shape_of(structure: bytearray) -> list[int]:
    """An array's shape, from its brackets and commas alone. Every row at each depth must repeat the first."""
    head = structure[: _MAX_DEPTH + 1]
    depth, row, shape = len(head) - len(head.lstrip(b"[")), bytearray(), []
    for level in range(1, depth + 1):
        rows = structure[depth - level : structure.find(b"]" * level) + level]
        shape.append((len(rows) - 1) // (len(row) + 1))
        if rows != b"[" + (row + b",") * (shape[-1] - 1) + row + b"]":
            raise ValueError("the array is ragged")
        row = rows
    if row != structure:
        raise ValueError("the brackets do not match")
    return shape[::-1]
