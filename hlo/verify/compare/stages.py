"""Compares a stage with its reference by the comparer that `diff` uses: a proof where there is one, and else tests."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlo.compare.feed import Feed
from hlo.compare.joint import JointGraph, Pair
from hlo.compare.locate import locate
from hlo.compare.omit import find_superfluous
from hlo.compare.place import Place
from hlo.compare.probes import TRIALS, Trial
from hlo.compare.proof.cases import MOST_RANKED
from hlo.compare.proof.empty_rows import ask_the_masks
from hlo.compare.proof.piece import Premises
from hlo.compare.proof.prepare import prepare
from hlo.compare.proof.proposals import from_positions, from_weights
from hlo.compare.proof.prover import unproved_nodes
from hlo.compare.proof.shards import join_shards
from hlo.compare.rounding import measure_loss
from hlo.compare.search.searcher import Searcher
from hlo.compare.search.veto import GROSS_IN_FLOAT32
from hlo.compare.trials import Refutation, Trials, first_difference
from hlo.ir.graph import Node
from hlo.ir.magnitudes import MASKED
from hlo.verify.compare.reference import StagePair
from hlo.verify.compare.sides import Sides, join
from hlo.verify.runner import Runner, largest_float_error

NEAR = 1e-3  # An error in float32 up to which a proof is worth trying.
_FLOOR = 1e-5  # A converter may approximate a function, or add an epsilon of its own, as finely as float32 computes.
_QUIET = Trial(1, 1e-3)  # Rows as small as an embedding's, which a large constant absorbs.
_TRIALS = *TRIALS[:2], _QUIET._replace(gain=0.03), *TRIALS[2:]
_SHARES = 1, 0, 0.38, 0.62, 0.24, 0.85, 0.47, 0.09, 0.71  # For each trial, how far along the positions it starts.
_SEARCH_BUDGET = 8.0  # Seconds, by `cost`.


class Outcome(NamedTuple):
    """How a stage compares with its reference: it is proved, or tested, or it differs, or the runs showed nothing."""

    error: float
    tolerance: float
    is_proved: bool = False
    open_lines: tuple[int, ...] = ()  # If it is tested: the first and the last line that a proof did not reach.
    trial: Trial | None = None  # If it differs: the input that shows that.
    refutation: Refutation | None = None  # If it differs in float64.
    rounding: Place | None = None  # If it differs only in float32: the operation that loses the most.
    inconclusive: str | None = None  # If the runs showed nothing: why.

    @property
    def agrees(self) -> bool:
        return self.trial is None and not self.inconclusive


class StageComparison:
    """One stage's comparison. Each step is taken when its result is first asked for."""

    def __init__(self, pair: StagePair) -> None:
        self.pair = pair

    @cached_property
    def error(self) -> float:
        """That of a quick run in float32. It picks the calling conventions, and can veto a proof."""
        return 0.0 if self.pair.is_identical else max(error for error, _ in self._quick_runs)

    @cached_property
    def outcome(self) -> Outcome:
        open_nodes = self._unproved() if self.error <= NEAR else self.pair.graph.nodes
        if open_nodes is None:
            return Outcome(self.error, GROSS_IN_FLOAT32, is_proved=True)
        outcomes = self._trials.compare(self._joint[1], trials=list(map(self.sides.at, _TRIALS, _SHARES)))
        if found := Refutation.earliest(self._trials, outcomes):
            return _refuted(found)
        if reason := next((each.why_inconclusive for each in outcomes if each.why_inconclusive), None):
            return Outcome(
                np.inf, np.inf, inconclusive=f"the runs of the {self.pair.stage.name} showed nothing: {reason}"
            )
        error, trial = max(self._quick_runs, key=lambda each: each[0])
        if error > GROSS_IN_FLOAT32:
            side = self.sides.in_float32().split()[1]
            if (loss := measure_loss(side, self.feed, trial, np.inf)).error > GROSS_IN_FLOAT32:
                return Outcome(error, GROSS_IN_FLOAT32, trial=trial, rounding=Place.of(side.graph, loss.node))
        lines = [node.line for node in open_nodes if node.line and node.name != "constant"] or [self.pair.graph.line]
        worst = max(outcomes, key=lambda each: each.error / each.tolerance)
        return Outcome(worst.error, worst.tolerance, open_lines=(min(lines), max(lines)))

    def search(self, guard: Node) -> Outcome | None:
        """Looks for an input on which this operation of the module makes the stage differ."""
        joint, outputs = self._joint
        own = [
            node.result for node in joint.right.graph.nodes if (node.origin, node.name) == (guard.origin, guard.name)
        ]
        searcher = Searcher(joint, self.feed, outputs[0], (), changes_floats=True, guards=own)
        found = searcher.find(lambda trial: first_difference(self._trials, outputs, trial), _SEARCH_BUDGET)
        return found and _refuted(found)

    def run_from(self, start: int) -> Outcome | None:
        """The difference that a run with every sequence at this position shows, if it shows one."""
        trial = TRIALS[0]._replace(chosen={x: np.full(x.type.shape, start, x.type.dtype) for x in self.sides.starts})
        found = first_difference(self._trials, self._joint[1], trial)
        return found and _refuted(found)

    def culprit(self, outcome: Outcome) -> tuple[Place, str]:
        """The module's operation at which it goes wrong, and perhaps a sentence with a gap for its name."""
        if place := outcome.rounding:
            return place, "the stage is the model's over the reals, but this {} rounds its values away"
        assert outcome.refutation
        trials, failing = outcome.refutation
        first = locate(trials, failing.pair, failing.trial).right
        if place := find_superfluous(outcome.refutation, first):
            return place, "the stage agrees with the Flax model only without this {}"
        return first, ""

    @cached_property
    def sides(self) -> Sides:
        """As they are run."""
        return self.whole.for_running(self.pair.binding.signature)

    @cached_property
    def whole(self) -> Sides:
        return Sides.of(self.pair, self.pair.flax_graph)

    @cached_property
    def feed(self) -> Feed:
        return Feed(self._joint[0])

    @cached_property
    def _joint(self) -> tuple[JointGraph, list[Pair]]:
        return join(*self.sides.split())

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._joint[0], self.feed, floor=_FLOOR)

    @cached_property
    def _quick_runs(self) -> list[tuple[float, Trial]]:
        flax, own = (Runner(side.graph) for side in self.sides.in_float32().split())
        errors = []
        for trial in (self.sides.at(TRIALS[0], 1), self.sides.at(_QUIET, 0)):
            arrays = [self.feed.values(each, trial, each.type.dtype) for each in self.sides.sources]
            errors.append((largest_float_error(own(arrays), flax(arrays)), trial))
        return errors

    def _unproved(self) -> list[Node] | None:
        """None if the stage is proved, or else the module's operations from the first piece that is not."""
        pair, reference = self.pair, self.pair.reference
        if pair.is_identical:
            return None
        sides, layers = self.whole, reference.signature.config.layers
        has_few_experts = any(each.routing and each.routing.experts <= MOST_RANKED for each in layers)
        # A module that rounds exactly as the model does groups its tokens by expert as the model does, too.
        if "feed-forward" in pair.stage.name and has_few_experts and self.error:
            sides = Sides.of(pair, replace(reference, runs_all_experts=True).graph(pair.graph))
        domains = {each: each.domain for each in sides.sources if each.domain}
        joint, outputs = join(
            *(ask_the_masks(join_shards(prepare(each, domains))) for each in sides.in_float32().split())
        )
        differing = [each for each in outputs if not joint.is_identical(each)]
        premises = Premises(hidden_below=MASKED, has_ties=not any(each.routing for each in layers))
        return unproved_nodes(joint, differing, from_weights(joint) | from_positions(joint), domains, premises)


def _refuted(found: Refutation) -> Outcome:
    return Outcome(found.outcome.error, found.outcome.tolerance, trial=found.outcome.trial, refutation=found)
