"""What every source of modules is read into: functions with named inputs and outputs, and the weights they share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hlo.ir.module import Module
from hlo.ir.operations import line_of
from hlo.ir.tensors import ANY, TensorType
from hloserve.checkpoints.files import reading
from hloserve.model.errors import InputError

if TYPE_CHECKING:
    from hloserve.checkpoints.checkpoint import StoredTensor

_EXAMPLE_SIZE = 8


@dataclass(frozen=True)
class Weight:
    """A tensor that comes with a program, read on demand. Two with equal keys are the same weight."""

    key: Hashable
    type: TensorType = field(compare=False)
    read: Callable[[], np.ndarray] = field(compare=False)
    missing: str | None = field(default=None, compare=False)  # Why it cannot be read.
    blocks: "StoredTensor | None" = field(default=None, compare=False)  # The same values, still quantised.
    bits: int = field(default=32, compare=False)  # Of precision, if it was compressed.
    label: str = field(default="", compare=False)  # What its exporter called it.
    parts: tuple["Weight", ...] = field(default=(), compare=False)  # Its codes and its scales, if it has its own.
    is_file: bool = field(default=False, compare=False)  # Whether `read` maps a file of the program's.

    @classmethod
    def of(cls, array: np.ndarray) -> "Weight":
        return cls(object(), TensorType(array.shape, array.dtype), lambda: array)

    @classmethod
    def zeros(cls, type: TensorType) -> "Weight":
        return cls(type, type, lambda: np.zeros(*type))


def unless_changed(file: Path, read: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """Wraps `read` so that it fails if the file changes from now on. What is loaded is then what was verified."""

    def version() -> tuple[int, ...]:
        with reading(file):
            status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read_unchanged() -> np.ndarray:
        if version() != opened:
            raise InputError(f"{file} has changed since it was opened")
        return read()

    opened = version()
    return read_unchanged


@dataclass(frozen=True)
class Slot:
    """An input or an output of a function. Callers may use its name or its place."""

    name: str
    place: str  # Such as input_0.
    type: TensorType
    default: Weight | None = None
    is_state: bool = False  # An input that each call replaces with the output of the same name.


def by_key(slots: Sequence[Slot]) -> dict[str, Slot]:
    """The slots by both their names and their places. A name wins, since Keras calls its first input input_1."""
    return {slot.place: slot for slot in slots} | {slot.name: slot for slot in slots}


class Lowered(NamedTuple):
    """A function as a module, with what to pass for each of its arguments."""

    module: Module
    # For each tensor that its entry function takes: the name of an input, a weight, or None for the platform's index.
    arguments: Sequence[str | Weight | None]

    def located_names(self) -> list[str]:
        """The name that each argument's location gives it, such as JAX's params['w'], or else an empty one."""
        names = self.module.argument_names(line_of(self.module.entry().location))
        return names if len(names) == len(self.arguments) else [""] * len(self.arguments)

    def sizes(self, types: Mapping[str, TensorType], platform: str) -> list[tuple[int, ...] | int]:
        """Each argument's shape, or the platform's index, as `specialise` takes them."""
        platforms = self.module.platforms

        def size(argument: str | Weight | None) -> tuple[int, ...] | int:
            if argument is None:
                return platforms.index(platform) if platform in platforms else 0
            return types[argument].shape if isinstance(argument, str) else argument.type.shape

        return list(map(size, self.arguments))


class ZeroWeight(NamedTuple):
    """A bias that a converter added, and that is left out of a dump because it should be zero."""

    name: str
    line: int
    weight: Weight


class Carried(NamedTuple):
    """A result that the program itself makes an argument of its next call."""

    result: int
    argument: int
    line: int


@dataclass(frozen=True)
class Dump:
    """A function as the verifier needs it: its module, and the values of the arguments that come with it."""

    module: Module
    weights: Mapping[int, Weight]  # By the index of the argument.
    start: int = 0  # The first token's position, where no argument gives it.
    zeros: Sequence[ZeroWeight] = ()  # Biases that were left out.
    remarks: Sequence[str] = ()  # How else it differs from the function.
    carried: Sequence[Carried] = ()
    shapes: Sequence[tuple[int, ...]] = ()  # Of the arguments, where the module leaves sizes open.


@dataclass(frozen=True)
class Function:
    """One function of a program, which can be lowered to StableHLO for given input types."""

    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    lower: Callable[[Mapping[str, TensorType]], Lowered]  # For inputs of these types.
    unused: frozenset[str] = frozenset()  # Inputs that the exporter dropped. Callers may still pass them.
    usual_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    ranges: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)  # Each size's least, and most or ANY.
    own_dump: Callable[..., Dump] | None = None  # It may be given the number of tokens, where that is flexible.
    weights: tuple[Weight, ...] = ()  # Those that come with it.

    def example(self, batch: int = _EXAMPLE_SIZE, slots: int = _EXAMPLE_SIZE) -> dict[str, TensorType]:
        """Plausible types for the inputs, with every size fixed. `slots` is for a float's later axes, as a cache's."""

        def shape(type: TensorType) -> tuple[int, ...]:
            first = batch if len(type.shape) > 1 else _EXAMPLE_SIZE
            sizes = [first, *[slots if type.is_float else _EXAMPLE_SIZE] * len(type.shape)]
            return tuple(size if own == ANY else own for own, size in zip(type.shape, sizes, strict=False))

        return {
            slot.name: slot.type._replace(shape=self.usual_shapes.get(slot.name) or shape(slot.type))
            for slot in self.inputs
        }

    def dump(self, types: Mapping[str, TensorType]) -> Dump:
        if self.own_dump:
            return self.own_dump()
        module, arguments = lowered = self.lower(types)
        weights = {index: each for index, each in enumerate(arguments) if isinstance(each, Weight)}
        return Dump(module, weights, shapes=[() if isinstance(x, int) else x for x in lowered.sizes(types, "cpu")])

    def with_defaults(self, defaults: Mapping[str, Weight]) -> "Function":
        inputs = (replace(slot, default=defaults.get(slot.name, slot.default)) for slot in self.inputs)
        return replace(self, inputs=tuple(inputs))


def check_ranges(types: Mapping[str, TensorType], ranges: Mapping[str, Sequence[tuple[int, ...]]]) -> None:
    """Raises InputError if an input has a size outside those that `Function.ranges` declares."""
    for name, type in types.items():
        for size, (least, most) in zip(type.shape, ranges.get(name, ()), strict=False):
            if size < least or size > most >= 0:
                allowed = f"{least} or more" if most == ANY else f"{least} to {most}"
                raise InputError(f"{name} has a size of {size}, outside the program's range of {allowed}")


@dataclass(frozen=True)
class Program:
    """All that one file or folder holds."""

    path: Path
    form: str
    functions: Mapping[str, Function]
    default: str | None = None  # The entry function, if there are several and none is main.
    companions: tuple[str, ...] = ()  # Other functions that must be the same model.
    exported_from: str | None = None  # The model as the user named it, if `path` is its bundle in the disk cache.

    @property
    def source(self) -> str:
        """What the user knows it as."""
        return self.exported_from or str(self.path)

    @property
    def name(self) -> str:
        path = self.path.absolute() if self.path.name not in ("", "..") else self.path.resolve()
        name = path.name.removesuffix(".mlmodelc") if path.is_dir() else path.stem
        return name.removesuffix(".mlir")

    def find_entry(self) -> Function | None:
        only = next(iter(self.functions)) if len(self.functions) == 1 else "main"
        return self.functions.get(self.default or only)

    def with_function(self, function: Function) -> "Program":
        """The program with this function in place of the one of its name."""
        return replace(self, functions={**self.functions, function.name: function})

    def only(self, name: str) -> "Program":
        """The program with only this function."""
        return replace(self, functions={name: self.function(name)}, default=name, companions=())

    def function(self, name: str | None = None) -> Function:
        found = self.functions.get(name) if name else self.find_entry()
        if found:
            return found
        raise InputError(f"{self.path} has no function named {name or 'main'}, but {', '.join(self.functions)}")
