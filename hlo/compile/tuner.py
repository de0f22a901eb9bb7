"""Tunes one function at one size: rewrite, pack, compile, compare with the original, and remember the outcome."""

import json
import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxlib import xla_client

from hlo.compile.cache import MAX_BYTES, Cache, as_array, describe_target
from hlo.compile.coverage import measure_coverage
from hlo.compile.digest import digest
from hlo.compile.lowering.arguments import Held, Parts
from hlo.compile.lowering.lower import lower
from hlo.compile.lowering.quantise import quantise
from hlo.compile.lowering.residents import Residents, Source
from hlo.compile.options import Tuning
from hlo.compile.prepare import Prepared
from hlo.compile.reference import Outputs, Reference
from hlo.compile.rewriter import Rewriter, has_kernels, resident_arguments, why_too_large, why_untunable
from hlo.compile.weight_store import WeightStore
from hlo.formats.program import Function, Weight
from hlo.ir.graph import Graph, Node
from hlo.ir.tensors import TensorType
from hlo.ir.workarounds import compile_graph
from hlo.ir.xla import first_line, load_executable, memory_needed, to_device
from hloserve.model import machine
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.machine import out_of_memory

logger = logging.getLogger("hloserve")

_MOSTLY_OURS = 0.9  # With this share of the FLOPs in our kernels, XLA's threads would only take cores from ours.


@dataclass(frozen=True)
class Outcome:
    """What tuning did, with the field names of `run --json`. Errors are against the original, on random inputs."""

    is_tuned: bool
    reason: str | None = None  # Why it is not tuned, or not quantised.
    rewrite_at_fault: str | None = None
    tuned_share: float = 0.0  # Of the FLOPs.
    error: float | None = None  # Before any quantising.
    quant: str | None = None
    quant_error: float | None = None  # The largest difference, and
    quant_rms_error: float | None = None  # the typical one.
    is_cached: bool = False


class Tuned(NamedTuple):
    outcome: Outcome
    executable: xla_client.LoadedExecutable | None = None
    arguments: Sequence[str | jax.Array] = ()  # Each is the name of an input, or resident.


class _Build(NamedTuple):
    """A compiled rewriting of the function, with the arrays that were computed for it at load."""

    executable: xla_client.LoadedExecutable
    arguments: list[int | Held]
    held: dict[str, Parts]
    serialised: bytes = b""


def tune(
    function: Function,
    types: Mapping[str, TensorType],
    given: frozenset[str],
    prepared: Callable[[], Prepared],
    store: WeightStore,
    tuning: Tuning,
) -> Tuned:
    """The tuned function, or the reason why there is none. A failure only leaves the function untuned.

    `given` has the inputs that callers pass although they have a default. `prepared` gives the graph at these types.
    """
    tuner = _Tuner(function, types, given, prepared, store, tuning)
    try:
        tuned = tuner.from_cache() or tuner.run()
    except InputError as error:
        tuned = Tuned(Outcome(False, str(error)))
    except Exception as error:
        logger.debug("Tuning failed", exc_info=True)
        tuned = Tuned(Outcome(False, f"tuning {_failure(error)}"))
        logger.warning("%s runs as it is written: %s", function.name, tuned.outcome.reason)
    _announce(function.name, tuned.outcome, tuning)
    return tuned


def _failure(error: Exception) -> str:
    return f"fails on it ({type(error).__name__}: {first_line(error)})"


def _announce(name: str, outcome: Outcome, tuning: Tuning) -> None:
    if outcome.rewrite_at_fault:
        logger.warning("%s runs as it is written, without tuning: %s", name, outcome.reason)
    elif tuning.quant and not outcome.quant:
        logger.warning("%s runs without --quant: %s", name, outcome.reason)
    elif outcome.quant:
        logger.info(
            "%s: --quant %s causes an error of %.1e (RMS) and at most %.1e of the outputs' size, on random inputs",
            *(name, outcome.quant, outcome.quant_rms_error, outcome.quant_error),
        )
    else:
        logger.debug("%s: %s", name, outcome)


class _Tuner:
    def __init__(
        self,
        function: Function,
        types: Mapping[str, TensorType],
        given: frozenset[str],
        prepared: Callable[[], Prepared],
        store: WeightStore,
        tuning: Tuning,
    ) -> None:
        self._function, self._types, self._store, self._tuning = function, types, store, tuning
        self._lowered, self._prepare, self._device = function.lower(types), prepared, store.device
        self._arguments = resident_arguments(function, self._lowered.arguments, given)
        threads = tuning.threads or machine.usable_threads()
        self._kernels = CpuKernels(instruction_sets()[0], threads) if has_kernels(store.device) else None
        self._bytes = sum((types[each] if isinstance(each, str) else each.type).nbytes for each in self._arguments)

    def from_cache(self) -> Tuned | None:
        """The tuned function from the disk cache, if it is there. The module's operations are not read."""
        if reason := why_too_large(self._bytes, self._store.memory):
            raise InputError(reason)
        if not (entry := self._cache.read(self._key)):
            return None
        record = json.loads(entry["record"].tobytes())
        outcome = Outcome(**record["outcome"] | {"is_cached": True})
        if not outcome.is_tuned:
            return Tuned(outcome)
        arguments: list[int | Held] = [each if isinstance(each, int) else Held(*each) for each in record["arguments"]]
        held = {}
        for key in dict.fromkeys(each.key for each in arguments if isinstance(each, Held)):
            if not (parts := self._find(key)):
                return None
            held[key] = parts
        try:
            executable = load_executable(entry["executable"].tobytes(), self._device)
        except jax.errors.JaxRuntimeError:
            return None
        return self._adopt(outcome, _Build(executable, arguments, held))

    def run(self) -> Tuned:
        if reason := why_untunable(self._prepared):
            return Tuned(Outcome(False, reason))
        outcome, build = self._attempt(self._rewriter)
        record = {"outcome": asdict(outcome), "arguments": build.arguments if build else []}
        entry = {"record": as_array(json.dumps(record).encode())}
        if self._bytes < MAX_BYTES // 2:
            if build:
                entry["executable"] = as_array(build.serialised)
                for key in build.held.keys() - self._store.held.keys():
                    self._cache.write(key, {name: np.asarray(array) for name, array in build.held[key].items()})
            self._cache.write(self._key, entry)
            self._cache.trim()
        return self._adopt(outcome, build) if build else Tuned(outcome)

    def _attempt(self, rewriter: Rewriter) -> tuple[Outcome, _Build | None]:
        try:
            graph = rewriter.rewritten(rewriter.rewrites)
            coverage = measure_coverage(graph, rewriter.scope)
            if not (coverage.tuned or coverage.folded or self._tuning.quant):
                return Outcome(False, "no rewrite applies to it"), None
            build = self._build(rewriter, graph)
        except Exception as failure:  # A fault in a rewrite must not keep a module from running.
            if out_of_memory(failure):  # No rewrite is to blame, and the verdict must not be cached.
                raise
            logger.debug("Tuning failed", exc_info=True)
            return self._blame(rewriter), None
        error, problem = self._reference.compare(partial(self._execute, build))
        if problem:
            del build
            return self._blame(rewriter), None
        outcome = Outcome(True, tuned_share=coverage.tuned_share, error=error)
        resident = (graph.arguments[index] for index in rewriter.scope.resident)
        if self._tuning.storage and not any(len(each.shape) > 1 for each in resident):
            return replace(outcome, reason="it has no resident weights; `serve --inputs` makes them so"), build
        if storage := self._tuning.storage:
            del build  # Its weights are as large as the original's.
            build = self._build(rewriter, quantise(graph, rewriter.scope, storage), storage)
            outputs = self._execute(build, self._reference.inputs)
            largest, typical = (self._reference.error(outputs, average=each) for each in (False, True))
            if not np.isfinite(largest):
                return Outcome(False, f"with {self._tuning.quant}, its outputs are no longer finite"), None
            outcome = replace(outcome, quant=self._tuning.quant, quant_error=largest, quant_rms_error=typical)
        return outcome, build

    def _blame(self, rewriter: Rewriter) -> Outcome:
        """Finds the first rewrite after which the function is wrong, by bisection."""
        reference = self._reference

        @cache
        def problem(count: int) -> str | None:
            try:
                build = self._build(rewriter, rewriter.rewritten(rewriter.rewrites[:count]))
                return reference.compare(partial(self._execute, build)).problem
            except Exception as error:
                if out_of_memory(error):
                    raise
                return _failure(error)

        count = bisect_left(range(len(rewriter.rewrites)), True, key=lambda count: bool(problem(count)))
        name = rewriter.rewrites[count - 1].name if count else "folding"
        return Outcome(False, f'the rewrite "{name}" {problem(count) or "changes its results"}', name)

    def _build(self, rewriter: Rewriter, graph: Graph, storage: str | None = None) -> _Build:
        held: dict[str, Parts] = {}

        def hold(key: str, make: Callable[[], Parts]) -> Parts:
            if key not in held:
                held[key] = self._find(key) or self._store.place(make())
            return held[key]

        kernels = self._kernels and self._kernels.with_precision("coarse" if storage else "float32")
        lowered = lower(graph, rewriter.scope, Residents(self._sources), hold, kernels, storage)
        is_ours = measure_coverage(graph, rewriter.scope).tuned_share >= _MOSTLY_OURS
        options = CpuKernels.compiler_options if is_ours else {}
        executable = compile_graph(lowered.graph, self._device, options)
        if memory_needed(executable) > self._store.memory:
            raise MemoryError("the tuned function does not fit in memory")
        arguments = []
        for each in lowered.arguments:  # A later start has no graph to take a constant from.
            if isinstance(each, int) and each >= len(self._arguments):
                source = self._sources[each]
                hold(source.digest(), lambda source=source: {"value": source.read()})  # type: ignore[misc]
                each = Held(source.digest(), "value")
            arguments.append(each)
        # Now, since XLA cannot serialise a sort that has run.
        return _Build(executable, arguments, held, executable.serialize())

    def _find(self, key: str) -> Parts | None:
        if key in self._store.held:
            return self._store.held[key]
        return (arrays := self._cache.read(key)) and self._store.place(arrays)

    def _execute(self, build: _Build, inputs: Mapping[int, np.ndarray]) -> Outputs:
        def fetch(each: int | Held) -> jax.Array:
            if isinstance(each, Held):
                return build.held[each.key][each.part]
            return to_device(inputs[each] if each in inputs else self._sources[each].read(), self._device)

        return list(map(np.asarray, build.executable.execute(list(map(fetch, build.arguments)))))

    def _adopt(self, outcome: Outcome, build: _Build) -> Tuned:
        def bind(each: int | Held) -> str | jax.Array:
            if isinstance(each, Held):
                return build.held[each.key][each.part]
            argument = self._arguments[each]
            return argument if isinstance(argument, str) else self._store.weight(argument)

        self._store.held |= build.held
        return Tuned(outcome, build.executable, list(map(bind, build.arguments)))

    @cached_property
    def _cache(self) -> Cache:
        return Cache()

    @cached_property
    def _key(self) -> str:
        module = self._lowered.module
        arguments = [str(self._types[x]) if isinstance(x, str) else self._store.digest(x) for x in self._arguments]
        target = describe_target(self._device), self._kernels and self._kernels.name
        return digest(module.sha256, module.chosen, self._function.name, arguments, self._tuning.quant, target)

    @cached_property
    def _prepared(self) -> Prepared:
        return self._prepare()

    @cached_property
    def _sources(self) -> dict[int, Source]:
        arguments, store = enumerate([*self._arguments, *self._prepared.constants]), self._store
        return {
            index: Source(partial(store.read, each), partial(store.digest, each))
            for index, each in arguments
            if isinstance(each, Weight | Node)
        }

    @cached_property
    def _rewriter(self) -> Rewriter:
        readers = {index: source.read for index, source in self._sources.items()}
        return Rewriter(self._prepared.graph, readers, self._device)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._prepared.graph, self._rewriter.canonical, self._sources, self._device)
