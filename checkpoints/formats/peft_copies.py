"""An adapter's own copy of one of the base's matrices, which PEFT loads in its place, as LoRA factors.

A batch shares the base's matrices among all adapters. So what a copy changes becomes a product of two more factors,
whose rank is the number of rows that differ: none for a frozen table, and a few for one with new tokens.
"""

import logging

import ml_dtypes
import numpy as np

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.weights.adapters import Factors
from hloserve.model.weights.formats import Tensor, split_fields

logger = logging.getLogger("hloserve")

_CHUNK_ELEMENTS = 1 << 22  # Compared at a time, so that a large table is never whole in float32.
_SCALE_ROUNDING = 2.0**-10  # A quantiser may choose its codes before it rounds its scales to float16.
_CLIPPED_STEPS = 2  # How far past the first or the last code a quantiser may leave a weight, to fit the others better.


def difference(copy: np.ndarray, base: StoredTensor) -> Factors | None:
    """The factors of copy - base, or None if the base is that copy, as its format rounds it."""
    tensor, (height, width) = base.read(), base.shape
    indices, changes, step = [], [], max(1, _CHUNK_ELEMENTS // width)
    for first in range(0, height, step):
        rows = copy[first : first + step].astype(np.float32)
        own = Tensor(tensor.format, tensor.data[first : first + step])
        floats = own.floats()[:, :width].astype(np.float32)
        if own.format.is_quantised:
            differs = np.abs(rows - floats) > _rounding(own)[:, :width] + _half_step(rows, copy.dtype)
        elif (dtype := own.format.dtype) == copy.dtype:
            differs = rows != floats
        else:  # Both may be roundings of one original.
            slack = _half_step(rows, copy.dtype)
            differs = ~(((rows - slack).astype(dtype) <= floats) & (floats <= (rows + slack).astype(dtype)))
        is_changed = differs.any(axis=1)
        indices.append(first + np.flatnonzero(is_changed))
        changes.append(rows[is_changed] - floats[is_changed])
    if not len(changed := np.concatenate(indices)):
        return None
    rank = min(len(changed), width)
    logger.info("An adapter replaces %d of the %d rows of %s, at rank %d", len(changed), height, base.stored_name, rank)
    identity, change, up = np.eye(rank, dtype=np.float32), np.concatenate(changes), np.zeros((height, rank), np.float32)
    down, up[changed] = (change, identity) if rank < width else (identity, change)
    return Factors(down, up)


def _half_step(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A bound on how far each value has moved when it was rounded to this type of float."""
    info = ml_dtypes.finfo(dtype)
    return np.maximum(np.abs(values), float(info.tiny)) * (float(info.eps) / 2)


def _rounding(tensor: Tensor) -> np.ndarray:
    """For each quantised weight, how far away a value can be that rounds to it: half a step between two codes.

    The steps come from the stored scales, since quantisers differ in the scales that they choose.
    """
    format, values = tensor.format, tensor.floats()
    fields = split_fields(format, tensor.data.reshape(values.size // format.columns, -1))

    def per_weight(whole: np.ndarray, parts: np.ndarray) -> np.ndarray:
        factor = np.ascontiguousarray(whole).view(np.float16).astype(np.float32)
        factor = factor * parts.view(np.int8) if parts.size else factor
        return np.abs(factor).repeat(format.columns // factor.shape[1], axis=1).reshape(values.shape)

    steps, *minimums = (per_weight(*each) for each in fields.factors)
    ends = (127, 128, 129) if format.bits == 8 else (0, 2**format.bits - 1)  # Eight-bit codes are signed.
    reach = np.where(np.isin(fields.codes(), ends), np.float32(_CLIPPED_STEPS), np.float32(0.5)).reshape(values.shape)
    return reach * steps + _SCALE_ROUNDING * (np.abs(values) + steps + sum(minimums))
