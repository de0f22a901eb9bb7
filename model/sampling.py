"""Chooses the next token from a row of logits.

This runs on the host. There it costs a fraction of a millisecond, needs no compiling, and cannot depend on the rest of
the batch. Accelerators use `device_sampling` where they can.
"""

import hashlib
import math
import secrets
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from hloserve.model.errors import InputError

_FIRST_TOKENS = 2048
_SMALL_WEIGHT = 2.0**-8  # Beside the likeliest token's.
LEAST_PENALTY, MOST_PENALTY = 0.01, 100  # Of repetition_penalty, so that the logits stay finite.
NOT_FINITE = "the model produced logits that are not finite"


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's sampling settings."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0  # Drops the tokens that are less likely than this fraction of the likeliest.
    typical_p: float = 1.0  # Keeps this much of the tokens whose surprisal is nearest to the entropy.
    seed: int | None = None
    repetition_penalty: float = 1.0  # Divides the logits of tokens in the prompt or the output, as transformers does.
    repetition_window: int | None = None  # If set, that penalty sees only so many of the last tokens, as in llama.cpp.
    frequency_penalty: float = 0.0  # Subtracted once for each time that a token is in the output, as OpenAI does.
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a finite number of at least 0, not {self.temperature}")
        if self.top_k is not None and not (isinstance(self.top_k, int | np.integer) and self.top_k >= 1):
            raise InputError(f"top_k must be an integer of at least 1, not {self.top_k!r}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must be between 0 and 1, not {self.min_p}")
        if not LEAST_PENALTY <= self.repetition_penalty <= MOST_PENALTY:
            raise InputError(
                f"repetition_penalty must be between {LEAST_PENALTY} and {MOST_PENALTY}, not {self.repetition_penalty}"
            )
        if self.seed is not None and not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**64):
            raise InputError(f"seed must be an integer between 0 and 2^64 - 1, not {self.seed!r}")

    @property
    def adjusts_logits(self) -> bool:
        return any((self.repetition_penalty != 1, self.frequency_penalty, self.presence_penalty, self.logit_bias))

    @property
    def bounded_temperature(self) -> float:
        """The temperature within the range where dividing by it gives a number. Beyond that it changes nothing."""
        return self.temperature and min(max(self.temperature, 1e-20), 1e20)


class GenerationDefaults(BaseModel):
    """What a model's makers recommend for the settings that a request leaves out. Our manifests store these fields."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=LEAST_PENALTY, le=MOST_PENALTY)] | None = None
    repetition_window: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def sampling(self, **asked: Any) -> Sampling:
        """A request's settings, from the fields of `Sampling` that it has `asked` for, with None for those left out.

        As at other servers, a top_k of 0 or -1 is no limit, and a top_p of 0 leaves only the likeliest token.
        """
        recommended = self.model_dump(exclude_none=True, exclude={"max_new_tokens"})
        given = {name: each for name, each in asked.items() if each is not None}
        fields: dict[str, Any] = {"temperature": 1.0, **recommended, **given}
        if fields.get("top_k") in (0, -1):
            fields["top_k"] = None
        if fields.get("top_p") == 0:
            fields |= {"top_k": 1, "top_p": 1.0}
        return Sampling(**fields)

    def sampling_on_request(self, samples: bool, temperature: float | None, **asked: Any) -> Sampling:
        """The settings where a request is greedy unless it `samples`.

        A greedy one takes none of the defaults, not even a penalty, so that its tokens are the model's likeliest.
        """
        if not samples or temperature == 0:
            return GenerationDefaults().sampling(temperature=0, **asked)
        return self.sampling(temperature=temperature or self.temperature or 1.0, **asked)


class Sampler:
    """Samples with random numbers that depend only on the seed, the position and the token's id.

    So a seed fixes the whole text, and a draft model with a similar distribution mostly picks the same token.
    """

    def __init__(self, settings: Sampling) -> None:
        self.settings = replace(settings, seed=secrets.randbits(64)) if settings.seed is None else settings

    def adjust(self, logits: np.ndarray, tokens: Sequence[int], prompt_length: int) -> np.ndarray:
        """The logits with penalties and biases, given the tokens so far."""
        settings = self.settings
        if not settings.adjusts_logits:
            return logits
        logits = logits.copy()
        if settings.repetition_penalty != 1:
            seen = np.unique(tokens[-(settings.repetition_window or len(tokens)) :])
            seen = seen[seen < len(logits)]
            logits[seen] *= np.where(logits[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty)
        ids, counts = np.unique(np.array(tokens[prompt_length:], int), return_counts=True)
        logits[ids] -= counts * settings.frequency_penalty + settings.presence_penalty
        logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        return logits

    def choose(self, logits: np.ndarray, position: int) -> int:
        """The token for this position in the text."""
        settings = self.settings
        top_k = settings.top_k if settings.temperature else None
        ids = most_likely(logits, top_k) if top_k else logits.argmax(axis=0, keepdims=True)
        if not len(ids) or not math.isfinite(peak := logits[ids[0]]):
            raise FloatingPointError(NOT_FINITE)
        if settings.temperature == 0:
            return int(ids[0])
        weights = logits[ids] - peak if top_k else logits - peak
        weights *= np.float32(1 / settings.bounded_temperature)
        np.exp(weights, out=weights)
        multipliers, key = _multipliers(len(logits)), self._key(position)
        if top_k:
            first = _sorted_nucleus(weights, settings.top_p) if settings.top_p < 1 else slice(None)
            ids, weights = ids[first], weights[first]
        else:
            is_cut = settings.top_p < 1 or settings.min_p > 0 or settings.typical_p < 1
            ids = _nucleus(weights, settings.top_p) if is_cut else _contenders(weights, multipliers, key, ids[0])
            weights = weights[ids]
        if settings.min_p > 0:
            kept = weights >= settings.min_p  # The likeliest has a weight of 1.
            ids, weights = ids[kept], weights[kept]
        if settings.typical_p < 1:
            kept = _typical(weights, settings.typical_p)
            ids, weights = ids[kept], weights[kept]
        # An exponential race, which is the Gumbel-max trick: -log(uniform) / weight is each id's time.
        uniforms = (multipliers[ids] * key) * 2.0**-64
        return int(ids[(weights / np.log(uniforms)).argmin()])

    def _key(self, position: int) -> np.uint64:
        """An odd number that the seed and the position fix."""
        digest = hashlib.blake2b(struct.pack("<QQ", self.settings.seed, position), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest) | 1)


@cache
def _multipliers(vocabulary: int) -> np.ndarray:
    """A fixed random number for each id. Times a random key, modulo 2^64, they give each id a uniform number.

    This is multiply-shift hashing, and so an id's number costs one multiplication, without the others'.
    """
    return np.random.PCG64(0).random_raw(vocabulary) | np.uint64(1)


def most_likely(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the largest logits, largest first, without sorting the vocabulary. Empty if any logit is NaN."""
    count = min(count, len(logits))
    # At least `count` logits reach the count-th largest of the first ones. Those are common tokens, so few more do.
    floor = np.partition(logits[: max(count, _FIRST_TOKENS)], -count)[-count]
    (ids,) = np.logical_not(logits < floor).nonzero()  # With every NaN.
    candidates = logits[ids]
    largest = np.partition(candidates, -count)[-count:]
    if math.isnan(np.maximum.reduce(largest)):
        return ids[:0]
    ids = ids[candidates >= largest[0]]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _sorted_nucleus(weights: np.ndarray, top_p: float) -> slice:
    """The first of some falling weights that hold `top_p` of the total."""
    totals = np.add.accumulate(weights, dtype=np.float64)
    return slice(totals.searchsorted(top_p * totals[-1]) + 1)


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The indices of the fewest weights that hold `top_p` of the total. Of equal ones, it takes the first."""
    if top_p == 1:
        return np.arange(len(weights))
    total = weights.sum(dtype=np.float64)
    # All the weights under this floor together hold less than 1 - top_p, so they need no sorting.
    (ids,) = (weights >= np.float32(min((1 - top_p) * total / len(weights), 1))).nonzero()
    weights = weights[ids]
    falling = np.sort(weights)[::-1]  # Many times faster than sorting the indices.
    count = min(int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total)) + 1, len(ids))
    above, equal = ids[weights > falling[count - 1]], ids[weights == falling[count - 1]]
    return np.concatenate([above, equal[: count - len(above)]])


def _contenders(weights: np.ndarray, multipliers: np.ndarray, key: np.uint64, likeliest: int) -> np.ndarray:
    """The ids that might finish the race before the likeliest. Any other has a small weight and no luck to make up."""
    time_to_beat = -math.log(int(multipliers[likeliest]) * int(key) % 2**64 * 2.0**-64)
    least_luck = math.exp(-time_to_beat * _SMALL_WEIGHT) - 1e-9
    (ids,) = ((weights >= _SMALL_WEIGHT) | (multipliers * key >= np.uint64(least_luck * 2**64))).nonzero()
    return ids


def _typical(weights: np.ndarray, mass: float) -> np.ndarray:
    """The indices that locally typical sampling keeps: those nearest to the entropy, until they hold `mass`."""
    (ids,) = weights.nonzero()
    probabilities = weights[ids].astype(np.float64) / weights.sum(dtype=np.float64)
    surprisals = -np.log(probabilities)
    distances = np.abs(surprisals - (probabilities * surprisals).sum())
    order = distances.argsort()
    last = min(int(probabilities[order].cumsum().searchsorted(mass)), len(ids) - 1)
    return ids[distances <= distances[order[last]]]


def log_normaliser(logits: np.ndarray) -> float:
    """The log of the sum of exp(logits). A logit less this is its log-probability."""
    peak = logits.max()
    if not math.isfinite(peak):
        raise FloatingPointError(NOT_FINITE)
    return float(peak) + math.log(np.exp(logits - peak).sum())
