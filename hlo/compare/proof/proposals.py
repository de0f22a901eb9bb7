"""Proposes values of the two modules that may be equal. Whether they are is for the prover to say."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np

from hlo.compare.feed import Feed, Loader
from hlo.compare.joint import JointGraph, Pair, WideSide, all_values
from hlo.compare.probes import TRIALS
from hlo.compare.sketch import sample
from hlo.ir.analyses.weights import is_stored, is_weight
from hlo.ir.graph import PRODUCTS, Node, Value, ancestors, constant_values
from hlo.ir.interpreter import Interpreter
from hlo.ir.magnitudes import HUGE
from hlo.ir.patterns import behind
from hlo.ir.views import RESHAPES, VIEWING

_COMPARED = 64  # Elements of each value.


def from_samples(joint: JointGraph, feed: Feed, outputs: Sequence[Pair], tolerance: float) -> dict[Value, Value]:
    """For each value that only the right computes, the left's that came nearest in a run, if one came near."""
    samples: dict[Value, np.ndarray] = {}

    def keep(value: Value, array: jax.Array | np.ndarray) -> None:
        if value not in joint.constants and value.type.dtype.kind != "c":
            picked = sample(array)[:: max(1, min(value.type.size, 1024) // _COMPARED)]
            picked = np.nan_to_num(picked, nan=0).clip(-HUGE, HUGE)
            if len(np.unique(picked)) > 1 or (picked % 1).any():  # All zeros, say, would match anything of the kind.
                samples[value] = picked

    def observe(node: Node, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> None:
        for value, array in zip(node.results, results, strict=True):
            keep(value, array)

    values = [value for pair in outputs for value in joint.values(pair)]
    for trial in (TRIALS[0], TRIALS[2]):  # The last, if the first gives only NaN.
        arrays = Interpreter(observe).run(values, Loader(feed, joint.sources, trial, redraw=True))
        if all(np.isfinite(each).any() for each in arrays if each.size):
            break
    ours = dict.fromkeys(joint.merged[each] for each in all_values(joint.left.graph))
    by_size = defaultdict(list)
    for value in (each for each in ours if each in samples):
        by_size[value.type.size, value.type.dtype].append(value)
    stacks = {key: np.array([samples[each] for each in values]) for key, values in by_size.items()}
    proposals = {}
    for value in (each for each in joint.graph.results if each in samples and each not in ours):
        if (key := (value.type.size, value.type.dtype)) in stacks:
            own = samples[value]
            errors = np.abs(stacks[key] - own).max(axis=1) / (np.abs(own[np.abs(own) < HUGE]).max(initial=0) or 1)
            if (least := errors.min()) <= (tolerance if value.type.is_float else 0):
                nearest = [by_size[key][at] for at in np.flatnonzero(errors <= 2 * least)]
                proposals[value] = max(nearest, key=lambda each: _is_alike(each, value))
    return proposals


def from_weights(joint: JointGraph) -> dict[Value, Value]:
    """For each product that both modules make with one weight, its result and its other operand. Nothing is run."""
    ours, theirs = (_weight_products(joint, side) for side in (joint.left, joint.right))
    pairs = (pair for weight in ours.keys() & theirs.keys() for pair in zip(theirs[weight], ours[weight], strict=True))
    return {right: left for right, left in pairs if right.type.size == left.type.size}


def from_positions(joint: JointGraph) -> dict[Value, Value]:
    """For each of the right's tensors that integers of a known domain alone make, the left's last one of its type."""
    given = [each for each, source in joint.sources.items() if source.domain]
    known = constant_values(joint.graph, given) - joint.constants
    taken = (operand for node in joint.graph.nodes if node.result not in known for operand in node.operands)
    ends = dict.fromkeys(behind(each, VIEWING - {"slice"}) for each in taken if each in known)
    ours = [joint.merged[each] for each in all_values(joint.left.graph)]
    by_type = {(x.type.size, x.type.dtype): x for x in ours if x in known and x.node and x.node.name not in VIEWING}
    theirs = {each: by_type.get((each.type.size, each.type.dtype)) for each in ends.keys() - ours if each.node}
    return {right: left for right, left in theirs.items() if left and not left.type.is_integer}


def _weight_products(joint: JointGraph, side: WideSide) -> dict[Value, tuple[Value, Value]]:
    """By the argument that holds the weight's elements. One that is in several products is left out."""
    found = defaultdict(list)
    for node in side.graph.nodes:
        if node.name in PRODUCTS and is_weight(weight := node.operands[1]):
            stored = {weight, *(operand for each in ancestors([weight]) for operand in each.operands)}
            largest = max(filter(is_stored, stored), key=lambda each: (each.type.size, each.index))
            found[joint.merged[largest]].append(
                (joint.merged[behind(node.operands[0], RESHAPES)], joint.merged[node.result])
            )
    return {weight: products[0] for weight, products in found.items() if len(products) == 1}


def _is_alike(left: Value, right: Value) -> bool:
    return bool(left.node and right.node and left.node.form == right.node.form)
