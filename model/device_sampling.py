"""Chooses tokens on the device, so that the next step can start before the host has seen this one.

The host describes each row of logits as a row of int32: its settings, and in the `ADJUSTED` mode also its logit
biases, a bit for each allowed token, and the text so far, from which the device counts the penalties.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.sampling import Sampling

MAX_BIASES = 512  # In a request's `logit_bias`. OpenAI allows 300.
_FLOATS, _INTEGERS = 6, 5  # A row's settings; see `Layout.write`.


class Mode(IntEnum):
    """How much work a choice takes. Each mode is a program, so a step pays only for what its requests use."""

    GREEDY = 0
    SAMPLED = 1
    ADJUSTED = 2  # With penalties, biases and masks.


class Draw(NamedTuple):
    """The choice of one token. The seed and the text's length fix its random numbers, whatever else is in the batch."""

    sampling: Sampling
    tokens: Sequence[int]  # The text before it.
    prompt_length: int = 0
    allowed: np.ndarray | None = None  # A bool for each id.

    @property
    def mode(self) -> Mode:
        if self.sampling.adjusts_logits or self.allowed is not None:
            return Mode.ADJUSTED
        return Mode.SAMPLED if self.sampling.temperature else Mode.GREEDY


def supports(sampling: Sampling) -> bool:
    is_typical = sampling.temperature > 0 and sampling.typical_p < 1
    return not is_typical and len(sampling.logit_bias) <= MAX_BIASES


class _Row(NamedTuple):
    """The parts of one row's description."""

    floats: jax.Array | np.ndarray
    integers: jax.Array | np.ndarray
    bias_ids: jax.Array | np.ndarray
    bias_values: jax.Array | np.ndarray
    barred: jax.Array | np.ndarray  # A bit for each id.
    text: jax.Array | np.ndarray


@dataclass(frozen=True)
class Layout:
    """How one program reads its rows. Only the first `choices` ids are ever chosen."""

    mode: Mode
    choices: int
    max_context: int

    @property
    def width(self) -> int:
        return sum(self._lengths)

    @property
    def _lengths(self) -> tuple[int, ...]:
        if self.mode != Mode.ADJUSTED:
            return _FLOATS, _INTEGERS, 0, 0, 0, 0
        return _FLOATS, _INTEGERS, MAX_BIASES, MAX_BIASES, -(-self.choices // 32), self.max_context

    def write(self, draw: Draw, description: np.ndarray) -> None:
        """Fills in one row of zeros. A row that is left as it is chooses greedily."""
        sampling, row = draw.sampling, self.split(description)
        floats, integers, bias_ids, bias_values, barred, text = map(np.asarray, row)
        floats.view(np.float32)[:] = (
            sampling.bounded_temperature,
            max(sampling.top_p, 1e-30),
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        top_k = min(sampling.top_k or self.choices, self.choices)
        integers.view(np.uint32)[:] = (*divmod(sampling.seed or 0, 2**32), top_k, len(draw.tokens), draw.prompt_length)
        if sampling.adjusts_logits:
            text[: len(draw.tokens)] = draw.tokens
            bias_ids[: len(sampling.logit_bias)] = list(sampling.logit_bias)
            bias_values.view(np.float32)[: len(sampling.logit_bias)] = list(sampling.logit_bias.values())
        if draw.allowed is not None:
            bits = np.packbits(~draw.allowed[: self.choices], bitorder="little")
            barred.view(np.uint8)[: len(bits)] = bits

    def split(self, description: jax.Array | np.ndarray) -> _Row:
        parts, start = [], 0
        for length in self._lengths:
            parts.append(description[start : start + length])
            start += length
        return _Row(*parts)


def choose(layout: Layout, padded_rows: int, logits: jax.Array, descriptions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's id, and its log-probability by the model's own distribution, padded to `padded_rows`."""

    def choose_one(logits: jax.Array, description: jax.Array) -> jax.Array:
        row = layout.split(description)
        if layout.mode == Mode.ADJUSTED:
            logits = _adjust(logits, row)
        return jnp.argmax(logits) if layout.mode == Mode.GREEDY else _sample(logits, row)

    ids = jax.vmap(choose_one)(logits[:, : layout.choices], descriptions).astype(jnp.int32)
    logprobs = jnp.take_along_axis(logits, ids[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)
    padding = (0, padded_rows - len(logits))
    return jnp.pad(ids, padding), jnp.pad(logprobs, padding)


def _adjust(logits: jax.Array, row: _Row) -> jax.Array:
    """The logits after penalties and bias, as `Sampler.adjust` gives them on the host, and then the mask."""
    *_, repetition, frequency, presence = row.floats.view(jnp.float32)
    *_, length, prompt_length = row.integers
    positions = jnp.arange(len(row.text))
    text = jnp.where(positions < length, row.text, len(logits))
    is_seen = jnp.zeros(len(logits), bool).at[text].set(True, mode="drop")
    counts = jnp.zeros(len(logits), jnp.int32).at[text].add(jnp.int32(positions >= prompt_length), mode="drop")
    logits *= jnp.where(is_seen, jnp.where(logits > 0, 1 / repetition, repetition), 1)
    logits -= jnp.where(counts > 0, counts * frequency + presence, 0)
    logits = logits.at[row.bias_ids].add(row.bias_values.view(jnp.float32))
    is_barred = (row.barred[:, None] >> jnp.arange(32)) & 1
    return jnp.where(is_barred.reshape(-1)[: len(logits)], -jnp.inf, logits)


def _sample(logits: jax.Array, row: _Row) -> jax.Array:
    temperature, top_p, min_p, *_ = row.floats.view(jnp.float32)
    seed, (top_k, length) = jnp.asarray(row.integers[:2]).view(jnp.uint32), row.integers[2:4]
    ranks, scaled = _ranks(logits), (logits - logits.max()) / temperature
    is_kept = ranks >= _lowest_rank(ranks, jnp.ones_like(ranks, jnp.int32), jnp.asarray(top_k))
    weights = jnp.where(is_kept, jnp.exp(scaled), 0)
    is_kept &= (top_p == 1) | (ranks >= _lowest_rank(ranks, weights, top_p * weights.sum()))
    is_kept &= weights >= min_p  # The likeliest has a weight of 1.
    # The Gumbel-max trick. Each id has its own noise, so a draft model with a like distribution picks the same one.
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), length)
    noisy = jnp.where(is_kept, scaled + jax.random.gumbel(key, logits.shape, jnp.float32, mode="high"), -jnp.inf)
    return jnp.argmax(jnp.where(temperature > 0, noisy, logits))


def _ranks(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the logits."""
    bits = logits.view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))


def _lowest_rank(ranks: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """The highest rank from which upwards the weights hold `wanted`. A search by bits is far faster than a sort."""

    def try_bit(index: jax.Array, floor: jax.Array) -> jax.Array:
        higher = floor | np.uint32(1 << 31) >> index.astype(jnp.uint32)
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum() >= wanted, higher, floor)

    return jax.lax.fori_loop(0, 32, try_bit, jnp.uint32(0))
