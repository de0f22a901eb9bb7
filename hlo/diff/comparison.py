"""Compares two functions whose arguments are paired: decides what to run and to prove, and fills in the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hlo.compare.feed import Feed
from hlo.compare.joint import JointGraph, Pair
from hlo.compare.locate import locate
from hlo.compare.pairing import Pairing
from hlo.compare.place import Divergence, Place
from hlo.compare.probes import TRIALS, Trial
from hlo.compare.proof.prover import OVER_THE_REALS, Open
from hlo.compare.rounding import are_written_alike, measure_loss, narrowness, run_as_written
from hlo.compare.search.veto import GROSS, find_gross_difference
from hlo.compare.segments import Segments, find_cuts
from hlo.compare.trials import Outcome, Refutation, Trials, cost, first_difference
from hlo.compare.witness import Witness
from hlo.diff.reduce import Reduction
from hlo.diff.report import Difference, DiffReport, OutputError, Rounding, Unproved
from hlo.diff.settling import Settling
from hlo.ir.error import relative_error
from hlo.ir.graph import ancestors
from hloserve.model.errors import InputError

WHOLE_BUDGET = 15.0  # Seconds, by `cost`, of one run of both modules. Above this, only segments are run.
_NEAR = 1e-6, 0.05  # The least and the most by which two values may be apart in float64, and be proposed as equal.
_VISIBLE = 1e-5  # An error in the modules' own types that a searched input must reach.


@dataclass(frozen=True)
class Settings:
    """The options of the `diff` command."""

    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    full: bool = False
    function: str | None = None

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def budget(self) -> float:
        """The seconds that a whole run may take. Real inputs and a tolerance both need one, however long it takes."""
        return np.inf if self.full or self.inputs or self.has_tolerance else WHOLE_BUDGET


class Comparison:
    """The comparison of one pair of functions. Tests come first, since they find most faults at once."""

    def __init__(self, pairing: Pairing, settings: Settings, report: DiffReport) -> None:
        self._pairing, self._settings, self._report = pairing, settings, report
        self._sides = pairing.left, pairing.right
        self._joint = joint = JointGraph.of(pairing.left, pairing.right)
        self._feed, self._pairs = Feed(joint), joint.outputs(pairing.outputs)
        self._differing = [each for each in self._pairs if not joint.is_identical(each)]
        self._outputs = [  # As each module itself has them, in the order of the pairs.
            [pairing.left.graph.results[each.left] for each in pairing.outputs],
            [pairing.right.graph.results[each.right] for each in pairing.outputs],
        ]
        self._is_large = cost(ancestors(x for each in self._pairs for x in joint.values(each))) > settings.budget

    def run(self) -> None:
        report, (left, right) = self._report, (side.graph for side in self._sides)
        for pair, ours, theirs in zip(self._pairs, *self._outputs, strict=True):
            if ours.shape != theirs.shape or ours.type.is_inexact != theirs.type.is_inexact:
                cause = f"{pair.name} is {ours.type} in the left, and {theirs.type} in the right"
                self._report_difference(Divergence(Place.of(left, ours.node), Place.of(right, theirs.node), cause))
                return
        if not self._differing and are_written_alike(self._sides, self._outputs):
            report.method = report.method or "they are the same operation for operation, so nothing was run"
            return
        self._pairing.check_runnable((report.left, report.right))
        outcomes = self._judge_as_written() if self._settings.has_tolerance else self._judge_in_float64()
        if not report.first_difference and (left.float_types() != right.float_types() or not self._differing):
            self._judge_rounding()
        if not report.first_difference and not self._settings.has_tolerance and not self._is_large:
            self._veto()
        if not report.first_difference and self._differing:
            self._settle(outcomes)
        if not report.first_difference:
            report.assume(*OVER_THE_REALS, *self._feed.assumptions())

    def _judge_in_float64(self) -> list[Outcome]:
        """Runs both modules in float64: whole if that is cheap, and otherwise only the parts that differ."""
        joint, report, pairs = self._joint, self._report, self._differing
        if not pairs:
            report.method = "apart from their types, they are the same operation for operation"
            return []
        if self._is_large and (cuts := find_cuts(joint)):
            segments = Segments(joint, self._feed, cuts, pairs)
            failure, outcomes = segments.compare(), segments.outcomes
            report.method = "the parts that differ were run in float64, with the products around them drawn at random"
            if failure:
                outcomes = [failure.outcome]
                self._report_refutation(Refutation(failure.trials, failure.start), failure.outcome.pair in pairs)
        else:
            trials = Trials(joint, self._feed)
            outcomes = trials.compare(pairs)
            draws = "once" if trials.count == 1 else f"on {trials.count} sets of inputs"
            report.method = f"both were run whole in float64, {draws}"
            self._locate_first(trials, outcomes)
        report.outputs += [OutputError(each.pair.name, each.error, each.tolerance) for each in outcomes]
        return outcomes

    def _judge_as_written(self) -> list[Outcome]:
        """Applies the user's tolerance to the outputs as the modules compute them, in their own types."""
        report, rtol, atol = self._report, self._settings.rtol or 0.0, self._settings.atol or 0.0
        outcomes = Trials(self._joint, self._feed, rtol=rtol, atol=atol).compare(self._differing or self._pairs)
        failing = [each.trial for each in outcomes if not each.agrees]
        for trial in failing[:1] or (TRIALS[0], TRIALS[2]):  # The last, if the first gives only NaN.
            ours, theirs = self._run_as_written(trial)
            if all(np.isfinite(each).any() for each in ours if each.size):
                break
        errors = [relative_error(right, left, atol=atol) for left, right in zip(ours, theirs, strict=True)]
        report.method = f"both were run whole in their own types, with rtol {rtol:g} and atol {atol:g}"
        report.outputs += [OutputError(each.name, error, rtol) for each, error in zip(self._pairs, errors, strict=True)]
        if max(errors, default=0) <= rtol:
            return [replace(each, tolerance=0, varies=each.varies or bool(failing)) for each in outcomes]
        trials = Trials(self._joint, self._feed)
        if failing:
            self._locate_first(trials, outcomes)
        elif self._differing:
            self._locate_first(trials, trials.compare(self._differing))
        if not report.first_difference:
            self._blame_rounding(trial, "only rounding parts them, and it grows most here")
        return outcomes

    def _judge_rounding(self) -> None:
        is_left = narrowness(self._pairing.left) > narrowness(self._pairing.right)
        loss = measure_loss(self._sides[not is_left], self._feed, TRIALS[0], self._settings.budget)
        self._report.rounding = Rounding.of(loss, is_left)
        if loss.error > GROSS and not self._settings.has_tolerance:
            self._blame_rounding(TRIALS[0])

    def _veto(self) -> None:
        if not (trial := find_gross_difference(self._pairing, self._outputs, self._feed)):
            return
        self._report.method = "both were run whole in their own types"
        self._report.outputs = self._errors_as_written(trial, GROSS)
        if found := first_difference(Trials(self._joint, self._feed), self._differing, trial):
            self._report_refutation(found)
        else:
            self._blame_rounding(trial)

    def _settle(self, outcomes: Sequence[Outcome]) -> None:
        """Proves what the tests agree on. Where a guard is left open, it searches, or else raises InputError."""
        report, settings, error = self._report, self._settings, max((each.error for each in outcomes), default=0.0)
        if settings.has_tolerance and error > _VISIBLE:  # One approximates the other, so there is nothing to prove.
            report.unproved += [self._unproved(each) for each in self._differing]
            self._require_evidence(outcomes)
            return
        settling = Settling(self._pairing, self._feed, float(np.clip(30 * error, *_NEAR)), in_segments=self._is_large)
        tested, unsettled = settling.proof.tested, settling.proof.unsettled
        if found := settling.search(self._confirm, changes_floats=not settings.has_tolerance):
            is_whole = found.trials.joint is self._joint
            report.method = f"{'both were' if is_whole else 'the part that differs was'} run on a searched input"
            report.outputs = [OutputError(found.outcome.pair.name, found.outcome.error, found.outcome.tolerance)]
            self._report_refutation(found, is_whole)
            return
        report.unproved += [self._unproved(each.pair, is_smooth=each in tested) for each in (*tested, *unsettled)]
        if tested or unsettled:
            self._require_evidence(outcomes)
        is_drawn = any(not source.read for source in self._joint.sources.values())
        if unsettled and is_drawn and not settings.has_tolerance:
            raise InputError(_why_open(unsettled[0]))

    def _confirm(self, trial: Trial) -> Refutation | None:
        """A searched input counts if the outputs differ both in float64 and in the modules' own types."""
        rtol, atol = self._settings.rtol or 0.0, self._settings.atol or 0.0
        found = first_difference(Trials(self._joint, self._feed, rtol=rtol, atol=atol), self._differing, trial)
        is_visible = found and any(x.error > x.tolerance for x in self._errors_as_written(trial, rtol or _VISIBLE))
        return found if is_visible else None

    def _run_as_written(self, trial: Trial) -> list[list[np.ndarray]]:
        return [run_as_written(*each, self._feed, trial) for each in zip(self._sides, self._outputs, strict=True)]

    def _errors_as_written(self, trial: Trial, tolerance: float) -> list[OutputError]:
        rows, atol = zip(self._pairs, *self._run_as_written(trial), strict=True), self._settings.atol or 0.0
        return [OutputError(pair.name, relative_error(right, left, atol=atol), tolerance) for pair, left, right in rows]

    def _require_evidence(self, outcomes: Sequence[Outcome]) -> None:
        """Raises InputError if the modules agreed only because the runs showed nothing, as when all is NaN."""
        joint, reasons = self._joint, [reason for each in outcomes if (reason := each.why_inconclusive)]
        is_constant = all(value in joint.constants for each in self._pairs for value in joint.values(each))
        if is_constant and not all(source.is_own for source in joint.sources.values()):
            reasons.append("no output depends on the inputs in either module")
        if reasons:
            hint = "" if self._settings.inputs else "; pass real inputs with --inputs"
            raise InputError(f"the runs showed nothing: {reasons[0]}{hint}")

    def _unproved(self, pair: Pair, *, is_smooth: bool = False) -> Unproved:
        left, right = (
            Place.of(self._joint.left.graph, pair.left.node),
            Place.of(self._joint.right.graph, pair.right.node),
        )
        return Unproved(left.origin.line, right.origin.line, left.operation, right.operation, is_smooth)

    def _locate_first(self, trials: Trials, outcomes: Sequence[Outcome]) -> None:
        if found := Refutation.earliest(trials, outcomes):
            self._report_refutation(found)

    def _report_refutation(self, found: Refutation, reaches_an_output: bool = True) -> None:
        joint, (_, outcome) = found.trials.joint, found
        place = locate(found.trials, outcome.pair, outcome.trial)
        self._report_difference(place, outcome.trial)
        self._report.reduction = Reduction(joint, self._feed, outcome.trial, [outcome.pair], (place.left, place.right))
        if joint is not self._joint:
            used = {operand for node in ancestors(joint.values(outcome.pair)) for operand in node.operands}
            self._report.witness = Witness(
                self._feed, outcome.trial, (own for x, own in joint.sources.items() if x in used)
            )
        if not reaches_an_output:
            self._report.assume("the rest does not undo the difference; --full follows it to the outputs")

    def _blame_rounding(self, trial: Trial, cause: str | None = None) -> None:
        """Reports a difference at the operation that loses the most, and at its counterpart in the other module."""
        losses = [measure_loss(side, self._feed, trial, self._settings.budget) for side in self._sides]
        is_left, joint = losses[0].error > losses[1].error, self._joint
        loss = losses[not is_left]
        written = JointGraph.as_written(*self._sides)
        self._report.reduction = Reduction(written, self._feed, trial, written.outputs(self._pairing.outputs))
        if loss.node and written.merged[loss.node.result] in written.shared:  # Both lose that, so it is no difference.
            left, right = (Place.of(written.graph, each.node) for each in self._report.reduction.ends())
            self._report_difference(Divergence(left, right, "they first part here, in their own types"), trial)
            return
        self._report.rounding = Rounding.of(loss, is_left)
        own, other = (joint.left.graph, joint.right.graph) if is_left else (joint.right.graph, joint.left.graph)
        node = loss.node or own.results[0].node
        origins = {node.origin} if node else set()
        if node and node.name == "convert":  # A conversion is gone in float64, and its operand stands for it.
            origins |= {each.node.origin for each in node.operands if each.node}
        values = {joint.merged[each.result] for each in own.nodes if each.origin in origins}
        twin = next((each for each in other.nodes if joint.merged[each.result] in values), other.results[0].node)
        places = [Place.of(own, node), Place.of(other, twin)]
        left, right = places if is_left else places[::-1]
        cause = cause or ("its type overflows here" if loss.error == np.inf else "its type loses the most here")
        self._report_difference(Divergence(left, right, cause, loss.after), trial)

    def _report_difference(self, divergence: Divergence, trial: Trial = TRIALS[0]) -> None:
        left, right = (side.graph.module for side in self._sides)
        self._report.first_difference = Difference.of(divergence, left, right)
        self._report.witness = Witness(self._feed, trial, self._joint.sources.values())


def _why_open(suspect: Open) -> str:
    if guard := suspect.guard:
        side = "left" if suspect.is_left else "right"
        subject = f"the {guard.operation} on line {guard.origin.line} of the {side} has no counterpart in the other"
    else:
        lines = [each.node.line if each.node else 0 for each in (suspect.pair.left, suspect.pair.right)]
        subject = f"line {lines[0]} of the left and line {lines[1]} of the right are equal only for some operands"
    return f"{subject}, and neither a proof nor an input that shows a difference was found"
