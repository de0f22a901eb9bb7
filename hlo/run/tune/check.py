"""Compares a tuned function with its original, as `diff` does: on its probes, and by its measure of error."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from hlo.diff.probes import TRIALS, Probe, Trial, is_mask
from hlo.ir.error import relative_error
from hlo.ir.graph import Graph, Value
from hlo.ir.interpreter import Interpreter
from hlo.ir.passes.widen import widen
from hlo.ir.slice import Slice
from hlo.run.tune.residents import Source
from model.errors import InputError

TOLERANCE = 1e-4
_NOISE_MARGIN = 2  # How much further from the exact result than the original the tuned function may be.
_LARGE = 1 << 30  # Bytes of arguments.

Outputs = Sequence[np.ndarray]


class Reference:
    """What the original gives for one set of inputs. Raises InputError if that shows nothing."""

    def __init__(
        self, graph: Graph, sources: Mapping[int, Source], run: Callable[[Mapping[int, np.ndarray]], Outputs] | None
    ) -> None:
        """`run` runs the original on an accelerator, which rounds in its own way."""
        self._graph, self._sources = graph, sources
        self._has_loop = any(node.name == "while" for node in graph.walk())
        for trial in (TRIALS[0], TRIALS[2]):  # The second, if the first gives only NaN.
            self.inputs = {
                each.index: _draw(graph, each, trial) for each in graph.arguments if each.index not in sources
            }
            if self._has_loop or not run:
                self.outputs: Outputs = self._run_on_cpu(graph)
            if run:
                self.outputs = run(self.inputs)
            if all(np.isfinite(each).any() for each in self.outputs if each.size):
                return
        raise InputError("on random inputs, an output has no finite value to compare")

    def error(self, outputs: Outputs, *, average: bool = False) -> float:
        return _error(outputs, self.outputs, average)

    def agrees(self, outputs: Outputs) -> bool:
        """Whether the outputs are the original's. Where rounding alone exceeds the tolerance, float64 decides."""
        if self.error(outputs) <= TOLERANCE:
            return True
        pairs = zip(outputs, self.outputs, self._exact, strict=True)
        return all(
            relative_error(tuned, original) <= TOLERANCE
            or relative_error(tuned, exact) <= min(_NOISE_MARGIN * relative_error(original, exact), 0.5)
            for tuned, original, exact in pairs
        )

    @cached_property
    def _exact(self) -> Outputs:
        return self._run_on_cpu(widen(self._graph, np.float64))

    def _run_on_cpu(self, graph: Graph) -> Outputs:
        def load(argument: Value) -> np.ndarray:
            source = self._sources.get(argument.index)
            return np.asarray(source.read() if source else self.inputs[argument.index], argument.type.dtype)

        # The interpreter stops a loop that never ends, and holds one weight at a time, but takes long to start.
        if self._has_loop or sum(each.type.nbytes for each in graph.arguments) > _LARGE:
            return Interpreter().run(graph.results, load)
        return Slice(graph.arguments, graph.results)(list(map(load, graph.arguments)))


def _draw(graph: Graph, argument: Value, trial: Trial) -> np.ndarray:
    """A random input. A mask in floats gets only 0 and 1: other values would leave one key to attend to."""
    values = Probe(graph, argument).draw(argument.index, trial, argument.type)
    if argument.type.is_float and argument.shape and is_mask(graph, argument):
        values[...] = values > -0.7
        values[..., :1] = 1
    return values


def _error(actual: Outputs, expected: Outputs, average: bool) -> float:
    return max((relative_error(*pair, average=average) for pair in zip(actual, expected, strict=True)), default=0.0)
