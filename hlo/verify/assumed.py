"""What the arguments other than weights, caches and tokens are taken to hold: positions, masks, tables and scalars."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo.ir.magnitudes import MASKED
from hlo.ir.passes.widen import wider
from hlo.verify.signature import ROPE_ROLES, SCALAR_ROLES, Port, Signature
from hloserve.model import rope

FLOAT32_ERROR = 1e-5  # Of a scalar, a frequency or a sine that some framework has computed in float32.
ANGLE_ERROR, FREQUENCY_ERROR = 2e-6, 3e-5  # Of an angle, for each position: at most, and as a share of the frequency.


def assumed_value(signature: Signature, port: Port, start: Any = 0, choice: Any = 0) -> Any:
    """The argument's value, with 16-bit floats as float32. It is traced if `start` is.

    `start` is the first token's position, and `choice` the index of the token whose logits are asked for. Either may be
    one for each sequence.
    """
    xp, type = jnp if isinstance(start, jax.Array) else np, wider(port.type, np.float32)
    starts = xp.broadcast_to(xp.reshape(start, (-1, 1)), (signature.batch, 1))
    positions = starts + xp.arange(signature.length, dtype=np.int32)
    if port.value is not None or port.role in ("padding_mask", None):
        return xp.full(type.shape, 1 if port.value is None else port.value, type.dtype)
    if port.role in ("positions", "start"):
        value = (positions if port.role == "positions" else starts).reshape(-1)[: type.size]
    elif port.role == "logit_position":
        first = {"position": starts[: type.size, 0], "count": 1}.get(signature.logits, 0)
        value = xp.broadcast_to(first + choice, type.size)
    elif port.role == "rope_frequencies":
        value = np.resize(_frequencies(signature, port), type.size)  # They may not have been measured yet.
    elif port.role in ROPE_ROLES:
        value = as_rope_table(signature, port, *cosines_and_sines(signature, port, int(np.ravel(start)[0])))
    else:
        rows = signature.rows(port)
        own = positions[0] if signature.is_gathered(rows) else xp.arange(rows, dtype=np.int32)
        behind = own[:, None] - xp.arange(type.shape[-1], dtype=np.int32)
        visible = (behind >= 0) & (behind < port.window) if port.window else behind >= 0
        value = visible if type.dtype == bool else xp.where(visible, np.float32(0), np.float32(-np.inf))
        value = xp.broadcast_to(value, type.shape)
    return xp.asarray(value.reshape(type.shape), type.dtype)


def cosines_and_sines(signature: Signature, port: Port, start: int) -> np.ndarray:
    """The numbers of a RoPE table, as [cosines or sines, rows, pairs]."""
    angles = np.outer(_positions(signature, port, start), _frequencies(signature, port))
    spec = port.rope or signature.config.ropes[0]
    return np.stack([np.cos(angles), np.sin(angles)]) * np.float32(spec.scale)


def as_rope_table(signature: Signature, port: Port, cosines: Any, sines: Any) -> Any:
    """The table of the kind that the port's role names. It is repeated for each sequence, if the port is."""
    xp = cosines.__array_namespace__()
    if port.role == "rope_table":
        table = cosines + np.complex64(1j) * sines if xp is np else jax.lax.complex(cosines, sines)
    elif port.role == "rope_cos_sin":
        table = xp.stack([cosines, sines], -1)
    else:
        table = cosines if port.role == "rope_cos" else sines
        if port.type.shape[-1] == 2 * table.shape[-1]:
            table = xp.stack([table, table], 1 if signature.rope_on_halves else 2)
    copies = xp.broadcast_to(table, (math.ceil(port.type.size / table.size), *table.shape))
    return copies.reshape(-1)[: port.type.size].reshape(port.type.shape)


def is_as_assumed(signature: Signature, port: Port, value: np.ndarray, start: int = 0) -> bool:
    """Whether a real value is the assumed one, but for its rounding."""
    assumed = assumed_value(signature, port, start)
    if port.role == "index_wrap":
        return True
    if port.role in ("mask", "mask_closed") and port.type.is_float:
        return bool(np.where(assumed == 0, value == 0, value <= MASKED).all())
    if not port.type.is_inexact:
        return bool((value == assumed).all())
    format = jnp.finfo(value.dtype)
    rounding = FLOAT32_ERROR + float(format.eps) / 2
    if port.role in SCALAR_ROLES or port.role == "rope_frequencies":
        return bool(np.allclose(value.astype(float), assumed, rounding, float(format.smallest_subnormal)))
    exact, scale = _frequencies(signature, port), (port.rope or signature.config.ropes[0]).scale
    # A 16-bit table may have been made from frequencies of its own type.
    for frequencies in (exact, exact.astype(format.dtype).astype(np.float32)):
        angles = np.outer(_positions(signature, port, start), frequencies)
        drift = np.outer(_positions(signature, port, start), np.minimum(ANGLE_ERROR, FREQUENCY_ERROR * frequencies))
        table = as_rope_table(signature, port, scale * np.cos(angles), scale * np.sin(angles))
        if (np.abs(value - table) <= scale * (rounding + np.abs(as_rope_table(signature, port, drift, drift)))).all():
            return True
    return False


def _frequencies(signature: Signature, port: Port) -> np.ndarray:
    return rope.frequencies(port.rope or signature.config.ropes[0], signature.slots)


def _positions(signature: Signature, table: Port, start: int) -> np.ndarray:
    rows = signature.rows(table)
    return np.arange(rows, dtype=np.float32) + start * signature.is_gathered(rows)
