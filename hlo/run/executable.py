"""One function on one device, compiled for each size that it is called with."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

from hlo.compile.checks import Check, Miss, judge
from hlo.compile.options import Tuning
from hlo.compile.prepare import Prepared, prepare
from hlo.compile.tuner import Outcome, Tuned, tune
from hlo.compile.weight_store import WeightStore
from hlo.formats.inputs import Arrays, match_inputs, require_inputs
from hlo.formats.program import Function, Weight, check_ranges
from hlo.ir.from_mlir import from_mlir
from hlo.ir.tensors import TensorType
from hlo.ir.workarounds import compile_graph
from hlo.ir.xla import memory_needed, to_device
from hlo.run import budget
from hlo.run.indices import ValidIndices, index_ranges
from hlo.run.sizes import Size, Sizes
from hlo.run.support import boundary_bytes, memory_shortfall, why_unsupported
from hlo.run.working_set import run_bytes, tuning_bytes
from hloserve.model.devices import platform_of
from hloserve.model.errors import InputError, OutOfMemoryError
from hloserve.model.machine import return_freed_memory

logger = logging.getLogger("hloserve")


class _Compiled(NamedTuple):
    executable: xla_client.LoadedExecutable
    arguments: list[str | jax.Array]
    checks: list[Check]
    run_bytes: int
    tuning: Outcome | None = None

    @property
    def has_defaults(self) -> bool:
        """Whether the inputs' defaults are among its resident arguments, packed like any other weight."""
        return bool(self.tuning and self.tuning.is_tuned)


class Result(NamedTuple):
    """The outputs of one call, and how the module's own `check.*` operations came out."""

    outputs: Arrays
    checks: int
    misses: list[Miss]
    tuning: Outcome | None = None


class Executable:
    def __init__(self, function: Function, store: WeightStore, tuning: Tuning | None = None) -> None:
        self.function, self.store, self.tuning = function, store, tuning
        self.is_fully_compiled = False  # Whether no call can need another compilation, and so the weights' files.
        self._sizes: Sizes[_Compiled] = Sizes(store)

    def check(self, types: Mapping[str, TensorType] | None = None) -> None:
        """Refuses what cannot run, without compiling or loading anything."""
        types = types or self.function.example()
        lowered = self.function.lower(types)
        needed = sum(boundary_bytes(self.function, lowered, types).values())
        if reason := why_unsupported(lowered, self.store.device):
            raise InputError(reason)
        if shortfall := memory_shortfall(needed, self.store.memory):
            raise OutOfMemoryError(shortfall)

    def warm_up(self) -> None:
        """Compiles now, if there is only one size."""
        if all(slot.type.is_static for slot in self.function.inputs):
            self._compiled(Size(tuple(slot.type for slot in self.function.inputs)), is_starting=True)
            self.is_fully_compiled = not any(slot.default and not slot.is_state for slot in self.function.inputs)
        else:
            self.check()

    def index_ranges(self) -> dict[str, ValidIndices]:
        with self.store.lock:
            return index_ranges(self.function)

    def coarsest_float(self) -> np.dtype:
        """The coarsest floating-point type among its values."""
        graph = from_mlir(self.function.lower(self.function.example()).module)
        return min(graph.float_types(), key=lambda dtype: jnp.finfo(dtype).nmant, default=np.dtype(np.float32))

    def __call__(self, given: Arrays) -> Result:
        function, store = self.function, self.store
        arrays = match_inputs(function.inputs, given, function.unused)
        require_inputs(function.inputs, arrays)
        compiled = self._compiled_for(arrays)
        with budget.HOST.claim(compiled.run_bytes, "a run at this size"):
            placed = {name: to_device(array, store.device) for name, array in arrays.items()}
            placed |= {
                each.name: store.weight(each.default)
                for each in function.inputs
                if each.default and each.name not in placed and (each.is_state or not compiled.has_defaults)
            }
            arguments = [placed[each] if isinstance(each, str) else each for each in compiled.arguments]
            results = jax.block_until_ready(compiled.executable.execute(arguments))
        checked = [np.asarray(each) for each in results[len(function.outputs) :]]
        misses = [
            miss for each in zip(compiled.checks, checked[::2], checked[1::2], strict=True) if (miss := judge(*each))
        ]
        outputs = {slot.name: result for slot, result in zip(function.outputs, results, strict=False)}
        return Result(outputs, len(compiled.checks), misses, compiled.tuning)

    def compiled_text(self, arrays: Arrays) -> str:
        """XLA's optimised HLO for these inputs."""
        return self._compiled_for(arrays).executable.hlo_modules()[0].to_string()

    def _compiled_for(self, arrays: Arrays) -> _Compiled:
        slots, shapes = self.function.inputs, {name: array.shape for name, array in arrays.items()}
        types = (each.type._replace(shape=shapes.get(each.name, (each.default or each).type.shape)) for each in slots)
        replaced = (each.name for each in slots if each.default and not each.is_state and each.name in arrays)
        return self._compiled(Size(tuple(types), frozenset(replaced if self.tuning else ())))

    def _compiled(self, size: Size, *, is_starting: bool = False) -> _Compiled:
        if compiled := self._sizes.find(size):
            return compiled
        with self.store.lock:  # Functions share their module, and MLIR's bindings are not for several threads.
            if not (compiled := self._sizes.find(size)):  # Another thread may have compiled it in the meantime.
                compiled = self._compile(size, is_starting)
                self._sizes.add(size, compiled, compiled.arguments)
        return compiled

    def _compile(self, size: Size, is_starting: bool) -> _Compiled:
        store, device = self.store, self.store.device
        types = {slot.name: type for slot, type in zip(self.function.inputs, size.types, strict=True)}
        check_ranges(types, self.function.ranges)
        self.check(types)
        passed = (x for x in self.function.inputs if not x.default or x.is_state or x.name in size.replaced_defaults)
        inputs = [types[slot.name] for slot in passed]
        lowered = self.function.lower(types)
        prepared = cache(lambda: prepare(lowered.module, lowered.sizes(types, platform_of(device))))
        # A start has no request to make room for, and from the disk cache it need not read the graph.
        needed = tuning_bytes(prepared().graph, inputs, device) if self.tuning and not is_starting else 0
        tuned = self._tune(types, size.replaced_defaults, prepared, needed)
        if tuned and tuned.executable:
            needed = run_bytes(tuned.executable, inputs, device)
            return _Compiled(tuned.executable, list(tuned.arguments), [], needed, tuned.outcome)
        graph, constants, checks = prepared()
        executable = compile_graph(graph, device)
        if shortfall := memory_shortfall(memory_needed(executable), store.memory):
            raise OutOfMemoryError(shortfall)
        weights = {each for each in lowered.arguments if isinstance(each, Weight)}
        with budget.HOST.claim(store.host_bytes_to_load([*weights, *constants]), "loading its weights"):
            bound = [store.weight(each) if isinstance(each, Weight) else each for each in lowered.arguments if each]
            arguments = bound + store.constants(constants)
        needed = run_bytes(executable, inputs, device)
        return _Compiled(executable, arguments, checks, needed, tuned.outcome if tuned else None)

    def _tune(
        self,
        types: Mapping[str, TensorType],
        replaced_defaults: frozenset[str],
        prepared: Callable[[], Prepared],
        needed: int,
    ) -> Tuned | None:
        """Tunes it if there is room for the `needed` bytes. A run alone may need far fewer."""
        if not self.tuning:
            return None
        try:
            with budget.HOST.claim(needed, "tuning it at this size"):
                tuned = tune(self.function, types, replaced_defaults, prepared, self.store, self.tuning)
                if needed >= budget.SMALL_BYTES and not tuned.outcome.is_cached:
                    return_freed_memory()  # The comparison's arrays are held in cycles.
        except OutOfMemoryError as error:
            logger.warning("%s runs as it is written: %s", self.function.name, error)
            return Tuned(Outcome(False, str(error)))
        return tuned
