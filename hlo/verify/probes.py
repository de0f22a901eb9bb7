"""Inputs that can show a fault: no zero caches, no unit norms, no positions from 0 only, rows of every size."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from hlo.diff.probes import uniform
from hlo.ir.tensors import TensorType
from hlo.verify.flax_model import weight_shape
from hlo.verify.signature import ROPE_ROLES, Port, Signature
from model import rope

_SCORE_SPREAD = 2.0  # Flat attention would hide a fault in the scores.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill an interval evenly, however few are taken.


@dataclass(frozen=True)
class Trial:
    index: int

    @property
    def gain(self) -> float:
        """On the norms' weights. Every other trial is louder, to reach clamps and caps."""
        return 2.0 if self.index % 2 else 1.0

    @property
    def is_quiet(self) -> bool:
        """Blocks add little to the stream, so that a later norm in the same stage still sees small rows."""
        return self.index == -2


def is_fixed(signature: Signature, port: Port) -> bool:
    """Whether the argument is large, and the same in every trial."""
    is_matrix = len(weight_shape(signature, port) or ()) == 2
    return port.role in ("keys", "values") or is_matrix


def stream(signature: Signature, trial: Trial) -> np.ndarray:
    """Rows from far below the norm's epsilon to far above the block's own output."""
    rows, hidden = signature.batch * signature.length, signature.config.hidden_size
    smallest = min(math.sqrt(signature.config.norm_eps) / 4, 0.01)
    if any(port.type.dtype == np.float16 for port in signature.find("embedding")):
        smallest = max(smallest, 2.0**-7)  # Or the squares would be lost below float16's range.
    spread = (np.arange(trial.index * rows, (trial.index + 1) * rows) * _GOLDEN + 0.1) % 1
    scales = smallest * (100 / smallest) ** (spread**2)
    values = uniform(("stream", trial.index), TensorType((rows, hidden), np.dtype(np.float32)), 1.0) + np.float32(0.1)
    return (values * scales[:, None].astype(np.float32)).reshape(signature.batch, signature.length, hidden)


def positions(signature: Signature, trial: Trial) -> np.ndarray:
    """[batch, length]: up to the last slot, then from the first, then from anywhere."""
    latest = signature.slots - signature.length if signature.find("positions", "start") else 0
    rows = np.arange(signature.batch) * signature.has_positions_per_row
    share = (max(trial.index - 1, 0) + rows) * _GOLDEN % 1
    starts = (share * (latest + 1)).astype(int)
    return (starts if trial.index else latest - starts)[:, None] + signature.start + np.arange(signature.length)


def argument(signature: Signature, port: Port, trial: Trial, layer: int | None) -> np.ndarray:
    """The same role in the same `layer` always gets the same values."""
    type, role = port.type, str(port.role)
    shape = weight_shape(signature, port)
    if role.endswith("norm"):
        return (trial.gain * (1 + uniform((role, layer), type._replace(dtype=np.dtype("f4")), 0.3))).astype(type.dtype)
    if shape or role in ("keys", "values"):
        deviation = shape[1] ** -0.5 if shape and len(shape) == 2 else 1.0
        deviation *= _SCORE_SPREAD if role == "wq" else 1e-3 if trial.is_quiet and role in ("wo", "w_down") else 1
        return uniform((role, layer), type, deviation)
    return np.ascontiguousarray(assumed_value(signature, port, trial)).reshape(type.shape).astype(type.dtype)


def assumed_value(signature: Signature, port: Port, trial: Trial) -> np.ndarray:
    """For an argument that is neither a weight nor a cache."""
    shape, size, at = port.type.shape, port.type.size, positions(signature, trial)
    if port.value is not None or port.role in ("padding_mask", None):
        return np.full(shape, 1 if port.value is None else port.value)
    if port.role == "tokens":
        return _tokens(min(signature.config.vocab_size, jnp.iinfo(port.type.dtype).max + 1), size, trial)
    if port.role in ("positions", "start"):
        return (at if port.role == "positions" else at[:, 0]).reshape(-1)[:size]
    if port.role == "logit_position":
        index = (signature.length // 3 + trial.index + np.arange(size)) % signature.length
        return index + at[:size, 0] * (signature.logits == "position") + (signature.logits == "count")
    if port.role in ROPE_ROLES:
        return _rope(signature, port, at[0])
    rows = at[0] if signature.is_gathered(shape[-2]) else np.arange(shape[-2])
    visible = np.broadcast_to(np.arange(shape[-1]) <= rows[:, None], shape)
    return visible if port.type.dtype == bool else np.where(visible, np.float32(0), np.float32(-np.inf))


def _tokens(vocabulary: int, count: int, trial: Trial) -> np.ndarray:
    """Successive trials go through the whole vocabulary, starting with its two ends."""
    order = np.r_[vocabulary - 1, 0, 1 + np.random.default_rng(0).permutation(max(0, vocabulary - 2))]
    return order.take(np.arange(trial.index * count, (trial.index + 1) * count), mode="wrap")


def _rope(signature: Signature, port: Port, at: np.ndarray) -> np.ndarray:
    config = signature.config
    if port.role == "rope_frequencies":
        return rope.frequencies(config.ropes[0])
    width = config.head_dim if port.role == "rope_cos_sin" else port.type.shape[-1]
    rows = port.type.size // width
    table = rope.rope_table(config.ropes[0], max(rows, signature.slots))
    table = table[at] if signature.is_gathered(rows) else table[:rows]
    if port.role in ("rope_table", "rope_cos_sin"):
        return table if port.role == "rope_table" else table.view(np.float32)
    part = table.real if port.role == "rope_cos" else table.imag
    if width == config.head_dim:
        return np.tile(part, 2) if signature.halves else np.repeat(part, 2, axis=1)
    return part
