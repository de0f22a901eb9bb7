"""Runs two modules in their own types, since what is equal over the reals can be grossly apart in floats."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from hlo.compare.constants import unit_roundoff
from hlo.compare.feed import Feed
from hlo.compare.pairing import Pairing
from hlo.compare.probes import TRIALS, Trial
from hlo.compare.rounding import run_as_written
from hlo.compare.search.changes import padded_on_the_left, with_a_zero_row
from hlo.compare.side import Source
from hlo.ir.error import relative_error
from hlo.ir.graph import Value
from hloserve.model.errors import InputError

GROSS = 0.2  # An average error above this is no rounding, in any type.
GROSS_IN_FLOAT32 = 0.02
_CHAOS_MARGIN = 8  # Times what the left itself changes by when its inputs move in their last place.
_LONG_CONTEXT = 70_000  # Past what float16 can hold.


def find_gross_difference(pairing: Pairing, outputs: Sequence[Sequence[Value]], feed: Feed) -> Trial | None:
    """An everyday input on which the outputs are far apart. `outputs` has each side's, in one order."""
    sides = pairing.left, pairing.right
    drawn = [each for each in dict.fromkeys(sides[0].sources + sides[1].sources) if not each.read and each.type.size]
    coarsest = min(
        (each for side in sides for each in side.graph.float_types()), key=lambda x: x.itemsize, default=None
    )
    gross = GROSS if coarsest is not None and coarsest.itemsize < 4 else GROSS_IN_FLOAT32
    for trial in _everyday_trials([each for each in drawn if not feed.is_weight(each)], feed):
        try:
            left, right = (run_as_written(*each, feed, trial) for each in zip(sides, outputs, strict=True))
        except InputError:  # A loop did not end.
            continue
        if (errors := _errors(right, left)).max(initial=0) > gross:
            nudged = dict(trial.chosen)
            nudged.update((each, _nudged(each, trial, feed)) for each in drawn if each.type.is_float)
            moved = run_as_written(sides[0], outputs[0], feed, trial._replace(chosen=nudged))
            if (errors > np.maximum(gross, _CHAOS_MARGIN * _errors(moved, left))).any():
                return trial
    return None


def _errors(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([relative_error(*each, average=True) for each in zip(actual, expected, strict=True)])


def _everyday_trials(inputs: Sequence[Source], feed: Feed) -> Iterator[Trial]:
    """Random inputs, then long contexts, then padding. Each comes by itself, since a NaN would hide all else."""
    random, base = np.random.default_rng(0), TRIALS[0]
    large, masks, holes, zeros = (dict[object, np.ndarray]() for _ in range(4))
    for source in inputs:
        (shape, dtype), domain = source.type, feed.domains.get(source)
        if dtype.kind == "b" or (domain and domain.limit == 2):
            if shape:
                masks[source] = padded_on_the_left(np.empty(shape, bool), random).astype(dtype)
                holes[source] = (random.random(shape) < 0.5).astype(dtype)
                holes[source][..., 0] = 0  # So that a causal row sees nothing, and the mask's own value counts.
        elif source.type.is_integer and dtype.itemsize > 1:
            limit = domain.limit if domain else min(_LONG_CONTEXT, jnp.iinfo(dtype).max)
            large[source] = np.asarray(random.integers(limit // 2, limit, shape, dtype))
            large[source].flat[-1] = limit - 1
        elif source.type.is_float and len(shape) > 1:
            zeros[source] = with_a_zero_row(feed.values(source, base, dtype), random)
    yield base
    yield from (base._replace(chosen=each) for each in (large, masks, holes, zeros) if each)


def _nudged(source: Source, trial: Trial, feed: Feed) -> np.ndarray:
    """Moved as by one rounding in float32. What 16-bit types lose is allowed for already."""
    array = feed.values(source, trial, source.type.dtype)
    shifts = np.random.default_rng(0).choice(np.array([-2, 0, 2], np.float32), array.shape)
    return np.asarray(array * (1 + shifts * unit_roundoff(shifts.dtype)), array.dtype)
