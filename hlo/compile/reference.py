"""Compares a tuned function with its original on samples. Samples can veto a rewrite, but never justify one."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxlib import xla_client

from hlo.compare.probes import TRIALS, Probe, Trial
from hlo.compile.hostile import hostile_inputs
from hlo.compile.lowering.residents import Source
from hlo.ir.analyses.inputs import mask_values
from hlo.ir.elementwise import is_elementwise
from hlo.ir.error import relative_error
from hlo.ir.graph import Graph, Value
from hlo.ir.interpreter import Interpreter
from hlo.ir.passes.widen import widen
from hlo.ir.slice import Slice
from hlo.ir.workarounds import compile_graph
from hlo.ir.xla import to_device
from hloserve.model.errors import InputError

TOLERANCE = 1e-4
_HOSTILE_TOLERANCE = 1e-2  # Outliers magnify rounding, and a lost guard moves a result by far more.
_NOISE_MARGIN = 2  # How much further from the exact result than the original the tuned function may be.
_FEW_WEIGHTS = 8  # Among the inputs. So few may as well be keys, values or images.
_LARGE = 1 << 30  # Bytes of arguments.

Inputs = dict[int, np.ndarray]  # By the argument's index.
Outputs = Sequence[np.ndarray]
Run = Callable[[Inputs], Outputs]


class Comparison(NamedTuple):
    error: float  # On ordinary inputs.
    problem: str | None = None


class Original:
    """The function as it is written. On a CPU it compiles in the background, while the rewrites are applied."""

    def __init__(self, graph: Graph, sources: Mapping[int, Source], device: jax.Device) -> None:
        self.graph, self.sources, self._device = graph, sources, device
        self.has_loop = any(node.name == "while" for node in graph.walk())
        self.is_large = _is_large(graph)
        # It runs on the device itself, since an accelerator rounds in its own way.
        self.run: Run = self._on_cpu(graph) if device.platform == "cpu" else self._run_on_accelerator

    @cached_property
    def run_in_float64(self) -> Run:
        return self._on_cpu(widen(self.graph, np.float64))

    def _on_cpu(self, graph: Graph) -> Run:
        # The interpreter stops a loop that never ends, and holds one weight at a time, but takes long to start.
        if self.has_loop or _is_large(graph):
            return lambda inputs: Interpreter().run(graph.results, lambda argument: self._load(inputs, argument))
        whole = Slice(graph.arguments, graph.results, in_background=True)
        return lambda inputs: whole([self._load(inputs, each) for each in graph.arguments])

    def _run_on_accelerator(self, inputs: Inputs) -> Outputs:
        if self.has_loop:  # Only the interpreter can stop one that never ends.
            self._on_cpu(self.graph)(inputs)
        arrays = [to_device(self._load(inputs, each), self._device) for each in self.graph.arguments]
        return list(map(np.asarray, self._executable.execute(arrays)))

    @cached_property
    def _executable(self) -> xla_client.LoadedExecutable:
        return compile_graph(self.graph, self._device)

    def _load(self, inputs: Inputs, argument: Value) -> np.ndarray:
        source = self.sources.get(argument.index)
        return np.asarray(source.read() if source else inputs[argument.index], argument.type.dtype)


class Reference:
    """What the original gives for some inputs. Raises InputError if that shows nothing.

    What each input is for is read from the `canonical` graph, where no loop hides it.
    """

    def __init__(self, original: Original, canonical: Graph) -> None:
        self._original = original
        probes = {each: Probe(canonical, each) for each in canonical.arguments if each.index not in original.sources}
        # Outliers in the weights of layer after layer would make a network chaotic, and leave nothing to compare.
        is_deep = sum(probe.is_weight for probe in probes.values()) > _FEW_WEIGHTS
        self._data = [each.index for each, probe in probes.items() if not (is_deep and probe.is_weight)]
        for trial in (TRIALS[0], TRIALS[2]):  # The second, if the first gives only NaN.
            self.inputs = {each.index: _draw(canonical, each, probe, trial) for each, probe in probes.items()}
            self.outputs = original.run(self.inputs)
            if all(np.isfinite(each).any() for each in self.outputs if each.size):
                return
        raise InputError("on random inputs, an output has no finite value to compare")

    def error(self, outputs: Outputs, *, average: bool = False) -> float:
        return _error(outputs, self.outputs, average)

    def compare(self, run: Run) -> Comparison:
        outputs = run(self.inputs)
        error = self.error(outputs)
        if not self._agrees(self.inputs, outputs, self.outputs, TOLERANCE):
            return Comparison(error, f"changes its results by {error:.1e}")
        for name, (inputs, original) in self._hostile.items():
            outputs = run(inputs)
            # A rewrite may be finite where the original is not. And in a sum, an infinity may meet its opposite.
            pairs = list(zip(outputs, original, strict=True))
            judged = [np.isfinite(theirs) & (np.isfinite(ours) | (name != "infinities")) for ours, theirs in pairs]
            if not self._agrees(inputs, outputs, original, _HOSTILE_TOLERANCE, judged):
                return Comparison(error, f"changes its results for inputs with {name}")
        return Comparison(error)

    def _agrees(
        self, inputs: Inputs, outputs: Outputs, original: Outputs, tolerance: float, judged: Outputs | None = None
    ) -> bool:
        """Whether the outputs are the original's. Where rounding alone exceeds the tolerance, float64 decides."""

        def chosen(arrays: Outputs) -> Outputs:
            return arrays if judged is None else [array[mask] for array, mask in zip(arrays, judged, strict=True)]

        if _error(chosen(outputs), chosen(original)) <= tolerance:
            return True
        exact_outputs = self._original.run_in_float64(inputs)
        return all(
            relative_error(ours, theirs) <= tolerance
            or relative_error(ours, exact) <= min(_NOISE_MARGIN * relative_error(theirs, exact), 0.5)
            for ours, theirs, exact in zip(*map(chosen, (outputs, original, exact_outputs)), strict=True)
        )

    @cached_property
    def _hostile(self) -> dict[str, tuple[Inputs, Outputs]]:
        """None for a large module, which is slow to run, nor where a loop or a library might never get over a NaN."""
        original = self._original
        calls_out = any(node.target and not is_elementwise(node) for node in original.graph.walk())
        if original.is_large or original.has_loop or calls_out:
            return {}
        edited = hostile_inputs(original.graph, {index: self.inputs[index] for index in self._data})
        whole = {name: self.inputs | each for name, each in edited.items()}
        cases = {name: (each, original.run(each)) for name, each in whole.items()}
        # Only finite values are judged, so a case without any needs no run of the tuned function.
        return {name: case for name, case in cases.items() if any(np.isfinite(each).any() for each in case[1])}


def _is_large(graph: Graph) -> bool:
    return sum(each.type.nbytes for each in graph.arguments) > _LARGE


def _draw(graph: Graph, argument: Value, probe: Probe, trial: Trial) -> np.ndarray:
    """A random input. A mask in floats gets only its two values: others would leave one key to attend to."""
    values = probe.draw(argument.index, trial, argument.type)
    if argument.type.is_float and argument.shape and (mask := mask_values(graph, argument)):
        values[...] = np.where(values > -0.7, *mask)
        values[..., :1] = mask.seen
    return values


def _error(actual: Outputs, expected: Outputs, average: bool = False) -> float:
    return max((relative_error(*pair, average=average) for pair in zip(actual, expected, strict=True)), default=0.0)
