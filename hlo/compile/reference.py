"""Compares a tuned function with its original on samples. Samples can veto a rewrite, but never justify one."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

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


class Reference:
    """What the original gives for some inputs. Raises InputError if that shows nothing.

    What each input is for is read from the `canonical` graph, where no loop hides it.
    """

    def __init__(self, graph: Graph, canonical: Graph, sources: Mapping[int, Source], device: jax.Device) -> None:
        self._graph, self._sources, self._device = graph, sources, device
        probes = {each: Probe(canonical, each) for each in canonical.arguments if each.index not in sources}
        # Outliers in the weights of layer after layer would make a network chaotic, and leave nothing to compare.
        is_deep = sum(probe.is_weight for probe in probes.values()) > _FEW_WEIGHTS
        self._data = [each.index for each, probe in probes.items() if not (is_deep and probe.is_weight)]
        self._has_loop = any(node.name == "while" for node in graph.walk())
        self._is_large = sum(each.type.nbytes for each in graph.arguments) > _LARGE
        for trial in (TRIALS[0], TRIALS[2]):  # The second, if the first gives only NaN.
            self.inputs = {each.index: _draw(canonical, each, probe, trial) for each, probe in probes.items()}
            self.outputs = self._original(self.inputs)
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
        return all(
            relative_error(ours, theirs) <= tolerance
            or relative_error(ours, exact) <= min(_NOISE_MARGIN * relative_error(theirs, exact), 0.5)
            for ours, theirs, exact in zip(*map(chosen, (outputs, original, self._exact(inputs))), strict=True)
        )

    @cached_property
    def _hostile(self) -> dict[str, tuple[Inputs, Outputs]]:
        """None for a large module, which is slow to run, nor where a loop or a library might never get over a NaN."""
        calls_out = any(node.target and not is_elementwise(node) for node in self._graph.walk())
        if self._is_large or self._has_loop or calls_out:
            return {}
        edited = hostile_inputs(self._graph, {index: self.inputs[index] for index in self._data})
        whole = {name: self.inputs | each for name, each in edited.items()}
        cases = {name: (each, self._original(each)) for name, each in whole.items()}
        # Only finite values are judged, so a case without any needs no run of the tuned function.
        return {name: case for name, case in cases.items() if any(np.isfinite(each).any() for each in case[1])}

    @cached_property
    def _original(self) -> Run:
        """It runs on the device itself, since an accelerator rounds in its own way."""
        if self._device.platform == "cpu":
            return self._on_cpu(self._graph)
        executable = compile_graph(self._graph, self._device)

        def run(inputs: Inputs) -> Outputs:
            if self._has_loop:  # Only the interpreter can stop one that never ends.
                self._on_cpu(self._graph)(inputs)
            arrays = [to_device(self._load(inputs, each), self._device) for each in self._graph.arguments]
            return list(map(np.asarray, executable.execute(arrays)))

        return run

    @cached_property
    def _exact(self) -> Run:
        return self._on_cpu(widen(self._graph, np.float64))

    def _on_cpu(self, graph: Graph) -> Run:
        # The interpreter stops a loop that never ends, and holds one weight at a time, but takes long to start.
        if self._has_loop or sum(each.type.nbytes for each in graph.arguments) > _LARGE:
            return lambda inputs: Interpreter().run(graph.results, lambda argument: self._load(inputs, argument))
        whole = Slice(graph.arguments, graph.results)
        return lambda inputs: whole([self._load(inputs, each) for each in graph.arguments])

    def _load(self, inputs: Inputs, argument: Value) -> np.ndarray:
        source = self._sources.get(argument.index)
        return np.asarray(source.read() if source else inputs[argument.index], argument.type.dtype)


def _draw(graph: Graph, argument: Value, probe: Probe, trial: Trial) -> np.ndarray:
    """A random input. A mask in floats gets only its two values: others would leave one key to attend to."""
    values = probe.draw(argument.index, trial, argument.type)
    if argument.type.is_float and argument.shape and (mask := mask_values(graph, argument)):
        values[...] = np.where(values > -0.7, *mask)
        values[..., :1] = mask.seen
    return values


def _error(actual: Outputs, expected: Outputs, average: bool = False) -> float:
    return max((relative_error(*pair, average=average) for pair in zip(actual, expected, strict=True)), default=0.0)
