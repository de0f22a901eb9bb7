"""Functions that differ only in their length, run as one model: pick the smallest that fits, pad, mask, and trim."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hlo.compile.input_analyses import InputAnalyses
from hlo.formats.inputs import Array, Arrays
from hlo.formats.program import Function, Program, Slot
from hlo.ir.analyses.inputs import MASK_VALUES
from hlo.ir.error import largest_error
from hlo.ir.tensors import ANY
from hlo.run.examples import random_inputs
from hlo.run.executable import Executable
from hloserve.model.errors import InputError

Axes = Mapping[str, tuple[int, ...]]  # Of each tensor, those that have the length.

_SAME_PROGRAM, _OTHER_PROGRAM = 1e-5, 0.05  # How far outputs may differ. The second has room for float16.


class Layout(NamedTuple):
    """The length of each bucket, and the axes of the inputs and outputs that have it."""

    lengths: dict[str, int]  # By function, shortest first.
    inputs: Axes
    outputs: Axes


class Mask(NamedTuple):
    """The input that hides padding, and the values that it holds for a token and for padding."""

    name: str
    token: float
    padding: float


def find_layout(functions: Sequence[Function]) -> Layout | None:
    """The functions as length buckets, or None unless all the sizes in which they differ are one number."""

    def form(function: Function) -> list[object]:
        slots = function.inputs + function.outputs
        return [len(function.inputs), *((each.name, each.type.dtype, len(each.type.shape)) for each in slots)]

    if len(functions) < 2 or any(form(each) != form(functions[0]) for each in functions):
        return None
    columns, sides = set(), []
    for slots in ([each.inputs for each in functions], [each.outputs for each in functions]):
        axes = {}
        for alike in zip(*slots, strict=True):
            sizes = list(zip(*(slot.type.shape for slot in alike), strict=True))
            axes[alike[0].name] = tuple(axis for axis, column in enumerate(sizes) if len(set(column)) > 1)
            columns |= {sizes[axis] for axis in axes[alike[0].name]}
        sides.append(axes)
    is_plain = all(slot.type.is_static and not slot.is_state for each in functions for slot in each.inputs)
    if not is_plain or len(columns) != 1 or len(set(lengths := columns.pop())) != len(functions):
        return None
    by_length = sorted(zip(lengths, (each.name for each in functions), strict=True))
    return Layout({name: length for length, name in by_length}, *sides) if any(sides[0].values()) else None


def program_layout(program: Program) -> Layout | None:
    """A program's functions as length buckets. One with an entry function has none: the others are its helpers."""
    return None if program.find_entry() else find_layout(list(program.functions.values()))


def flexible(slots: Sequence[Slot], axes: Axes) -> tuple[Slot, ...]:
    """The slots with any size allowed along the length's axes."""

    def opened(slot: Slot) -> Slot:
        shape = tuple(ANY if axis in axes[slot.name] else size for axis, size in enumerate(slot.type.shape))
        return replace(slot, type=slot.type._replace(shape=shape))

    return tuple(map(opened, slots))


class Buckets:
    """The compiled buckets of one model."""

    def __init__(self, layout: Layout, executables: Mapping[str, Executable]) -> None:
        self.layout = layout
        self.executables = {length: executables[name] for name, length in layout.lengths.items()}

    def fit(self, arrays: Arrays) -> tuple[Executable, dict[str, Array], int]:
        """The function to run, its inputs, and their length before padding. A mask that is left out hides nothing."""
        axes, mask = self.layout.inputs, self.mask
        lengths = {array.shape[axis] for name, array in arrays.items() for axis in axes[name]}
        if len(lengths) != 1:
            raise InputError(f"the inputs must have one length, not {sorted(lengths)}")
        if not 0 < (length := lengths.pop()) <= max(self.executables):
            raise InputError(f"the inputs have length {length}, and the module takes 1 to {max(self.executables)}")
        size = min(size for size in self.executables if size >= length)
        padded = {
            name: _pad(array, axes[name], size, mask.padding if mask and mask.name == name else 0)
            for name, array in arrays.items()
        }
        if mask and mask.name not in arrays:
            types = {slot.name: slot.type for slot in self.executables[size].function.inputs}
            # A batched request may have fewer rows than the function, and its mask must have as few.
            sizes = {
                key: own
                for name, array in arrays.items()
                for key, own in zip(enumerate(types[name].shape), array.shape, strict=True)
            }
            shape = [
                length if axis in axes[mask.name] else sizes.get((axis, own), own)
                for axis, own in enumerate(types[mask.name].shape)
            ]
            padded[mask.name] = _pad(
                np.full(shape, mask.token, types[mask.name].dtype), axes[mask.name], size, mask.padding
            )
        return self.executables[size], padded, length

    def trim(self, outputs: Arrays, length: int) -> dict[str, Array]:
        return {name: _trim(array, self.layout.outputs[name], length) for name, array in outputs.items()}

    @cached_property
    def mask(self) -> Mask | None:
        """The input that keeps the padding from changing the results. Each is tried, the graph's own masks first."""
        function = next(iter(self.executables.values())).function
        names = [slot.name for slot in function.inputs if self.layout.inputs[slot.name] and not slot.default]
        types = function.example()
        masks = [
            Mask(name, *values)
            for name in reversed(names)
            for values in MASK_VALUES
            if len(names) > 1 and (types[name].is_float or values.hidden >= 0)
        ]
        purposes = InputAnalyses(function).purposes() if masks else {}
        masks.sort(key=lambda mask: (purposes[mask.name].mask != mask[1:], "mask" not in mask.name))
        for mask in (None, *masks):
            if all(self._hides_padding(mask, *sizes) for sizes in pairwise(self.executables)):
                return mask
        raise InputError("padding changes its results: no input acts as a mask, or its functions are not one model")

    def _hides_padding(self, mask: Mask | None, length: int, size: int) -> bool:
        short, long = self.executables[length], self.executables[size]
        axes = self.layout.inputs
        types = {slot.name: slot.type for slot in short.function.inputs if not slot.default}
        arrays = random_inputs(types)
        if mask:
            arrays[mask.name] = np.full_like(arrays[mask.name], mask.token)

        def run_padded(filler: int) -> Arrays:
            fillers = dict.fromkeys(arrays, filler) | ({mask.name: mask.padding} if mask else {})
            padded = {name: _pad(array, axes[name], size, fillers[name]) for name, array in arrays.items()}
            return self.trim(long(padded).outputs, length)

        zeros = run_padded(0)
        is_finite = all(np.isfinite(np.asarray(each, np.complex128)).any() for each in zeros.values())
        return (
            is_finite
            and largest_error(run_padded(1), zeros) <= _SAME_PROGRAM
            and largest_error(short(arrays).outputs, zeros) <= _OTHER_PROGRAM
        )


def _pad(array: Array, axes: tuple[int, ...], size: int, value: float) -> Array:
    if not axes:
        return array
    padded = np.full([size if axis in axes else each for axis, each in enumerate(array.shape)], value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _trim(array: Array, axes: tuple[int, ...], length: int) -> np.ndarray:
    return np.asarray(array)[(*(slice(length if axis in axes else None) for axis in range(array.ndim)), ...)]
