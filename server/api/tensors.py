"""Tensors as the Open Inference Protocol writes them, in JSON or as bytes."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from hlo.formats.inputs import Array
from hlo.formats.program import Slot
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError
from server.api.tensor_json import LongArray

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": jnp.dtype("bfloat16"),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


def on_the_wire(type: TensorType) -> TensorType:
    """The type that a tensor travels as. Complex numbers are pairs, and other types that the protocol lacks widen."""
    if type.dtype.kind == "c":
        return TensorType((*type.shape, 2), np.dtype(f"float{4 * type.dtype.itemsize}"))
    return type if type.dtype in _DATATYPES else type._replace(dtype=type.plain_dtype)


def describe(name: str, type: TensorType) -> dict[str, Any]:
    shape, dtype = on_the_wire(type)
    return {"name": name, "datatype": _DATATYPES[dtype], "shape": list(shape)}


def encode(array: Array, count: int) -> Iterator[np.ndarray]:
    """A tensor's values in flat arrays of `count` each, in the type that `describe` gives."""
    flat, dtype = np.ravel(np.asarray(array)), on_the_wire(TensorType(array.shape, array.dtype)).dtype
    for start in range(0, len(flat), count):
        values = flat[start : start + count]
        yield values.view(dtype) if flat.dtype.kind == "c" else values.astype(dtype, copy=False)


def decoding_bytes(slot: Slot, shape: tuple[int, ...], data: object) -> int:
    """The memory that `decode` takes. Text also needs room for its brackets and commas, to check its shape."""
    if not isinstance(data, LongArray):
        return len(data) if isinstance(data, memoryview) and slot.type.dtype == bool else 0
    return min(math.prod(shape), data.most_values) * on_the_wire(slot.type).dtype.itemsize + 2 * data.nbytes


def decode(slot: Slot, datatype: str, shape: tuple[int, ...], data: object) -> np.ndarray:
    """An input tensor from a request. `data` is bytes, JSON's flat or nested lists, or their text."""
    wire = on_the_wire(slot.type)
    if datatype != _DATATYPES[wire.dtype] or not wire.admits(shape):
        expected = describe(slot.name, slot.type)
        raise InputError(
            f"it is {datatype[:20]} {list(shape)}, but the model takes {expected['datatype']} {expected['shape']}"
        )
    count = math.prod(shape)
    if not isinstance(data, memoryview):
        flat, found = _numbers(data, wire, count)
        if found != count:
            raise InputError(f"its shape calls for {count} values, and it has {found}")
    elif len(data) == count * wire.dtype.itemsize:
        flat = np.frombuffer(data, np.uint8) != 0 if wire.dtype == bool else np.frombuffer(data, wire.dtype)
    else:
        raise InputError(f"its shape calls for {count * wire.dtype.itemsize} bytes, and it has {len(data)}")
    try:
        return flat.view(slot.type.dtype).reshape(shape[:-1]) if slot.type.dtype.kind == "c" else flat.reshape(shape)
    except ValueError as error:  # It is empty, and its other sizes are beyond NumPy.
        raise InputError("its shape is too large") from error


def _numbers(data: object, type: TensorType, count: int) -> tuple[np.ndarray, int]:
    """The values, if there are `count` of them, and how many there are."""
    try:
        if not isinstance(data, LongArray):
            return (flat := _converted(np.array(data, object).ravel().tolist(), type)), len(flat)
        flat, found = np.empty(min(count, data.most_values), type.dtype), 0
        for values in (_converted(items, type) for items in data.slices()):
            if (found := found + len(values)) <= count:
                flat[found - len(values) : found] = values
        return flat, found
    except (OverflowError, ValueError) as error:
        raise InputError(f"its data is not an array of {_DATATYPES[type.dtype]} values") from error


def _converted(items: list[Any], wanted: TensorType) -> np.ndarray:
    """JSON values as an array, if their types fit. NumPy by itself would take "5" and 5.5 for 5."""
    numbers = {int, float} if wanted.is_float else {int}
    if not set(map(type, items)) <= ({bool} if wanted.dtype == bool else numbers):
        raise ValueError
    with np.errstate(over="ignore"):
        return np.array(items, np.float64).astype(wanted.dtype) if wanted.is_float else np.array(items, wanted.dtype)
