"""One function on one device: its inputs checked, its weights resident, and its code compiled for each size."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import jax
import numpy as np
from jaxlib import lapack, xla_client
from jaxlib.mlir import ir

from hlo.compiler import compile_module, memory_needed, to_device
from hlo.program import Function, Slot, Weight, by_key
from hlo.run.checks import Check, Miss, judge
from hlo.run.obstacles import boundary_bytes, find_obstacle, memory_shortfall
from hlo.run.prepare import constants_module, prepare
from hlo.tensors import TensorType
from model.devices import device_memory, platform_of
from model.errors import InputError

MAX_COMPILED = 32  # Sizes of one function. The least recently used makes way.

Array = np.ndarray | jax.Array
Arrays = Mapping[str, Array]


def match_inputs(slots: Sequence[Slot], given: Arrays, unused: Iterable[str] = ()) -> dict[str, Array]:
    """By the slots' names. XLA compares only sizes in bytes, and computes nonsense from any other mistake."""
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


def require_inputs(slots: Sequence[Slot], arrays: Arrays) -> None:
    if missing := [slot for slot in slots if slot.name not in arrays and not slot.default]:
        raise InputError(f"no value is given for {listing(missing)}")


def listing(slots: Sequence[Slot]) -> str:
    shown = ", ".join(f"{slot.name} ({slot.type})" for slot in slots[:4]) or "none"
    return shown + f" and {len(slots) - 4} more" * (len(slots) > 4)


class Residence:
    """A program's weights on a device, each once, however many functions and sizes use it."""

    def __init__(self, device: jax.Device) -> None:
        self.device, self.memory = device, device_memory(device)
        self.arrays: dict[Hashable, jax.Array] = {}
        self.lock = Lock()

    def weight(self, weight: Weight) -> jax.Array:
        if weight not in self.arrays:
            # A copy, or a mapped file that someone rewrites would change the model while it is served.
            self.arrays[weight] = to_device(np.array(weight.read()), self.device)
        return self.arrays[weight]

    def constants(self, constants: Sequence[ir.Attribute]) -> list[jax.Array]:
        if new := [each for each in constants if each not in self.arrays]:
            values = compile_module(constants_module(new), self.device, quickly=True).execute([])
            self.arrays.update(zip(new, values, strict=True))
        return [self.arrays[each] for each in constants]


class _Compiled(NamedTuple):
    executable: xla_client.LoadedExecutable
    arguments: list[str | jax.Array]
    checks: list[Check]


class Result(NamedTuple):
    outputs: Arrays
    checks: int
    misses: list[Miss]


class Executable:
    def __init__(self, function: Function, residence: Residence) -> None:
        self.function, self._residence = function, residence
        self._compiled = lru_cache(MAX_COMPILED)(self._compile)

    def check(self, types: Mapping[str, TensorType] | None = None) -> None:
        """Refuses what cannot run, without compiling or loading anything."""
        types = types or self.function.example()
        lowered = self.function.lower(types)
        needed = sum(boundary_bytes(self.function, lowered, types).values())
        if obstacle := find_obstacle(lowered, self._residence.device) or memory_shortfall(
            needed, self._residence.memory
        ):
            raise InputError(obstacle)

    def warm_up(self) -> None:
        """Compiles now, if there is only one size."""
        if all(slot.type.is_static for slot in self.function.inputs):
            self._compiled(tuple(slot.type for slot in self.function.inputs))
        else:
            self.check()

    def __call__(self, given: Arrays) -> Result:
        function, residence = self.function, self._residence
        arrays = match_inputs(function.inputs, given, function.unused)
        require_inputs(function.inputs, arrays)
        shapes = {name: array.shape for name, array in arrays.items()}
        types = (
            each.type._replace(shape=shapes.get(each.name, (each.default or each).type.shape))
            for each in function.inputs
        )
        compiled = self._compiled(tuple(types))
        placed = {name: to_device(array, residence.device) for name, array in arrays.items()}
        placed |= {
            each.name: residence.weight(each.default)
            for each in function.inputs
            if each.default and each.name not in placed
        }
        arguments = [placed[each] if isinstance(each, str) else each for each in compiled.arguments]
        results = jax.block_until_ready(compiled.executable.execute(arguments))
        checked = [np.asarray(each) for each in results[len(function.outputs) :]]
        misses = [
            miss for each in zip(compiled.checks, checked[::2], checked[1::2], strict=True) if (miss := judge(*each))
        ]
        outputs = {slot.name: result for slot, result in zip(function.outputs, results, strict=False)}
        return Result(outputs, len(compiled.checks), misses)

    def _compile(self, input_types: tuple[TensorType, ...]) -> _Compiled:
        residence = self._residence
        types = {slot.name: type for slot, type in zip(self.function.inputs, input_types, strict=True)}
        with residence.lock:  # Functions share their module, and MLIR's bindings are not for several threads.
            self.check(types)
            module, arguments = self.function.lower(types)
            platforms, platform = module.exported.platforms if module.exported else (), platform_of(residence.device)
            choice = platforms.index(platform) if platform in platforms else 0
            prepared = prepare(
                module,
                [
                    types[each].shape if isinstance(each, str) else choice if each is None else each.type.shape
                    for each in arguments
                ],
            )
            if b"lapack_" in prepared.code:  # JAX binds these only as it lowers one, and XLA would call a null pointer.
                lapack.prepare_lapack_call("potrf_ffi", np.float32)
            executable = compile_module(prepared.code, residence.device)
            if shortfall := memory_shortfall(memory_needed(executable), residence.memory):
                raise InputError(shortfall)
            bound = [residence.weight(each) if isinstance(each, Weight) else each for each in arguments if each]
            return _Compiled(executable, bound + residence.constants(prepared.constants), prepared.checks)
