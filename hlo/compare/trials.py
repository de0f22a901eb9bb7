"""Runs pairs of values in float64 on several draws, and judges whether they agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlo.compare.feed import Feed, Loader
from hlo.compare.jitter import Jitter
from hlo.compare.joint import JointGraph, Pair
from hlo.compare.probes import TRIALS, Trial
from hlo.compare.sketch import sample
from hlo.ir.dimensions import fan_in
from hlo.ir.error import relative_error
from hlo.ir.graph import PRODUCTS, Node, Value, ancestors
from hlo.ir.interpreter import Interpreter
from hlo.ir.slice import Array

FLOOR = 1e-10  # What float64 itself may lose in a deep network.
NOISE_MARGIN = 4  # The tolerance, as a multiple of the noise.
_MAX_TOLERANCE = 0.5  # Agreement within more than this shows nothing.
_MAX_GAIN = 1e5  # No network that works makes more than this of a constant's rounding.
_EXPONENT_RANGE = 700
_JITTERED_RUNS = 3  # At most. The shifts of one may happen to cancel.
_TRIAL_BUDGET = 3.0  # Seconds, by `cost`, for trials beyond the first two.


@dataclass
class Outcome:
    """How a pair of values has compared over the trials so far."""

    pair: Pair
    error: float = 0.0  # Of the trial that came closest to its tolerance, or first passed it.
    tolerance: float = FLOOR
    trial: Trial = TRIALS[0]
    is_finite: bool = False  # Whether any trial gave a finite value.
    varies: bool = False  # Whether two trials gave different ones.
    is_constant: bool = False  # Whether no input reaches it in either module.
    arrays: Sequence[np.ndarray] = ()  # Its values, if they differ.

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance

    @property
    def why_inconclusive(self) -> str | None:
        """Why it shows nothing that the values agree, or None if it does show something."""
        if not self.is_finite and not self.is_constant:
            return f"{self.pair.name} has no finite value in either module"
        if not self.varies and not self.is_constant:
            return f"{self.pair.name} did not depend on the inputs in either module"
        if self.tolerance > _MAX_TOLERANCE:
            return f"the rounding of the constants alone changes {self.pair.name} entirely"
        return None


def cost(nodes: Sequence[Node], overhead: float = 1e-4) -> float:
    """Roughly the seconds that two cores take in float64. It only decides how much to run, so it is not measured.

    `overhead` is what each operation takes whatever its size.
    """
    flops = sum(2 * node.result.type.size * fan_in(node) for node in nodes if node.name in PRODUCTS)
    leaves = {operand for node in nodes for operand in node.operands if not operand.node}
    elements = sum(each.type.size for each in (*leaves, *(result for node in nodes for result in node.results)))
    return flops / 4e10 + elements / 3e8 + len(nodes) * overhead


class Trials:
    """Runs a joint graph on successive sets of random inputs.

    Differences within `rtol` and `atol` are allowed, beside the noise that `Jitter` measures. So are those within
    `floor`, which unlike `rtol` holds for small inputs too.
    """

    def __init__(
        self, joint: JointGraph, feed: Feed, *, rtol: float = 0.0, atol: float = 0.0, floor: float = FLOOR
    ) -> None:
        self._floor, self._atol, self._has_rtol = max(floor, rtol), atol, rtol > floor
        self.joint, self.jitter, self._feed = joint, Jitter(joint), feed
        self._interpreter = Interpreter()
        self.count = 0  # Of the trials of the latest comparison.

    def loader(self, trial: Trial, *, redraw: bool = False) -> Loader:
        return Loader(self._feed, self.joint.sources, trial, redraw)

    def compare(
        self, pairs: Sequence[Pair], ceiling: float = np.inf, trials: Sequence[Trial] = TRIALS
    ) -> list[Outcome]:
        """The outcome for each pair, up to the first trial with a difference.

        An error above `ceiling` is known not to be noise, so the noise is not measured for it.
        """
        values = [value for pair in pairs for value in self.joint.values(pair)]
        outcomes = [Outcome(pair, is_constant=not self._inputs(self.joint.values(pair))) for pair in pairs]
        is_drawn = any(not self.joint.sources[each].read for each in self._inputs(values))
        wanted = int(np.clip(_TRIAL_BUDGET / (cost(ancestors(values)) + 1e-3), 2, len(TRIALS))) if is_drawn else 1
        firsts: dict[Pair, np.ndarray] = {}
        self.count = 0
        for trial in trials if is_drawn else trials[:3]:
            if trial.number >= wanted and not any(each.why_inconclusive for each in outcomes):
                break
            # With real inputs, further trials only show that the outputs depend on them.
            is_judged = is_drawn or not trial.number
            arrays = self._interpreter.run(values, self.loader(trial, redraw=not is_judged))
            for outcome, left in zip(outcomes, arrays[::2], strict=True):
                _note_evidence(outcome, left, firsts, is_judged)
            # A user's relative tolerance is meant for values of the usual size.
            if is_judged and (trial.magnitude >= 1 or not self._has_rtol):
                self.count += 1
                self._judge(outcomes, values, arrays, trial, ceiling)
            if not all(each.agrees for each in outcomes):
                break
        return outcomes

    def compare_once(self, pairs: Sequence[Pair], trial: Trial) -> list[Outcome]:
        """The outcome for each pair on chosen inputs. Those may magnify rounding without limit."""
        values = [value for pair in pairs for value in self.joint.values(pair)]
        arrays = self._interpreter.run(values, self.loader(trial))
        errors = self._errors(values, arrays, trial)
        tolerances = self._tolerances(errors, values, arrays, trial, np.inf)
        return [Outcome(*each, trial) for each in zip(pairs, errors.tolist(), tolerances.tolist(), strict=True)]

    def _inputs(self, values: Sequence[Value]) -> set[Value]:
        """The arguments that these values depend on, other than the modules' own weights."""
        leaves = {*values, *(operand for node in ancestors(values) for operand in node.operands)}
        return {each for each in leaves if not each.node and not self.joint.sources[each].is_own}

    def _overflows(self, values: Sequence[Value], trial: Trial) -> bool:
        """Whether an exponential leaves the range of float64."""
        found = []

        def observe(node: Node, operands: Sequence[Array], results: Sequence[Array]) -> None:
            if node.name.startswith("exponential"):
                found.append(bool((np.isfinite(operands[0]) & (np.abs(operands[0]) > _EXPONENT_RANGE)).any()))

        self._interpreter.observing(observe).run(values, self.loader(trial))
        return any(found)

    def _judge(
        self, outcomes: list[Outcome], values: list[Value], arrays: list[np.ndarray], trial: Trial, ceiling: float
    ) -> None:
        """Updates the outcomes with one trial. `values` and `arrays` have each pair's left and right in turn."""
        errors = self._errors(values, arrays, trial)
        ceiling = self._floor + min(ceiling, _MAX_GAIN * max(self.jitter.largest(), FLOOR))
        tolerances = self._tolerances(errors, values, arrays, trial, ceiling)
        for index, (outcome, error, tolerance) in enumerate(zip(outcomes, errors, tolerances, strict=True)):
            shows_nothing = tolerance > _MAX_TOLERANCE and error <= tolerance
            if trial.number == 0 or (not shows_nothing and error / tolerance > outcome.error / outcome.tolerance):
                outcome.error, outcome.tolerance, outcome.trial = float(error), float(tolerance), trial
                outcome.arrays = () if outcome.agrees else arrays[2 * index : 2 * index + 2]

    def _errors(self, values: list[Value], arrays: list[np.ndarray], trial: Trial) -> np.ndarray:
        pairs = list(zip(arrays[::2], arrays[1::2], strict=True))
        errors = np.array([relative_error(right, left, atol=self._atol) for left, right in pairs])
        # One way to write a softmax overflows on large values, and another does not.
        if (trial.magnitude > 1 or trial.chosen) and np.isinf(errors).any() and self._overflows(values, trial):
            for index, (left, right) in enumerate(pairs):
                finite = np.isfinite(left) & np.isfinite(right)
                errors[index] = relative_error(right[finite], left[finite], atol=self._atol)
        return errors

    def _tolerances(
        self, errors: np.ndarray, values: list[Value], arrays: list[np.ndarray], trial: Trial, ceiling: float
    ) -> np.ndarray:
        """The tolerance for each error. The noise is measured only for as long as it could change the verdict."""
        tolerances = np.full(len(errors), self._floor)
        if (errors <= tolerances).all() or (errors > ceiling).any():
            return np.where(errors > self._floor, ceiling, tolerances)  # Only what no noise could explain counts.
        for seed in range(_JITTERED_RUNS):
            jittered = self.jitter.new_run(self.loader(trial), seed)
            moved = self._interpreter.observing(jittered.observe).run(values, jittered.load)
            noise = np.array([relative_error(*each) for each in zip(moved, arrays, strict=True)])
            noise = np.nan_to_num(noise, posinf=0).reshape(-1, 2).sum(axis=1)
            tolerances = np.maximum(tolerances, self._floor + NOISE_MARGIN * noise)
            # A first measure of the noise may be too low, but not a thousand times.
            if (errors <= tolerances).all() or (errors > np.minimum(ceiling, 1000 * tolerances)).any():
                break
        return tolerances


@np.errstate(invalid="ignore")  # A sample may hold a mask's infinities.
def _note_evidence(outcome: Outcome, array: np.ndarray, firsts: dict[Pair, np.ndarray], is_judged: bool) -> None:
    """Records whether a trial's values are finite, and whether they differ from the first trial's."""
    finite = np.asarray(array)[np.isfinite(array)]
    if not array.size:
        outcome.is_constant = True
    elif finite.size:
        outcome.is_finite |= is_judged
        summary = np.append(sample(array), finite.sum(dtype=np.complex128))
        first = firsts.setdefault(outcome.pair, summary)
        outcome.varies |= bool((np.abs(summary - first) > FLOOR * np.abs(first)).any())


class Refutation(NamedTuple):
    """A value that differs in some trial."""

    trials: Trials
    outcome: Outcome

    @classmethod
    def earliest(cls, trials: Trials, outcomes: Sequence[Outcome]) -> "Refutation | None":
        failing = [each for each in outcomes if not each.agrees]
        return cls(trials, min(failing, key=lambda each: each.pair.order)) if failing else None


def first_difference(trials: Trials, pairs: Sequence[Pair], trial: Trial) -> Refutation | None:
    return Refutation.earliest(trials, trials.compare_once(pairs, trial))
