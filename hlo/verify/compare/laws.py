"""The ways in which a decoder's terms change with the position. Each law predicts a term from a few of its values."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from hlo.verify.assumed import ANGLE_ERROR, FREQUENCY_ERROR
from hlo.verify.recognise.origins import Origins, Term
from hloserve.model import rope

Samples = Mapping[int, np.ndarray]  # A term's values at some steps of a sweep, in order, with the first and the last.
Law = Callable[[int, np.ndarray], bool]  # Whether the term's value at a step is the predicted one.

_FITTED_ROWS = 256  # Positions from which the frequency of each of a table's columns is chosen.
_SINE_ERROR, _NARROW_SINE_ERROR = 1e-4, 2.0**-6  # In float32, and where tables may be rounded to 16 bits.
_FIRST_INDEX = {"gather": 1, "torch_index_select": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}


def is_index(term: Term) -> bool:
    """Whether the term says where to read or write."""
    return (
        term.operand == 1 if term.node.name == "scatter" else term.operand >= _FIRST_INDEX.get(term.node.name, np.inf)
    )


def is_rotation(term: Term) -> bool:
    """Whether the term may be one of RoPE's factors."""
    return term.after in ("wq", "wk") and term.value.type.is_inexact


def laws_between(term: Term, samples: Samples) -> Iterator[Law]:
    """The laws that fix a term by its two ends, which the trials have run.

    It stays as it is, or it is an index that counts the steps, or it marks slots and moves along them.
    """
    (begin, first), *_, (end, last) = *samples.items(), max(samples.items(), key=lambda each: each[0])
    yield lambda step, value: np.array_equal(value, first, equal_nan=True)
    if is_index(term) and end > begin:
        slope = (last.astype(np.int64) - first) // (end - begin)
        yield lambda step, value: np.array_equal(value, first + slope * (step - begin))
    elif term.after in ("wk", "wv", "scores") or term.place.block.kind == "head":
        yield from (
            _shifting(first, last, axis, begin, end) for axis, x in enumerate(first.shape) if x > end - begin > 0
        )


def _shifting(first: np.ndarray, last: np.ndarray, axis: int, begin: int, end: int) -> Law:
    whole = np.concatenate([last.swapaxes(0, axis)[: end - begin], first.swapaxes(0, axis)])
    return lambda step, value: np.array_equal(value.swapaxes(0, axis), whole[end - step :][: first.shape[axis]])


def rotation_laws(origins: Origins, term: Term, samples: Samples) -> Iterator[Law]:
    """Each column is the cosine or the sine of one of the model's angles. There is a law for each axis of tokens."""
    length = origins.binding.signature.length
    axes = [axis for axis, size in enumerate(term.value.shape) if size == length] if length > 1 else [None]
    yield from (_rotation(origins, term, samples, axis) for axis in axes)


def _rotation(origins: Origins, term: Term, samples: Samples, axis: int | None) -> Law:
    signature = origins.binding.signature
    layer, length = signature.config.layers[term.place.block.layer or 0], signature.length
    own, scale = (rope.frequencies(layer.rope, signature.slots), layer.rope.scale) if layer.rope else ([], 1)
    # The scale of the scores may have been folded into the table. A frequency of 0 leaves an element as it is.
    gains = np.unique(np.outer([1, scale], [1, layer.score_scale, layer.score_scale**0.5]))
    grid = np.meshgrid(np.r_[own, 0], np.arange(4) * np.pi / 2, gains)
    frequency, phase, gain = (each.ravel() for each in grid)

    def rows(value: np.ndarray) -> np.ndarray:
        table = (value if axis is None else np.moveaxis(value, axis, 0)).reshape(length, -1)
        return np.hstack([table.real, table.imag]) if table.dtype.kind == "c" else table

    positions = np.concatenate([start + np.arange(length) for start in samples])
    chosen = np.unique(np.geomspace(1, len(positions), _FITTED_ROWS).astype(int) - 1)
    known = np.concatenate(list(map(rows, samples.values())))[chosen].astype(float)
    candidates = gain * np.cos(np.outer(positions[chosen], frequency) + phase)
    best = np.argmin(np.square(candidates).sum(axis=0) - 2 * known.T @ candidates, axis=1)
    frequency, phase, gain = frequency[best], phase[best], gain[best]
    floor = _NARROW_SINE_ERROR if origins.binding.is_widened else _SINE_ERROR
    drift = np.minimum(ANGLE_ERROR, FREQUENCY_ERROR * frequency)

    def holds(start: int, value: np.ndarray) -> bool:
        at = np.arange(start, start + length)[:, None]
        return bool((np.abs(rows(value) / gain - np.cos(at * frequency + phase)) <= floor + at * drift).all())

    return holds
