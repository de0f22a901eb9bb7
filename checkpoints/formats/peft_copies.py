"""An adapter's own copy of one of the base's matrices, which PEFT loads in its place, as LoRA factors.

A batch shares the base's matrices among all adapters. So what a copy changes becomes a product of two more factors,
whose rank is the number of rows that differ: none for a frozen table, and a few for one with new tokens.
"""

import logging

import ml_dtypes
import numpy as np

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.weights.adapters import Factors
from hloserve.model.weights.formats import Format, Tensor

logger = logging.getLogger("hloserve")

_CHUNK_ELEMENTS = 1 << 22  # Compared at a time, so that a large table is never whole in float32.


def difference(copy: np.ndarray, base: StoredTensor) -> Factors | None:
    """The factors of copy - base, or None if the base is that copy, as its format rounds it."""
    tensor, (height, width) = base.read(), base.shape
    # A copy in the base's own type was not rounded, so even a change of one bit comes from training.
    is_same_type = not tensor.format.is_quantised and tensor.format.dtype == copy.dtype
    rounding = 0 if is_same_type else _rounding(tensor.format)
    indices, changes, step = [], [], max(1, _CHUNK_ELEMENTS // width)
    for first in range(0, height, step):
        rows = copy[first : first + step].astype(np.float32)
        rows -= (own := Tensor(tensor.format, tensor.data[first : first + step]).floats()[:, :width].astype(np.float32))
        is_changed = np.linalg.norm(rows, axis=1) > rounding * np.linalg.norm(own, axis=1)
        indices.append(first + np.flatnonzero(is_changed))
        changes.append(rows[is_changed])
    if not len(changed := np.concatenate(indices)):
        return None
    rank = min(len(changed), width)
    logger.info("An adapter replaces %d of the %d rows of %s, at rank %d", len(changed), height, base.stored_name, rank)
    identity, change, up = np.eye(rank, dtype=np.float32), np.concatenate(changes), np.zeros((height, rank), np.float32)
    down, up[changed] = (change, identity) if rank < width else (identity, change)
    return Factors(down, up)


def _rounding(format: Format) -> float:
    """How far a row moves when it is stored in this format, relative to its length."""
    if format.is_quantised:
        return 2.0 ** (1 - format.bits)  # GGML's blocks move normally distributed rows by about 0.7 of this.
    return float(ml_dtypes.finfo(format.dtype).eps) / 2
