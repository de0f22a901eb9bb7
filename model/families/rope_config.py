"""RoPE's settings in a config.json, and the `Rope` that each type of scaling gives."""

import math
from dataclasses import replace
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hloserve.model.errors import InputError
from hloserve.model.rope import llama3_stretch, yarn_stretch
from hloserve.model.spec import Rope

# The fields that each type reads, beside those that all do.
_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
_COMMON_FIELDS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
# Keys of YaRN's authors, which transformers and llama.cpp both pass over. A config gives its scale as attention_factor.
_WITHOUT_EFFECT = ("finetuned", "attn_factor", "extrapolation_factor")

Fraction = Annotated[float, Field(gt=0, le=1)]


class RopeConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Fraction | None = None
    original_max_position_embeddings: PositiveInt | None = None
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_slow: NonNegativeFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    def reach(self) -> int:
        """The context that YaRN makes room for. Those who switch it on leave max_position_embeddings as it was."""
        is_yarn = self.rope_type == "yarn"
        return int((self.factor or 0) * (self.original_max_position_embeddings or 0)) if is_yarn else 0

    def rope(self, key: str, dims: int, theta: float, trained: int, positions: int) -> Rope:
        """The RoPE of a model that was trained on `trained` positions and now has `positions`. Errors name `key`."""
        self._check(key)
        rope, factor = Rope(dims=dims, theta=self.rope_theta or theta), self.factor or positions / trained
        match self.rope_type:
            case "linear":
                return replace(rope, stretch=(factor,) * (dims // 2))
            case "llama3":
                stretch = llama3_stretch(rope, factor, self.low_freq_factor, self.high_freq_factor, trained)
                return replace(rope, stretch=stretch)
            case "yarn":
                turns = self.beta_slow or 1, self.beta_fast or 32
                stretch = yarn_stretch(rope, factor, *turns, trained, truncate=self.truncate)
                return replace(rope, stretch=stretch, scale=self.attention_factor or self._yarn_scale(factor))
            case "longrope":
                scale = self.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
                return replace(
                    rope, stretch=self.short_factor, scale=scale, long_after=trained, long_stretch=self.long_factor
                )
        return rope

    def _yarn_scale(self, factor: float) -> float:
        def scale(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        return scale(self.mscale) / scale(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else scale(1)

    def _check(self, key: str) -> None:
        if self.rope_type not in _FIELDS:
            raise InputError(f"{key} is of type {self.rope_type!r}; only {', '.join(_FIELDS)} are implemented")
        needs_factor = self.rope_type in ("linear", "llama3")
        if (needs_factor and not self.factor) or (self.rope_type == "default" and self.factor):
            raise InputError(f"{key} must give a factor and a type of scaling together")
        if self.rope_type == "longrope" and not (self.short_factor and self.long_factor):
            raise InputError(f"{key} must give short_factor and long_factor")
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        if unread := given - {*_COMMON_FIELDS, *_WITHOUT_EFFECT, *_FIELDS[self.rope_type]}:
            raise InputError(f"{key} has {min(unread)}, which is not implemented for type {self.rope_type!r}")
