"""Reads a GGUF file's metadata and tensor directory.

The `gguf` package's reader makes an array for every token and merge, which takes seconds for a vocabulary.
"""

import contextlib
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUFValueType as Type

from hloserve.model.errors import InputError
from hloserve.model.spec import Shape

MAGIC = b"GGUF"
_CODES = {
    Type.UINT8: "B",
    Type.INT8: "b",
    Type.UINT16: "H",
    Type.INT16: "h",
    Type.UINT32: "I",
    Type.INT32: "i",
    Type.UINT64: "Q",
    Type.INT64: "q",
    Type.FLOAT32: "f",
    Type.FLOAT64: "d",
    Type.BOOL: "?",
}


class Entry(NamedTuple):
    name: str
    shape: Shape
    type: int
    offset: int  # From the start of the file.


def read_header(path: Path) -> tuple[dict[str, Any], list[Entry]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.read(4) != MAGIC:
            raise InputError("this is not a GGUF file")
        (version,) = _numbers(data, "I")
        if version not in (2, 3):
            raise InputError(f"GGUF version {version} is not read; versions 2 and 3 are, in little-endian order")
        tensors, keys = _numbers(data, "Q", 2)
        metadata = {_string(data): _value(data, *_numbers(data, "I")) for _ in range(keys)}
        entries = [
            Entry(
                _string(data),
                _numbers(data, "Q", *_numbers(data, "I"))[::-1],
                *_numbers(data, "I"),
                *_numbers(data, "Q"),
            )
            for _ in range(tensors)
        ]
        start = data.tell() + -data.tell() % metadata.get("general.alignment", 32)
    return metadata, [entry._replace(offset=start + entry.offset) for entry in entries]


def first_value(start: bytes, key: str) -> Any:
    """A key's value from the first bytes of a file, or None if they do not reach it."""
    if not start.startswith(MAGIC):
        return None
    with mmap.mmap(-1, len(start)) as data, contextlib.suppress(EOFError, KeyError, ValueError):
        data[:] = start
        *_, keys = _numbers(data, "Q", 3)  # The magic and the version together, then the two counts.
        for _ in range(keys):
            name, value = _string(data), _value(data, *_numbers(data, "I"))
            if name == key:
                return value
    return None


def _take(data: mmap.mmap, size: int) -> bytes:
    if size > len(data) - data.tell():
        raise EOFError("it ends inside its header")
    return data.read(size)


def _numbers(data: mmap.mmap, code: str, count: int = 1) -> tuple[Any, ...]:
    return struct.unpack(f"<{count}{code}", _take(data, count * struct.calcsize(f"<{code}")))


def _string(data: mmap.mmap) -> str:
    return _take(data, int.from_bytes(_take(data, 8), "little")).decode(errors="replace")


def _strings(data: mmap.mmap, count: int) -> list[str]:
    """Reads `count` strings without `_string`'s calls: a vocabulary and its merges are up to 500,000 of them."""
    strings, size, end = [], len(data), data.tell()
    for _ in range(count):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        if end > size:
            raise EOFError("it ends inside its header")
        strings.append(data[start:end].decode(errors="replace"))
    data.seek(end)
    return strings


def _value(data: mmap.mmap, type: int) -> Any:
    if type == Type.STRING:
        return _string(data)
    if type != Type.ARRAY:
        return _numbers(data, _CODES[Type(type)])[0]
    (item,), (count,) = _numbers(data, "I"), _numbers(data, "Q")
    if item == Type.STRING:
        return _strings(data, count)
    return list(_numbers(data, _CODES[item], count)) if item in _CODES else [_value(data, item) for _ in range(count)]
