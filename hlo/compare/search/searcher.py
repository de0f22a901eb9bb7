"""Searches for an input on which two values differ that no proof has shown equal.

It changes one input at a time, then several, starting from those that made a guard go a new way. For a guard on floats
it also solves for the scale of an input at which the guard turns.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, zip_longest
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compare.constants import compact_array, unit_roundoff
from hlo.compare.feed import Feed, Loader
from hlo.compare.guards import tests_for_nan
from hlo.compare.joint import JointGraph, Pair
from hlo.compare.probes import TRIALS, Trial
from hlo.compare.search.changes import Change, changes_for
from hlo.compare.side import Source
from hlo.compare.trials import cost
from hlo.compare.uses import VIEWS
from hlo.ir.dimensions import index_limits
from hlo.ir.graph import Node, Value, ancestors, walk
from hlo.ir.interpreter import Interpreter
from hlo.ir.magnitudes import HUGE
from hlo.ir.patterns import behind
from hloserve.model.errors import InputError

_RUNS = 16, 1500  # The fewest and the most, whatever they cost.
_MOST_REJECTED = 50  # Inputs that part the two values, but not the outputs.
_NEAREST = 200  # Operations before the two values whose constants and guards steer the search.
_MOST_NUMBERS = 24
_MOST_WEIGHTS = 4  # Of the nearest, that are changed too.
_LARGEST = 1 << 24  # Elements of an input that is changed.
_LOOP_STEPS = 50_000
_SECONDS_A_STEP = 5e-5
_SECANT_STEPS = 4
_LOUD = 300
_TWO_SIDED = frozenset({"compare", "maximum", "minimum", "clamp"})

Found = TypeVar("Found")
Margins = dict[tuple[Node, int], np.ndarray]  # For each guard, by how much one operand is above the next.


class Searcher:
    """One search. `numbers` are worth trying as inputs. Without `changes_floats`, those keep their usual sizes.

    It is steered by what comes before any `guards` of the right's, and then by what comes before the suspect.
    """

    def __init__(
        self,
        joint: JointGraph,
        feed: Feed,
        suspect: Pair,
        numbers: Sequence[float],
        *,
        changes_floats: bool,
        guards: Sequence[Value] = (),
    ) -> None:
        self._joint, self._feed, self._values = joint, feed, joint.values(suspect)
        self._random = np.random.default_rng(0)
        first, then = (_nearest_first(joint, each) for each in ([joint.merged[x] for x in guards], self._values))
        nodes, sources = list(dict.fromkeys(first[0] + then[0])), list(dict.fromkeys(first[1] + then[1]))
        near = [inner for node in nodes[:_NEAREST] for inner in walk(node)]
        self._guards = {node for node in near if node.name in _TWO_SIDED and node.result not in joint.constants}
        self._interpreter = Interpreter(self._observe, _LOOP_STEPS)
        self._margins: Margins = {}
        self._seen: set[tuple[Node, int, int]] = set()
        self._corpus = [TRIALS[0]]
        self._cost = cost(nodes)
        others = [each for each in dict.fromkeys(joint.sources.values()) if each not in sources and not each.read]
        self._others = [each for each in others if changes_floats and each.type.is_float and len(each.type.shape) == 1]
        sources = [each for each in sources if not each.read and 0 < each.type.size <= _LARGEST]
        floats = [each for each in sources if each.type.is_float and changes_floats]
        inputs = [each for each in floats if not feed.is_weight(each)]
        self._floats = inputs + [each for each in floats if each not in inputs][:_MOST_WEIGHTS]
        numbers = list(dict.fromkeys([*numbers, *_numbers_in(near)]))[:_MOST_NUMBERS]
        if any(map(tests_for_nan, near)):
            numbers += [np.nan, -np.inf, np.inf]
        groups = [[each] for each in sources if not each.type.is_inexact] + [[each] for each in self._floats]
        self._moves = [
            [(group, change) for change in changes_for(group[0].type, feed.domains.get(group[0]), numbers)]
            for group in groups + [inputs] * (len(inputs) > 1)
        ]
        self._noise = 1e-5 + 4 * max(map(unit_roundoff, joint.left.precisions + joint.right.precisions), default=0)

    def find(self, confirm: Callable[[Trial], Found | None], budget: float) -> Found | None:
        """What `confirm` gives for the first input that parts the two values, and that it does not reject.

        `budget` is in seconds, by `cost`.
        """
        spent = 0.0
        for runs, trial in enumerate(self._trials()):
            if self._differs(trial):
                # A later operation may flatten the difference, unless large biases shift its operand.
                if found := confirm(trial) or confirm(self._with_loud_others(trial)):
                    return found
                spent += cost(self._joint.graph.nodes) + budget / _MOST_REJECTED
            spent += self._cost + self._interpreter.loop_steps * _SECONDS_A_STEP
            if runs > _RUNS[1] or (runs > _RUNS[0] and spent > budget):
                break
        return None

    def _with_loud_others(self, trial: Trial) -> Trial:
        """The same two values, and larger numbers in the vectors that they do not depend on."""
        return self._changed(trial, self._others, lambda array, _: array * _LOUD)

    def _trials(self) -> Iterator[Trial]:
        yield TRIALS[0]
        base = self._margins
        for one_of_each in zip_longest(*self._moves):
            yield from (self._changed(TRIALS[0], *move) for move in one_of_each if move)
        for source in self._floats:
            for guard in (key for key, margins in base.items() if margins.dtype.kind == "f"):
                yield from self._towards_zero(source, guard, base[guard])
        for number in count(len(TRIALS)) if self._moves else ():
            trial = self._corpus[self._random.integers(len(self._corpus))]._replace(number=number)
            for _ in range(self._random.integers(1, 4)):
                moves = self._moves[self._random.integers(len(self._moves))]
                trial = self._changed(trial, *moves[self._random.integers(len(moves))])
            yield trial

    def _towards_zero(self, source: Source, guard: tuple[Node, int], start: np.ndarray) -> Iterator[Trial]:
        """The secant method on the element that is nearest to turning the guard, and then the points around it."""
        if not np.isfinite(start).all() or not start.size:
            return
        element = np.abs(start).argmin()
        earlier, factor = (1.0, start.flat[element]), 1.5

        def scaled(factor: float) -> Trial:
            return self._changed(TRIALS[0], [source], lambda array, _: array * factor)

        for _ in range(_SECANT_STEPS):
            yield scaled(factor)
            margin = self._margins.get(guard, start).flat[element]
            if not np.isfinite(margin) or margin == earlier[1]:
                break
            earlier, factor = (factor, margin), factor - margin * (factor - earlier[0]) / (margin - earlier[1])
        yield from (scaled(factor * (1 + step)) for step in (-1e-6, 1e-6, -1e-3, 1e-3) if earlier[0] != 1)

    @np.errstate(all="ignore")
    def _changed(self, trial: Trial, sources: Sequence[Source], change: Change) -> Trial:
        chosen = dict(trial.chosen)
        for source in sources:
            dtype = source.type.dtype
            array = self._feed.values(source, trial, np.dtype(np.float64) if source.type.is_float else dtype)
            array = np.asarray(change(array, self._random))
            if source.type.is_float:  # Only what was meant to be infinite is.
                most = min(float(jnp.finfo(each).max) for each in (dtype, *source.dtypes))
                array = np.where(np.isinf(array), array, array.clip(-most, most))
            chosen[source] = array.astype(dtype)
        return trial._replace(chosen=chosen)

    def _differs(self, trial: Trial) -> bool:
        """Runs the two values, and keeps the input if a guard went a way that it had not gone before."""
        self._margins, seen = {}, len(self._seen)
        try:
            left, right = self._interpreter.run(self._values, Loader(self._feed, self._joint.sources, trial))
        except InputError:  # A loop did not end.
            return False
        if len(self._seen) > seen:
            self._corpus.append(trial)
        # Each element by its own size, since a logarithm may follow.
        return not np.allclose(left.ravel(), right.ravel(), self._noise * self._values[0].type.is_inexact, 0, True)

    @np.errstate(all="ignore")
    def _observe(self, node: Node, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> None:
        if node in self._guards and node.operands[0].type.dtype.kind != "c":
            arrays = [np.asarray(each, np.float64 if node.operands[0].type.is_float else np.int64) for each in operands]
            for at in range(len(arrays) - 1):
                self._margins[node, at] = margins = np.asarray(arrays[at] - arrays[at + 1])
                self._seen |= {(node, at, sign) for sign in (-1, 0, 1) if (np.sign(margins) == sign).any()}


def _nearest_first(joint: JointGraph, values: Sequence[Value]) -> tuple[list[Node], list[Source]]:
    """The operations and the inputs that the values depend on. Those of one module alone come before all others."""
    order, seen = list(values), set(values)
    for node in (each.node for each in order if each.node):
        order += (new := [each for each in dict.fromkeys(node.operands) if each not in seen])
        seen.update(new)
    apart = ancestors(values, stop=joint.shared)[::-1][: _NEAREST // 4]
    nodes = dict.fromkeys([*apart, *(each.node for each in order if each.node)])
    return list(nodes), list(dict.fromkeys(joint.sources[each] for each in order if not each.node))


def _numbers_in(nodes: Sequence[Node]) -> Iterator[float]:
    """The ends of the operations' constants, and of what they index."""
    for node in nodes:
        yield from (limit for at in range(len(node.operands)) for limit in index_limits(node, at))
        for source in (behind(each, VIEWS).node for each in node.operands if each.type.size):
            if source and source.name == "constant" and source.result.type.dtype.kind != "c":
                array = compact_array(source).astype(np.float64)
                yield from (end for end in (float(array.max()), float(array.min())) if abs(end) < HUGE**2)
