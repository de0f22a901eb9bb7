"""The intermediate values of both modules on one trial, kept as sketches so that any two can be compared."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from hlo.compare.joint import JointGraph, Pair
from hlo.compare.probes import Trial
from hlo.compare.sketch import Sketch, distances
from hlo.compare.trials import NOISE_MARGIN, Trials
from hlo.compare.uses import VIEWS
from hlo.ir.error import relative_error
from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.interpreter import Interpreter, Observer
from hlo.ir.slice import Array

_LEAST_TOLERANCE = 1e-12  # Below that of the outputs, since a difference may grow on its way there.


class Intermediates:
    """The sketches of the values that lead to a pair, and the noise of each: how far rounded constants can move it.

    The methods take values of either module's own graph.
    """

    def __init__(self, trials: Trials, pair: Pair, trial: Trial) -> None:
        self._joint = trials.joint
        self._ends = self._joint.values(pair)
        self._wanted = _worth_sketching(self._joint, self._ends)
        load = trials.loader(trial)
        self._sketches = self._run(load)
        self._noise: dict[Value, float] = {}
        if not self._wanted.isdisjoint(trials.jitter.dtypes):
            jittered = trials.jitter.new_run(load, seed=0)
            for value, sketch in self._run(jittered.load, jittered.observe).items():
                noise = relative_error(sketch.sample, self._sketches[value].sample)
                self._noise[value] = float(np.nan_to_num(noise, posinf=0))

    def sketch(self, value: Value) -> Sketch | None:
        return self._sketches.get(self._joint.merged[value])

    def noise(self, value: Value) -> float:
        return self._noise.get(self._joint.merged[value], 0.0)

    def error(self, left: Value, right: Value) -> float:
        """The relative error between two values. If their shapes differ, only their moments are compared."""
        if self._joint.merged[left] is self._joint.merged[right]:
            return 0.0
        left_sketch, right_sketch = self.sketch(left), self.sketch(right)
        if not left_sketch or not right_sketch:
            return np.inf
        error_of_moments = float(distances(left_sketch.moments, right_sketch.moments))
        if left.shape != right.shape:
            return error_of_moments
        return max(error_of_moments, relative_error(right_sketch.sample, left_sketch.sample))

    def excess(self, left: Value, right: Value) -> float:
        """The error between two values, element by element, as a multiple of its tolerance."""
        error = self.error(left, right) if left.shape == right.shape else np.inf
        return error / float(tolerance(self.noise(left) + self.noise(right)))

    def agree(self, left: Value, right: Value) -> bool:
        return self.excess(left, right) <= 1

    def _run(self, load: Callable[[Value], Array], jitter: Observer | None = None) -> dict[Value, Sketch]:
        """Computes the pair, and sketches the wanted values on the way."""
        sketches: dict[Value, Sketch] = {}

        def record(value: Value, array: Array) -> Array:
            if value in self._wanted:
                sketches[value] = Sketch.of(array)
            return array

        def observe(node: Node, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[Array]:
            arrays = (jitter and jitter(node, operands, results)) or results
            return [record(value, array) for value, array in zip(node.results, arrays, strict=True)]

        Interpreter(observe).run(self._ends, lambda argument: record(argument, load(argument)))
        return sketches


def tolerance(noise: float | np.ndarray) -> float | np.ndarray:
    """The error up to which two values are the same, given the sum of their noises."""
    return _LEAST_TOLERANCE + NOISE_MARGIN * noise


def _worth_sketching(joint: JointGraph, ends: list[Value]) -> set[Value]:
    """What is computed on the way to `ends`. A view counts only at an operation that one module has by itself."""
    wanted = set(ends)
    for node in ancestors(ends):
        if node.result not in joint.shared:
            wanted.update(node.operands, node.results)
        elif node.name not in VIEWS:
            wanted.add(node.result)
    return wanted
