"""The values of constants: written in the program, or kept in its weight file."""

import math
import struct
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from hlo.formats.coreml.mil import Blob, Literal, Type
from hlo.formats.program import Weight, unless_changed
from hlo.ir.tensors import TensorType
from hloserve.checkpoints.files import reading
from hloserve.model.errors import InputError


class _Element(NamedTuple):
    dtype: str  # Once it is unpacked.
    bits: int
    code: int | None  # BlobDataType in coremltools.


_ELEMENTS = {
    "bool": _Element("bool", 8, None),
    "fp16": _Element("float16", 16, 1),
    "fp32": _Element("float32", 32, 2),
    "int4": _Element("int8", 4, 8),
    "int8": _Element("int8", 8, 4),
    "int16": _Element("int16", 16, 6),
    "int32": _Element("int32", 32, 14),
    "uint16": _Element("uint16", 16, 7),
    "uint32": _Element("uint32", 32, 15),
    **{f"uint{bits}": _Element("uint8", bits, code) for bits, code in {1: 9, 2: 10, 3: 12, 4: 11, 6: 13, 8: 3}.items()},
}
# At a blob's offset: a sentinel, its type, its size in bytes, and where its data is.
_RECORD = struct.Struct("<IIQQ")
_SENTINEL = 0xDEADBEEF
_WORDS = {"true": True, "false": False}


def tensor_type(type: Type) -> TensorType:
    if type.element not in _ELEMENTS:
        raise InputError(f"values of type {type.element} are not supported")
    return TensorType(type.shape, np.dtype(_ELEMENTS[type.element].dtype))


def written_value(literal: Literal) -> np.ndarray | str:
    if literal.type.element == "string":
        return str(literal.value).strip('"')
    shape, dtype = tensor_type(literal.type)
    try:
        tokens = np.array(literal.value, object).ravel()
        numbers = [
            _WORDS[each] if each in _WORDS else float.fromhex(each) if "x" in each else float(each) for each in tokens
        ]
        with np.errstate(all="raise", under="ignore"):
            return np.array(numbers).astype(dtype).reshape(shape)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"the value is not a {literal.type.element}{list(shape)}") from error


def stored_weight(type: Type, blob: Blob, folder: Path) -> Weight:
    """A weight in the program's weight file. Elements of less than a byte stay packed."""
    name = PurePosixPath(blob.path)
    if name.parts[:1] != ("@model_path",) or ".." in name.parts or "\0" in blob.path or len(blob.path) > 200:
        raise InputError(f"{blob.path[:80]!r} is not inside the model's folder")
    file, stored, bits = folder.joinpath(*name.parts[1:]), tensor_type(type), _ELEMENTS[type.element].bits
    if not stored.is_static:
        raise InputError("a weight must have a fixed size")
    if bits < 8:
        stored = TensorType((-(-stored.size * bits // 8),), np.dtype(np.uint8))
    key, read = (blob, type), partial(_read, file, blob.offset, type, stored)
    if not file.exists():
        return Weight(key, stored, read, f"its weights, {file}, are missing; name the whole .mlmodelc folder")
    read()  # Only its record, so that a damaged file is refused at once.
    return Weight(key, stored, unless_changed(file, read), is_file=True)


def _read(file: Path, offset: int, type: Type, stored: TensorType) -> np.ndarray:
    with reading(file):
        data = np.memmap(file, mode="r")
        if not 0 <= offset <= len(data) - _RECORD.size:
            raise InputError(f"it ends before offset {offset}; is it cut off?")
        sentinel, code, size, start = _RECORD.unpack_from(data.data, offset)
        if (sentinel, code, size) != (_SENTINEL, _ELEMENTS[type.element].code, stored.nbytes):
            raise InputError(f"it has no {type.element}{list(type.shape)} at offset {offset}; is it another model's?")
        if start + size > len(data):
            raise InputError(f"it ends inside the weight at offset {offset}; is it cut off?")
        return np.asarray(data[start : start + size]).view(stored.dtype).reshape(stored.shape)


def unpack(stored: Any, type: Type) -> Any:
    """Expands elements of less than a byte. They follow each other from the lowest bit of the first byte."""
    bits, count = _ELEMENTS[type.element].bits, math.prod(type.shape)
    if bits >= 8:
        return stored
    step = math.gcd(bits, 8)
    codes = (stored[:, None] >> np.arange(0, 8, step, dtype=np.uint8) & 2**step - 1).reshape(-1)[: count * bits // step]
    if step < bits:  # They straddle bytes.
        codes = (codes.reshape(count, -1) << np.arange(0, bits, step, dtype=np.uint8)).sum(axis=1, dtype=np.uint8)
    if type.element == "int4":
        codes = (codes ^ 8).astype(np.int8) - 8
    return codes.reshape(type.shape)
