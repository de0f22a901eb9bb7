"""Checks the arrays that a caller gives against the inputs that a function takes."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from hlo.formats.program import Function, Slot, by_key
from hlo.ir.tensors import TensorType
from hloserve.model.errors import InputError

Array = np.ndarray | jax.Array
Arrays = Mapping[str, Array]


def match_inputs(slots: Sequence[Slot], given: Arrays, unused: Iterable[str] = ()) -> dict[str, Array]:
    """The given arrays by their inputs' names, with their types and shapes checked.

    XLA itself compares only sizes in bytes, and computes nonsense from any other mistake.
    """
    known = by_key(slots)
    arrays: dict[str, Array] = {}
    for key, array in given.items():
        if not (slot := known.get(key)):
            if key in unused:
                continue
            raise InputError(f"there is no input named {key[:80]}; the module takes {listing(slots)}")
        if slot.name in arrays:
            raise InputError(f"{slot.name} is given twice, once as {slot.place}")
        if slot.type.dtype != slot.type.plain_dtype and array.dtype == f"V{slot.type.dtype.itemsize}":
            array = array.view(slot.type.dtype)  # NumPy saves the types that it does not know as bare bytes.
        if array.dtype not in (slot.type.dtype, slot.type.plain_dtype) or not slot.type.admits(array.shape):
            raise InputError(f"{key} is {TensorType(array.shape, array.dtype)}, but the module takes {slot.type}")
        arrays[slot.name] = array if array.dtype == slot.type.dtype else array.astype(slot.type.dtype)
        if slot.type.is_integer and array.dtype != slot.type.dtype and (arrays[slot.name] != array).any():
            raise InputError(f"{key} has values that do not fit in {slot.type.dtype}")
    return arrays


def by_located_names(function: Function, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays, with each key that is JAX's own name for an argument replaced by that input's name."""
    if given.keys() <= by_key(function.inputs).keys() | function.unused:
        return dict(given)
    lowered = function.lower(function.example())
    pairs = zip(lowered.located_names(), lowered.arguments, strict=True)
    names = {located: name for located, name in pairs if located and isinstance(name, str)}
    names |= {key: key for key in by_key(function.inputs)}
    arrays = {names.get(key, key): array for key, array in given.items()}
    if len(arrays) < len(given):
        raise InputError("an input is given twice, once by its place and once by its name")
    # The name of an argument that JAX dropped is gone with it, so only their number is known.
    unknown = arrays.keys() - names.values() - function.unused
    are_dropped = len(unknown) <= len(function.unused) and len(arrays) - len(unknown) >= len(function.inputs)
    return {key: array for key, array in arrays.items() if not (are_dropped and key in unknown)}


def require_inputs(slots: Sequence[Slot], arrays: Arrays) -> None:
    if missing := [slot for slot in slots if slot.name not in arrays and not slot.default]:
        raise InputError(f"no value is given for {listing(missing)}")


def listing(slots: Sequence[Slot]) -> str:
    shown = ", ".join(f"{slot.name} ({slot.type})" for slot in slots[:4]) or "none"
    return f"{shown} and {len(slots) - 4} more" if len(slots) > 4 else shown
