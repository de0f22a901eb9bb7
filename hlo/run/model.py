"""What a caller runs: one function, or a set of length buckets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from hlo.compile.options import Tuning
from hlo.compile.weight_inputs import weight_inputs
from hlo.compile.weight_store import WeightStore
from hlo.formats.inputs import Arrays, match_inputs, require_inputs
from hlo.formats.program import Function, Program, Slot, Weight, by_key
from hlo.ir.tensors import TensorType
from hlo.run.buckets import Buckets, find_layout, flexible, program_layout
from hlo.run.executable import Executable, Result
from hloserve.model.devices import platform_of
from hloserve.model.errors import InputError


class Job(NamedTuple):
    """A call that is ready to run: its function, its padded inputs, and what trims its outputs."""

    executable: Executable
    arrays: Arrays
    finish: Callable[[Arrays], Arrays]


def entry_functions(program: Program, name: str | None = None) -> list[Function]:
    return list(program.functions.values()) if not name and program_layout(program) else [program.function(name)]


class Model:
    """One function, or several length buckets behind one signature."""

    def __init__(self, executables: Sequence[Executable]) -> None:
        self.executables, functions = executables, [each.function for each in executables]
        self.inputs, self.outputs, self.unused = functions[0].inputs, functions[0].outputs, functions[0].unused
        self.buckets = None
        if layout := find_layout(functions):
            self.buckets = Buckets(layout, {each.function.name: each for each in self.executables})
            self.inputs, self.outputs = flexible(self.inputs, layout.inputs), flexible(self.outputs, layout.outputs)

    def warm_up(self) -> None:
        for executable in self.executables:
            executable.warm_up()
        self.required()

    def required(self) -> list[Slot]:
        mask = self.buckets and self.buckets.mask
        return [slot for slot in self.inputs if not slot.default and not (mask and mask.name == slot.name)]

    def job(self, arrays: Arrays) -> Job:
        """The call for these inputs, which `match_inputs` must have accepted."""
        require_inputs(self.required(), arrays)
        if not self.buckets:
            return Job(self.executables[0], arrays, lambda outputs: outputs)
        executable, padded, length = self.buckets.fit(arrays)
        return Job(executable, padded, partial(self.buckets.trim, length=length))

    def __call__(self, given: Arrays) -> Result:
        executable, arrays, finish = self.job(match_inputs(self.inputs, given, self.unused))
        result = executable(arrays)
        return result._replace(outputs=finish(result.outputs))


def load_model(program: Program, device: jax.Device, name: str | None = None, tuning: Tuning | None = None) -> Model:
    """The model of a program's function. One that cannot run is refused, but nothing is compiled yet."""
    store = WeightStore(device)
    model = Model([Executable(each, store, tuning) for each in entry_functions(program, name)])
    for executable in model.executables:
        executable.check()
    return model


def with_resident_weights(model: Model, arrays: Arrays) -> tuple[Model, Arrays]:
    """The same model with those of these inputs that are weights resident, and the inputs that remain."""
    first = model.job(arrays)
    function, store = first.executable.function, first.executable.store
    types = function.example() | {name: TensorType(each.shape, each.dtype) for name, each in first.arrays.items()}
    if not (names := weight_inputs(function, types, platform_of(store.device)) & arrays.keys()):
        return model, arrays
    weights = {name: np.asarray(arrays[name]) for name in names}
    functions = with_fixed_inputs([each.function for each in model.executables], weights)
    remaining = {name: each for name, each in arrays.items() if name not in names}
    return Model([Executable(each, store, first.executable.tuning) for each in functions]), remaining


def with_fixed_inputs(functions: Sequence[Function], arrays: Mapping[str, np.ndarray]) -> list[Function]:
    """The functions with these inputs as resident defaults, which callers need not pass."""
    weights: dict[tuple[str, np.dtype], Weight] = {}
    fixed, used = [], set()
    for function in functions:
        own = {key: slot for key, slot in by_key(function.inputs).items() if key in arrays}
        matched = match_inputs(function.inputs, {key: arrays[key] for key in own})
        defaults = {
            slot.name: weights.setdefault((key, slot.type.dtype), Weight.of(np.asarray(matched[slot.name])))
            for key, slot in own.items()
        }
        fixed.append(function.with_defaults(defaults))
        used |= own.keys() | function.unused
    if unknown := arrays.keys() - used:
        raise InputError(f"there is no input named {min(unknown)}")
    return fixed
