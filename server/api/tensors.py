"""Tensors as the Open Inference Protocol writes them, in JSON or as bytes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from hlo.formats.inputs import Array
from hlo.formats.program import Slot
from hlo.ir.tensors import TensorType
from model.errors import InputError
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


def encode(array: Array) -> np.ndarray:
    """A tensor's values as a flat array, in the type that `describe` gives."""
    flat, dtype = np.ravel(np.asarray(array)), on_the_wire(TensorType(array.shape, array.dtype)).dtype
    return flat.view(dtype) if flat.dtype.kind == "c" else flat.astype(dtype, copy=False)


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
        flat = _numbers(data, wire)
        if len(flat) != count:
            raise InputError(f"its shape calls for {count} values, and it has {len(flat)}")
    elif len(data) == count * wire.dtype.itemsize:
        flat = np.frombuffer(data, np.uint8) != 0 if wire.dtype == bool else np.frombuffer(data, wire.dtype)
    else:
        raise InputError(f"its shape calls for {count * wire.dtype.itemsize} bytes, and it has {len(data)}")
    try:
        return flat.view(slot.type.dtype).reshape(shape[:-1]) if slot.type.dtype.kind == "c" else flat.reshape(shape)
    except ValueError as error:  # It is empty, and its other sizes are beyond NumPy.
        raise InputError("its shape is too large") from error


def _numbers(data: object, type: TensorType) -> np.ndarray:
    try:
        slices = data.slices() if isinstance(data, LongArray) else [np.array(data, object).ravel().tolist()]
        return np.concatenate([_converted(items, type) for items in slices])
    except (OverflowError, ValueError) as error:
        raise InputError(f"its data is not an array of {_DATATYPES[type.dtype]} values") from error


def _converted(items: list[Any], wanted: TensorType) -> np.ndarray:
    """JSON values as an array, if their types fit. NumPy by itself would take "5" and 5.5 for 5."""
    numbers = {int, float} if wanted.is_float else {int}
    if not set(map(type, items)) <= ({bool} if wanted.dtype == bool else numbers):
        raise ValueError
    with np.errstate(over="ignore"):
        return np.array(items, np.float64).astype(wanted.dtype) if wanted.is_float else np.array(items, wanted.dtype)
