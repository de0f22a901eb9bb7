"""Rotary position embedding: a complex multiply on adjacent pairs, and the ways to stretch its frequencies."""

import math
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.spec import Rope

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixing:
    """RoPE in any layout: an element of a head becomes itself times one factor, plus its partner times another."""

    factors: jax.Array  # [tokens, 2, head_dim]
    partners: tuple[int, ...] = field(metadata={"static": True})


Rotations = jax.Array | Mixing | None  # An array has a complex number for each token and each leading pair.


def frequencies(rope: Rope, length: int = 0) -> np.ndarray:
    """Radians per position for each pair, in a text of this many tokens."""
    stretch = rope.long_stretch if rope.long_after and length > rope.long_after else rope.stretch
    return (rope.theta ** -(np.arange(0, rope.dims, 2) / rope.dims) / (stretch or 1.0)).astype(np.float32)


def rope_table(rope: Rope, length: int) -> np.ndarray:
    """RoPE's rotations as complex numbers, [length, dims / 2]. The angles are float32, as in training."""
    angles = np.outer(np.arange(length, dtype=np.float32), frequencies(rope, length))
    return (np.cos(angles) + np.complex64(1j) * np.sin(angles)) * np.float32(rope.scale)


def rotate(x: jax.Array, rotations: Rotations) -> jax.Array:
    """Turn the leading pairs of `x`, [..., tokens, heads, head_dim], by `rotations`, [..., tokens, pairs]."""
    if rotations is None:
        return x
    if isinstance(rotations, Mixing):
        return x * rotations.factors[:, :1] + x[..., np.array(rotations.partners)] * rotations.factors[:, 1:]
    if (dims := 2 * rotations.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :dims], rotations), x[..., dims:]], axis=-1)
    real, imaginary = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    turned = jax.lax.complex(real, imaginary) * jnp.expand_dims(rotations, -2)
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


def halves_to_pairs(x: AnyArray, head_dim: int, dims: int, axis: int = 0) -> AnyArray:
    """Reorder the first `dims` of each head along `axis`, from RoPE on two halves (Hugging Face) to adjacent pairs."""
    return _swap_within_heads(x, head_dim, (2, dims // 2), axis)


def pairs_to_halves(x: AnyArray, head_dim: int, dims: int, axis: int = 0) -> AnyArray:
    return _swap_within_heads(x, head_dim, (dims // 2, 2), axis)


def _swap_within_heads(x: AnyArray, head_dim: int, turned: tuple[int, int], axis: int) -> AnyArray:
    before, after, dims = x.shape[:axis], x.shape[axis + 1 :], math.prod(turned)
    heads = x.reshape(math.prod(before), -1, head_dim, math.prod(after))
    swapped = heads[:, :, :dims].reshape(*heads.shape[:2], *turned, -1).swapaxes(2, 3)
    if dims < head_dim:
        parts = [swapped.reshape(*heads.shape[:2], dims, -1), heads[:, :, dims:]]
        swapped = x.__array_namespace__().concat(parts, axis=2)
    return swapped.reshape(x.shape)


def llama3_stretch(
    rope: Rope, factor: float, low_turns: float, high_turns: float, trained_positions: int
) -> tuple[float, ...]:
    """Llama 3's scaling: pairs that turn few times in the trained context are slowed by `factor`.

    Those that turn many times are kept, and those between are blended.
    """
    turns = frequencies(rope).astype(float) * trained_positions / (2 * np.pi)
    return _blended(np.interp(turns, [low_turns, high_turns], [0, 1]), factor)


def yarn_stretch(
    rope: Rope, factor: float, low_turns: float, high_turns: float, trained_positions: int, *, truncate: bool = True
) -> tuple[float, ...]:
    """YaRN's scaling. It is like `llama3_stretch`, but the blend is linear in a pair's index, not in its turns."""
    first, last = (
        rope.dims * math.log(trained_positions / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (high_turns, low_turns)
    )
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    return _blended(1 - np.clip((np.arange(rope.dims // 2) - first) / (last - first or 0.001), 0, 1), factor)


def _blended(kept: np.ndarray, factor: float) -> tuple[float, ...]:
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())
