"""A small summary of a tensor, by which a value of one module is found among those of the other."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hlo.ir.magnitudes import HUGE

MOMENTS = 6  # How many a sketch has.
_SAMPLE = 1024


class Sketch(NamedTuple):
    # The same for any order of the elements, and for copies of them: the mean, the mean magnitude, the mean square,
    # the least and the greatest, and the share that is masked or not finite, which the others leave out.
    moments: np.ndarray
    sample: np.ndarray  # Elements at fixed places, which tell one order from another.

    @classmethod
    def of(cls, array: ArrayLike) -> "Sketch":
        flat = np.ravel(array)
        if flat.dtype.kind == "c":
            flat = flat.astype(np.complex128).view(np.float64)
        flat = flat.astype(np.float64, copy=False)
        size = flat.size
        if size and not (flat.min() > -HUGE and flat.max() < HUGE):
            flat = flat[np.abs(flat) < HUGE]
        if not flat.size:
            return cls(np.array([0, 0, 0, 0, 0, 1.0]), sample(array))
        means = np.array([flat.sum(), np.abs(flat).sum(), np.einsum("i,i", flat, flat)]) / flat.size
        return cls(np.array([*means, flat.min(), flat.max(), 1 - flat.size / size]), sample(array))


def sample(array: ArrayLike) -> np.ndarray:
    """Up to 1,024 elements, from places that depend only on the array's size."""
    flat = np.ravel(array)
    picked = flat if flat.size <= _SAMPLE else flat[_places(flat.size)]
    return picked.astype(np.complex128 if flat.dtype.kind == "c" else np.float64)


@lru_cache(maxsize=256)
def _places(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(size).integers(size, size=_SAMPLE))


def together(parts: Sequence[np.ndarray], sizes: Sequence[int] | None = None) -> np.ndarray:
    """The moments of a tensor, from those of its tiles. Without `sizes`, these are equally large."""
    stacked = np.array(parts)
    means = np.average(stacked, axis=0, weights=sizes)
    return np.array([*means[:3], stacked[:, 3].min(), stacked[:, 4].max(), means[5]])


def distances(moments: np.ndarray, others: np.ndarray) -> np.ndarray:
    """How far one tensor's moments are from each row of `others`, relative to its root mean square."""
    size = np.sqrt(moments[2]) or 1.0
    return (np.abs(others - moments) / [size, size, 2 * size**2, size, size, 1]).max(axis=-1)
