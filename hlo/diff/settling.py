"""Settles what tests on random inputs agree on: by a proof, or by the rare input that they missed."""

from collections.abc import Callable

from hlo.compare.feed import Feed
from hlo.compare.joint import JointGraph, Pair
from hlo.compare.pairing import Pairing
from hlo.compare.probes import Trial
from hlo.compare.proof.prepare import prepare
from hlo.compare.proof.proposals import from_samples
from hlo.compare.proof.prover import Open, prove
from hlo.compare.search.searcher import Searcher
from hlo.compare.segments import find_cuts
from hlo.compare.trials import Refutation, Trials, first_difference
from hlo.ir.graph import ancestors

_BUDGETS = 8.0, 3.0, 2.0, 1.0  # Seconds, by `cost`, of the searches. Each is for one kind of piece.


class Settling:
    """The proof for two modules, and the searches for what it leaves open.

    `nearness` is how far apart two equal values may be in float64. With `in_segments`, nothing is run whole.
    """

    def __init__(self, pairing: Pairing, feed: Feed, nearness: float, *, in_segments: bool) -> None:
        self._feed = feed
        self._joint = joint = JointGraph.of(prepare(pairing.left, feed.domains), prepare(pairing.right, feed.domains))
        self._outputs = joint.outputs(pairing.outputs)
        self._cuts = find_cuts(joint) if in_segments else []
        differing = [each for each in self._outputs if not joint.is_identical(each)]
        if self._cuts:
            proposals = {right: left for left, right in (joint.values(cut.pair) for cut in self._cuts)}
        else:
            proposals = from_samples(joint, feed, differing, nearness)
        self.proof = prove(joint, differing, proposals, feed.domains)

    def search(self, confirm: Callable[[Trial], Refutation | None], *, changes_floats: bool) -> Refutation | None:
        """`confirm` runs the whole modules. In segments, it is the end of the segment that must differ instead."""
        stand_ins = {node.result: cut.stand_in for cut in self._cuts for node in (cut.left, cut.right)}
        joint = JointGraph(self._joint.left, self._joint.right, stand_ins) if stand_ins else self._joint
        self._feed.extend(joint)
        kinds: dict[object, Open] = {}
        for each in self.proof.unsettled:
            kinds.setdefault(each.signature, each)
        for suspect, budget in zip(kinds.values(), _BUDGETS, strict=False):
            searcher = Searcher(joint, self._feed, suspect.pair, suspect.numbers, changes_floats=changes_floats)
            if found := searcher.find(self._at_the_end(joint, suspect.pair) if stand_ins else confirm, budget):
                return found
        return None

    def _at_the_end(self, joint: JointGraph, suspect: Pair) -> Callable[[Trial], Refutation | None]:
        def is_after(end: Pair) -> bool:
            values = joint.values(end)
            inside = {*values, *(each for node in ancestors(values) for each in node.results)}
            return end.order >= suspect.order and inside.issuperset(joint.values(suspect))

        ends = sorted((*(cut.pair for cut in self._cuts), *self._outputs), key=lambda each: each.order)
        trials, end = Trials(joint, self._feed), next(filter(is_after, ends), suspect)
        return lambda trial: first_difference(trials, [end], trial)
